//! Eviction signals, and the flags that set thresholds on them.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_pod::Bytes;

/// Ordered as they are acted on: memory cannot wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Signal {
    Memory,
    /// What is left below the ceiling of the pod tree.
    PodsMemory,
    NodeFs,
    ImageFs,
    NodeInodes,
    ImageInodes,
    Pids,
}

const NAMES: [(&str, Signal); 7] = [
    ("memory.available", Signal::Memory),
    ("allocatableMemory.available", Signal::PodsMemory),
    ("nodefs.available", Signal::NodeFs),
    ("nodefs.inodesFree", Signal::NodeInodes),
    ("imagefs.available", Signal::ImageFs),
    ("imagefs.inodesFree", Signal::ImageInodes),
    ("pid.available", Signal::Pids),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Condition {
    Memory,
    Disk,
    Pid,
}

impl Condition {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "MemoryPressure",
            Self::Disk => "DiskPressure",
            Self::Pid => "PIDPressure",
        }
    }
}

impl Signal {
    pub(super) fn name(self) -> &'static str {
        NAMES.iter().find(|(_, signal)| *signal == self).map_or("", |(name, _)| name)
    }

    pub(super) fn condition(self) -> Condition {
        match self {
            Self::Memory | Self::PodsMemory => Condition::Memory,
            Self::NodeFs | Self::ImageFs | Self::NodeInodes | Self::ImageInodes => Condition::Disk,
            Self::Pids => Condition::Pid,
        }
    }

    pub(super) fn resource(self) -> &'static str {
        match self {
            Self::Memory | Self::PodsMemory => "memory",
            Self::NodeFs | Self::ImageFs => "ephemeral-storage",
            Self::NodeInodes | Self::ImageInodes => "inodes",
            Self::Pids => "pids",
        }
    }
}

/// The lesser of a share of the capacity and a fixed amount.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Amount {
    percent: Option<f64>,
    fixed: Option<u64>,
}

impl Amount {
    pub(super) fn of(self, capacity: u64) -> u64 {
        let share = self.percent.map(|percent| (capacity as f64 * percent / 100.0) as u64);
        share.into_iter().chain(self.fixed).min().unwrap_or(0)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let Some(number) = text.strip_suffix('%') else {
            return Ok(Self {
                percent: None,
                fixed: Some(text.parse::<Bytes>().map_err(|error| error.to_string())?.0),
            });
        };
        let percent = number.parse().ok().filter(|percent| (0.0..=100.0).contains(percent));
        Ok(Self { percent: Some(percent.ok_or_else(|| format!("{text:?} is not from 0% to 100%"))?), fixed: None })
    }
}

pub(super) type Amounts = BTreeMap<Signal, Amount>;
pub(super) type GracePeriods = BTreeMap<Signal, Duration>;

/// Upstream's, but that a disk with 2 GiB free is never short: the machine is shared, and what fills a large disk to
/// nine tenths is seldom ours to free.
pub(super) fn default_hard() -> Amounts {
    let amount = |percent, fixed| Amount { percent, fixed };
    with_ceiling(Amounts::from([
        (Signal::Memory, amount(None, Some(100 << 20))),
        (Signal::NodeFs, amount(Some(10.0), Some(2 << 30))),
        (Signal::ImageFs, amount(Some(15.0), Some(2 << 30))),
        (Signal::NodeInodes, amount(Some(5.0), None)),
        (Signal::ImageInodes, amount(Some(5.0), None)),
    ]))
}

/// The threshold on the host's memory holds below the ceiling too, but takes no more than a tenth of a small one.
fn with_ceiling(mut thresholds: Amounts) -> Amounts {
    if let Some(&memory) = thresholds.get(&Signal::Memory) {
        let percent = Some(memory.percent.unwrap_or(10.0).min(10.0));
        thresholds.entry(Signal::PodsMemory).or_insert(Amount { percent, ..memory });
    }
    thresholds
}

pub(super) fn hard(text: &str) -> Result<Amounts, String> {
    soft(text).map(with_ceiling)
}

pub(super) fn soft(text: &str) -> Result<Amounts, String> {
    let mut thresholds = list(text, '<', Amount::parse)?;
    // Upstream's way to switch one off.
    thresholds.retain(|_, amount| amount.percent != Some(100.0));
    Ok(thresholds)
}

pub(super) fn minimum_reclaim(text: &str) -> Result<Amounts, String> {
    list(text, '=', Amount::parse)
}

pub(super) fn grace_periods(text: &str) -> Result<GracePeriods, String> {
    list(text, '=', |period| mesolet_daemon::duration::parse(period).map_err(|error| error.to_string()))
}

fn list<T>(text: &str, sign: char, value: impl Fn(&str) -> Result<T, String>) -> Result<BTreeMap<Signal, T>, String> {
    let item = |item: &str| {
        let (name, text) = item.split_once(sign).ok_or_else(|| format!("{item:?} is not SIGNAL{sign}VALUE"))?;
        let known = NAMES.iter().find(|(known, _)| *known == name.trim());
        let unknown =
            || format!("{name:?} is not a signal; the signals are {}", NAMES.map(|(name, _)| name).join(", "));
        Ok((known.ok_or_else(unknown)?.1, value(text.trim())?))
    };
    text.split(',').filter(|item| !item.trim().is_empty()).map(item).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thresholds_are_amounts_or_shares_and_a_mistake_is_named() {
        let parsed = hard("memory.available<1Gi, nodefs.available<7.5%,pid.available<100%").unwrap();
        let of_2000_mebibytes: Vec<_> =
            parsed.iter().map(|(signal, amount)| (*signal, amount.of(2000 << 20) >> 20)).collect();
        assert_eq!(of_2000_mebibytes, [(Signal::Memory, 1024), (Signal::PodsMemory, 200), (Signal::NodeFs, 150)]);
        assert_eq!(hard(""), Ok(Amounts::new()));
        for (text, cause) in [
            ("memory<1", "the signals are memory.available"),
            ("memory.available>1", "is not SIGNAL<VALUE"),
            ("memory.available<101%", "from 0% to 100%"),
            ("memory.available<NaN%", "from 0% to 100%"),
            ("memory.available<1gb", "1gb"),
        ] {
            assert!(hard(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn by_default_a_large_disk_is_short_only_below_two_gibibytes() {
        let node_fs = default_hard()[&Signal::NodeFs];
        assert_eq!((node_fs.of(500 << 30), node_fs.of(10 << 30)), (2 << 30, 1 << 30));
    }
}
