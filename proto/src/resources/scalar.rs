//! Fixed-point amounts, for resources of type `SCALAR`.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Sub};

/// An amount in thousandths, which is how Mesos counts. Never negative: arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scalar(u64);

impl Scalar {
    pub const ZERO: Self = Self(0);

    pub const fn from_milli(thousandths: u64) -> Self {
        Self(thousandths)
    }

    pub const fn from_whole(units: u64) -> Self {
        Self(units.saturating_mul(1000))
    }

    /// Rounds to the nearest thousandth, as Mesos does.
    pub fn from_f64(value: f64) -> Self {
        Self((value * 1000.0).round() as u64)
    }

    pub const fn milli(self) -> u64 {
        self.0
    }

    /// Rounded down.
    pub const fn whole(self) -> u64 {
        self.0 / 1000
    }

    pub fn to_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl Add for Scalar {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Scalar {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Scalar {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Scalar {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(format!("{}.{:03}", self.0 / 1000, self.0 % 1000).trim_end_matches('0').trim_end_matches('.'))
    }
}
