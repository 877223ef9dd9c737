use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::zookeeper::Ensemble;
use super::{Endpoint, Error};
use crate::v1::{self, MasterInfo};

/// One master, a comma-separated list, or `zk://host1:2181,host2:2181/mesos`. Clones share what they learn of the
/// leader.
#[derive(Clone, Debug)]
pub struct Masters {
    source: Arc<Source>,
    guess: Arc<Mutex<Guess>>,
}

#[derive(Debug)]
enum Source {
    Listed(Vec<Endpoint>),
    ZooKeeper(Ensemble),
}

#[derive(Debug, Default)]
struct Guess {
    /// In the list.
    index: usize,
    /// Named by a redirect or by ZooKeeper.
    leader: Option<Endpoint>,
}

impl Masters {
    /// The leader as far as is known, or else the next to ask. ZooKeeper does not say whether a master speaks TLS, so
    /// `tls` does.
    pub(crate) async fn locate(&self, tls: bool) -> Result<Endpoint, String> {
        let Guess { index, leader } = {
            let guess = self.guess();
            Guess { index: guess.index, leader: guess.leader.clone() }
        };
        match (leader, &*self.source) {
            (Some(leader), _) => Ok(leader),
            (None, Source::Listed(listed)) => Ok(listed[index].clone()),
            (None, Source::ZooKeeper(ensemble)) => {
                let leader = endpoint(ensemble.leader().await?, tls).map_err(|error| error.to_string())?;
                self.follow(leader.clone());
                Ok(leader)
            }
        }
    }

    /// How many tries reach the leader, if there is one.
    pub(crate) fn count(&self) -> usize {
        match &*self.source {
            Source::Listed(listed) => listed.len(),
            // The one that is remembered, then a fresh answer.
            Source::ZooKeeper(_) => 1 + usize::from(self.guess().leader.is_some()),
        }
    }

    pub(crate) fn follow(&self, leader: Endpoint) {
        self.guess().leader = Some(leader);
    }

    /// Moves on from a master that failed, unless another client has already.
    pub(crate) fn pass_over(&self, failed: &Endpoint) {
        let listed = if let Source::Listed(listed) = &*self.source { listed.as_slice() } else { &[] };
        let mut guess = self.guess();
        if guess.leader.as_ref().or(listed.get(guess.index)) == Some(failed) {
            *guess = Guess { index: (guess.index + 1) % listed.len().max(1), leader: None };
        }
    }

    fn guess(&self) -> MutexGuard<'_, Guess> {
        self.guess.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new(source: Source) -> Self {
        Self { source: Arc::new(source), guess: Arc::default() }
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
            Some(rest) => Source::ZooKeeper(rest.parse()?),
            None => Source::Listed(text.split(',').map(|address| address.trim().parse()).collect::<Result<_, _>>()?),
        }))
    }
}

impl From<Endpoint> for Masters {
    fn from(only: Endpoint) -> Self {
        Self::new(Source::Listed(vec![only]))
    }
}

impl From<SocketAddr> for Masters {
    fn from(only: SocketAddr) -> Self {
        Endpoint::from(only).into()
    }
}

impl fmt::Display for Masters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.source {
            Source::Listed(listed) => f.pad(&Vec::from_iter(listed.iter().map(Endpoint::to_string)).join(",")),
            Source::ZooKeeper(ensemble) => ensemble.fmt(f),
        }
    }
}
