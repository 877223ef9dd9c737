//! A catalog on disk, so that no pod is stopped by a restart while its source is broken or unreachable.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::NamespacedName;
use serde::{Deserialize, Serialize};

use crate::OpenError;
use crate::catalog::{Catalog, ManifestRead};

const STORE_VERSION: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct StoredManifests {
    version: u32,
    /// In hexadecimal, since a manifest need not be UTF-8.
    manifests: BTreeMap<String, String>,
    /// `Catalog::owners`, under the name that the stored format has for it.
    holders: Vec<(NamespacedName, String)>,
}

pub(crate) struct ManifestStore {
    path: PathBuf,
    on_disk: StoredManifests,
}

impl ManifestStore {
    /// Restores the stored manifests into `catalog`.
    pub(crate) fn open(directory: &Path, catalog: &mut Catalog) -> Result<Self, OpenError> {
        let path = directory.join(format!("{}.json", catalog.source));
        let unusable = |cause| OpenError::UnusableStore { path: path.clone(), cause };
        DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(OpenError::at(directory))?;
        let stored = match ignore_not_found(fs::read(&path)).map_err(OpenError::at(&path))? {
            Some(bytes) => serde_json::from_slice(&bytes).map_err(|error| unusable(error.into()))?,
            None => StoredManifests { version: STORE_VERSION, ..StoredManifests::default() },
        };
        if stored.version != STORE_VERSION {
            let cause = format!("it has version {}, and this mesolet reads {STORE_VERSION}", stored.version);
            return Err(unusable(cause.into()));
        }
        let mut manifests = BTreeMap::new();
        for (name, text) in &stored.manifests {
            let bytes = hex::decode(text).map_err(|error| unusable(error.into()))?;
            manifests.insert(name.clone(), ManifestRead::Bytes(bytes));
        }
        catalog.replace(manifests);
        catalog.owners = stored.holders.iter().cloned().collect();
        Ok(Self { path, on_disk: stored })
    }

    pub(crate) fn save(&mut self, catalog: &Catalog) -> io::Result<()> {
        let stored = StoredManifests {
            version: STORE_VERSION,
            manifests: catalog.manifests().map(|(name, bytes)| (name.to_owned(), hex::encode(bytes))).collect(),
            holders: catalog.owners.clone().into_iter().collect(),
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
    use crate::{ManifestScope, Source};

    #[test]
    fn a_released_store_is_read_without_loss() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../integration/fixtures/df55a1e/kubelet/sources/file.json"),
        );
        let path = dir.path().join("file.json");
        fs::write(&path, stored).unwrap();
        let mut catalog = Catalog::new(Source::File, ManifestScope::Node("node1".to_owned()));
        ManifestStore::open(dir.path(), &mut catalog).unwrap();
        fs::remove_file(&path).unwrap();
        ManifestStore { path: path.clone(), on_disk: StoredManifests::default() }.save(&catalog).unwrap();
        assert_eq!(fs::read_to_string(path).unwrap(), stored);
    }
}
