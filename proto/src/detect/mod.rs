//! The addresses of masters and agents, and which master to try next. `zookeeper` looks up the leader.

mod zookeeper;

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use url::Url;

use self::zookeeper::{Ensemble, LookupError};
use crate::v1::{self, MasterInfo};

const DEFAULT_MASTER_PORT: u16 = 5050;
const DNS_TIMEOUT: Duration = Duration::from_secs(5);
/// The most that are read from ZooKeeper.
const MAX_MASTERS: usize = 64;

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
    /// The IP address is preferred, since the host name need not resolve elsewhere; but certificates are for names.
    pub fn new(scheme: &str, v1::Address { hostname, ip, port }: &v1::Address) -> Result<Self, Error> {
        let (first, second) = if scheme == "https" { (hostname, ip) } else { (ip, hostname) };
        match first.as_ref().or(second.as_ref()).map_or("", String::as_str) {
            host if host.contains(':') => format!("{scheme}://[{host}]:{port}").parse(),
            host => format!("{scheme}://{host}:{port}").parse(),
        }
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

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.as_str().trim_end_matches('/'))
    }
}

/// One master, a comma-separated list, or `zk://host1:2181,host2:2181/mesos`. Clones share what they learn of the
/// leader.
#[derive(Clone, Debug)]
pub struct Masters {
    discovery: Arc<Discovery>,
    cache: Arc<Mutex<LeaderCache>>,
}

#[derive(Debug)]
enum Discovery {
    Listed(Vec<Endpoint>),
    ZooKeeper(Ensemble),
}

#[derive(Clone, Debug, Default)]
struct LeaderCache {
    /// The listed master to try while no leader is known.
    index: usize,
    /// Named by a redirect or by ZooKeeper.
    leader: Option<Endpoint>,
}

/// Where the masters and their ZooKeeper servers listen.
#[derive(Debug, PartialEq, Eq)]
pub struct MasterAddresses {
    pub addresses: BTreeSet<SocketAddr>,
    /// False if a name did not resolve, or ZooKeeper did not answer.
    pub is_complete: bool,
}

async fn resolve(names: Vec<String>) -> MasterAddresses {
    let look_up = |name| tokio::time::timeout(DNS_TIMEOUT, tokio::net::lookup_host(name));
    let mut found = MasterAddresses { addresses: BTreeSet::new(), is_complete: true };
    for resolved in join_all(names.into_iter().map(look_up)).await {
        match resolved {
            Ok(Ok(addresses)) => found.addresses.extend(addresses),
            _ => found.is_complete = false,
        }
    }
    found
}

/// The addresses of the servers in a master's `--zk`, which are not contacted. None if the flag names a file.
pub async fn zookeeper_addresses(flag: &str) -> BTreeSet<SocketAddr> {
    let ensemble = flag.trim().strip_prefix("zk://").and_then(|rest| rest.parse::<Ensemble>().ok());
    resolve(ensemble.map_or_else(Vec::new, |it| it.servers().to_vec())).await.addresses
}

impl Masters {
    /// Every address of every name, and every master that is registered in ZooKeeper.
    pub async fn addresses(&self) -> MasterAddresses {
        let (names, registered) = match &*self.discovery {
            Discovery::Listed(listed) => {
                let name = |Endpoint(url): &Endpoint| Some(format!("{}:{}", url.host()?, url.port_or_known_default()?));
                (listed.iter().filter_map(name).collect(), Some(Vec::new()))
            }
            Discovery::ZooKeeper(ensemble) => (ensemble.servers().to_vec(), ensemble.masters(MAX_MASTERS).await.ok()),
        };
        let mut found = resolve(names).await;
        found.addresses.extend(registered.iter().flatten().filter_map(MasterInfo::socket_address));
        found.is_complete &= registered.is_some();
        found
    }

