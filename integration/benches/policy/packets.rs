//! Traffic between two pods. One thread holds both ends, and the kernel forwards a packet on the thread that sends
//! it, so a rate is the inverse of all that a packet costs on both nodes.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use mesolet_integration::NetworkNamespace;
use nix::libc::linger;
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::Value;

use crate::workload::TRAFFIC_PORT;

const SAMPLE: Duration = Duration::from_millis(300);
const TIMEOUT: Duration = Duration::from_secs(120);
/// A port counts as open or closed from the first datagram of a run this long with the same fate.
const STEADY: Duration = Duration::from_millis(300);

type Rate = fn(&Endpoint, &Endpoint) -> f64;

pub(crate) const TRAFFIC: [(&str, Rate); 3] = [
    ("Bulk TCP, Gbit/s", bulk_tcp),
    ("UDP of 64 bytes, thousand packets/s", small_udp),
    ("TCP connections, thousand/s", connections),
];

pub(crate) struct Endpoint {
    network: NetworkNamespace,
    address: IpAddr,
}

impl Endpoint {
    pub(crate) fn new(pod: &Value) -> Self {
        let address = pod["status"]["podIP"].as_str().unwrap().parse().unwrap();
        Self { network: NetworkNamespace::of_pod(pod), address }
    }

    fn listen(&self) -> TcpListener {
        self.network.enter(|| TcpListener::bind((self.address, TRAFFIC_PORT)).unwrap())
    }
}

/// Calls to `step` a second.
fn rate(mut step: impl FnMut()) -> f64 {
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < SAMPLE {
        step();
        count += 1;
    }
    f64::from(count) / start.elapsed().as_secs_f64()
}

/// The client's end is reset when dropped, so that its port can be used again at once.
fn connect(listener: &TcpListener) -> (TcpStream, TcpStream) {
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    setsockopt(&client, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 }).unwrap();
    (client, listener.accept().unwrap().0)
}

fn bulk_tcp(client: &Endpoint, server: &Endpoint) -> f64 {
    let (listener, mut chunk) = (server.listen(), vec![0; 256 << 10]);
    let (mut sender, mut receiver) = client.network.enter(|| connect(&listener));
    // A whole chunk must fit, since nothing reads while it is written.
    setsockopt(&sender, sockopt::SndBufForce, &(4 * chunk.len())).unwrap();
    sender.set_nodelay(true).unwrap();
    let chunks = rate(|| {
        sender.write_all(&chunk).unwrap();
        receiver.read_exact(&mut chunk).unwrap();
    });
    chunks * chunk.len() as f64 * 8e-9
}

fn small_udp(client: &Endpoint, server: &Endpoint) -> f64 {
    let (Probe { sender, receiver }, mut packet) = (Probe::new(client, server, TRAFFIC_PORT), [0; 64]);
    receiver.set_read_timeout(Some(TIMEOUT)).unwrap();
    let packets = rate(|| {
        sender.send(&packet).unwrap();
        receiver.recv(&mut packet).unwrap();
    });
    packets / 1000.0
}

fn connections(client: &Endpoint, server: &Endpoint) -> f64 {
    let listener = server.listen();
    client.network.enter(|| rate(|| drop(connect(&listener)))) / 1000.0
}

/// A flow of datagrams to one port.
pub(crate) struct Probe {
    sender: UdpSocket,
    receiver: UdpSocket,
}

impl Probe {
    pub(crate) fn new(client: &Endpoint, server: &Endpoint, port: u16) -> Self {
        let receiver = server.network.enter(|| UdpSocket::bind((server.address, port)).unwrap());
        let sender = client.network.enter(|| UdpSocket::bind((client.address, 0)).unwrap());
        sender.connect((server.address, port)).unwrap();
        Self { sender, receiver }
    }

    /// The time from the start of `change` until the port is open, or closed. It is probed every 2 ms.
    pub(crate) fn time_until(&self, open: bool, change: impl FnOnce() + Send) -> Duration {
        self.receiver.set_nonblocking(true).unwrap();
        thread::scope(|scope| {
            let (start, mut since) = (Instant::now(), None);
            scope.spawn(change);
            loop {
                let sent = start.elapsed();
                assert!(sent < TIMEOUT, "the change had no effect");
                self.sender.send(&[0]).unwrap();
                thread::sleep(Duration::from_millis(2));
                let arrived = std::iter::from_fn(|| self.receiver.recv(&mut [0]).ok()).count() > 0;
                since = (arrived == open).then(|| since.unwrap_or(sent));
                if let Some(since) = since.filter(|since| sent - *since >= STEADY) {
                    return since;
                }
            }
        })
    }
}
