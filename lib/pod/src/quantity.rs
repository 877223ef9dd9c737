//! Kubernetes quantities (`250m`, `1.5Gi`, `1e3`), held exactly, and whole amounts that carry their unit.

use std::cmp::Ordering;
use std::fmt;
use std::iter::Sum;
use std::ops::Add;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
use serde::{Deserialize, Serialize};

use crate::problem::quoted;

const NANOS: i128 = 1_000_000_000;
/// Kubernetes caps a magnitude at what fits 63 bits.
const MAX_NANOS: i128 = i64::MAX as i128 * NANOS;
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// Compares by value, and prints in Kubernetes's canonical form for the notation that it was written in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quantity {
    nanos: i128,
    notation: Notation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidQuantity {
    #[error("{} is not a quantity; {}", quoted(text), advice(text))]
    Malformed { text: String },
    #[error("{} is negative", quoted(text))]
    Negative { text: String },
}

impl Quantity {
    pub fn from_milli(milli: u64) -> Self {
        Self { nanos: i128::from(milli) * 1_000_000, notation: Notation::Decimal }
    }

    /// Prints with a binary suffix where one fits exactly.
    pub fn from_bytes(bytes: u64) -> Self {
        Self { nanos: (i128::from(bytes) * NANOS).min(MAX_NANOS), notation: Notation::Binary }
    }

    /// Thousandths, rounded up. A negative quantity gives 0.
    pub fn milli(self) -> u64 {
        self.in_units_of(1_000_000)
    }

    /// Whole units, rounded up. A negative quantity gives 0.
    pub fn whole(self) -> u64 {
        self.in_units_of(NANOS.unsigned_abs())
    }

    pub fn is_zero(self) -> bool {
        self.nanos == 0
    }

    /// Rounds away from zero, as the API server does when it stores a resource list.
    pub(crate) fn rounded_to_milli(self) -> Self {
        let rest = self.nanos % 1_000_000;
        Self { nanos: self.nanos - rest + rest.signum() * 1_000_000, ..self }
    }

    pub fn is_multiple_of(self, unit: Self) -> bool {
        self.nanos.checked_rem(unit.nanos) == Some(0)
    }

    pub(crate) fn parse_non_negative(text: &str) -> Result<Self, InvalidQuantity> {
        let quantity: Self = text.parse()?;
        if quantity.nanos < 0 { Err(InvalidQuantity::Negative { text: text.to_owned() }) } else { Ok(quantity) }
    }

    fn in_units_of(self, nanos: u128) -> u64 {
        u64::try_from(self.nanos.max(0).unsigned_abs().div_ceil(nanos)).unwrap_or(u64::MAX)
    }
}

impl FromStr for Quantity {
    type Err = InvalidQuantity;

    fn from_str(text: &str) -> Result<Self, InvalidQuantity> {
        parse(text.trim()).ok_or_else(|| InvalidQuantity::Malformed { text: text.to_owned() })
    }
}

fn parse(text: &str) -> Option<Quantity> {
    if text.is_empty() {
        return None;
    }
    let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
    let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
    let (notation, power_of_ten, power_of_1024) = if let Some(step) = DECIMAL.iter().position(|known| *known == suffix)
    {
        (Notation::Decimal, step as i64 * 3 - 9, 0)
    } else if let Some(step) = BINARY.iter().position(|known| *known == suffix) {
        (Notation::Binary, 0, step)
    } else {
        (Notation::Exponent, i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?), 0)
    };

    // Least significant first. The text may be longer than any machine integer.
    let mut digits: Vec<u8> = whole.bytes().chain(fraction.bytes()).rev().map(|digit| digit - b'0').collect();
    for _ in 0..power_of_1024 {
        multiply(&mut digits, 1024);
    }
    let shift = power_of_ten + 9 - fraction.len() as i64;
    let cut = usize::try_from(-shift).unwrap_or(0).min(digits.len());
    let (dropped, kept) = digits.split_at(cut);
    let nanos = kept
        .iter()
        .rev()
        .fold(0_i128, |sum, digit| sum.saturating_mul(10).saturating_add(i128::from(*digit)))
        .saturating_mul(10_i128.pow(shift.clamp(0, 38) as u32))
        .saturating_add(i128::from(dropped.iter().any(|digit| *digit != 0)))
        .min(MAX_NANOS);
    Some(Quantity { nanos: if text.starts_with('-') { -nanos } else { nanos }, notation })
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()))
}

