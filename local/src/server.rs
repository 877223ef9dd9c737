//! The listening socket of a master or an agent, and who may call it. Whoever can call a master can run programs as
//! its agents' user.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, DefaultBodyLimit, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::ListenerExt;
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use http::StatusCode;
use http::header::{CONNECTION, ORIGIN};
use mesolet_daemon::token::BearerToken;
use mesolet_daemon::{LocalUsers, secret_file};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::faults::Faults;
use crate::{Error, link};

/// The release whose behaviour the local Mesos follows.
pub(crate) const MESOS_VERSION: &str = "1.12.0";
const MAX_CALL_BYTES: usize = 64 << 20;
/// How long a stopping server waits for requests in progress.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// Keeps untrusted clients from using up the file descriptors. `mesolet_daemon::connections` does not fit here: it
/// limits by address alone, so any user on loopback could use up root's share.
const MAX_UNTRUSTED: usize = 256;
/// An agent that joins with the secret counts as untrusted, and one pod must not be able to keep it out.
const MAX_UNTRUSTED_PER_ADDRESS: usize = 16;

/// The settings that a master and an agent have in common.
#[derive(Clone, Debug)]
pub struct ServerSettings {
    pub dir: PathBuf,
    pub listen: SocketAddr,
    pub hostname: Option<String>,
    pub access: AccessPolicy,
    /// It runs inside another program: it stores no state, and its executors die with it.
    pub embedded: bool,
}

impl ServerSettings {
    pub fn new(dir: PathBuf, listen: SocketAddr) -> Self {
        Self { dir, listen, hostname: None, access: AccessPolicy::default(), embedded: false }
    }
}

pub(crate) struct BoundSocket {
    listener: TcpListener,
    authorizer: Arc<Authorizer>,
    /// The address to advertise.
    pub address: SocketAddr,
    pub hostname: String,
}

impl BoundSocket {
    pub(crate) async fn bind(settings: &ServerSettings) -> Result<Self, Error> {
        let (address, authorizer) = (settings.listen, Arc::new(Authorizer::new(settings.access.clone())?));
        let listen_error = |cause| Error::Listen { address, cause };
        let listener = TcpListener::bind(address).await.map_err(listen_error)?;
        let mut address = listener.local_addr().map_err(listen_error)?;
        let hostname = settings.hostname.clone().unwrap_or_else(|| match nix::unistd::gethostname() {
            Ok(name) if !address.ip().is_loopback() => name.to_string_lossy().into_owned(),
            _ => "localhost".to_owned(),
        });
        if address.ip().is_unspecified() {
            let found = tokio::net::lookup_host((hostname.as_str(), 0)).await.into_iter().flatten();
            address.set_ip(found.map(|it| it.ip()).find(|ip| ip.is_ipv4()).unwrap_or(Ipv4Addr::LOCALHOST.into()));
        }
        Ok(Self { listener, authorizer, address, hostname })
    }

    pub(crate) fn serve(self, routes: Router, faults: Faults) -> Server {
        let routes = routes.route("/health", get(async || ())).merge(faults.routes());
        let (address, stop) = (self.address, CancellationToken::new());
        let authorize = axum::middleware::from_fn_with_state(self.authorizer.clone(), authorize);
        let routes = routes.layer(DefaultBodyLimit::max(MAX_CALL_BYTES)).layer(authorize);
        let listener = self.tap_io(|stream| _ = stream.set_nodelay(true));
        let serving = axum::serve(listener, routes.into_make_service_with_connect_info::<ClientTrust>());
        let serving = serving.with_graceful_shutdown(stop.clone().cancelled_owned());
        Server { address, faults, stop, task: AbortOnDropHandle::new(tokio::spawn(serving.into_future())) }
    }
}

impl axum::serve::Listener for BoundSocket {
    type Io = TcpStream;
    type Addr = ClientTrust;

    async fn accept(&mut self) -> (TcpStream, ClientTrust) {
        loop {
            let (stream, peer) = axum::serve::Listener::accept(&mut self.listener).await;
            if let Some(client) = self.authorizer.identify(&stream, peer.ip()) {
                return (stream, client);
            }
        }
    }

    fn local_addr(&self) -> io::Result<ClientTrust> {
        Ok(ClientTrust::Allowed)
    }
}

pub(crate) struct Server {
    pub address: SocketAddr,
    faults: Faults,
    stop: CancellationToken,
    task: AbortOnDropHandle<io::Result<()>>,
}

impl Server {
    pub(crate) async fn stop(mut self) {
        self.disconnect_clients();
        _ = tokio::time::timeout(STOP_TIMEOUT, &mut self.task).await;
    }

    fn disconnect_clients(&self) {
        self.stop.cancel();
        self.faults.disconnect_all();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.disconnect_clients();
    }
}

