//! The places that a kubelet's pods come from.

use std::fmt;

use crate::value::{Choice, InvalidValue, Value, split_list};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// The tasks of the executor that the kubelet runs in.
    Mesos,
    File,
    Url,
    Etcd,
    Push,
    ApiServer,
}

impl Source {
    pub const ALL: [Self; 6] = [Self::Mesos, Self::File, Self::Url, Self::Etcd, Self::Push, Self::ApiServer];

    pub fn name(self) -> &'static str {
        Choice::name(self)
    }
}

/// The upstream kubelet's names, where it has the source.
impl Choice for Source {
    const KIND: &str = "pod source";
    const NAMES: &[(Self, &str)] = &[
        (Self::Mesos, "mesos"),
        (Self::File, "file"),
        (Self::Url, "http"),
        (Self::Etcd, "etcd"),
        (Self::Push, "push"),
        (Self::ApiServer, "api"),
    ];
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A comma-separated list, in which `*` stands for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sources(pub Vec<Source>);

impl Value for Sources {
    const NAME: &str = "SOURCE,...";

    fn parse(list: &str) -> Result<Self, InvalidValue> {
        if split_list(list).any(|name| name == "*") {
            return Ok(Self(Source::ALL.to_vec()));
        }
        split_list(list).map(Source::parse).collect::<Result<_, _>>().map(Self)
    }

    fn format(&self) -> String {
        Vec::from_iter(self.0.iter().map(|source| source.name())).join(",")
    }
}
