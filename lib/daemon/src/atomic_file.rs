//! Atomic replacement of a file: a reader sees the old contents or the new. Errors name the path and keep their kind.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::io_error::with_path;

/// Replaces the file, and returns once the change would survive a loss of power. `mode` ignores the umask.
pub fn write(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    replace(path, contents, mode, true).map_err(|error| with_path("write", path, &error))
}

/// Like [`write`], but does not wait for the disk: safe against a crash of the process, not of the machine.
pub fn write_unsynced(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    replace(path, contents, mode, false).map_err(|error| with_path("write", path, &error))
}

fn replace(path: &Path, contents: &[u8], mode: u32, sync: bool) -> io::Result<()> {
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // A leading dot hides the file from a process that watches the directory for manifests.
    let mut temporary = tempfile::Builder::new().prefix(".").suffix(".tmp").tempfile_in(directory)?;
    temporary.write_all(contents)?;
    temporary.as_file().set_permissions(Permissions::from_mode(mode))?;
    if sync {
        temporary.as_file().sync_all()?;
    }
    temporary.persist(path)?;
    if sync {
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_reader_of_the_old_file_keeps_its_contents() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state");
        write(&path, b"old", 0o600).unwrap();
        let reader = File::open(&path).unwrap();
        write_unsynced(&path, b"new", 0o666).unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "old");
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o666);
    }

    #[test]
    fn a_failure_names_the_file_and_leaves_no_temporary_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("taken");
        fs::create_dir(&path).unwrap();
        assert!(write(&path, b"x", 0o600).unwrap_err().to_string().contains("taken"));
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
