//! Links a task's persistent volumes to where the kubelet looks for them.
//!
//! Pods use a volume at its path in the agent's work directory. It is not in the sandbox: see
//! [`mesolet_contract::volumes::CONTAINER_PATH`].

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use mesolet_proto::v1::Resource;
use mesolet_proto::validate_id;
use tracing::warn;

/// From `WORK_DIR/slaves/AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER` up to `WORK_DIR`.
const SANDBOX_DEPTH: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the persistent volume {name:?}: {error}")]
pub(crate) struct LinkError {
    name: String,
    error: io::Error,
}

pub(crate) struct Volumes {
    pub(crate) sandbox: PathBuf,
    /// Where the kubelet looks for a link with the PersistentVolume's name. `None` if another process has locked the
    /// node's directory.
    pub(crate) link_dir: Option<PathBuf>,
}

impl Volumes {
    /// Returns the names that it has linked.
    pub(crate) fn link(&self, resources: &[Resource]) -> Result<Vec<String>, LinkError> {
        let mut names = Vec::new();
        for (volume, name) in resources.iter().filter_map(|volume| Some((volume, volume.persistence_id()?))) {
            if let Err(error) = self.link_one(volume, name) {
                self.unlink(&names);
                return Err(LinkError { name: name.to_owned(), error });
            }
            names.push(name.to_owned());
        }
        Ok(names)
    }

    fn link_one(&self, volume: &Resource, name: &str) -> io::Result<()> {
        validate_id(name).map_err(io::Error::other)?;
        let work_dir = self.sandbox.ancestors().nth(SANDBOX_DEPTH).unwrap_or(Path::new("/"));
        let role = volume.reserved_role().unwrap_or_default().replace('/', " ");
        let path = work_dir.join("volumes/roles").join(role).join(name);
        if !path.is_dir() {
            return Err(io::Error::other(format!("the container runtime's file system has no {}", path.display())));
        }
        let Some(link_dir) = &self.link_dir else { return Ok(()) };
        fs::create_dir_all(link_dir)?;
        _ = fs::remove_file(link_dir.join(name));
        symlink(path, link_dir.join(name))
    }

    pub(crate) fn unlink(&self, names: &[String]) {
        let Some(link_dir) = &self.link_dir else { return };
        for name in names {
            _ = fs::remove_file(link_dir.join(name))
                .inspect_err(|error| warn!("cannot unlink the volume {name}: {error}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_is_found_under_its_role_and_its_data_outlives_the_link() {
        let dir = tempfile::tempdir().unwrap();
        let (path, link_dir) = (dir.path().join("volumes/roles/eng web/pvc-1"), dir.path().join("links"));
        fs::create_dir_all(&path).unwrap();
        let volumes = Volumes {
            sandbox: dir.path().join("slaves/a/frameworks/f/executors/e/runs/c"),
            link_dir: Some(link_dir.clone()),
        };
        let volume = |id| {
            let resource =
                json!({"name": "disk", "type": "SCALAR", "role": "eng/web", "disk": {"persistence": {"id": id}}});
            serde_json::from_value(resource).unwrap()
        };
        let names = volumes.link(&[volume("pvc-1")]).unwrap();
        fs::write(link_dir.join("pvc-1/data"), "kept").unwrap();
        volumes.unlink(&names);
        for bad in ["pvc-2", ".."] {
            assert!(volumes.link(&[volume("pvc-1"), volume(bad)]).unwrap_err().to_string().contains(bad));
        }
        assert_eq!(
            (fs::read_dir(link_dir).unwrap().count(), fs::read(path.join("data")).unwrap()),
            (0, b"kept".to_vec())
        );
    }
}
