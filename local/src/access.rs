//! Who may call a master or an agent. Whoever can call a master can run programs as its agents' user.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use http::StatusCode;
use http::header::{CONNECTION, ORIGIN};
use mesolet_daemon::token::BearerToken;
use mesolet_daemon::{LocalUsers, secret_file};
use tokio::net::TcpStream;

use crate::{Error, link};

/// Keeps untrusted clients from using up the file descriptors. `mesolet_daemon::connections` does not fit here: it
/// limits by address alone, so any user on loopback could use up root's share.
const MAX_UNTRUSTED: usize = 256;
/// An agent that joins with the secret counts as untrusted, and one pod must not be able to keep it out.
const MAX_UNTRUSTED_PER_ADDRESS: usize = 16;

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
        BearerToken::new(&text).map(Some).ok_or_else(|| Error::WeakJoinSecret(path.clone()))
    }
}

pub(crate) struct Authorizer {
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
    pub(crate) fn new(access: AccessPolicy) -> Result<Self, Error> {
        Ok(Self { join_secret: access.join_secret()?, access, untrusted: Mutex::default() })
    }

    /// `None` if the client is untrusted and over a limit.
    pub(crate) fn identify(&self, stream: &TcpStream, peer: IpAddr) -> Option<ClientTrust> {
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

pub(crate) async fn authorize(
    State(authorizer): State<Arc<Authorizer>>,
    ConnectInfo(client): ConnectInfo<ClientTrust>,
    request: Request,
    next: Next,
) -> Response {
    // Through DNS rebinding, a web page can reach the port from an allowed user's browser. Browsers send this header
    // with every request that could change something.
    if request.headers().contains_key(ORIGIN) {
        return (StatusCode::FORBIDDEN, [(CONNECTION, "close")], "The local Mesos answers no web page\n")
            .into_response();
    }
    if matches!(client, ClientTrust::Allowed) || authorizer.is_joining_agent(&request) {
        return next.run(request).await;
    }
    let text = "The local Mesos answers only root and its own user, on its own machine, and no container; see its \
                --listen-users and --listen-trust\n";
    (StatusCode::FORBIDDEN, [(CONNECTION, "close")], text).into_response()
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
