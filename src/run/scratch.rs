//! The local Mesos's directory, which goes with this process however that ends.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

/// Its input ends only with this process. An executor that is being killed may still write, hence the second try. No
/// volume is ever mounted in the directory: those are in the node's own, which the warden removes.
const JANITOR: &str = r#"read -r _; rm -rf -- "$1" || { sleep 2; rm -rf -- "$1"; }"#;

pub(super) struct Scratch {
    directory: TempDir,
    /// Absent on a machine with no shell, where only `kill -9` then leaves the directory.
    janitor: Option<Child>,
}

impl Scratch {
    pub(super) fn new() -> io::Result<Self> {
        let private = PermissionsExt::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("mesolet-run-").permissions(private).tempdir()?;
        let janitor = Command::new("/bin/sh")
            .args(["-c", JANITOR, "mesolet-janitor"])
            .arg(directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Ok(Self { directory, janitor: janitor.ok() })
    }

    pub(super) fn path(&self) -> &Path {
        self.directory.path()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // `TempDir` would recurse, and cross mounts.
        self.directory.disable_cleanup(true);
        _ = mesolet_daemon::tree::remove(self.directory.path());
        if let Some(janitor) = &mut self.janitor {
            _ = janitor.kill();
            _ = janitor.wait();
        }
    }
}
