//! Locking the node's private directory, `--root-dir`, and cleaning it at exit.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mesolet_contract::ExecutorOptions;
use mesolet_daemon::{DirLock, LockError, tree};
use mesolet_kubelet::{LocalNode, empty_trash, refuse_other_kubelet};

use crate::checkpoint::Checkpoint;

/// An empty file that marks a `--temporary-root`, which is removed when the executor exits.
const TEMPORARY_MARKER: &str = "temporary";
const LOCK_FILE: &str = "lock";
/// How long to wait for a dead executor's warden to release the lock. Mesos allows a minute to subscribe.
const WAIT_FOR_WARDEN: Duration = Duration::from_secs(45);
/// How long to wait for a live holder of the lock, which may be exiting.
const WAIT_FOR_EXIT: Duration = Duration::from_secs(1);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub(crate) enum AcquireError {
    #[error(
        "node directory {0}: it holds Secrets, so --root-dir must be an absolute path outside the sandbox, which the \
         agent serves"
    )]
    InSandbox(PathBuf),
    #[error("node directory {0}: it is not empty, and --temporary-root would remove it; choose another")]
    NotEmpty(PathBuf),
    #[error("node directory {root}: mesolet did not make {path}, and would remove it; choose another --root-dir")]
    ForeignFile { root: PathBuf, path: PathBuf },
    #[error(transparent)]
    OtherKubelet(io::Error),
    #[error("node directory {0} with the executor's --root-dir")]
    Locked(LockError),
    #[error("node directory {0}: {1}")]
    Io(PathBuf, io::Error),
}

/// Locks the directory, and removes the previous executor's checkpoint from it.
pub(crate) fn acquire(options: &ExecutorOptions, sandbox: &Path) -> Result<DirLock, AcquireError> {
    let root = &options.node.root_dir;
    let with_path = |error| AcquireError::Io(root.clone(), error);
    if root.is_relative() || root.starts_with(sandbox) {
        return Err(AcquireError::InSandbox(root.clone()));
    }
    if options.temporary_root && has_foreign_files(root).map_err(with_path)? {
        return Err(AcquireError::NotEmpty(root.clone()));
    }
    refuse_other_kubelet(root).map_err(AcquireError::OtherKubelet)?;
    if let Some(path) = foreign_state(root) {
        return Err(AcquireError::ForeignFile { root: root.clone(), path });
    }
    let start = Instant::now();
    let lock = loop {
        DirBuilder::new().recursive(true).mode(0o750).create(root).map_err(with_path)?;
        let error = match DirLock::acquire(root) {
            Ok(lock) => break lock,
            Err(error) => error,
        };
        let timeout = match &error {
            LockError::Held { pid: Some(pid), .. } if is_alive(*pid) => WAIT_FOR_EXIT,
            LockError::Held { .. } => WAIT_FOR_WARDEN,
            LockError::Io { .. } => Duration::ZERO,
        };
        if start.elapsed() >= timeout {
            return Err(AcquireError::Locked(error));
        }
        std::thread::sleep(LOCK_RETRY_INTERVAL);
    };
    if options.temporary_root {
        fs::write(root.join(TEMPORARY_MARKER), "").map_err(with_path)?;
    }
    remove_executor_state(root).map_err(with_path)?;
    Ok(lock)
}

/// An executor never uses the checkpoint or the volume links of an earlier one.
fn remove_executor_state(root: &Path) -> io::Result<()> {
    _ = tree::remove(&LocalNode::volume_links_dir(root));
    tree::remove(&Checkpoint::directory(root))
}

/// What [`remove_executor_state`] would remove from a directory that mesolet has never used.
fn foreign_state(root: &Path) -> Option<PathBuf> {
    let is_new = !LocalNode::exists_in(root) && !root.join(LOCK_FILE).exists();
    [LocalNode::volume_links_dir(root), Checkpoint::directory(root)].into_iter().find(|path| is_new && path.exists())
}

/// The marker's name is not proof enough, since an unrelated file or directory may have it.
fn is_temporary(root: &Path) -> bool {
    let is_marker =
        fs::symlink_metadata(root.join(TEMPORARY_MARKER)).is_ok_and(|file| file.is_file() && file.len() == 0);
    is_marker && root.join(LOCK_FILE).is_file()
}

fn is_alive(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

fn has_foreign_files(root: &Path) -> io::Result<bool> {
    match fs::read_dir(root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        entries => Ok(entries?.flatten().any(|entry| entry.file_name() != LOCK_FILE) && !is_temporary(root)),
    }
}

/// Removes the executor's state, or the whole directory if it is temporary. The caller holds the lock.
pub(crate) fn clean_up(options: &ExecutorOptions) -> io::Result<()> {
    let root = &options.node.root_dir;
    remove_executor_state(root)?;
    if !options.temporary_root || !is_temporary(root) {
        return Ok(());
    }
    empty_trash(root)?;
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_name() != TEMPORARY_MARKER && entry.file_name() != LOCK_FILE {
            tree::remove(&entry.path())?;
        }
    }
    [TEMPORARY_MARKER, LOCK_FILE].iter().try_for_each(|name| fs::remove_file(root.join(name)))?;
    fs::remove_dir(root)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn temporary(root: &Path) -> ExecutorOptions {
        let node = mesolet_config::NodeOptions { root_dir: root.into(), ..Default::default() };
        ExecutorOptions { temporary_root: true, node, ..ExecutorOptions::default() }
    }

    #[test]
    fn a_temporary_directory_is_removed_only_if_the_executor_filled_it() {
        let dir = tempfile::tempdir().unwrap();
        let (own, sandbox) = (dir.path().join("node"), Path::new("/sandbox"));
        let _lock = acquire(&temporary(&own), sandbox).unwrap();
        fs::create_dir_all(own.join("pods/u")).unwrap();
        assert!(acquire(&temporary(dir.path()), sandbox).unwrap_err().to_string().contains("not empty"));
        clean_up(&temporary(dir.path())).unwrap();
        assert!(own.join("pods/u").exists());
        clean_up(&temporary(&own)).unwrap();
        assert!(!own.exists());
    }

    #[test]
    fn a_directory_that_the_agent_would_serve_is_refused() {
        for root in ["node", "/sandbox/node"] {
            assert!(
                acquire(&temporary(Path::new(root)), Path::new("/sandbox"))
                    .unwrap_err()
                    .to_string()
                    .contains("outside the sandbox")
            );
        }
    }

    #[test]
    fn another_kubelets_directory_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("pods/u/plugins")).unwrap();
        let options = ExecutorOptions { temporary_root: false, ..temporary(dir.path()) };
        assert!(acquire(&options, Path::new("/sandbox")).unwrap_err().to_string().starts_with("another kubelet uses"));
    }

    #[test]
    fn what_only_shares_a_name_with_the_executors_files_is_not_removed() {
        for (name, temporary_root) in [("temporary", true), ("executor", false), ("provided", false)] {
            let dir = tempfile::tempdir().unwrap();
            fs::create_dir_all(dir.path().join(name).join("precious")).unwrap();
            let options = ExecutorOptions { temporary_root, ..temporary(dir.path()) };
            assert!(acquire(&options, Path::new("/sandbox")).unwrap_err().to_string().contains("would remove it"));
            assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
        }
    }
}
