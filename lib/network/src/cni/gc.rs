//! The `GC` call of CNI 1.1, for a runtime that does not make it itself.
//!
//! A plugin releases the address of every container that the call does not list. So it is made only on a network that
//! no other runtime of the machine uses.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::config::{self, NetworkConfig};
use super::error::{Error, Result};
use super::leases::names_in;
use super::plugins::{INTERFACE, Plugins};

const LOCK_RETRY: Duration = Duration::from_millis(20);
/// libcni, which containerd and nerdctl use, keeps a file `NETWORK-CONTAINER-INTERFACE` here for each attachment.
const LIBCNI_RESULTS: &str = "/var/lib/cni/results";
/// Mesos's `network/cni` isolator keeps a directory `CONTAINER/NETWORK` here for each.
const MESOS_CONTAINERS: &str = "/var/run/mesos/isolators/network/cni";

/// A `GC` of the operator's network. Until it is dropped, no node of the machine adds a sandbox to that network.
pub struct GarbageCollection<'a> {
    network: NetworkConfig,
    plugins: Plugins<'a>,
    _lock: File,
}

impl<'a> GarbageCollection<'a> {
    /// `None` unless there is a network that takes the call, and that no other runtime uses.
    pub async fn begin(conf_dir: &Path, bin_dirs: &'a [PathBuf]) -> Result<Option<Self>> {
        let Some(network) = config::installed(conf_dir)?.filter(|it| !it.disable_gc) else { return Ok(None) };
        let plugins = Plugins(bin_dirs);
        let network = plugins.choose_version(network).await;
        if !network.has_status_and_gc() {
            return Ok(None);
        }
        let _lock = lock(conf_dir, File::try_lock).await?;
        let is_shared = has_other_containers(&network.name, LIBCNI_RESULTS.as_ref(), MESOS_CONTAINERS.as_ref());
        Ok((!is_shared).then_some(Self { network, plugins, _lock }))
    }

    /// Has the plugins release all that they hold for any sandbox but these. It runs every plugin even if one fails.
    pub async fn run(self, sandboxes: impl Iterator<Item = String>) -> Result<()> {
        let valid = Value::from_iter(sandboxes.map(|id| json!({"containerID": id, "ifname": INTERFACE})));
        let mut outcome = Ok(());
        for plugin in &self.network.plugins {
            let mut input = self.network.input(plugin);
            // The first edition of the specification had the second name, and libcni sends both.
            for key in ["cni.dev/valid-attachments", "cni.dev/attachments"] {
                input[key] = valid.clone();
            }
            outcome = outcome.and(self.plugins.run("GC", plugin, &[], &input).await.map(drop));
        }
        outcome
    }
}

fn has_other_containers(network: &str, libcni_results: &Path, mesos_containers: &Path) -> bool {
    names_in(libcni_results).any(|file| file.starts_with(&format!("{network}-")))
        || names_in(mesos_containers).any(|container| mesos_containers.join(container).join(network).exists())
}

/// To hold while a sandbox is added or deleted, since the specification allows no `GC` meanwhile.
pub async fn exclude(conf_dir: &Path) -> Option<File> {
    lock(conf_dir, File::try_lock_shared).await.ok()
}

async fn lock(conf_dir: &Path, try_lock: fn(&File) -> Result<(), TryLockError>) -> Result<File> {
    let failed = |cause| Error::File { verb: "lock", path: conf_dir.to_owned(), cause };
    let dir = File::open(conf_dir).map_err(failed)?;
    loop {
        match try_lock(&dir) {
            Ok(()) => return Ok(dir),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(LOCK_RETRY).await,
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_network_is_shared_if_libcni_or_mesos_has_a_container_on_it() {
        let dir = tempfile::tempdir().unwrap();
        let (libcni, mesos) = (dir.path().join("results"), dir.path().join("mesos"));
        let shared = || ["a", "b", "ab"].map(|network| has_other_containers(network, &libcni, &mesos));
        assert_eq!(shared(), [false; 3]);
        fs::create_dir(&libcni).unwrap();
        fs::write(libcni.join("ab-0123-eth0"), "{}").unwrap();
        fs::create_dir_all(mesos.join("4567/b/eth0")).unwrap();
        assert_eq!(shared(), [false, true, true]);
    }
}
