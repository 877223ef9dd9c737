//! The addresses of masters and agents. `masters` tracks which master leads, and `zookeeper` looks that up.

mod masters;
mod zookeeper;

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use url::Url;

pub use self::masters::Masters;
use crate::v1;

const DEFAULT_MASTER_PORT: u16 = 5050;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{address:?} is not a Mesos address ({cause}); write host:port, http://host:port or https://host:port")]
    Malformed { address: String, cause: String },
    #[error("write a ZooKeeper address alone and with the masters' path, as in zk://host1:2181,host2:2181/mesos")]
    ZooKeeper,
    #[error(
        "a Mesos address may not hold a user name or password, which would show in logs; give them as a principal and a secret file"
    )]
    Credentials,
}

/// One master or agent: `host:port`, or an `http(s)://` URL, with a path if a proxy needs one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint(Url);

impl Endpoint {
    pub(crate) fn url(&self, path: &str) -> String {
        format!("{self}{path}")
    }

    pub(crate) fn is_plaintext(&self) -> bool {
        mesolet_daemon::http::is_plaintext(&self.0)
    }

    /// Where a 307 for `path` points. Mesos sends no scheme, so ours is kept; TLS is never given up.
    pub(crate) fn redirected(&self, location: &str, path: &str) -> Result<Self, Error> {
        let base = location.strip_suffix(path).unwrap_or(location);
        let scheme = self.0.scheme();
        let target: Self = match base.contains("://") {
            true => base.parse()?,
            false => format!("{scheme}://{}", base.strip_prefix("//").unwrap_or(base)).parse()?,
        };
        if scheme == "https" && target.0.scheme() != scheme {
            return Err(Error::Malformed { address: location.to_owned(), cause: "it would drop TLS".to_owned() });
        }
        Ok(target)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(address: &str) -> Result<Self, Error> {
        let malformed =
            |cause: &dyn fmt::Display| Error::Malformed { address: address.to_owned(), cause: cause.to_string() };
        let url = match address.split_once("://") {
            Some(("zk", _)) => return Err(Error::ZooKeeper),
            _ if address.contains('@') => return Err(Error::Credentials),
            Some(("http" | "https", rest)) if !rest.starts_with('/') => address.to_owned(),
            Some(("http" | "https", _)) => return Err(malformed(&"empty host")),
            Some((scheme, _)) => return Err(malformed(&format_args!("unknown scheme {scheme}"))),
            None if address.contains('/') => return Err(malformed(&"a path needs a scheme")),
            None if address.contains(':') && !address.ends_with(']') => format!("http://{address}"),
            None => format!("http://{address}:{DEFAULT_MASTER_PORT}"),
        };
        let url = Url::parse(&url).map_err(|cause| malformed(&cause))?;
        if url.query().is_some() || url.fragment().is_some() {
            return Err(malformed(&"it has a query or a fragment"));
        }
        Ok(Self(url))
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        // Built anew to drop an IPv6 scope, which a URL cannot hold.
        let address = SocketAddr::new(address.ip(), address.port());
        Self(Url::parse(&format!("http://{address}")).expect("an IP address and a port make a URL"))
    }
}

/// The agent that an offer names. Its IP address is preferred, since its host name need not resolve elsewhere; but
/// certificates are for names.
impl TryFrom<&v1::Url> for Endpoint {
    type Error = Error;

    fn try_from(url: &v1::Url) -> Result<Self, Error> {
        let v1::Address { hostname, ip, port } = &url.address;
        let host =
            if url.scheme == "https" { hostname.as_ref().or(ip.as_ref()) } else { ip.as_ref().or(hostname.as_ref()) };
        match host.map_or("", String::as_str) {
            host if host.contains(':') => format!("{}://[{host}]:{port}", url.scheme).parse(),
            host => format!("{}://{host}:{port}", url.scheme).parse(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.as_str().trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> Error {
        text.parse::<Masters>().unwrap_err()
    }

    #[test]
    fn every_form_of_address_is_read() {
        let masters: Masters = "a:1, b,[::1]:2,[::1],https://c:3/,http://d/mesos".parse().unwrap();
        assert_eq!(
            masters.to_string(),
            "http://a:1,http://b:5050,http://[::1]:2,http://[::1]:5050,https://c:3,http://d/mesos"
        );
    }

    #[test]
    fn a_malformed_zookeeper_address_is_refused() {
        for text in ["zk://user:secret@a:2181", "zk:///mesos", "zk://a:port/mesos", "zk://a,/mesos", "b:1,zk://a/mesos"]
        {
            assert_eq!(refusal(text), Error::ZooKeeper, "{text}");
        }
    }

    #[test]
    fn a_password_is_never_shown() {
        let masters: Masters = "zk://user:secret@a,[::1]:2/mesos/".parse().unwrap();
        assert_eq!(masters.to_string(), "zk://a:2181,[::1]:2/mesos");
        assert!(!format!("{masters:?}").contains("secret"));
        assert_eq!(refusal("http://user:secret@a:5050"), Error::Credentials);
    }

    #[test]
    fn a_malformed_address_is_refused() {
        for text in ["", "a:1,", "a:port", "a:99999", "ftp://a", "a/b", "http://a?x", "http:///a"] {
            assert!(matches!(refusal(text), Error::Malformed { .. }), "{text}");
        }
    }

    #[test]
    fn a_redirect_keeps_the_scheme_and_never_drops_tls() {
        let from: Endpoint = "https://a:1".parse().unwrap();
        for location in ["//b:2/api/v1", "b:2", "//b:2", "https://b:2/api/v1"] {
            assert_eq!(from.redirected(location, "/api/v1").unwrap().to_string(), "https://b:2");
        }
        assert!(from.redirected("http://b:2/api/v1", "/api/v1").is_err());
        assert!(from.redirected("/elsewhere", "/api/v1").is_err());
    }
}
