//! Accepting connections, so many at a time, such that one client cannot keep the others out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, Id, JoinError, JoinSet};

/// While the server is full, an address may keep one connection in this many.
const FAIR_SHARE: usize = 8;

#[derive(Default)]
struct Open {
    tasks: JoinSet<()>,
    /// Oldest first.
    by_peer: HashMap<IpAddr, Vec<AbortHandle>>,
    peers: HashMap<Id, IpAddr>,
}

/// Runs `answer` for each connection, as a task that ends when this is dropped. With `most` open, the address that has
/// the most gives up its newest if it is over its share, or is refused if it is the newcomer's. Otherwise newcomers
/// wait. `server` is for the log.
pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    server: &str,
    listener: TcpListener,
    most: usize,
    mut answer: impl FnMut(TcpStream) -> F,
) -> Infallible {
    let mut open = Open::default();
    loop {
        tokio::select! {
            biased;
            Some(ended) = open.tasks.join_next_with_id() => open.forget(ended),
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => {
                    if open.make_room(peer.ip(), most).await {
                        let task = open.tasks.spawn(answer(stream));
                        open.peers.insert(task.id(), peer.ip());
                        open.by_peer.entry(peer.ip()).or_default().push(task);
                    }
                }
                Err(error) => {
                    tracing::warn!("{server} cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            },
        }
    }
}

impl Open {
    async fn make_room(&mut self, newcomer: IpAddr, most: usize) -> bool {
        if self.tasks.len() < most {
            return true;
        }
        let greediest = self.by_peer.iter().max_by_key(|(peer, tasks)| (tasks.len(), **peer == newcomer));
        match greediest.filter(|(_, tasks)| tasks.len() > most / FAIR_SHARE) {
            Some((peer, _)) if *peer == newcomer => return false,
            Some((_, tasks)) => tasks.last().into_iter().for_each(AbortHandle::abort),
            None => {}
        }
        if let Some(ended) = self.tasks.join_next_with_id().await {
            self.forget(ended);
        }
        true
    }

    fn forget(&mut self, ended: Result<(Id, ()), JoinError>) {
        let id = ended.map_or_else(|error| error.id(), |(id, ())| id);
        let Some(peer) = self.peers.remove(&id) else { return };
        let tasks = self.by_peer.entry(peer).or_default();
        tasks.retain(|task| task.id() != id);
        if tasks.is_empty() {
            self.by_peer.remove(&peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpSocket;

    use super::*;

    /// It greets each of up to eight clients, and then waits for it to go.
    async fn server() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(accept("the test", listener, 8, async |mut stream: TcpStream| {
            stream.write_u8(1).await.unwrap();
            _ = stream.read_u8().await;
        }));
        address
    }

    async fn connect(server: SocketAddr, host: u8) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, host], 0).into()).unwrap();
        socket.connect(server).await.unwrap()
    }

    async fn greeted(server: SocketAddr, hosts: impl IntoIterator<Item = u8>) -> Vec<TcpStream> {
        let mut streams = Vec::new();
        for host in hosts {
            let mut stream = connect(server, host).await;
            stream.read_u8().await.unwrap();
            streams.push(stream);
        }
        streams
    }

    #[tokio::test]
    async fn a_client_that_fills_the_server_is_refused_more_and_gives_way_to_another() {
        let server = server().await;
        let mut held = greeted(server, [2; 8]).await;
        connect(server, 2).await.read_u8().await.unwrap_err();
        let _other = greeted(server, [3]).await;
        held[7].read_u8().await.unwrap_err();
        assert_eq!(held[0].try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }

    #[tokio::test]
    async fn among_modest_clients_a_newcomer_waits_for_one_to_leave() {
        let server = server().await;
        let mut held = greeted(server, 2..10).await;
        let mut late = connect(server, 10).await;
        tokio::time::timeout(Duration::from_millis(50), late.read_u8()).await.unwrap_err();
        held.remove(0);
        late.read_u8().await.unwrap();
    }
}
