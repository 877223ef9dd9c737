//! Downloads or copies a new program into the sandbox. The file is made executable only after its hash is verified.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_contract::{Origin, digest};
use mesolet_daemon::http;
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MAX_BYTES: u64 = 1 << 30;
const FETCH_TIMEOUT: Duration = Duration::from_secs(600);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Mesos counts the page cache against the executor's memory limit, and the kernel cannot reclaim dirty pages.
const MAX_DIRTY_BYTES: u64 = 8 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot use {origin}: {error}")]
pub(crate) struct FetchError {
    pub(super) origin: String,
    pub(super) error: io::Error,
}

pub(super) async fn fetch(origin: Origin, allowed_hashes: Vec<String>, target: PathBuf) -> Result<(), FetchError> {
    let (Origin::Url(name) | Origin::Path(name)) = &origin;
    let attempt = async {
        // Unlinked and not overwritten, because the supervisor may still run the previous file.
        _ = fs::remove_file(&target).await;
        match &origin {
            Origin::Url(url) => download(url, &target).await?,
            Origin::Path(path) => copy(&locate(path), &allowed_hashes, &target).await?,
        }
        verify_hash(&target, &allowed_hashes).await?;
        fs::set_permissions(&target, Permissions::from_mode(0o755)).await
    };
    let timed_out = |_| Err(io::Error::other(format!("it has not arrived within {} s", FETCH_TIMEOUT.as_secs())));
    let result = tokio::time::timeout(FETCH_TIMEOUT, attempt).await.unwrap_or_else(timed_out);
    if result.is_err() {
        _ = fs::remove_file(&target).await;
    }
    result.map_err(|error| FetchError { origin: name.clone(), error })
}

/// Hashes on a blocking thread.
pub(super) async fn hash(path: &Path) -> io::Result<String> {
    let path = path.to_owned();
    tokio::task::spawn_blocking(move || digest::sha256(std::fs::File::open(path)?)).await?
}

async fn verify_hash(path: &Path, allowed_hashes: &[String]) -> io::Result<()> {
    let found = hash(path).await?;
    let mismatch = || format!("its SHA-256 is {found}, and the scheduler wants {}", allowed_hashes.join(" or "));
    if allowed_hashes.contains(&found) { Ok(()) } else { Err(io::Error::other(mismatch())) }
}

/// Looks for a bare name on `PATH`, as Mesos does.
fn locate(path: &str) -> PathBuf {
    let dirs = std::env::var_os("PATH").filter(|_| !path.contains('/')).unwrap_or_default();
    std::env::split_paths(&dirs).map(|dir| dir.join(path)).find(|it| it.is_file()).unwrap_or(path.into())
}

async fn copy(source: &Path, allowed_hashes: &[String], target: &Path) -> io::Result<()> {
    let metadata = fs::metadata(source).await?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    check_size(metadata.len())?;
    // Checked before copying: the new package may reach this agent much later, and the scheduler keeps asking
    // meanwhile.
    verify_hash(source, allowed_hashes).await?;
    let (mut source, mut writer, mut chunk) =
        (File::open(source).await?, ProgramWriter::create(target).await?, vec![0; 1 << 20]);
    while let length @ 1.. = source.read(&mut chunk).await? {
        writer.write(&chunk[..length]).await?;
    }
    writer.flush().await
}

async fn download(url: &str, target: &Path) -> io::Result<()> {
    let failed = |error| io::Error::other(http::cause(&error));
    let client = http::client().read_timeout(READ_TIMEOUT).build().map_err(failed)?;
    let mut response = client.get(url).send().await.and_then(|it| it.error_for_status()).map_err(failed)?;
    check_size(response.content_length().unwrap_or_default())?;
    let mut writer = ProgramWriter::create(target).await?;
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        writer.write(&chunk).await?;
    }
    writer.flush().await
}

fn check_size(bytes: u64) -> io::Result<()> {
    if bytes > MAX_BYTES { Err(io::Error::other("it is larger than 1 GiB")) } else { Ok(()) }
}

struct ProgramWriter {
    file: File,
    length: u64,
    flushed: u64,
}

impl ProgramWriter {
    async fn create(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(path).await?;
        Ok(Self { file, length: 0, flushed: 0 })
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length += bytes.len() as u64;
        check_size(self.length)?;
        self.file.write_all(bytes).await?;
        if self.length - self.flushed >= MAX_DIRTY_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.flushed = self.length;
        self.file.flush().await?;
        self.file.sync_data().await
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    /// Answers one request.
    async fn serve(response: &'static str) -> Origin {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/mesolet", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let mut stream = listener.accept().await.unwrap().0;
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(response.as_bytes()).await.unwrap();
        });
        Origin::Url(url)
    }

    #[tokio::test]
    async fn only_a_whole_program_with_the_right_hash_is_kept() {
        mesolet_daemon::tls::install_provider();
        let directory = tempfile::tempdir().unwrap();
        let (target, allowed_hashes) = (directory.path().join("next"), vec![digest::sha256(&b"good"[..]).unwrap()]);
        fetch(serve("HTTP/1.0 200 OK\r\n\r\ngood").await, allowed_hashes.clone(), target.clone()).await.unwrap();
        assert_eq!(target.metadata().unwrap().permissions().mode() & 0o777, 0o755);
        for (origin, cause) in [
            (serve("HTTP/1.0 200 OK\r\n\r\nevil").await, "and the scheduler wants"),
            (serve("HTTP/1.0 404 Not Found\r\n\r\ngood").await, "404"),
            (serve("HTTP/1.0 200 OK\r\nContent-Length: 2000000000\r\n\r\n").await, "larger than 1 GiB"),
            (Origin::Path(directory.path().display().to_string()), "not a regular file"),
        ] {
            let error = fetch(origin, allowed_hashes.clone(), target.clone()).await.unwrap_err().to_string();
            assert!(error.contains(cause) && !target.exists(), "{error}");
        }
    }
}
