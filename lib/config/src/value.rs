//! The text form of each type that a setting can have.

use std::net::{AddrParseError, IpAddr};
use std::num::ParseIntError;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use mesolet_daemon::duration;
use mesolet_pod::{Bytes, InvalidQuantity, Millicpus};

#[derive(Debug, thiserror::Error)]
pub enum InvalidValue {
    #[error("{0:?} is not a port; list single ports, with commas between")]
    Port(String),
    #[error(transparent)]
    Number(#[from] ParseIntError),
    #[error(transparent)]
    Duration(#[from] duration::ParseError),
    #[error(transparent)]
    Quantity(#[from] InvalidQuantity),
    #[error(transparent)]
    Address(#[from] AddrParseError),
    #[error(transparent)]
    Cidr(#[from] ipnet::AddrParseError),
    #[error("{value} is not in {min}..={max}")]
    OutOfRange { value: i64, min: i64, max: i64 },
    #[error("a path cannot be empty")]
    EmptyPath,
    #[error("the kernel takes 1ms to 1s")]
    QuotaPeriod,
    #[error("{0:?} is not from 0% to 100%")]
    Percentage(String),
    #[error("{item:?} is not SIGNAL{separator}VALUE")]
    NotAPair { item: String, separator: char },
    #[error("{name:?} is not a {kind}; the {kind}s are {}", known.join(", "))]
    UnknownName { name: String, kind: &'static str, known: Vec<&'static str> },
}

/// One value of a flag. `parse` reads back whatever `format` writes.
pub trait Value: Sized {
    /// What `--help` calls the value, unless its flag has a `value_name`.
    const NAME: &str = "VALUE";

    fn parse(text: &str) -> Result<Self, InvalidValue>;

    fn format(&self) -> String;

    /// Every name that the value can have, with its help. Empty unless the type is a [`Choice`].
    fn choices() -> Vec<(&'static str, &'static str)> {
        Vec::new()
    }
}

/// An enum that is written as one of a few names.
pub trait Choice: Copy + PartialEq + 'static {
    /// What an error calls the type, as in "cgroup driver".
    const KIND: &str;
    /// Each variant with its name.
    const NAMES: &[(Self, &str)];
    const VALUE_NAME: &str = "NAME";

    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(variant, _)| *variant == self).map_or("", |(_, name)| name)
    }

    /// For a variant whose name does not explain it.
    fn help(self) -> &'static str {
        ""
    }
}

impl<T: Choice> Value for T {
    const NAME: &str = T::VALUE_NAME;

    fn parse(text: &str) -> Result<Self, InvalidValue> {
        let known = || T::NAMES.iter().map(|(_, name)| *name).collect();
        let found = T::NAMES.iter().find(|(_, name)| *name == text).map(|(variant, _)| *variant);
        found.ok_or_else(|| InvalidValue::UnknownName { name: text.to_owned(), kind: T::KIND, known: known() })
    }

    fn format(&self) -> String {
        self.name().to_owned()
    }

    fn choices() -> Vec<(&'static str, &'static str)> {
        T::NAMES.iter().map(|(variant, name)| (*name, variant.help())).collect()
    }
}

/// Implements [`Value`] for each `TYPE as NAME`, given its parse function and its format function.
macro_rules! impl_value {
    ($($type:ty as $name:literal),+; $parse:expr, $format:expr) => {$(
        impl Value for $type {
            const NAME: &str = $name;

            fn parse(text: &str) -> Result<Self, InvalidValue> {
                Ok($parse(text)?)
            }

            fn format(&self) -> String {
                $format(self)
            }
        }
    )+};
}

impl_value!(u8 as "N", u16 as "N", u32 as "N", u64 as "N", usize as "N"; str::parse, Self::to_string);
impl_value!(i32 as "N", i64 as "N"; str::parse, Self::to_string);
impl_value!(Bytes as "BYTES", Millicpus as "CPUS", IpAddr as "IP", IpNet as "CIDR"; str::parse, Self::to_string);
impl_value!(Duration as "DURATION"; duration::parse, |value: &Self| duration::format(*value));

impl Choice for bool {
    const KIND: &str = "boolean";
    const NAMES: &[(Self, &str)] = &[(true, "true"), (false, "false")];
    const VALUE_NAME: &str = "BOOL";
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, InvalidValue> {
        Ok(text.to_owned())
    }

    fn format(&self) -> String {
        self.clone()
    }
}

impl Value for PathBuf {
    const NAME: &str = "DIR";

    fn parse(text: &str) -> Result<Self, InvalidValue> {
        if text.is_empty() { Err(InvalidValue::EmptyPath) } else { Ok(text.into()) }
    }

    fn format(&self) -> String {
        self.display().to_string()
    }
}

/// The items of a comma-separated list, trimmed, with empty ones left out.
pub(crate) fn split_list(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
