//! The agent's work directory, laid out as in Mesos: sandboxes and persistent volumes.

use std::collections::BTreeMap;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, io};

use mesolet_proto::v1::{AgentId, ContainerId, Resource};

use super::core::ExecutorKey;
use super::process::{OsUser, log_file};
use crate::volumes::{container_path, volume_id};

const DESTROYED: &str = "volumes/destroyed";

/// The path is absolute, and has no symbolic link in it.
#[derive(Clone)]
pub(super) struct WorkDir(pub PathBuf);

impl WorkDir {
    pub(super) fn sandbox(&self, agent: &AgentId, key: &ExecutorKey, container: &ContainerId) -> PathBuf {
        self.0.join(format!("slaves/{agent}/frameworks/{}/executors/{}/runs/{container}", key.0, key.1))
    }

    fn volume(&self, volume: &Resource) -> Option<PathBuf> {
        let (role, id) = volume_id(volume)?;
        Some(self.0.join("volumes/roles").join(role.replace('/', " ")).join(id))
    }

    /// Moves the volume away at once. Its files are removed on a thread, since a task may have left millions.
    pub(super) fn remove_volume(&self, volume: &Resource) {
        let Some(path) = self.volume(volume).filter(|path| path.exists()) else { return };
        let moved = self.0.join(DESTROYED).join(uuid::Uuid::new_v4().to_string());
        match fs::create_dir_all(self.0.join(DESTROYED)).and_then(|()| fs::rename(&path, &moved)) {
            Ok(()) => self.remove_destroyed_volumes(),
            Err(_) => remove(&path),
        }
    }

    /// If the process exits first, the next start continues the removal.
    pub(super) fn remove_destroyed_volumes(&self) {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let Ok(destroyed) = fs::read_dir(self.0.join(DESTROYED)) else { return };
        let paths = Vec::from_iter(destroyed.flatten().map(|entry| entry.path()));
        _ = std::thread::Builder::new().spawn(move || {
            let _guard = ONE_AT_A_TIME.lock();
            paths.iter().for_each(|path| remove(path));
        });
    }

    /// Links exactly `volumes` into the sandbox, as Mesos does without its Linux filesystem isolator.
    pub(super) fn attach(&self, sandbox: &Path, volumes: &[Resource]) -> io::Result<()> {
        // Mesos skips a container path that has a slash, and only logs that.
        let plain = volumes.iter().filter(|volume| !container_path(volume).contains('/'));
        let mut wanted: BTreeMap<PathBuf, PathBuf> =
            plain.filter_map(|volume| Some((sandbox.join(container_path(volume)), self.volume(volume)?))).collect();
        for link in fs::read_dir(sandbox)?.flatten().map(|entry| entry.path()) {
            match fs::read_link(&link) {
                Ok(target) if wanted.get(&link) == Some(&target) => _ = wanted.remove(&link),
                Ok(target) if target.starts_with(self.0.join("volumes")) => fs::remove_file(link)?,
                _ => {}
            }
        }
        for (link, target) in wanted {
            let owner = fs::metadata(sandbox)?;
            fs::create_dir_all(&target)?;
            lchown(&target, Some(owner.uid()), Some(owner.gid()))?;
            symlink(target, link)?;
        }
        Ok(())
    }
}

pub(super) fn create_sandbox(sandbox: &Path, owner: Option<&OsUser>) -> io::Result<()> {
    let latest = sandbox.with_file_name("latest");
    fs::create_dir_all(sandbox.parent().unwrap_or(sandbox))?;
    fs::DirBuilder::new().mode(0o750).create(sandbox)?;
    log_file(sandbox, "stdout")?;
    log_file(sandbox, "stderr")?;
    if let Some(owner) = owner {
        for name in ["stdout", "stderr", ""] {
            lchown(sandbox.join(name), Some(owner.uid.as_raw()), Some(owner.gid.as_raw()))?;
        }
    }
    _ = fs::remove_file(&latest);
    symlink(sandbox, latest)
}

fn remove(volume: &Path) {
    if let Err(error) = mesolet_daemon::tree::remove(volume) {
        tracing::warn!("cannot remove a destroyed volume: {error}");
    }
}
