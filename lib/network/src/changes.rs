//! A record of the changes made to the machine. It is written before each change, so that another process can undo
//! them after a crash.

use std::path::{Path, PathBuf};
use std::{fs, io, thread};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::load_balancer;
use crate::nft;
use crate::peering;
use crate::proxy_rules::{self, ProxyStart};

const VERSION: u32 = 1;
const FILE: &str = "changes.json";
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

/// Removes the routes and rules that [`crate::run`] made with this directory, kube-proxy's among them. It is for a
/// node's final shutdown, once `run` has stopped. It blocks, and logs failures.
pub fn clean_up(state_dir: &Path) {
    block_on(state_dir, undo(state_dir));
}

/// Like [`clean_up`], for a node whose pods may still run. Only the forwarding of Services' ports goes, since those are
/// free for other programs now.
pub fn remove_forwarding(state_dir: &Path) {
    block_on(state_dir, async {
        let Some(changes) = Changes::read(state_dir) else { return };
        let mut outcome = Ok(());
        if let Some(tag) = changes.tables {
            outcome =
                nft::Tables::new(tag, &[load_balancer::PURPOSE]).apply(Vec::new()).await.map_err(io::Error::other);
        }
        if let Some(program) = &changes.proxy {
            outcome = outcome.and(proxy_rules::remove(program, changes.proxy_start).await);
        }
        if let Err(error) = outcome {
            warn!("some of the rules for Services are left: {error}");
        }
    });
}

fn block_on(state_dir: &Path, removal: impl Future<Output = ()> + Send) {
    if !state_dir.join(FILE).exists() {
        return;
    }
    // On a thread of its own, since the caller may be inside a tokio runtime.
    let run = || tokio::runtime::Builder::new_current_thread().enable_all().build().map(|it| it.block_on(removal));
    match thread::scope(|scope| scope.spawn(run).join()) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => warn!("cannot remove the node's routes and rules: {error}"),
        Err(panic) => std::panic::resume_unwind(panic),
    }
}

/// The record stays if some of it could not be undone, for the next executor.
pub(crate) async fn undo(state_dir: &Path) {
    let Some(changes) = Changes::read(state_dir) else { return };
    let mut outcome = Ok(());
    if let Some((tag, pods)) = changes.peering {
        outcome = outcome.and(peering::remove(tag, pods).await);
    }
    if let Some(tag) = changes.tables {
        outcome = outcome.and(nft::remove_all(tag).await.map_err(io::Error::other));
    }
    if let Some(program) = &changes.proxy {
        outcome = outcome.and(proxy_rules::remove(program, changes.proxy_start).await);
    }
    match outcome {
        Ok(()) => _ = fs::remove_file(state_dir.join(FILE)),
        Err(error) => warn!("some of the node's rules are left: {error}"),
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
