//! `hostPath`: a path on the node.

use std::fs::{self, DirBuilder, FileType, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use k8s_openapi::api::core::v1::HostPathVolumeSource;

use super::{MountedVolume, SetUpResult, blocking, checkpoint};

pub(super) async fn set_up(source: &HostPathVolumeSource, dir: &Path) -> SetUpResult {
    let volume = check(source).await?;
    if checkpoint::load(dir).is_none() {
        checkpoint::save(dir, &volume);
    }
    Ok(volume)
}

pub(super) fn recover(source: &HostPathVolumeSource, dir: &Path) -> Option<MountedVolume> {
    checkpoint::load(dir).filter(|volume| volume.path == Path::new("/").join(&source.path))
}

pub(super) async fn check(source: &HostPathVolumeSource) -> io::Result<MountedVolume> {
    let (path, kind) = (Path::new("/").join(&source.path), source.type_.clone().unwrap_or_default());
    blocking(move || create_and_check_type(&path, &kind).map(|()| MountedVolume::new(path))).await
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
