//! A program's output, in a file that is rotated by size.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

const MAX_BYTES: u64 = 10 << 20;
const OLD_FILES: u32 = 2;

pub(crate) struct RotatingLog {
    pub(crate) path: PathBuf,
    max_bytes: u64,
}

impl RotatingLog {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, max_bytes: MAX_BYTES }
    }

    /// Opens the file each time, which is cheap at a daemon's rate of logging, and recreates a file that was removed.
    pub(crate) fn append(&self, bytes: &[u8]) -> io::Result<()> {
        let mut file = File::options().append(true).create(true).open(&self.path)?;
        file.write_all(bytes)?;
        if file.metadata()?.len() < self.max_bytes {
            return Ok(());
        }
        let old = |age: u32| self.path.with_added_extension(age.to_string());
        for age in (1..OLD_FILES).rev() {
            _ = fs::rename(old(age), old(age + 1));
        }
        fs::rename(&self.path, old(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_files_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let log = RotatingLog { path: dir.path().join("p.log"), max_bytes: 2 };
        b"abcdefg".chunks(1).for_each(|byte| log.append(byte).unwrap());
        assert_eq!(
            ["p.log.2", "p.log.1", "p.log"].map(|name| fs::read_to_string(dir.path().join(name)).unwrap()),
            ["cd", "ef", "g"]
        );
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 3);
    }
}
