//! The names and amounts of Mesos's scalar resources, as reasons quote them.

use std::fmt;
use std::ops::Add;

pub const CPUS: &str = "cpus";
/// In MiB.
pub const MEM: &str = "mem";
/// In MiB.
pub const DISK: &str = "disk";

/// An amount of a resource, in thousandths of its unit. It repeats `mesolet_proto`'s `Scalar`, because this crate must
/// not depend on the Mesos API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceAmount(u64);

impl ResourceAmount {
    pub const ZERO: Self = Self(0);

    pub const fn from_milli(thousandths: u64) -> Self {
        Self(thousandths)
    }

    pub const fn from_whole(units: u64) -> Self {
        Self(units.saturating_mul(1000))
    }

    pub const fn milli(self) -> u64 {
        self.0
    }

    /// Rounded down.
    pub const fn whole(self) -> u64 {
        self.0 / 1000
    }
}

impl Add for ResourceAmount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl fmt::Display for ResourceAmount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(format!("{}.{:03}", self.0 / 1000, self.0 % 1000).trim_end_matches('0').trim_end_matches('.'))
    }
}