/// The default allows root and the process's own user, on its own machine, and no container.
#[derive(Clone, Debug, Default)]
pub struct AccessPolicy {
    pub users: LocalUsers,
    /// Every client at these addresses is allowed.
    pub trusted: Vec<IpAddr>,
    /// Holds a secret with which an agent may register from any address. It allows no other call.
    pub join_secret_file: Option<PathBuf>,
}

impl AccessPolicy {
    pub(crate) fn join_secret(&self) -> Result<Option<BearerToken>, Error> {
        let Some(path) = &self.join_secret_file else { return Ok(None) };
        let text = secret_file::read(path).map_err(Error::at(path))?;
        let weak = format!("{} must hold one word of at least {} characters", path.display(), BearerToken::MIN_LENGTH);
        BearerToken::new(&text).map(Some).ok_or(Error::flag("join-secret-file", weak))
    }
}

struct Authorizer {
    access: AccessPolicy,
    join_secret: Option<BearerToken>,
    /// The address of each untrusted connection. The connection holds the strong reference.
    untrusted: Mutex<Vec<Weak<IpAddr>>>,
}

#[derive(Clone, Debug)]
pub(crate) enum ClientTrust {
    Allowed,
    Untrusted { _address: Arc<IpAddr> },
}

impl Authorizer {
    fn new(access: AccessPolicy) -> Result<Self, Error> {
        Ok(Self { join_secret: access.join_secret()?, access, untrusted: Mutex::default() })
    }

    /// `None` if the client is untrusted and over a limit.
    fn identify(&self, stream: &TcpStream, peer: IpAddr) -> Option<ClientTrust> {
        if self.access.trusted.contains(&peer.to_canonical()) || self.access.users.opened_outside_containers(stream) {
            return Some(ClientTrust::Allowed);
        }
        self.add_untrusted(peer)
    }

    fn add_untrusted(&self, peer: IpAddr) -> Option<ClientTrust> {
        let mut open = self.untrusted.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|address| address.strong_count() > 0);
        let from_peer = open.iter().filter_map(Weak::upgrade).filter(|address| **address == peer).count();
        if open.len() >= MAX_UNTRUSTED || from_peer >= MAX_UNTRUSTED_PER_ADDRESS {
            return None;
        }
        let address = Arc::new(peer);
        open.push(Arc::downgrade(&address));
        Some(ClientTrust::Untrusted { _address: address })
    }

    fn is_joining_agent(&self, request: &Request) -> bool {
        let Some(header) = request.headers().typed_get::<Authorization<Bearer>>() else { return false };
        // Only mesolet's own agents send this header, so only their spelling of it is accepted.
        let is_canonical = Authorization::bearer(header.token()).is_ok_and(|canonical| canonical == header);
        let has_secret = self.join_secret.as_ref().is_some_and(|secret| secret.matches(header.token()));
        request.uri().path() == link::PATH && is_canonical && has_secret
    }
}

async fn authorize(State(authorizer): State<Arc<Authorizer>>, request: Request, next: Next) -> Response {
    let forbidden = |text: &'static str| (StatusCode::FORBIDDEN, [(CONNECTION, "close")], text).into_response();
    // Through DNS rebinding, a web page can reach the port from an allowed user's browser. Browsers send this header
    // with every request that could change something.
    if request.headers().contains_key(ORIGIN) {
        return forbidden("The local Mesos answers no web page\n");
    }
    let is_allowed = matches!(request.extensions().get(), Some(ConnectInfo(ClientTrust::Allowed)));
    if is_allowed || authorizer.is_joining_agent(&request) {
        return next.run(request).await;
    }
    let text = "The local Mesos answers only root and its own user, on its own machine, and no container; see its \
                --listen-users and --listen-trust\n";
    forbidden(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untrusted_connections_are_limited_and_one_address_cannot_keep_another_out() {
        let authorizer = Authorizer::new(AccessPolicy::default()).unwrap();
        let connect =
            |host: u8| Vec::from_iter((0..1000).map_while(|_| authorizer.add_untrusted([10, 0, 0, host].into())));
        let mut held = Vec::from_iter((0..17).map(connect));
        assert_eq!([0, 1, 16].map(|host| held[host].len()), [16, 16, 0]);
        held.remove(0);
        assert_eq!(connect(16).len(), 16);
    }

    #[test]
    fn only_the_exact_join_header_is_accepted_and_only_for_the_link() {
        let join_secret = BearerToken::new("0123456789abcdef");
        let authorizer = Authorizer { join_secret, ..Authorizer::new(AccessPolicy::default()).unwrap() };
        for (path, header, accepted) in [
            (link::PATH, "Bearer 0123456789abcdef", true),
            (link::PATH, "Bearer 0123456789abcdeg", false),
            (link::PATH, "bearer 0123456789abcdef", false),
            (link::PATH, "Bearer  0123456789abcdef", false),
            ("/api/v1", "Bearer 0123456789abcdef", false),
        ] {
            let request = http::Request::get(path).header("authorization", header).body(Default::default()).unwrap();
            assert_eq!(authorizer.is_joining_agent(&request), accepted, "{path} {header}");
        }
    }
}
