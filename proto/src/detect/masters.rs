//! The set of masters, and which of them to try next.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::zookeeper::{Ensemble, LookupError};
use super::{Endpoint, Error};
use crate::v1::{self, MasterInfo};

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

impl Masters {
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

fn endpoint(master: MasterInfo, tls: bool) -> Result<Endpoint, Error> {
    // The older field is in network order.
    let ip = Some(IpAddr::from(master.ip.to_le_bytes()).to_string());
    let address =
        master.address.unwrap_or(v1::Address { hostname: master.hostname, ip, port: master.port.cast_signed() });
    Endpoint::try_from(&v1::Url {
        scheme: if tls { "https" } else { "http" }.to_owned(),
        address,
        ..v1::Url::default()
    })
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
