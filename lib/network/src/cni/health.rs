//! The calls of CNI 1.1 that are about a whole network, `STATUS` and `GC`, for a runtime that does not make them itself.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::config::{self, NetworkConfig};
use super::error::{Error, Result};
use super::plugins::{INTERFACE, Plugins};

const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Whether the operator's network, if there is one, can take pods: it has its plugins, and none of them objects.
pub async fn status(conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<()> {
    let Some(network) = config::installed(conf_dir)? else { return Ok(()) };
    let plugins = Plugins(bin_dirs);
    plugins.check_installed(&network)?;
    let network = plugins.choose_version(network).await;
    for plugin in network.plugins.iter().filter(|_| network.has_status_and_gc()) {
        plugins.run("STATUS", plugin, &[], &network.input(plugin)).await?;
    }
    Ok(())
}

/// A `GC` of the operator's network. Until it is dropped, no node of the machine adds a sandbox to that network.
pub struct GarbageCollection<'a> {
    network: NetworkConfig,
    plugins: Plugins<'a>,
    _lock: File,
}

impl<'a> GarbageCollection<'a> {
    /// `None` unless there is a network that takes the call.
    pub async fn begin(conf_dir: &Path, bin_dirs: &'a [PathBuf]) -> Result<Option<Self>> {
        let Some(network) = config::installed(conf_dir)?.filter(|it| !it.disable_gc) else { return Ok(None) };
        let plugins = Plugins(bin_dirs);
        let network = plugins.choose_version(network).await;
        if !network.has_status_and_gc() {
            return Ok(None);
        }
        Ok(Some(Self { network, plugins, _lock: lock(conf_dir, File::try_lock).await? }))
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

/// To hold while a sandbox is added or deleted, since the specification allows no `GC` meanwhile.
pub async fn exclude_gc(conf_dir: &Path) -> Option<File> {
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
