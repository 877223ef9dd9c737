//! A record of the changes made to the machine. It is written before each change, so that another process can undo
//! them after a crash.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::proxy_rules::ProxyStart;

const VERSION: u32 = 1;
pub(crate) const FILE: &str = "changes.json";
const MAX_RANGES: usize = 8;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Changes {
    version: u32,
    /// The kube-proxy program that was started.
    pub(crate) proxy: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) proxy_start: Option<ProxyStart>,
    /// The owner tag of the nftables tables.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tables: Option<u16>,
    /// The owner tag of the routes and rules, and this node's pod CIDR.
    pub(crate) peering: Option<(u16, IpNet)>,
    /// The ranges that the bridge has had, the latest last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ranges: Vec<IpNet>,
}

impl Changes {
    /// The file is not synced: a power cut may corrupt it, but a power cut also undoes all that it describes.
    pub(crate) fn read(state_dir: &Path) -> Option<Self> {
        let changes: Self = serde_json::from_slice(&fs::read(state_dir.join(FILE)).ok()?).ok()?;
        (changes.version == VERSION).then_some(changes)
    }

    /// The bridge's latest range.
    pub(crate) fn pod_cidr(&self) -> Option<IpNet> {
        self.ranges.last().copied().or(self.peering.map(|(_, pods)| pods))
    }

    /// Records the bridge's range, and returns its earlier ones, in which pods may still have addresses.
    pub(crate) fn set_pod_cidr(&mut self, range: IpNet) -> Vec<IpNet> {
        let mut former = std::mem::take(&mut self.ranges);
        if former.is_empty() {
            former.extend(self.peering.map(|(_, pods)| pods));
        }
        former.retain(|old| !old.contains(&range) && !range.contains(old));
        former.drain(..former.len().saturating_sub(MAX_RANGES));
        self.ranges = [&former[..], &[range]].concat();
        former
    }

    pub(crate) fn update(state_dir: &Path, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        let old = Self::read(state_dir).unwrap_or_default();
        let mut changes = Self { version: VERSION, ..old.clone() };
        change(&mut changes);
        if changes == old {
            return Ok(());
        }
        fs::create_dir_all(state_dir)?;
        mesolet_daemon::atomic_file::write_unsynced(&state_dir.join(FILE), &serde_json::to_vec(&changes)?, 0o600)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_ranges_are_remembered_also_from_a_record_that_lists_none() {
        let [a, b, c] = ["10.1.0.0/24", "10.2.0.0/24", "10.3.0.0/24"].map(|text| text.parse::<IpNet>().unwrap());
        let mut changes: Changes =
            serde_json::from_str(r#"{"version":1,"proxy":null,"peering":[7,"10.1.0.0/24"]}"#).unwrap();
        assert_eq!([b, b, c, a].map(|range| changes.set_pod_cidr(range)), [vec![a], vec![a], vec![a, b], vec![b, c]]);
    }

    #[test]
    fn the_file_of_the_last_release_is_read_without_loss() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../../integration/fixtures/df55a1e/node/network/changes.json"),
        );
        fs::write(dir.path().join(FILE), stored).unwrap();
        assert_eq!(serde_json::to_string(&Changes::read(dir.path()).unwrap()).unwrap(), stored);
    }
}
