//! A source's last good manifests on disk, so that no pod is stopped by a restart while the source is broken or
//! unreachable.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::PodName;
use serde::{Deserialize, Serialize};

use crate::catalog::{Catalog, ManifestRead};
use crate::{OpenError, Source};

const VERSION: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct StoredManifests {
    version: u32,
    /// In hexadecimal, since a manifest need not be UTF-8.
    manifests: BTreeMap<String, String>,
    /// The manifest that owns each pod's name.
    holders: Vec<(PodName, String)>,
}

pub(crate) struct ManifestStore {
    path: PathBuf,
    on_disk: StoredManifests,
}

impl ManifestStore {
    /// Restores the stored manifests into `catalog`.
    pub(crate) fn open(directory: &Path, source: Source, catalog: &mut Catalog) -> Result<Self, OpenError> {
        let path = directory.join(format!("{source}.json"));
        let damaged = |cause| OpenError::DamagedStore { path: path.clone(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(OpenError::at(directory))?;
        let stored = match ignore_not_found(fs::read(&path)).map_err(OpenError::at(&path))? {
            Some(bytes) => serde_json::from_slice(&bytes).map_err(|error| damaged(error.into()))?,
            None => StoredManifests { version: VERSION, ..StoredManifests::default() },
        };
        if stored.version != VERSION {
            return Err(OpenError::StoreVersion { path, found: stored.version, known: VERSION });
        }
        let mut manifests = BTreeMap::new();
        for (name, text) in &stored.manifests {
            let bytes = hex::decode(text).map_err(|error| damaged(error.into()))?;
            manifests.insert(name.clone(), ManifestRead::Bytes(bytes));
        }
        catalog.restore(manifests, stored.holders.iter().cloned().collect());
        Ok(Self { path, on_disk: stored })
    }

    pub(crate) fn save(&mut self, catalog: &Catalog) -> io::Result<()> {
        let stored = StoredManifests {
            version: VERSION,
            manifests: catalog.manifests().map(|(name, bytes)| (name.to_owned(), hex::encode(bytes))).collect(),
            holders: catalog.owners().clone().into_iter().collect(),
        };
        if stored != self.on_disk {
            // Manifests may hold Secrets.
            atomic_file::write(&self.path, &serde_json::to_vec(&stored)?, 0o600)?;
            self.on_disk = stored;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_store_is_read_without_loss() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../integration/fixtures/df55a1e/kubelet/sources/file.json"),
        );
        let path = dir.path().join("file.json");
        fs::write(&path, stored).unwrap();
        let mut catalog = Catalog::new(Source::File, crate::ManifestScope::Node("node1".to_owned()));
        ManifestStore::open(dir.path(), Source::File, &mut catalog).unwrap();
        fs::remove_file(&path).unwrap();
        ManifestStore { path: path.clone(), on_disk: StoredManifests::default() }.save(&catalog).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), stored);
    }
}
