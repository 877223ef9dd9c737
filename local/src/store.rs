//! A locked directory of versioned JSON records, each replaced atomically.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mesolet_daemon::{atomic_file, ignore_not_found};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::Error;

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    /// Survives a crash of the process.
    Unsynced,
    /// Survives a power loss too.
    Synced,
}

pub(crate) struct RecordStore {
    pub dir: PathBuf,
    lock: File,
}

impl RecordStore {
    pub(crate) fn open(dir: PathBuf) -> Result<Self, Error> {
        let open = || {
            fs::create_dir_all(dir.parent().unwrap_or(&dir))?;
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            File::open(&dir)
        };
        let lock = open().map_err(Error::at(&dir))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { dir, lock }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(dir)),
            Err(TryLockError::Error(error)) => Err(Error::at(&dir)(error)),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.join(format!("{name}.json"))
    }

    pub(crate) fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        read(&self.path(name))
    }

    pub(crate) fn names(&self, prefix: &str) -> Result<Vec<String>, Error> {
        let entries = fs::read_dir(&self.dir).map_err(Error::at(&self.dir))?.flatten();
        let names = entries.filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned()));
        Ok(names.filter(|name| name.starts_with(prefix)).collect())
    }

    pub(crate) fn save(&self, name: &str, record: &impl Serialize, durability: Durability) -> Result<(), Error> {
        let (path, draft) = (self.path(name), self.dir.join("draft"));
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&serde_json::to_vec(&Versioned { version: VERSION, record })?)?;
            if durability == Durability::Unsynced {
                return fs::rename(&draft, &path);
            }
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            self.lock.sync_all()
        };
        write().map_err(Error::at(&path))
    }

    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.path(name);
        ignore_not_found(fs::remove_file(&path)).map(drop).map_err(Error::at(&path))
    }
}

impl Drop for RecordStore {
    /// Closing the descriptor is not enough: a child that another thread has just forked shares the lock until its
    /// exec.
    fn drop(&mut self) {
        _ = self.lock.unlock();
    }
}

/// Reads a record without locking its directory.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let Some(bytes) = ignore_not_found(fs::read(path)).map_err(Error::at(path))? else { return Ok(None) };
    let Versioned { version, record: IgnoredAny } = serde_json::from_slice(&bytes).map_err(Error::damaged(path))?;
    if version != VERSION {
        return Err(Error::Version { path: path.to_owned(), found: version, known: VERSION });
    }
    serde_json::from_slice(&bytes).map(|Versioned { record, .. }| Some(record)).map_err(Error::damaged(path))
}

/// Writes a record that has only one writer, without locking or syncing.
pub(crate) fn write(path: &Path, record: &impl Serialize) -> Result<(), Error> {
    let bytes = serde_json::to_vec_pretty(&Versioned { version: VERSION, record }).map_err(io::Error::from);
    atomic_file::write_unsynced(path, &bytes.map_err(Error::at(path))?, 0o600).map_err(Error::Write)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_has_one_owner_at_a_time() {
        let dir = tempfile::tempdir().unwrap();
        let _first = RecordStore::open(dir.path().join("meta")).unwrap();
        assert!(matches!(RecordStore::open(dir.path().join("meta")), Err(Error::Locked(_))));
    }

    #[test]
    fn a_newer_or_damaged_record_is_refused_and_kept() {
        let dir = tempfile::tempdir().unwrap();
        let store = RecordStore::open(dir.path().to_owned()).unwrap();
        store.save("a", &7, Durability::Synced).unwrap();
        assert_eq!(store.load("a").unwrap(), Some(7));
        fs::write(store.path("a"), r#"{"version":2,"record":{"new":true}}"#).unwrap();
        assert!(matches!(store.load::<u32>("a"), Err(Error::Version { found: 2, .. })));
        fs::write(store.path("a"), "{").unwrap();
        assert!(matches!(store.load::<u32>("a"), Err(Error::Damaged { .. })));
        assert_eq!(store.names("a").unwrap(), ["a"]);
    }
}
