//! The fetcher: puts an executor's URIs into its sandbox, through a cache if they ask for it.

use std::collections::VecDeque;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Component, Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mesolet_proto::v1::command_info::Uri;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::OnceCell;

use super::process::{OsUser, log_file};
use crate::tasks::push_bounded;

const CACHE_ENTRIES: usize = 32;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Fetcher {
    cache_dir: PathBuf,
    /// The most recently used is last.
    cache: Mutex<VecDeque<Arc<CacheEntry>>>,
}

struct CacheEntry {
    uri: String,
    path: PathBuf,
    filled: OnceCell<()>,
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.path);
    }
}

impl Fetcher {
    /// As in Mesos, the cache does not outlive the agent.
    pub(super) fn new(cache_dir: PathBuf) -> Self {
        _ = mesolet_daemon::tree::remove(&cache_dir);
        Self { cache_dir, cache: Mutex::default() }
    }

    /// As in Mesos, the cause of a failure is only in the sandbox's `stderr`.
    pub(super) async fn fetch(&self, uri: &Uri, sandbox: &Path, owner: Option<&OsUser>) -> io::Result<()> {
        self.fetch_into(uri, sandbox, owner).await.map_err(|error| {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let causes: Vec<String> = causes.map(ToString::to_string).collect();
            let message = format!("Failed to fetch '{}': {}", uri.value, causes.join(": "));
            _ = log_file(sandbox, "stderr").and_then(|mut log| writeln!(log, "{message}"));
            // A sandbox is named after its container.
            let container = sandbox.file_name().unwrap_or_default().display();
            io::Error::other(format!("Failed to fetch all URIs for container '{container}': exited with status 1"))
        })
    }

    async fn fetch_into(&self, uri: &Uri, sandbox: &Path, owner: Option<&OsUser>) -> io::Result<()> {
        let name = destination(uri)?;
        let path = sandbox.join(name);
        // An archive fetched earlier may have put links in the way.
        if name.ancestors().any(|part| sandbox.join(part).is_symlink()) {
            return Err(io::Error::other("a symbolic link is in the way"));
        }
        tokio::fs::create_dir_all(path.parent().unwrap_or(sandbox)).await?;
        if uri.cache() {
            let cached = self.cached(&uri.value);
            tokio::fs::create_dir_all(&self.cache_dir).await?;
            cached.filled.get_or_try_init(|| download(&uri.value, &cached.path)).await?;
            tokio::fs::copy(&cached.path, &path).await?;
        } else {
            download(&uri.value, &path).await?;
        }
        if let Some(owner) = owner {
            for part in name.ancestors() {
                lchown(sandbox.join(part), Some(owner.uid.as_raw()), Some(owner.gid.as_raw()))?;
            }
        }
        if uri.executable() {
            tokio::fs::set_permissions(&path, Permissions::from_mode(0o755)).await?;
        } else if uri.extract() && extract(&path, sandbox, owner).await? && uri.cache() {
            // Mesos extracts straight from its cache, and leaves no archive in the sandbox.
            tokio::fs::remove_file(&path).await?;
        }
        Ok(())
    }

    fn cached(&self, uri: &str) -> Arc<CacheEntry> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let known = cache.iter().position(|cached| cached.uri == uri).and_then(|index| cache.remove(index));
        let cached = known.unwrap_or_else(|| {
            let path = self.cache_dir.join(uuid::Uuid::new_v4().to_string());
            Arc::new(CacheEntry { uri: uri.to_owned(), path, filled: OnceCell::new() })
        });
        push_bounded(&mut cache, cached.clone(), CACHE_ENTRIES);
        cached
    }
}

fn destination(uri: &Uri) -> io::Result<&Path> {
    if uri.value.contains(['\\', '\'', '\0']) {
        return Err(io::Error::other("Illegal characters in URI"));
    }
    let name = Path::new(uri.output_file.as_deref().or(uri.value.rsplit('/').next()).unwrap_or_default());
    let inside = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if name.file_name().is_none() || !inside {
        let name = name.display();
        return Err(io::Error::other(format!("'{name}' is not a file in the sandbox; set output_file to one")));
    }
    Ok(name)
}

async fn download(uri: &str, to: &Path) -> io::Result<()> {
    if !uri.starts_with("http://") && !uri.starts_with("https://") {
        let path = uri.strip_prefix("file://localhost").or(uri.strip_prefix("file://")).unwrap_or(uri);
        if !path.starts_with('/') {
            return Err(io::Error::other("the local Mesos fetches only http and https URLs and absolute paths"));
        }
        return tokio::fs::copy(path, to).await.map(drop);
    }
    let client = mesolet_daemon::http::client().read_timeout(STALL_TIMEOUT).build().map_err(io::Error::other)?;
    let mut response = client.get(uri).send().await.map_err(io::Error::other)?;
    let status = response.status();
    if status != http::StatusCode::OK {
        return Err(io::Error::other(format!("Error downloading resource, received HTTP return code {status}")));
    }
    let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(to).await?);
    while let Some(chunk) = response.chunk().await.map_err(io::Error::other)? {
        file.write_all(&chunk).await?;
    }
    file.flush().await
}

/// Returns false, and does nothing, unless the file's name is that of an archive.
async fn extract(archive: &Path, sandbox: &Path, owner: Option<&OsUser>) -> io::Result<bool> {
    const TAR: [&str; 7] = [".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz"];
    let (program, options) = match archive.to_string_lossy() {
        name if TAR.iter().any(|suffix| name.ends_with(suffix)) => ("tar", "-xf"),
        name if name.ends_with(".zip") => ("unzip", "-oq"),
        name if name.ends_with(".gz") => ("gzip", "-dkf"),
        _ => return Ok(false),
    };
    let mut command = Command::new(program);
    command.arg(options).arg(archive).current_dir(sandbox).stdin(Stdio::null()).kill_on_drop(true);
    if let Some(owner) = owner {
        command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
    }
    let cannot_run = |cause| io::Error::other(format!("cannot run {program} to extract it: {cause}"));
    let output = command.output().await.map_err(cannot_run)?;
    if !output.status.success() {
        return Err(io::Error::other(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim())));
    }
    Ok(true)
}
