//! The local Mesos's temporary directory, which is removed however this process ends.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// The script's standard input closes only when this process is gone. It tries twice, since an executor that is being
/// killed may still write. `rm -rf` is safe: volumes are mounted only in the node's directory, not in this one.
const CLEANUP_SCRIPT: &str = r#"read -r _; rm -rf -- "$1" || { sleep 2; rm -rf -- "$1"; }"#;

pub(super) struct ScratchDir {
    directory: TempDir,
    /// The shell that runs the script. On a machine with no shell it is absent, and `kill -9` leaves the directory.
    cleaner: Option<Child>,
}

impl ScratchDir {
    pub(super) fn new() -> io::Result<Self> {
        let private = PermissionsExt::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("mesolet-run-").permissions(private).tempdir()?;
        let cleaner = Command::new("/bin/sh")
            .args(["-c", CLEANUP_SCRIPT, "mesolet-janitor"])
            .arg(directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Ok(Self { directory, cleaner: cleaner.ok() })
    }

    pub(super) fn path(&self) -> &Path {
        self.directory.path()
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        // `TempDir` would recurse, and cross mounts.
        self.directory.disable_cleanup(true);
        _ = mesolet_daemon::tree::remove(self.directory.path());
        if let Some(cleaner) = &mut self.cleaner {
            _ = cleaner.kill();
            _ = cleaner.wait();
        }
    }
}
