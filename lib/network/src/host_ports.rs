//! Host ports, and the check that one is free.
//!
//! CNI maps a port with a firewall rule and binds nothing, so without the check a pod would silently take over the
//! traffic of the port's owner.

use std::fmt;
use std::io::ErrorKind;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        if holder.is_some() || port.is_bound() {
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

    fn is_bound(&self) -> bool {
        let address = (self.address(), self.host_port);
        let error = match self.protocol {
            Protocol::Tcp => TcpListener::bind(address).err(),
            Protocol::Udp => UdpSocket::bind(address).err(),
            Protocol::Sctp => None,
        };
        error.is_some_and(|error| error.kind() == ErrorKind::AddrInUse)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
