//! Refuses a host port that is taken.
//!
//! CNI maps a port with a firewall rule and binds nothing, so it would silently take the traffic of whoever has it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};

use serde::{Deserialize, Serialize};

use crate::{Error, PortMapping, Protocol, Result, SandboxSpec};

/// The key under which a sandbox carries its [`claim`], for other nodes on the same runtime to see.
pub(crate) const CLAIM_KEY: &str = "runtime.mesolet/host-ports.v1";

#[derive(Serialize, Deserialize)]
struct Claim {
    pod: String,
    ports: Vec<PortMapping>,
}

/// `None` if the sandbox maps no port.
pub(crate) fn claim(spec: &SandboxSpec) -> Option<String> {
    let ports = Some(spec.host_ports()).filter(|ports| !ports.is_empty())?;
    serde_json::to_string(&Claim { pod: spec.pod.to_string(), ports }).ok()
}

/// `claims` are those of the runtime's live sandboxes.
pub(crate) fn check<'a>(spec: &SandboxSpec, claims: impl Iterator<Item = &'a String>) -> Result<()> {
    let claims: Vec<Claim> = claims.filter_map(|claim| serde_json::from_str(claim).ok()).collect();
    for port in spec.host_ports() {
        let holder = match claims.iter().find(|claim| claim.ports.iter().any(|held| held.overlaps(&port))) {
            Some(claim) => format!("the pod {}", claim.pod),
            None if is_bound(&port) => "another program on this machine".to_owned(),
            None => continue,
        };
        return Err(Error::Failed(format!(
            "host port {}/{} is taken by {holder}; stop that, or choose another hostPort",
            port.host_port,
            protocol_name(port.protocol)
        )));
    }
    Ok(())
}

pub(crate) fn protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
        Protocol::Sctp => "sctp",
    }
}

fn address(port: &PortMapping) -> IpAddr {
    port.host_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
}

impl PortMapping {
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        (self.protocol, self.host_port) == (other.protocol, other.host_port)
            && (address(self) == address(other) || address(self).is_unspecified() || address(other).is_unspecified())
    }
}

fn is_bound(port: &PortMapping) -> bool {
    let address = (address(port), port.host_port);
    let refusal = match port.protocol {
        Protocol::Tcp => TcpListener::bind(address).err(),
        Protocol::Udp => UdpSocket::bind(address).err(),
        Protocol::Sctp => None,
    };
    refusal.is_some_and(|error| error.kind() == ErrorKind::AddrInUse)
}
