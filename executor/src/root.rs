//! The node's private directory: claiming it, and leaving it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use mesolet_daemon::{DirLock, LockError};
use mesolet_kubelet::Node;

use crate::Options;
use crate::checkpoint::Checkpoint;

/// Marks a directory that an executor made to be removed.
const TEMPORARY: &str = "temporary";
const LOCK: &str = "lock";
/// For the warden of a dead executor. Mesos allows a minute to subscribe.
const WAIT_FOR_SWEEP: Duration = Duration::from_secs(45);
/// For a holder that lives, and may just be exiting.
const WAIT_FOR_EXIT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(20);

/// The error is what the scheduler is told.
pub(crate) fn claim(options: &Options, sandbox: &Path) -> Result<DirLock, String> {
    let root = &options.node.root_dir;
    let named = |error: io::Error| format!("node directory {}: {error}", root.display());
    if root.is_relative() || root.starts_with(sandbox) {
        let rule =
            "it holds Secrets, so --root-dir must be an absolute path outside the sandbox, which the agent serves";
        return Err(named(io::Error::other(rule)));
    }
    if options.temporary_root && holds_something_else(root).map_err(named)? {
        return Err(named(io::Error::other("it is not empty, and --temporary-root would remove it; choose another")));
    }
    let start = Instant::now();
    let lock = loop {
        DirBuilder::new().recursive(true).mode(0o750).create(root).map_err(named)?;
        let error = match DirLock::acquire(root) {
            Ok(lock) => break lock,
            Err(error) => error,
        };
        let patience = match &error {
            LockError::Held { pid: Some(pid), .. } if is_alive(*pid) => WAIT_FOR_EXIT,
            LockError::Held { .. } => WAIT_FOR_SWEEP,
            LockError::Io { .. } => Duration::ZERO,
        };
        if start.elapsed() >= patience {
            return Err(format!("node directory {error} with the executor's --root-dir"));
        }
        std::thread::sleep(RETRY);
    };
    if options.temporary_root {
        fs::write(root.join(TEMPORARY), "").map_err(named)?;
    }
    forget(root).map_err(named)?;
    Ok(lock)
}

/// What one incarnation keeps is nothing to another.
fn forget(root: &Path) -> io::Result<()> {
    _ = fs::remove_dir_all(Node::provided_volumes(root));
    Checkpoint::erase(root)
}

fn is_alive(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

fn holds_something_else(root: &Path) -> io::Result<bool> {
    match fs::read_dir(root) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        entries => Ok(entries?.flatten().any(|entry| entry.file_name() != LOCK) && !root.join(TEMPORARY).exists()),
    }
}

/// The last thing done under the lock.
pub(crate) fn leave(options: &Options) -> io::Result<()> {
    let root = &options.node.root_dir;
    forget(root)?;
    if !options.temporary_root || !root.join(TEMPORARY).exists() {
        return Ok(());
    }
    // Through a mount that is left, a removal would reach the host's own files.
    if has_mount_below(&root.canonicalize()?, &String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?)) {
        return Err(io::Error::other("a volume is still mounted in it"));
    }
    for entry in fs::read_dir(root)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else if entry.file_name() != TEMPORARY && entry.file_name() != LOCK {
            fs::remove_file(entry.path())?;
        }
    }
    [TEMPORARY, LOCK].iter().try_for_each(|name| fs::remove_file(root.join(name)))?;
    fs::remove_dir(root)
}

fn has_mount_below(root: &Path, mountinfo: &str) -> bool {
    let escapes = [("\\", "\\134"), (" ", "\\040"), ("\t", "\\011"), ("\n", "\\012")];
    let prefix = escapes.iter().fold(format!("{}/", root.display()), |text, (from, to)| text.replace(from, to));
    mountinfo.lines().filter_map(|line| line.split(' ').nth(4)).any(|point| point.starts_with(&prefix))
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn temporary(root: &Path) -> Options {
        let words = ["executor", "--temporary-root", "--root-dir", root.to_str().unwrap()];
        Options::from_arg_matches(&Options::augment_args(Command::new("executor")).get_matches_from(words)).unwrap()
    }

    #[test]
    fn a_temporary_directory_is_removed_only_if_the_executor_filled_it() {
        let dir = tempfile::tempdir().unwrap();
        let (own, sandbox) = (dir.path().join("node"), Path::new("/sandbox"));
        let _lock = claim(&temporary(&own), sandbox).unwrap();
        fs::create_dir_all(own.join("pods/u")).unwrap();
        assert!(claim(&temporary(dir.path()), sandbox).unwrap_err().contains("not empty"));
        leave(&temporary(dir.path())).unwrap();
        assert!(own.join("pods/u").exists());
        leave(&temporary(&own)).unwrap();
        assert!(!own.exists());
    }

    #[test]
    fn a_directory_that_the_agent_would_serve_is_refused() {
        for root in ["node", "/sandbox/node"] {
            assert!(
                claim(&temporary(Path::new(root)), Path::new("/sandbox")).unwrap_err().contains("outside the sandbox")
            );
        }
    }

    #[test]
    fn a_mount_is_found_whatever_its_path_holds() {
        let mountinfo = "90 20 0:50 / /srv/a\\040b/pods/u/volumes/v rw - tmpfs tmpfs rw\n";
        assert!(has_mount_below(Path::new("/srv/a b"), mountinfo));
        assert!(!has_mount_below(Path::new("/srv/a"), mountinfo));
    }
}