fn multiply(digits: &mut Vec<u8>, factor: u32) {
    let mut carry = 0;
    for digit in digits.iter_mut() {
        carry += u32::from(*digit) * factor;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
}

fn advice(text: &str) -> String {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim();
    let suffixes: &[&str] = match unit.to_ascii_lowercase().as_str() {
        _ if number.parse::<f64>().is_err() => &[],
        "m" if unit == "m" => &["m"],
        "millicores" | "millicore" | "mcpu" => &["m"],
        "b" | "bytes" | "cpu" | "cpus" | "core" | "cores" | "vcpu" => &[""],
        "k" | "kb" => &["k", "Ki"],
        "m" | "mb" => &["M", "Mi"],
        "g" | "gb" => &["G", "Gi"],
        "t" | "tb" => &["T", "Ti"],
        "ki" | "kib" => &["Ki"],
        "mi" | "mib" => &["Mi"],
        "gi" | "gib" => &["Gi"],
        "ti" | "tib" => &["Ti"],
        _ => &[],
    };
    if suffixes.is_empty() {
        return r#"write a number with an optional suffix, such as "250m", "1.5" or "64Mi""#.to_owned();
    }
    let guesses: Vec<_> = suffixes.iter().map(|suffix| format!("\"{number}{suffix}\"")).collect();
    format!("did you mean {}?", guesses.join(" or "))
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return f.write_str("0");
        }
        let factor_out = |mut value: i128, base: i128, steps: usize| {
            let mut step = 0;
            while step + 1 < steps && value % base == 0 {
                (value, step) = (value / base, step + 1);
            }
            (value, step)
        };
        if self.notation == Notation::Binary && self.nanos % NANOS == 0 && self.nanos.abs() >= 1024 * NANOS {
            let (value, step) = factor_out(self.nanos / NANOS, 1024, BINARY.len());
            return write!(f, "{value}{}", BINARY[step]);
        }
        let (value, step) = factor_out(self.nanos, 1000, DECIMAL.len());
        match step as i32 * 3 - 9 {
            exponent if self.notation == Notation::Exponent && exponent != 0 => write!(f, "{value}e{exponent}"),
            _ => write!(f, "{value}{}", DECIMAL[step]),
        }
    }
}

impl TryFrom<&ApiQuantity> for Quantity {
    type Error = InvalidQuantity;

    fn try_from(quantity: &ApiQuantity) -> Result<Self, InvalidQuantity> {
        quantity.0.parse()
    }
}

impl From<Quantity> for ApiQuantity {
    fn from(quantity: Quantity) -> Self {
        Self(quantity.to_string())
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let notation = if self.is_zero() { other.notation } else { self.notation };
        Self { nanos: (self.nanos + other.nanos).clamp(-MAX_NANOS, MAX_NANOS), notation }
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(quantities: I) -> Self {
        quantities.fold(Self::default(), Add::add)
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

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
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn quantity(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn prints_the_canonical_form() {
        for (text, canonical) in [
            ("1.5", "1500m"),
            ("1.5Gi", "1536Mi"),
            ("1000", "1k"),
            ("0.5Ki", "512"),
            ("1.1Ki", "1126400m"),
            ("1e4", "10e3"),
            ("1E", "1E"),
            ("-.5", "-500m"),
            ("0Gi", "0"),
            ("1e-30", "1e-9"),
            ("100Ei", "9223372036854775807"),
            ("1e2147483647", "9223372036854775807"),
        ] {
            assert_eq!(quantity(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn units_are_rounded_up() {
        assert_eq!(quantity("0.0001").milli(), 1);
        assert_eq!(quantity("1001m").whole(), 2);
        assert_eq!(quantity("0.1Gi").whole(), 107_374_183);
        assert_eq!(quantity("-1").whole(), 0);
    }

    #[test]
    fn a_wrong_suffix_gets_the_likely_right_ones() {
        let error = |text: &str| text.parse::<Quantity>().unwrap_err().to_string();
        assert_eq!(error("1gb"), r#""1gb" is not a quantity; did you mean "1G" or "1Gi"?"#);
        assert_eq!(error("64 MiB"), r#""64 MiB" is not a quantity; did you mean "64Mi"?"#);
        assert!(error("1,5").contains("write a number"));
        assert!(error("").contains("write a number"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_canonical_form_keeps_the_value(text in "-?[0-9]{1,25}(\\.[0-9]{0,45})?(n|m|k|G|E|Ki|Ei|e-?[0-9]{1,2})?") {
            prop_assert_eq!(quantity(&quantity(&text).to_string()), quantity(&text));
        }
    }

    #[test]
    fn amounts_read_and_print_as_quantities() {
        assert_eq!("1.5".parse(), Ok(Millicpus(1500)));
        assert_eq!("64Mi".parse(), Ok(Bytes(64 << 20)));
        assert_eq!((Millicpus(100).to_string(), Bytes(64 << 20).to_string()), ("100m".into(), "64Mi".into()));
        assert!("-1".parse::<Bytes>().is_err());
    }
}
