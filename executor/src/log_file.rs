//! Rotates the executor's log, `stderr` in the sandbox. Mesos by default does not, and may hold the sandbox to a quota.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_contract::sandbox::MAX_LOG_BYTES;
use tracing::warn;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Returns at once if the agent's container logger takes the log, and so rotates it itself.
pub(crate) fn keep_rotating(sandbox: PathBuf) {
    let (path, Ok(stderr)) = (sandbox.join("stderr"), io::stderr().as_fd().try_clone_to_owned()) else { return };
    let log = File::from(stderr);
    let identity = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| (it.dev(), it.ino()));
    if identity(log.metadata()) != identity(fs::metadata(&path)) {
        return;
    }
    loop {
        if let Err(error) = rotate(&log, &path, MAX_LOG_BYTES) {
            warn!("the older part of this log is lost: {error}");
        }
        std::thread::sleep(CHECK_INTERVAL);
    }
}

/// The file is copied and emptied, since the supervisor and the warden keep it open.
fn rotate(mut log: &File, path: &Path, max_bytes: u64) -> io::Result<()> {
    let length = log.metadata()?.len();
    if length < max_bytes {
        return Ok(());
    }
    let copied = File::open(path).and_then(|mut reader| {
        reader.seek(SeekFrom::Start(length - max_bytes))?;
        io::copy(&mut reader.take(max_bytes), &mut File::create(path.with_added_extension("1"))?)
    });
    log.set_len(0)?;
    log.rewind()?;
    copied.map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_full_log_starts_again_and_its_end_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("stderr");
        let mut log = File::create(&path).unwrap();
        for line in ["ab", "cdef", "g"] {
            log.write_all(line.as_bytes()).unwrap();
            rotate(&log, &path, 4).unwrap();
        }
        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        assert_eq!(["stderr.1", "stderr"].map(read), ["cdef", "g"]);
    }
}
