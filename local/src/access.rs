//! Who may call a master or an agent. Whoever can call a master can run programs as its agents' user.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use axum::extract::{ConnectInfo, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::{AUTHORIZATION, CONNECTION, ORIGIN};
use mesolet_daemon::LocalUsers;
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;

use crate::{Error, link};

/// Connections of clients that are not let in, so that they cannot use up the descriptors.
const MOST_STRANGERS: usize = 256;
/// An agent that joins with the secret counts as a stranger, and one pod must not keep it out.
const MOST_STRANGERS_AT_ONE_ADDRESS: usize = 16;
const SHORTEST_SECRET: usize = 16;

/// By default root and the process's own user, on its own machine, and no container.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub users: LocalUsers,
    /// Every client at these addresses.
    pub trusted: Vec<IpAddr>,
    /// Shared by a master and its agents, which may then join from anywhere. It opens nothing else.
    pub join_secret_file: Option<PathBuf>,
}

impl Access {
    pub(crate) fn join_secret(&self) -> Result<Option<String>, Error> {
        let read = |path: &Path| {
            let secret = mesolet_daemon::secret_file::read(path).map_err(Error::at(path))?.trim().to_owned();
            if secret.len() < SHORTEST_SECRET || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
                let cause = format!("{} must hold one word of at least {SHORTEST_SECRET} characters", path.display());
                return Err(Error::Setting { flag: "join-secret-file", cause });
            }
            Ok(secret)
        };
        self.join_secret_file.as_deref().map(read).transpose()
    }
}

pub(crate) struct Guard {
    access: Access,
    /// Of the header that an agent sends. Digests are compared, so that the time taken tells nothing of the secret.
    join: Option<[u8; 32]>,
    /// The address of each stranger's connection, for as long as that is open.
    strangers: Mutex<Vec<Weak<IpAddr>>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Client {
    Allowed,
    Stranger { _address: Arc<IpAddr> },
}

impl Guard {
    pub(crate) fn new(access: Access) -> Result<Self, Error> {
        let join = access.join_secret()?.map(|secret| Sha256::digest(format!("Bearer {secret}")).into());
        Ok(Self { access, join, strangers: Mutex::default() })
    }

    /// `None` for one stranger too many.
    pub(crate) fn identify(&self, stream: &TcpStream, peer: IpAddr) -> Option<Client> {
        if self.access.trusted.contains(&peer.to_canonical()) || self.access.users.opened_outside_containers(stream) {
            return Some(Client::Allowed);
        }
        self.add_stranger(peer)
    }

    fn add_stranger(&self, peer: IpAddr) -> Option<Client> {
        let mut open = self.strangers.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|address| address.strong_count() > 0);
        let from_peer = open.iter().filter_map(Weak::upgrade).filter(|address| **address == peer).count();
        if open.len() >= MOST_STRANGERS || from_peer >= MOST_STRANGERS_AT_ONE_ADDRESS {
            return None;
        }
        let address = Arc::new(peer);
        open.push(Arc::downgrade(&address));
        Some(Client::Stranger { _address: address })
    }

    fn is_joining_agent(&self, request: &Request) -> bool {
        let given = request.headers().get(AUTHORIZATION).map(|value| Sha256::digest(value.as_bytes()).into());
        request.uri().path() == link::PATH && self.join.is_some() && given == self.join
    }
}

pub(crate) async fn admit(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(client): ConnectInfo<Client>,
    request: Request,
    next: Next,
) -> Response {
    // A web page can reach the port through its owner's browser, by pointing a name of its own at it. Browsers send
    // this header with every request that could change something.
    if request.headers().contains_key(ORIGIN) {
        return (StatusCode::FORBIDDEN, [(CONNECTION, "close")], "The local Mesos answers no web page\n")
            .into_response();
    }
    if matches!(client, Client::Allowed) || guard.is_joining_agent(&request) {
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
    fn strangers_are_limited_and_one_address_cannot_keep_another_out() {
        let guard = Guard::new(Access::default()).unwrap();
        let connect = |host: u8| Vec::from_iter((0..1000).map_while(|_| guard.add_stranger([10, 0, 0, host].into())));
        let mut held = Vec::from_iter((0..17).map(connect));
        assert_eq!([0, 1, 16].map(|host| held[host].len()), [16, 16, 0]);
        held.remove(0);
        assert_eq!(connect(16).len(), 16);
    }
}
