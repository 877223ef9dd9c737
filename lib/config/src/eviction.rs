//! Eviction signals, and the lists that give a threshold, an amount or a grace period for each.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_pod::Bytes;

use crate::value::{Choice, InvalidValue, Value, split_list};

/// In the order in which the kubelet acts on them: memory is the most urgent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    /// The memory that is left below the limit of the cgroup of all pods.
    PodsMemory,
    NodeFs,
    ImageFs,
    NodeInodes,
    ImageInodes,
    Pids,
}

impl Choice for Signal {
    const KIND: &str = "signal";
    const NAMES: &[(Self, &str)] = &[
        (Self::Memory, "memory.available"),
        (Self::PodsMemory, "allocatableMemory.available"),
        (Self::NodeFs, "nodefs.available"),
        (Self::NodeInodes, "nodefs.inodesFree"),
        (Self::ImageFs, "imagefs.available"),
        (Self::ImageInodes, "imagefs.inodesFree"),
        (Self::Pids, "pid.available"),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    /// Of the resource's capacity.
    Percent(f64),
    Quantity(u64),
}

impl Amount {
    pub fn of(self, capacity: u64) -> u64 {
        match self {
            Self::Percent(percent) => (capacity as f64 * percent / 100.0) as u64,
            Self::Quantity(quantity) => quantity,
        }
    }
}

impl Value for Amount {
    fn parse(text: &str) -> Result<Self, InvalidValue> {
        let Some(number) = text.strip_suffix('%') else { return Ok(Self::Quantity(Bytes::parse(text)?.0)) };
        let percent = number.parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        percent.map(Self::Percent).ok_or_else(|| InvalidValue::Percentage(text.to_owned()))
    }

    fn format(&self) -> String {
        match *self {
            Self::Percent(percent) => format!("{percent}%"),
            Self::Quantity(quantity) => Bytes(quantity).format(),
        }
    }
}

/// A list of `SIGNAL`, `SEPARATOR` and a value, as in `memory.available<100Mi,nodefs.available<10%`.
#[derive(Clone, Debug, PartialEq)]
pub struct BySignal<T, const SEPARATOR: char>(pub BTreeMap<Signal, T>);

pub type Thresholds = BySignal<Amount, '<'>;
pub type MinimumReclaim = BySignal<Amount, '='>;
pub type GracePeriods = BySignal<Duration, '='>;

impl<T: Value, const SEPARATOR: char> Value for BySignal<T, SEPARATOR> {
    fn parse(list: &str) -> Result<Self, InvalidValue> {
        let pair = |item: &str| {
            let not_a_pair = || InvalidValue::NotAPair { item: item.to_owned(), separator: SEPARATOR };
            let (signal, value) = item.split_once(SEPARATOR).ok_or_else(not_a_pair)?;
            Ok((Signal::parse(signal.trim())?, T::parse(value.trim())?))
        };
        split_list(list).map(pair).collect::<Result<_, _>>().map(Self)
    }

    fn format(&self) -> String {
        let pairs = self.0.iter().map(|(signal, value)| format!("{}{SEPARATOR}{}", signal.name(), value.format()));
        Vec::from_iter(pairs).join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_in_a_threshold_is_named() {
        for (text, cause) in [
            ("memory<1", "the signals are memory.available"),
            ("memory.available>1", "is not SIGNAL<VALUE"),
            ("memory.available<101%", "from 0% to 100%"),
            ("memory.available<NaN%", "from 0% to 100%"),
            ("memory.available<1gb", "1gb"),
        ] {
            assert!(Thresholds::parse(text).unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
