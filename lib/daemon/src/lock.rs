//! An exclusive lock on a directory.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// An exclusive lock on a directory, through the file `lock` in it. It is released on drop or when the process dies, and
/// programs that the process starts do not inherit it.
#[derive(Debug)]
pub struct DirLock(File);

#[derive(Debug, thiserror::Error)]
pub enum LockError {
    #[error(
        "{directory} is in use by {}; stop it, or choose another directory",
        .pid.map_or_else(|| "another process".to_owned(), |pid| format!("process {pid}"))
    )]
    Held { directory: PathBuf, pid: Option<u32> },
    #[error("cannot lock {directory}: {cause}")]
    Io { directory: PathBuf, cause: io::Error },
}

impl DirLock {
    /// Creates the directory if need be. Never waits.
    pub fn acquire(directory: &Path) -> Result<Self, LockError> {
        let path = directory.join("lock");
        let failed = |cause| LockError::Io { directory: directory.to_owned(), cause };
        loop {
            fs::create_dir_all(directory).map_err(failed)?;
            let mut file = File::options().append(true).create(true).mode(0o600).open(&path).map_err(failed)?;
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::Error(cause)) => return Err(failed(cause)),
                Err(TryLockError::WouldBlock) => {
                    let pid = fs::read_to_string(&path).ok().and_then(|text| text.trim().parse().ok());
                    return Err(LockError::Held { directory: directory.to_owned(), pid });
                }
            }
            // The last holder may have removed the directory between our open and our lock.
            let locked = file.metadata().map_err(failed)?;
            match fs::metadata(&path) {
                Ok(at_path) if at_path.ino() == locked.ino() => {}
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(failed(cause)),
                _ => continue,
            }
            // The PID only improves a message, so a full disk is no reason to fail.
            let _ = file.set_len(0).and_then(|()| file.write_all(format!("{}\n", std::process::id()).as_bytes()));
            return Ok(Self(file));
        }
    }
}

/// A process that is given the descriptor shares the lock, which is then held until the last holder exits.
impl AsFd for DirLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for DirLock {
    fn drop(&mut self) {
        // Closing is not enough: a child between fork and exec holds a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_lock_is_refused_with_the_holders_pid_until_the_first_is_dropped() {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("node");
        let first = DirLock::acquire(&directory).unwrap();
        let message = DirLock::acquire(&directory).unwrap_err().to_string();
        assert!(message.contains(&format!("node is in use by process {}", std::process::id())), "{message}");
        drop(first);
        DirLock::acquire(&directory).unwrap();
    }
}
