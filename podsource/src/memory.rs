//! A source's last good manifests on disk, so that a restart while the source is broken or away ends no pod.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mesolet_daemon::atomic_file;
use mesolet_pod::PodName;
use serde::{Deserialize, Serialize};

use crate::Source;
use crate::catalog::{Catalog, Reading};

const VERSION: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// In hexadecimal, since a manifest need not be UTF-8.
    manifests: BTreeMap<String, String>,
    holders: Vec<(PodName, String)>,
}

pub(crate) struct Memory {
    path: PathBuf,
    on_disk: Stored,
}

impl Memory {
    /// Fills the catalog with what was remembered.
    pub(crate) fn open(directory: &Path, source: Source, catalog: &mut Catalog) -> io::Result<Self> {
        let path = directory.join(format!("{source}.json"));
        let damaged = |cause: String| {
            let advice = "remove it to start without the source's last good pods";
            io::Error::other(format!("{}: {cause}; {advice}", path.display()))
        };
        DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(|error| named(directory, error))?;
        let stored: Stored = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => Stored { version: VERSION, ..Stored::default() },
            Err(error) => return Err(named(&path, error)),
        };
        if stored.version != VERSION {
            return Err(damaged(format!("it has version {}, and this mesolet reads {VERSION}", stored.version)));
        }
        let manifests =
            stored.manifests.iter().map(|(name, text)| Ok((name.clone(), Reading::Bytes(hex::decode(text)?))));
        let manifests =
            manifests.collect::<Result<_, hex::FromHexError>>().map_err(|error| damaged(error.to_string()))?;
        catalog.restore(manifests, stored.holders.iter().cloned().collect());
        Ok(Self { path, on_disk: stored })
    }

    pub(crate) fn save(&mut self, catalog: &Catalog) -> io::Result<()> {
        let stored = Stored {
            version: VERSION,
            manifests: catalog.manifests().map(|(name, bytes)| (name.to_owned(), hex::encode(bytes))).collect(),
            holders: catalog.holders().clone().into_iter().collect(),
        };
        if stored != self.on_disk {
            // Manifests may hold Secrets.
            atomic_file::write(&self.path, &serde_json::to_vec(&stored)?, 0o600).map_err(|e| named(&self.path, e))?;
            self.on_disk = stored;
        }
        Ok(())
    }
}

pub(crate) fn named(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_manifests_open_whole() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../integration/fixtures/df55a1e/kubelet/sources/file.json"),
        );
        let path = dir.path().join("file.json");
        fs::write(&path, stored).unwrap();
        let mut catalog = Catalog::new(Source::File, crate::Scope::Node("node1".to_owned()));
        Memory::open(dir.path(), Source::File, &mut catalog).unwrap();
        fs::remove_file(&path).unwrap();
        Memory { path: path.clone(), on_disk: Stored::default() }.save(&catalog).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), stored);
    }
}
