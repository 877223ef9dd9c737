//! The argument of `mesolet why --to`.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::str::FromStr;

use mesolet_network::host_ports::Protocol;

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub(super) host: Host,
    pub(super) port: Option<PortName>,
    /// If it is left out, a number means TCP, and a name has the protocol of its port.
    pub(super) protocol: Option<Protocol>,
}

/// With no namespace, the client's.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Host {
    Pod(Option<String>, String),
    Service(Option<String>, String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum PortName {
    Number(u16),
    Name(String),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidDestination {
    #[error(
        "give [NAMESPACE/]POD, service/[NAMESPACE/]NAME or an IP address, and then perhaps :PORT or :PORT/PROTOCOL"
    )]
    Host,
    #[error("a port is a number from 1 to 65535, or a name")]
    Port,
    #[error("the protocol is tcp, udp or sctp")]
    Protocol,
}

fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    text.starts_with(char::is_alphanumeric) && text.chars().all(allowed)
}

impl FromStr for Destination {
    type Err = InvalidDestination;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(host) = text.parse() {
            return Ok(Self { host, port: None, protocol: None });
        }
        let (host, port) = text.rsplit_once(':').ok_or(InvalidDestination::Host)?;
        let (port, protocol) = port.split_once('/').map_or((port, None), |(port, protocol)| (port, Some(protocol)));
        let protocol =
            protocol.map(|it| Protocol::from_api(Some(&it.to_uppercase())).ok_or(InvalidDestination::Protocol));
        let port = match port.parse::<NonZeroU16>() {
            Ok(number) => PortName::Number(number.get()),
            Err(_) if is_name(port) && port.contains(char::is_alphabetic) => PortName::Name(port.to_owned()),
            Err(_) => return Err(InvalidDestination::Port),
        };
        Ok(Self { host: host.parse()?, port: Some(port), protocol: protocol.transpose()? })
    }
}

impl FromStr for Host {
    type Err = InvalidDestination;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let unbracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if let Ok(address) = unbracketed.unwrap_or(text).parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let parts = Vec::from_iter(text.split('/'));
        let (host, names): (fn(_, _) -> _, _) = match &parts[..] {
            ["service" | "svc", names @ ..] if !names.is_empty() => (Self::Service, names),
            ["pod", names @ ..] if !names.is_empty() => (Self::Pod, names),
            names => (Self::Pod, names),
        };
        match names {
            _ if !names.iter().all(|name| is_name(name)) => Err(InvalidDestination::Host),
            [name] => Ok(host(None, name.to_string())),
            [namespace, name] => Ok(host(Some(namespace.to_string()), name.to_string())),
            _ => Err(InvalidDestination::Host),
        }
    }
}

impl Destination {
    /// Whether a port of a pod or Service is the one asked for.
    pub(super) fn is_port(&self, name: Option<&str>, number: u16, protocol: Protocol) -> bool {
        match &self.port {
            None => true,
            Some(PortName::Number(wanted)) => (*wanted, self.protocol.unwrap_or(Protocol::Tcp)) == (number, protocol),
            Some(PortName::Name(wanted)) => name == Some(wanted) && self.protocol.is_none_or(|it| it == protocol),
        }
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_a_pod_a_service_or_an_address_with_an_optional_port() {
        for (text, expected) in [
            ("db", r#"Pod(None, "db") None None"#),
            ("pod/service/db:sql", r#"Pod(Some("service"), "db") Some(Name("sql")) None"#),
            ("shop/db:53/UDP", r#"Pod(Some("shop"), "db") Some(Number(53)) Some(Udp)"#),
            ("svc/db:1", r#"Service(None, "db") Some(Number(1)) None"#),
            ("fd00::80", "Address(fd00::80) None None"),
            ("[fd00::]:80/tcp", "Address(fd00::) Some(Number(80)) Some(Tcp)"),
        ] {
            let Destination { host, port, protocol } = text.parse().unwrap();
            assert_eq!(format!("{host:?} {port:?} {protocol:?}"), expected);
        }
        use InvalidDestination::{Host, Port, Protocol};
        let errors =
            ["", "a/../b", "a?b", "a:0", "a:65536", "a:", "a:1/icmp"].map(|it| it.parse::<Destination>().unwrap_err());
        assert_eq!(errors, [Host, Host, Host, Port, Port, Port, Protocol]);
    }
}
