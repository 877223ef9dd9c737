//! A ZooKeeper lookup that fails names its cause. The end-to-end tests use a real ZooKeeper.

use std::net::SocketAddr;

use mesolet_proto::client::{MasterClient, Settings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket};

async fn lookup_error(server: SocketAddr) -> String {
    let client = MasterClient::new(format!("zk://{server}/mesos").parse().unwrap(), &Settings::default()).unwrap();
    client.agents().await.unwrap_err().to_string()
}

/// The error for a server that reads the handshake, sends `reply` and closes the connection.
async fn error_after(reply: &[u8]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut handshake = vec![0; socket.read_u32().await.unwrap() as usize];
        socket.read_exact(&mut handshake).await.unwrap();
        socket.write_all(reply).await.unwrap();
    };
    tokio::join!(lookup_error(listener.local_addr().unwrap()), server).0
}

#[tokio::test]
async fn a_refused_connection_is_named() {
    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    assert!(lookup_error(not_listening.local_addr().unwrap()).await.contains("Connection refused"));
}

#[tokio::test]
async fn a_closed_connection_points_to_a_lost_quorum() {
    assert!(error_after(b"").await.contains("no quorum"));
}

#[tokio::test]
async fn another_protocol_is_recognized_by_its_first_bytes() {
    assert!(error_after(b"HTTP").await.contains("not a ZooKeeper server"));
}
