//! Host ports, and the check that one is free.
//!
//! CNI maps a port with a firewall rule and binds nothing, so without the check a pod would silently take over the
//! traffic of the port's owner.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};

use mesolet_pod::NamespacedName;
use serde::{Deserialize, Serialize};

/// The label or annotation in which a sandbox carries its [`claim`], for other nodes on the same runtime to see.
pub const CLAIM_KEY: &str = "runtime.mesolet/host-ports.v1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortMapping {
    pub protocol: Protocol,
    pub container_port: u16,
    pub host_port: u16,
    pub host_ip: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "host port {}/{} is taken by {}; stop that, or choose another hostPort",
    .port.host_port,
    .port.protocol,
    .pod.as_ref().map_or("another program on this machine".to_owned(), |pod| format!("the pod {pod}"))
)]
pub struct PortTaken {
    port: PortMapping,
    pod: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct PortClaim {
    pod: String,
    ports: Vec<PortMapping>,
}

/// The value for [`CLAIM_KEY`]. `None` if there are no ports.
pub fn claim(pod: &NamespacedName, ports: Vec<PortMapping>) -> Option<String> {
    if ports.is_empty() { None } else { serde_json::to_string(&PortClaim { pod: pod.to_string(), ports }).ok() }
}

/// `claims` are those of the runtime's running sandboxes.
pub fn check_free<'a>(ports: Vec<PortMapping>, claims: impl Iterator<Item = &'a String>) -> Result<(), PortTaken> {
    let claims: Vec<PortClaim> = claims.filter_map(|claim| serde_json::from_str(claim).ok()).collect();
    for port in ports {
        let holder = claims.iter().find(|claim| claim.ports.iter().any(|held| held.overlaps(&port)));
        if holder.is_some() || port.has_listener() {
            return Err(PortTaken { port, pod: holder.map(|claim| claim.pod.clone()) });
        }
    }
    Ok(())
}

impl PortMapping {
    pub fn overlaps(&self, other: &Self) -> bool {
        let (own, others) = (self.address(), other.address());
        (self.protocol, self.host_port) == (other.protocol, other.host_port)
            && (own == others || own.is_unspecified() || others.is_unspecified())
    }

    fn address(&self) -> IpAddr {
        self.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
    }

    /// A failed bind knows the kernel's rules for addresses, but an outgoing connection from the port fails it too. So
    /// the socket tables, which are slow to read, then confirm it.
    pub(crate) fn has_listener(&self) -> bool {
        let address = (self.address(), self.host_port);
        let error = match self.protocol {
            Protocol::Tcp => TcpListener::bind(address).err(),
            Protocol::Udp => UdpSocket::bind(address).err(),
            // The kernel has this table only once a program has used SCTP.
            Protocol::Sctp => {
                return std::fs::read_to_string("/proc/thread-self/net/sctp/eps").is_ok_and(|table| {
                    table.lines().any(|row| row.split_whitespace().nth(5) == Some(&self.host_port.to_string()))
                });
            }
        };
        let lists_listener = |version| {
            let table = File::open(format!("/proc/thread-self/net/{}{version}", self.protocol));
            table.is_ok_and(|table| BufReader::new(table).lines().map_while(Result::ok).any(|row| self.listens(&row)))
        };
        error.is_some_and(|error| error.kind() == ErrorKind::AddrInUse) && ["", "6"].into_iter().any(lists_listener)
    }

    /// Whether a row of a socket table is a socket on this port that has no peer.
    fn listens(&self, row: &str) -> bool {
        let mut ports =
            row.split_whitespace().skip(1).map(|address| u16::from_str_radix(address.split_once(':')?.1, 16).ok());
        (ports.next().flatten(), ports.next().flatten()) == (Some(self.host_port), Some(0))
    }
}

impl Protocol {
    /// From a `protocol` field of the Kubernetes API, where the default is TCP.
    pub fn from_api(name: Option<&str>) -> Option<Self> {
        match name.unwrap_or("TCP") {
            "TCP" => Some(Self::Tcp),
            "UDP" => Some(Self::Udp),
            "SCTP" => Some(Self::Sctp),
            _ => None,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    fn is_free(protocol: Protocol, host_ip: Option<[u8; 4]>, host_port: u16) -> bool {
        let port = PortMapping { protocol, container_port: 1, host_port, host_ip: host_ip.map(IpAddr::from) };
        check_free(vec![port], [].iter()).is_ok()
    }

    #[test]
    fn a_listener_takes_its_port_only_on_its_own_address() {
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        for (protocol, address) in [(Protocol::Tcp, tcp.local_addr()), (Protocol::Udp, udp.local_addr())] {
            let port = address.unwrap().port();
            let free = [None, Some([127, 0, 0, 1]), Some([127, 0, 0, 2])].map(|ip| is_free(protocol, ip, port));
            assert_eq!(free, [false, false, true], "{protocol}");
        }
    }

    #[test]
    fn an_outgoing_connection_does_not_take_its_port() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(server.local_addr().unwrap()).unwrap();
        assert!(is_free(Protocol::Tcp, None, client.local_addr().unwrap().port()));
    }
}
