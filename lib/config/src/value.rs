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

    fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(variant, _)| *variant == self).map_or("", |(_, name)| name)
    }

    /// For a variant whose name does not explain it.
    fn help(self) -> &'static str {
        ""
    }
}

impl<T: Choice> Value for T {
    fn parse(text: &str) -> Result<Self, InvalidValue> {
        let found = T::NAMES.iter().find(|(_, name)| *name == text);
        found.map(|(variant, _)| *variant).ok_or_else(|| InvalidValue::UnknownName {
            name: text.to_owned(),
            kind: T::KIND,
            known: T::NAMES.iter().map(|(_, name)| *name).collect(),
        })
    }

    fn format(&self) -> String {
        self.name().to_owned()
    }

    fn choices() -> Vec<(&'static str, &'static str)> {
        T::NAMES.iter().map(|(variant, name)| (*name, variant.help())).collect()
    }
}

macro_rules! value_by_from_str_and_display {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, InvalidValue> {
                Ok(text.parse()?)
            }

            fn format(&self) -> String {
                self.to_string()
            }
        }
    )*};
}

value_by_from_str_and_display!(u8, u16, u32, u64, usize, i32, i64, Bytes, Millicpus, IpAddr, IpNet);

impl Choice for bool {
    const KIND: &str = "boolean";
    const NAMES: &[(Self, &str)] = &[(true, "true"), (false, "false")];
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
    fn parse(text: &str) -> Result<Self, InvalidValue> {
        if text.is_empty() { Err(InvalidValue::EmptyPath) } else { Ok(text.into()) }
    }

    fn format(&self) -> String {
        self.display().to_string()
    }
}

impl Value for Duration {
    fn parse(text: &str) -> Result<Self, InvalidValue> {
        Ok(duration::parse(text)?)
    }

    fn format(&self) -> String {
        duration::format(*self)
    }
}

/// The items of a comma-separated list, trimmed, with empty ones left out.
pub(crate) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
