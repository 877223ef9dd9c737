//! The listening socket of a master or an agent, and the tasks that serve it.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::extract::connect_info::Connected;
use axum::routing::get;
use axum::serve::IncomingStream;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::Error;
use crate::access::{self, AccessPolicy, Authorizer, ClientTrust};
use crate::faults::Faults;

/// The release whose behaviour the local Mesos follows.
pub(crate) const MESOS_VERSION: &str = "1.12.0";
const MAX_CALL_BYTES: usize = 64 << 20;
/// How long a stopping server waits for requests in progress.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether a master or an agent is a process of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RunMode {
    Standalone,
    /// Inside another program: it stores no state, and its executors die with it.
    Embedded,
}

pub(crate) struct BoundSocket {
    listener: TcpListener,
    authorizer: Arc<Authorizer>,
    /// The address to advertise.
    pub address: SocketAddr,
    pub hostname: String,
}

impl BoundSocket {
    pub(crate) async fn bind(
        address: SocketAddr,
        hostname: Option<String>,
        access: AccessPolicy,
    ) -> Result<Self, Error> {
        let authorizer = Arc::new(Authorizer::new(access)?);
        let listen_error = |cause| Error::Listen { address, cause };
        let listener = TcpListener::bind(address).await.map_err(listen_error)?;
        let mut address = listener.local_addr().map_err(listen_error)?;
        let hostname = hostname.unwrap_or_else(|| match nix::unistd::gethostname() {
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
        let authorize = axum::middleware::from_fn_with_state(self.authorizer.clone(), access::authorize);
        let routes = routes.layer(DefaultBodyLimit::max(MAX_CALL_BYTES)).layer(authorize);
        let serving = axum::serve(self, routes.into_make_service_with_connect_info::<ClientTrust>())
            .with_graceful_shutdown(stop.clone().cancelled_owned());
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
                _ = stream.set_nodelay(true);
                return (stream, client);
            }
        }
    }

    fn local_addr(&self) -> io::Result<ClientTrust> {
        Ok(ClientTrust::Allowed)
    }
}

impl Connected<IncomingStream<'_, BoundSocket>> for ClientTrust {
    fn connect_info(stream: IncomingStream<'_, BoundSocket>) -> Self {
        stream.remote_addr().clone()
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
