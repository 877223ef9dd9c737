//! A program for containers, which listens and dials from its start. The test compiles this file alone.
//!
//! `dialer NAME ROUNDS ADDRESS...` ends after that many rounds, or never if they are 0. Every message holds its
//! sender's name, since addresses are reused. Each distinct thing that it sees is one line of `/seen/NAME`:
//!
//! | line | meaning |
//! |---|---|
//! | `request PEER HOW` | The peer dialled this pod. |
//! | `reply PEER HOW` | The peer answered this pod. |
//! | `either PEER HOW` | A datagram between the same two ports both ways, so that either may count as the client. |
//! | `segments` | The pod has received some TCP segment, if only a SYN. |
//! | `dialled` | It has dialled for a while, and never ends. |

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

const SERVER_PORT: u16 = 7000;
/// A pod that takes over an address also takes over the connections that the kernel tracks from this port.
const FIXED_SOURCE_PORT: u16 = 7001;
const SYMMETRIC_PORT: u16 = 7002;
const ROUND: Duration = Duration::from_millis(5);
/// Redialling an allowed peer in every round would fill the kernel's table of tracked connections.
const ROUNDS_A_CONNECTION: usize = 20;
const ROUNDS_UNTIL_DIALLED: usize = 60;

#[derive(Clone, Copy)]
struct Pod(&'static str);

fn main() {
    let args = Vec::from_iter(env::args()).leak();
    let (pod, rounds) = (Pod(&args[1]), args[2].parse::<usize>().unwrap());
    let addresses = args[3..].iter().map(|address| address.parse().unwrap());
    let peers = Vec::from_iter(addresses.filter(|address| UdpSocket::bind((*address, 0)).is_err()));
    let [server, fixed, symmetric] = [SERVER_PORT, FIXED_SOURCE_PORT, SYMMETRIC_PORT].map(bind);
    let mut fresh = bind(0);
    let listener = TcpListener::bind(("0.0.0.0", SERVER_PORT)).unwrap();
    thread::spawn(move || listener.incoming().flatten().for_each(|it| _ = thread::spawn(move || pod.serve(&it))));
    for &peer in &peers {
        thread::spawn(move || {
            loop {
                _ = pod.dial(peer);
                thread::sleep(ROUND);
            }
        });
    }
    for round in (1..).take_while(|round| *round != rounds) {
        let sockets = [
            (&fixed, SERVER_PORT, "reply", "udp-fixed"),
            (&fresh, SERVER_PORT, "reply", "udp"),
            (&symmetric, SYMMETRIC_PORT, "either", "udp"),
        ];
        let mut bytes = [0; 64];
        for (socket, port, kind, how) in sockets {
            peers.iter().for_each(|peer| _ = socket.send_to(pod.0.as_bytes(), (*peer, port)));
            while let Ok(length) = socket.recv(&mut bytes) {
                pod.saw(format!("{kind} {} {how}", String::from_utf8_lossy(&bytes[..length])));
            }
        }
        while let Ok((length, from)) = server.recv_from(&mut bytes) {
            let how = if from.port() == FIXED_SOURCE_PORT { "udp-fixed" } else { "udp" };
            pod.saw(format!("request {} {how}", String::from_utf8_lossy(&bytes[..length])));
            _ = server.send_to(pod.0.as_bytes(), from);
        }
        if round % ROUNDS_A_CONNECTION == 0 {
            fresh = bind(0);
            if received_segments() {
                pod.saw("segments".into());
            }
        }
        if round == ROUNDS_UNTIL_DIALLED {
            pod.saw("dialled".into());
        }
        thread::sleep(ROUND);
    }
}

impl Pod {
    fn dial(self, peer: IpAddr) -> io::Result<()> {
        let stream = TcpStream::connect_timeout(&(peer, SERVER_PORT).into(), 2 * ROUND)?;
        stream.set_read_timeout(Some(Duration::from_millis(500)))?;
        let mut replies = BufReader::new(&stream).lines();
        for _ in 0..ROUNDS_A_CONNECTION {
            (&stream).write_all(format!("{}\n", self.0).as_bytes())?;
            self.saw(format!("reply {} tcp", replies.next().ok_or(io::ErrorKind::UnexpectedEof)??));
            thread::sleep(ROUND);
        }
        Ok(())
    }

    fn serve(self, mut stream: &TcpStream) -> io::Result<()> {
        stream.set_read_timeout(Some(Duration::from_secs(5)))?;
        for peer in BufReader::new(stream).lines() {
            self.saw(format!("request {} tcp", peer?));
            stream.write_all(format!("{}\n", self.0).as_bytes())?;
        }
        Ok(())
    }

    fn saw(self, line: String) {
        static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        if SEEN.lock().unwrap().insert(line.clone()) {
            let mut file = OpenOptions::new().append(true).create(true).open(format!("/seen/{}", self.0)).unwrap();
            file.write_all(format!("{line}\n").as_bytes()).unwrap();
        }
    }
}

fn bind(port: u16) -> UdpSocket {
    let socket = UdpSocket::bind(("0.0.0.0", port)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// The count is the network namespace's, so it includes what arrived before any container started.
fn received_segments() -> bool {
    let counters = fs::read_to_string("/proc/net/snmp").unwrap();
    let mut rows = counters.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    rows.next().unwrap().zip(rows.next().unwrap()).any(|(name, count)| name == "InSegs" && count != "0")
}
