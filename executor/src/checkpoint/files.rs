//! The checkpoint's files. Each is versioned, replaced atomically, and kept twice.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mesolet_daemon::{atomic_file, ignore_not_found};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::warn;

const VERSION: u32 = 1;
const SPARE_DIR: &str = "spare";

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    content: T,
}

pub(super) enum ReadResult<T> {
    Intact(T),
    Absent,
    /// Neither copy can be read.
    Damaged,
}

#[derive(Clone)]
pub(super) struct Files(pub(super) PathBuf);

impl<T> ReadResult<T> {
    pub(super) fn intact(self) -> Option<T> {
        if let Self::Intact(content) = self { Some(content) } else { None }
    }
}

impl Files {
    fn copies(&self, name: &str) -> [PathBuf; 2] {
        [self.0.join(name), self.0.join(SPARE_DIR).join(name)]
    }

    /// The names that have either copy in `folder`, which is created if it is missing.
    pub(super) fn list(&self, folder: &str) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for path in self.copies(folder) {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            for entry in fs::read_dir(path)? {
                names.insert(entry?.file_name().to_string_lossy().into_owned());
            }
        }
        Ok(names)
    }

    /// The spare copy is written first, so that it is never older than the main copy.
    pub(super) fn write<T: Serialize>(&self, name: &str, content: &T) -> io::Result<()> {
        let ([main, spare], bytes) = (self.copies(name), serde_json::to_vec(&Stored { version: VERSION, content })?);
        if atomic_file::write_unsynced(&spare, &bytes, 0o600).is_err() {
            _ = fs::remove_file(spare);
        }
        atomic_file::write_unsynced(&main, &bytes, 0o600)
    }

    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        self.copies(name).iter().rev().try_for_each(|path| ignore_not_found(fs::remove_file(path)).map(drop))
    }

    /// Fails only for a version that this program does not know.
    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> io::Result<ReadResult<T>> {
        let [main, spare] = self.copies(name);
        Ok(match (read(&main)?, read(&spare)) {
            (ReadResult::Intact(content), _) => ReadResult::Intact(content),
            (_, Ok(ReadResult::Intact(content))) => {
                warn!("{} is damaged or missing, so its spare copy is used", main.display());
                _ = fs::read(spare).and_then(|bytes| atomic_file::write_unsynced(&main, &bytes, 0o600));
                ReadResult::Intact(content)
            }
            (ReadResult::Absent, Ok(ReadResult::Absent)) => ReadResult::Absent,
            _ => {
                warn!("{} is damaged, and has no good copy", main.display());
                ReadResult::Damaged
            }
        })
    }
}

/// The parser's message could quote a Secret, so it is dropped.
fn read<T: DeserializeOwned>(path: &Path) -> io::Result<ReadResult<T>> {
    let Ok(bytes) = ignore_not_found(fs::read(path)) else { return Ok(ReadResult::Damaged) };
    let Some(bytes) = bytes else { return Ok(ReadResult::Absent) };
    let Ok(Stored::<&RawValue> { version, content }) = serde_json::from_slice(&bytes) else {
        return Ok(ReadResult::Damaged);
    };
    if version != VERSION {
        return Err(io::Error::other(format!("{} has version {version}, which needs a newer mesolet", path.display())));
    }
    Ok(serde_json::from_str(content.get()).map_or(ReadResult::Damaged, ReadResult::Intact))
}
