//! `hostPath`: a path on the node.

use std::fs::{self, DirBuilder, FileType, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::HostPathVolumeSource;

use super::error::VolumeError;
use super::{MountedVolume, Plugin, blocking, checkpoint};
use crate::pod_context::PodContext;

pub(super) struct HostPath<'a>(pub(super) &'a HostPathVolumeSource);

#[async_trait]
impl Plugin for HostPath<'_> {
    fn name(&self) -> &'static str {
        "kubernetes.io~host-path"
    }

    async fn set_up(&self, _: &PodContext<'_>, dir: PathBuf) -> Result<MountedVolume, VolumeError> {
        let volume = self.check().await?;
        if checkpoint::load(&dir).is_none() {
            checkpoint::save(&dir, &volume);
        }
        Ok(volume)
    }

    fn recover(&self, _: &PodContext<'_>, dir: &Path) -> Option<MountedVolume> {
        checkpoint::load(dir).filter(|volume| volume.path == self.path())
    }
}

impl HostPath<'_> {
    fn path(&self) -> PathBuf {
        Path::new("/").join(&self.0.path)
    }

    pub(super) async fn check(&self) -> io::Result<MountedVolume> {
        let (path, kind) = (self.path(), self.0.type_.clone().unwrap_or_default());
        blocking(move || create_and_check_type(&path, &kind).map(|()| MountedVolume::new(path))).await
    }
}

fn create_and_check_type(path: &Path, kind: &str) -> io::Result<()> {
    let with_path = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
    match kind {
        // With no type, the runtime creates a missing path as a directory.
        "" => return Ok(()),
        _ if path.exists() => {}
        "DirectoryOrCreate" => DirBuilder::new().recursive(true).mode(0o755).create(path).map_err(with_path)?,
        "FileOrCreate" => drop(OpenOptions::new().append(true).create(true).mode(0o644).open(path).map_err(with_path)?),
        _ => {}
    }
    let (has_type, noun): (fn(&FileType) -> bool, _) = match kind {
        "Directory" | "DirectoryOrCreate" => (FileType::is_dir, "directory"),
        "File" | "FileOrCreate" => (FileType::is_file, "file"),
        "Socket" => (FileType::is_socket, "socket file"),
        "CharDevice" => (FileType::is_char_device, "character device"),
        "BlockDevice" => (FileType::is_block_device, "block device"),
        _ => return Err(io::Error::other(format!("{kind:?} is not a hostPath type"))),
    };
    if fs::metadata(path).is_ok_and(|found| has_type(&found.file_type())) {
        return Ok(());
    }
    Err(io::Error::other(format!("hostPath type check failed: {} is not a {noun}", path.display())))
}
