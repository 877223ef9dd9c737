//! The fetcher: puts an executor's URIs into its sandbox, through a cache if they ask for it.

use std::collections::VecDeque;
use std::fs::Permissions;
use std::io::Write;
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

const CACHE_ENTRIES: usize = 32;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Request(#[from] reqwest::Error),
    #[error("Error downloading resource, received HTTP return code {0}")]
    Status(http::StatusCode),
    #[error("Illegal characters in URI")]
    IllegalCharacters,
    #[error("the local Mesos fetches only http and https URLs and absolute paths")]
    UnsupportedScheme,
    #[error("'{}' is not a file in the sandbox; set output_file to one", .0.display())]
    OutsideSandbox(PathBuf),
    #[error("a symbolic link is in the way")]
    Symlink,
    #[error("cannot run {program} to extract it: {cause}")]
    NoExtractor { program: &'static str, cause: std::io::Error },
    #[error("{program} failed: {stderr}")]
    Extraction { program: &'static str, stderr: String },
}

/// As in Mesos, the cause is only in the sandbox's `stderr`.
#[derive(Debug, thiserror::Error)]
#[error("Failed to fetch all URIs for container '{}': exited with status 1", container.display())]
pub(super) struct FetchFailed {
    container: std::ffi::OsString,
}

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

    pub(super) async fn fetch(&self, uri: &Uri, sandbox: &Path, owner: Option<&OsUser>) -> Result<(), FetchFailed> {
        self.fetch_into(uri, sandbox, owner).await.map_err(|error| {
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let causes: Vec<String> = causes.map(ToString::to_string).collect();
            let message = format!("Failed to fetch '{}': {}", uri.value, causes.join(": "));
            _ = log_file(sandbox, "stderr").and_then(|mut log| writeln!(log, "{message}"));
            // A sandbox is named after its container.
            FetchFailed { container: sandbox.file_name().unwrap_or_default().to_owned() }
        })
    }

    async fn fetch_into(&self, uri: &Uri, sandbox: &Path, owner: Option<&OsUser>) -> Result<(), FetchError> {
        let name = destination(uri)?;
        let path = sandbox.join(name);
        // An archive fetched earlier may have put links in the way.
        if name.ancestors().any(|part| sandbox.join(part).is_symlink()) {
            return Err(FetchError::Symlink);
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
        if cache.len() == CACHE_ENTRIES {
            cache.pop_front();
        }
        cache.push_back(cached.clone());
        cached
    }
}

fn destination(uri: &Uri) -> Result<&Path, FetchError> {
    if uri.value.contains(['\\', '\'', '\0']) {
        return Err(FetchError::IllegalCharacters);
    }
    let name = Path::new(uri.output_file.as_deref().or(uri.value.rsplit('/').next()).unwrap_or_default());
    let inside = name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if name.file_name().is_none() || !inside {
        return Err(FetchError::OutsideSandbox(name.to_owned()));
    }
    Ok(name)
}

async fn download(uri: &str, to: &Path) -> Result<(), FetchError> {
    if !uri.starts_with("http://") && !uri.starts_with("https://") {
        let path = uri.strip_prefix("file://localhost").or(uri.strip_prefix("file://")).unwrap_or(uri);
        if !path.starts_with('/') {
            return Err(FetchError::UnsupportedScheme);
        }
        return Ok(tokio::fs::copy(path, to).await.map(drop)?);
    }
    let client = mesolet_daemon::http::client().read_timeout(STALL_TIMEOUT);
    let mut response = client.build()?.get(uri).send().await?;
    if response.status() != http::StatusCode::OK {
        return Err(FetchError::Status(response.status()));
    }
    let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(to).await?);
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk).await?;
    }
    Ok(file.flush().await?)
}

/// Returns false, and does nothing, unless the file's name is that of an archive.
async fn extract(archive: &Path, sandbox: &Path, owner: Option<&OsUser>) -> Result<bool, FetchError> {
    const TAR: [&str; 7] = [".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz"];
    let name = archive.to_string_lossy();
    let (program, options) = if TAR.iter().any(|suffix| name.ends_with(suffix)) {
        ("tar", "-xf")
    } else if name.ends_with(".zip") {
        ("unzip", "-oq")
    } else if name.ends_with(".gz") {
        ("gzip", "-dkf")
    } else {
        return Ok(false);
    };
    let mut command = Command::new(program);
    command.arg(options).arg(archive).current_dir(sandbox).stdin(Stdio::null()).kill_on_drop(true);
    if let Some(owner) = owner {
        command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
    }
    let output = command.output().await.map_err(|cause| FetchError::NoExtractor { program, cause })?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        return Err(FetchError::Extraction { program, stderr });
    }
    Ok(true)
}
