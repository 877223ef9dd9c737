//! Amounts that carry their unit.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{InvalidQuantity, Quantity};

/// Thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Millicpus(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bytes(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mebibytes(pub u64);

impl Quantity {
    pub fn millicpus(self) -> Millicpus {
        Millicpus(self.milli())
    }

    pub fn bytes(self) -> Bytes {
        Bytes(self.whole())
    }
}

impl Bytes {
    pub fn round_up(self) -> Mebibytes {
        Mebibytes(self.0.div_ceil(1 << 20))
    }
}

impl From<Mebibytes> for Bytes {
    fn from(amount: Mebibytes) -> Self {
        Self(amount.0.saturating_mul(1 << 20))
    }
}

/// Reads a quantity of cores: `100m`, `1.5`.
impl FromStr for Millicpus {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        Quantity::parse_non_negative(text).map(Quantity::millicpus)
    }
}

impl fmt::Display for Millicpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Quantity::from_milli(self.0).fmt(f)
    }
}

/// Reads a quantity of bytes: `64Mi`, `1G`.
impl FromStr for Bytes {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        Quantity::parse_non_negative(text).map(Quantity::bytes)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Quantity::from_bytes(self.0).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_and_print_as_quantities() {
        assert_eq!("1.5".parse(), Ok(Millicpus(1500)));
        assert_eq!("64Mi".parse(), Ok(Bytes(64 << 20)));
        assert_eq!((Millicpus(100).to_string(), Bytes(64 << 20).to_string()), ("100m".into(), "64Mi".into()));
        assert!("-1".parse::<Bytes>().is_err());
    }
}
