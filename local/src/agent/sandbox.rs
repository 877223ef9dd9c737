//! The agent's directories, laid out as Mesos does: sandboxes and persistent volumes, and reading from the former.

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
use super::process::{Account, log_file};
use crate::volumes::{container_path, volume_id};
use crate::wire::Refusal;

const MAX_READ: u64 = 64 << 10;
const DESTROYED: &str = "volumes/destroyed";

/// The agent's directory, absolute and with no link in its path.
#[derive(Clone)]
pub(super) struct Layout(pub PathBuf);

impl Layout {
    pub(super) fn sandbox(&self, agent: &AgentId, key: &ExecutorKey, container: &ContainerId) -> PathBuf {
        self.0.join(format!("slaves/{agent}/frameworks/{}/executors/{}/runs/{container}", key.0, key.1))
    }

    fn volume(&self, volume: &Resource) -> Option<PathBuf> {
        let (role, id) = volume_id(volume)?;
        Some(self.0.join("volumes/roles").join(role.replace('/', " ")).join(id))
    }

    /// The volume is gone at once. Its files are removed on a thread, since a task may have left millions.
    pub(super) fn remove_volume(&self, volume: &Resource) {
        let Some(path) = self.volume(volume).filter(|path| path.exists()) else { return };
        let moved = self.0.join(DESTROYED).join(uuid::Uuid::new_v4().to_string());
        match fs::create_dir_all(self.0.join(DESTROYED)).and_then(|()| fs::rename(&path, &moved)) {
            Ok(()) => self.remove_destroyed_volumes(),
            Err(_) => remove(&path),
        }
    }

    /// What an exit of the process cuts short is taken up at the next start.
    pub(super) fn remove_destroyed_volumes(&self) {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let Ok(destroyed) = fs::read_dir(self.0.join(DESTROYED)) else { return };
        let paths = Vec::from_iter(destroyed.flatten().map(|entry| entry.path()));
        _ = std::thread::Builder::new().spawn(move || {
            let _turn = ONE_AT_A_TIME.lock();
            paths.iter().for_each(|path| remove(path));
        });
    }

    /// Links exactly `volumes` into the sandbox, as Mesos does without its Linux filesystem isolator.
    pub(super) fn attach(&self, sandbox: &Path, volumes: &[Resource]) -> io::Result<()> {
        // Mesos passes over a path with a slash, with only a line in its log.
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

    /// Opens a path in a sandbox, given as it is on disk or from `/frameworks` on.
    fn open(&self, agent: &AgentId, path: &str) -> Result<File, Refusal> {
        let not_found = || Refusal(StatusCode::NOT_FOUND, String::new());
        let root = self.0.join("slaves").join(agent.as_str());
        let inner = Path::new(path).strip_prefix(&root).unwrap_or(Path::new(path.trim_start_matches('/')));
        let parts: Vec<&str> = inner.iter().take(6).filter_map(|part| part.to_str()).collect();
        if !matches!(parts[..], ["frameworks", _, "executors", _, "runs", _]) || parts.contains(&"..") {
            return Err(not_found());
        }
        let sandbox = root.join(parts.join("/")).canonicalize().map_err(|_| not_found())?;
        // O_PATH opens no device or pipe, and what is checked below is what was opened, whatever links change meanwhile.
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(root.join(inner));
        let handle = handle.map_err(|_| not_found())?;
        if !sandbox.starts_with(&root) || !fs::read_link(reopening(&handle)).is_ok_and(|it| it.starts_with(sandbox)) {
            return Err(Refusal::bad_request(format!("'{path}' is inaccessible")));
        }
        Ok(handle)
    }

    pub(super) fn read_file(&self, agent: &AgentId, read: &call::ReadFile) -> Result<response::ReadFile, Refusal> {
        let handle = self.open(agent, &read.path)?;
        let metadata = handle.metadata().map_err(failed)?;
        if !metadata.is_file() {
            return Err(Refusal::bad_request("Cannot read a directory or a special file"));
        }
        let size = metadata.len();
        let mut data =
            vec![0; size.saturating_sub(read.offset).min(read.length.unwrap_or(size)).min(MAX_READ) as usize];
        if !data.is_empty() {
            let length = File::open(reopening(&handle)).and_then(|file| file.read_at(&mut data, read.offset));
            data.truncate(length.map_err(failed)?);
        }
        Ok(response::ReadFile { size, data })
    }

    pub(super) fn list_files(&self, agent: &AgentId, path: &str) -> Result<response::ListFiles, Refusal> {
        let handle = self.open(agent, path)?;
        let entries = fs::read_dir(reopening(&handle)).into_iter().flatten().flatten();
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

pub(super) fn create(sandbox: &Path, owner: Option<&Account>) -> io::Result<()> {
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
        tracing::warn!("a destroyed volume is left: {error}");
    }
}

fn reopening(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

fn failed(error: io::Error) -> Refusal {
    Refusal(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
