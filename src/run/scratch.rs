//! The local Mesos's temporary directory, which is removed however this process ends.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

/// The script's standard input closes only when this process is gone. It tries twice, since an executor that is being
/// killed may still write. `rm -rf` is safe: volumes are mounted only in the node's directory, not in this one.
const CLEANUP_SCRIPT: &str = r#"read -r _; rm -rf -- "$1" || { sleep 2; rm -rf -- "$1"; }"#;

pub(super) struct ScratchDir {
    pub(super) path: PathBuf,
    /// The shell that runs the script. On a machine with no shell it is absent, and `kill -9` leaves the directory.
    cleaner: Option<Child>,
}

impl ScratchDir {
    pub(super) fn new() -> io::Result<Self> {
        let private = PermissionsExt::from_mode(0o700);
        // A `TempDir` would remove itself by recursing, and cross mounts.
        let path = tempfile::Builder::new().prefix("mesolet-run-").permissions(private).tempdir()?.keep();
        let cleaner = Command::new("/bin/sh")
            .args(["-c", CLEANUP_SCRIPT, "mesolet-janitor"])
            .arg(&path)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Ok(Self { path, cleaner: cleaner.ok() })
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        _ = mesolet_daemon::tree::remove(&self.path);
        if let Some(cleaner) = &mut self.cleaner {
            _ = cleaner.kill();
            _ = cleaner.wait();
        }
    }
}
