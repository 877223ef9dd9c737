//! Accepting a bounded number of connections, so that one client cannot lock the others out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, Id, JoinError, JoinSet};

/// While the server is full, an address is entitled to `1 / FAIR_SHARE` of its connections.
const FAIR_SHARE: usize = 8;

#[derive(Default)]
struct Connections {
    tasks: JoinSet<()>,
    /// Oldest first.
    by_peer: HashMap<IpAddr, Vec<AbortHandle>>,
    peers: HashMap<Id, IpAddr>,
}

/// Runs `serve` for each connection, as a task that is aborted when this future is dropped. `server` is a name for the log.
///
/// When `limit` connections are open and the busiest address has more than its share, its newest connection is closed
/// to make room, or the new one is refused if it comes from that address. Otherwise the new connection waits.
pub async fn accept<F: Future<Output = ()> + Send + 'static>(
    server: &str,
    listener: TcpListener,
    limit: usize,
    mut serve: impl FnMut(TcpStream) -> F,
) -> Infallible {
    let mut open = Connections::default();
    loop {
        tokio::select! {
            biased;
            Some(ended) = open.tasks.join_next_with_id() => open.remove(ended),
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => {
                    if open.make_room(peer.ip(), limit).await {
                        let task = open.tasks.spawn(serve(stream));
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

impl Connections {
    /// Returns whether the new connection may be served.
    async fn make_room(&mut self, new_peer: IpAddr, limit: usize) -> bool {
        if self.tasks.len() < limit {
            return true;
        }
        let busiest = self.by_peer.iter().max_by_key(|(peer, tasks)| (tasks.len(), **peer == new_peer));
        match busiest.filter(|(_, tasks)| tasks.len() > limit / FAIR_SHARE) {
            Some((peer, _)) if *peer == new_peer => return false,
            Some((_, tasks)) => tasks.last().into_iter().for_each(AbortHandle::abort),
            None => {}
        }
        if let Some(ended) = self.tasks.join_next_with_id().await {
            self.remove(ended);
        }
        true
    }

    fn remove(&mut self, ended: Result<(Id, ()), JoinError>) {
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

    /// Sends one byte to each of up to eight clients, and then waits for the client to close.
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

    async fn connect_and_read(server: SocketAddr, hosts: impl IntoIterator<Item = u8>) -> Vec<TcpStream> {
        let mut streams = Vec::new();
        for host in hosts {
            let mut stream = connect(server, host).await;
            stream.read_u8().await.unwrap();
            streams.push(stream);
        }
        streams
    }

    #[tokio::test]
    async fn a_client_that_fills_the_server_is_refused_more_connections_and_loses_one_to_another_client() {
        let server = server().await;
        let mut held = connect_and_read(server, [2; 8]).await;
        connect(server, 2).await.read_u8().await.unwrap_err();
        let _other = connect_and_read(server, [3]).await;
        held[7].read_u8().await.unwrap_err();
        assert_eq!(held[0].try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    }

    #[tokio::test]
    async fn a_new_client_waits_if_no_client_is_over_its_share() {
        let server = server().await;
        let mut held = connect_and_read(server, 2..10).await;
        let mut late = connect(server, 10).await;
        tokio::time::timeout(Duration::from_millis(50), late.read_u8()).await.unwrap_err();
        held.remove(0);
        late.read_u8().await.unwrap();
    }
}