    /// The last known leader, or else the next master to ask. `tls` is needed because ZooKeeper does not give a scheme.
    pub(crate) async fn locate(&self, tls: bool) -> Result<Endpoint, LookupError> {
        let LeaderCache { index, leader } = self.cache().clone();
        match (leader, &*self.discovery) {
            (Some(leader), _) => Ok(leader),
            (None, Discovery::Listed(listed)) => Ok(listed[index].clone()),
            (None, Discovery::ZooKeeper(ensemble)) => {
                let leader = endpoint(ensemble.leader().await?, tls)?;
                self.set_leader(leader.clone());
                Ok(leader)
            }
        }
    }

    /// The client ports of the ZooKeeper servers, if the leader is found through them.
    pub fn zookeeper_ports(&self) -> Vec<u16> {
        if let Discovery::ZooKeeper(ensemble) = &*self.discovery { ensemble.ports() } else { Vec::new() }
    }

    /// How many attempts it can take to reach the leader.
    pub(crate) fn max_attempts(&self) -> usize {
        match &*self.discovery {
            Discovery::Listed(listed) => listed.len(),
            // The last known leader, then a new lookup.
            Discovery::ZooKeeper(_) => 1 + usize::from(self.cache().leader.is_some()),
        }
    }

    pub(crate) fn is_https(&self) -> bool {
        matches!(&*self.discovery, Discovery::Listed(listed) if listed.first().is_some_and(|first| first.0.scheme() == "https"))
    }

    pub(crate) fn set_leader(&self, leader: Endpoint) {
        self.cache().leader = Some(leader);
    }

    /// Moves on from a master that failed, unless a clone has already done so.
    pub(crate) fn mark_failed(&self, failed: &Endpoint) {
        let listed = if let Discovery::Listed(listed) = &*self.discovery { listed.as_slice() } else { &[] };
        let mut cache = self.cache();
        if cache.leader.as_ref().or(listed.get(cache.index)) == Some(failed) {
            *cache = LeaderCache { index: (cache.index + 1) % listed.len().max(1), leader: None };
        }
    }

    fn cache(&self) -> MutexGuard<'_, LeaderCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new(discovery: Discovery) -> Self {
        Self { discovery: Arc::new(discovery), cache: Arc::default() }
    }
}

impl MasterInfo {
    pub fn socket_address(&self) -> Option<SocketAddr> {
        // The older field is in network order.
        let ip = self.address.as_ref().and_then(|address| address.ip.as_ref()?.parse().ok());
        let port = self.address.as_ref().map_or(self.port.cast_signed(), |address| address.port);
        Some(SocketAddr::new(ip.unwrap_or(IpAddr::from(self.ip.to_le_bytes())), port.try_into().ok()?))
    }
}

fn endpoint(master: MasterInfo, tls: bool) -> Result<Endpoint, Error> {
    // The older field is in network order.
    let ip = Some(IpAddr::from(master.ip.to_le_bytes()).to_string());
    let older = v1::Address { hostname: master.hostname, ip, port: master.port.cast_signed() };
    Endpoint::new(if tls { "https" } else { "http" }, &master.address.unwrap_or(older))
}

impl FromStr for Masters {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self::new(match text.trim().strip_prefix("zk://") {
            Some(rest) => Discovery::ZooKeeper(rest.parse()?),
            None => Discovery::Listed(text.split(',').map(|address| address.trim().parse()).collect::<Result<_, _>>()?),
        }))
    }
}

impl From<Endpoint> for Masters {
    fn from(only: Endpoint) -> Self {
        Self::new(Discovery::Listed(vec![only]))
    }
}

impl From<SocketAddr> for Masters {
    fn from(only: SocketAddr) -> Self {
        Endpoint::from(only).into()
    }
}

impl fmt::Display for Masters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.discovery {
            Discovery::Listed(listed) => f.pad(&Vec::from_iter(listed.iter().map(Endpoint::to_string)).join(",")),
            Discovery::ZooKeeper(ensemble) => ensemble.fmt(f),
        }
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
