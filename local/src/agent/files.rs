//! The operator API's `READ_FILE` and `LIST_FILES`, which reach only into sandboxes.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use http::StatusCode;
use mesolet_proto::v1::agent::{call, response};
use mesolet_proto::v1::{AgentId, FileInfo, TimeInfo};

use super::work_dir::WorkDir;
use crate::wire::HttpError;

const MAX_READ_BYTES: u64 = 64 << 10;

impl WorkDir {
    /// Opens a path in a sandbox. It is either the real path, or the virtual one that starts at `/frameworks`.
    fn open(&self, agent: &AgentId, path: &str) -> Result<File, HttpError> {
        let not_found = || HttpError(StatusCode::NOT_FOUND, String::new());
        let root = self.0.join("slaves").join(agent.as_str());
        let inner = Path::new(path).strip_prefix(&root).unwrap_or(Path::new(path.trim_start_matches('/')));
        let parts: Vec<&str> = inner.iter().take(6).filter_map(|part| part.to_str()).collect();
        if !matches!(parts[..], ["frameworks", _, "executors", _, "runs", _]) || parts.contains(&"..") {
            return Err(not_found());
        }
        let sandbox = root.join(parts.join("/")).canonicalize().map_err(|_| not_found())?;
        // O_PATH does not open a device or a pipe. The check below is on the opened file, so changing a link cannot
        // evade it.
        let handle = File::options().read(true).custom_flags(libc::O_PATH).open(root.join(inner));
        let handle = handle.map_err(|_| not_found())?;
        if !sandbox.starts_with(&root) || !fs::read_link(proc_fd_path(&handle)).is_ok_and(|it| it.starts_with(sandbox))
        {
            return Err(HttpError::bad_request(format!("'{path}' is inaccessible")));
        }
        Ok(handle)
    }

    pub(super) fn read_file(&self, agent: &AgentId, read: &call::ReadFile) -> Result<response::ReadFile, HttpError> {
        let handle = self.open(agent, &read.path)?;
        let metadata = handle.metadata().map_err(internal_error)?;
        if !metadata.is_file() {
            return Err(HttpError::bad_request("Cannot read a directory or a special file"));
        }
        let size = metadata.len();
        let mut data =
            vec![0; size.saturating_sub(read.offset).min(read.length.unwrap_or(size)).min(MAX_READ_BYTES) as usize];
        if !data.is_empty() {
            let length = File::open(proc_fd_path(&handle)).and_then(|file| file.read_at(&mut data, read.offset));
            data.truncate(length.map_err(internal_error)?);
        }
        Ok(response::ReadFile { size, data })
    }

    pub(super) fn list_files(&self, agent: &AgentId, path: &str) -> Result<response::ListFiles, HttpError> {
        let handle = self.open(agent, path)?;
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

fn proc_fd_path(handle: &File) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

fn internal_error(error: io::Error) -> HttpError {
    HttpError(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}
