//! What a source says.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use mesolet_pod::{Bundle, PodUid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Mesos,
    File,
    Url,
    Etcd,
    Push,
    ApiServer,
}

impl Source {
    pub const ALL: [Self; 6] = [Self::Mesos, Self::File, Self::Url, Self::Etcd, Self::Push, Self::ApiServer];

    /// The upstream kubelet's names, where it has the source.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mesos => "mesos",
            Self::File => "file",
            Self::Url => "http",
            Self::Etcd => "etcd",
            Self::Push => "push",
            Self::ApiServer => "api",
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a pod source; the sources are {names}", names = Source::ALL.map(Source::name).join(", "))]
pub struct UnknownSource(String);

impl FromStr for Source {
    type Err = UnknownSource;

    fn from_str(name: &str) -> Result<Self, UnknownSource> {
        Self::ALL.into_iter().find(|source| source.name() == name).ok_or_else(|| UnknownSource(name.to_owned()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// All of the source's pods: those not listed are removed. The first one opens the source's gate.
    Snapshot(Vec<Bundle>),
    /// From [`Source::ApiServer`], a pod with no node is one whose bind is expected: only its sandbox may be begun.
    Upsert(Bundle),
    /// Said again of a pod that is stopping, it can only bring the deadline nearer.
    Remove(PodUid, Removal),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Removal {
    /// Replaces the pod's own grace period.
    pub grace: Option<Duration>,
    /// For the log.
    pub reason: String,
}

impl Removal {
    /// Of a pod that its API server no longer has. The grace is short: its name, address and ports may already be
    /// another's.
    pub fn vanished() -> Self {
        Self { grace: Some(Duration::from_secs(2)), reason: "it was deleted from the API server".to_owned() }
    }
}
