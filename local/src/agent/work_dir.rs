//! The agent's work directory, laid out as in Mesos: sandboxes and persistent volumes. The operator API's
//! `READ_FILE` and `LIST_FILES` reach only into the sandboxes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use http::StatusCode;
use mesolet_proto::v1::agent::{call, response};
use mesolet_proto::v1::{AgentId, ContainerId, FileInfo, Resource, TimeInfo};

use super::core::ExecutorKey;
use super::process::{OsUser, log_file};
use crate::tasks::{container_path, volume_id};
use crate::wire::{CallError, Result, invalid};

const MAX_READ_BYTES: u64 = 64 << 10;
const DESTROYED: &str = "volumes/destroyed";

/// Decides whether the caller may read the sandboxes of an executor.
pub(super) type Authorize<'a> = &'a dyn Fn(&ExecutorKey) -> Result;

/// The path is absolute, and has no symbolic link in it.
#[derive(Clone)]
pub(super) struct WorkDir(pub PathBuf);

impl WorkDir {
    pub(super) fn sandbox(&self, agent: &AgentId, key: &ExecutorKey, container: &ContainerId) -> PathBuf {
        self.0.join(format!("slaves/{agent}/frameworks/{}/executors/{}/runs/{container}", key.0, key.1))
    }

    pub(super) fn volume(&self, volume: &Resource) -> Option<PathBuf> {
        let (role, id) = volume_id(volume)?;
        Some(self.0.join("volumes/roles").join(role.replace('/', " ")).join(id))
    }

    /// Does nothing if it exists.
    pub(super) fn create_volume(&self, volume: &Resource) {
        if let Some(Err(error)) = self.volume(volume).map(fs::create_dir_all) {
            tracing::warn!("cannot create a persistent volume: {error}");
        }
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
        let links = plain.filter_map(|volume| Some((sandbox.join(container_path(volume)), self.volume(volume)?)));
        let mut wanted: BTreeMap<PathBuf, PathBuf> = links.collect();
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

    /// Opens a path in a sandbox. It is either the real path, or the virtual one that starts at `/frameworks`.
    fn open(&self, agent: &AgentId, authorize: Authorize<'_>, path: &str) -> Result<File> {
        let not_found = || CallError(StatusCode::NOT_FOUND, String::new());
        let root = self.0.join("slaves").join(agent.as_str());
        let inner = Path::new(path).strip_prefix(&root).unwrap_or(Path::new(path.trim_start_matches('/')));
        let parts: Vec<&str> = inner.iter().take(6).filter_map(|part| part.to_str()).collect();
        let ["frameworks", framework, "executors", executor, "runs", _] = parts[..] else { return Err(not_found()) };
        if parts.contains(&"..") {
            return Err(not_found());
        }
        let sandbox = root.join(parts.join("/")).canonicalize().map_err(|_| not_found())?;
        authorize(&(framework.into(), executor.into()))?;
        // O_PATH does not open a device or a pipe. The check below is on the opened file, so changing a link cannot
        // evade it.
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(root.join(inner));
        let handle = handle.map_err(|_| not_found())?;
        let is_inside = fs::read_link(proc_fd_path(&handle)).is_ok_and(|it| it.starts_with(&sandbox));
        if !sandbox.starts_with(&root) || !is_inside {
            return Err(invalid(format!("'{path}' is inaccessible")));
        }
        Ok(handle)
    }

    pub(super) fn read_file(
        &self,
        agent: &AgentId,
        authorize: Authorize<'_>,
        read: call::ReadFile,
    ) -> Result<response::ReadFile> {
        let handle = self.open(agent, authorize, &read.path)?;
        let metadata = handle.metadata().map_err(internal_error)?;
        if !metadata.is_file() {
            return Err(invalid("Cannot read a directory or a special file"));
        }
        let size = metadata.len();
        let wanted = size.saturating_sub(read.offset).min(read.length.unwrap_or(size));
        let mut data = vec![0; wanted.min(MAX_READ_BYTES) as usize];
        if !data.is_empty() {
            let length = File::open(proc_fd_path(&handle)).and_then(|file| file.read_at(&mut data, read.offset));
            data.truncate(length.map_err(internal_error)?);
        }
        Ok(response::ReadFile { size, data })
    }

    pub(super) fn list_files(
        &self,
        agent: &AgentId,
        authorize: Authorize<'_>,
        path: &str,
    ) -> Result<response::ListFiles> {
        let handle = self.open(agent, authorize, path)?;
        let entries = fs::read_dir(proc_fd_path(&handle)).into_iter().flatten().flatten();
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some(FileInfo {
                path: Path::new(path).join(entry.file_name()).to_string_lossy().into_owned(),
                nlink: metadata.nlink().try_into().ok(),
                size: Some(metadata.len()),
                mtime: Some(TimeInfo { nanoseconds: metadata.mtime().saturating_mul(1_000_000_000) }),
                mode: Some(metadata.mode()),
                uid: Some(metadata.uid().to_string()),
                gid: Some(metadata.gid().to_string()),
            })
        };
        let mut file_infos: Vec<FileInfo> = entries.filter_map(describe).collect();
        file_infos.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(response::ListFiles { file_infos })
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

fn proc_fd_path(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

fn internal_error(error: io::Error) -> CallError {
    CallError(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
