//! Preserves the mounts inside a volume whose files the kubelet replaces.
//!
//! A mount is attached to the file that was at its path when the container started, and is lost if that file is
//! removed. So that file is moved into each new generation, and the kernel moves the mount with it.

use std::collections::BTreeSet;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::{ignore_not_found, tree};
use mesolet_pod::PodExt;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::clean_path;

/// The paths within `volume` at which some container has another mount.
pub(super) fn mount_points(pod: &Pod, volume: &str) -> BTreeSet<PathBuf> {
    let ephemeral = mesolet_pod::ephemeral_containers(pod);
    let mut points = BTreeSet::new();
    for container in pod.all_containers().chain(ephemeral.iter().map(|(container, _)| container)) {
        let mounts = container.volume_mounts.as_deref().unwrap_or_default();
        let paths = mounts.iter().map(|mount| mount.mount_path.as_str());
        let paths = paths.chain(container.termination_message_path.as_deref()).chain(["/etc/hosts"]);
        let paths = Vec::from_iter(paths.map(|path| PathBuf::from(clean_path(path))));
        for outer in mounts.iter().filter(|mount| mount.name == volume && mount.sub_path.is_none()) {
            let outer = clean_path(&outer.mount_path);
            points.extend(paths.iter().filter_map(|inner| inner.strip_prefix(&outer).ok()).map(Path::to_owned));
        }
    }
    points.remove(Path::new(""));
    points
}

/// Moves the mount point into `generation`, which is written but not yet current. The mount point also gets the new
/// generation's contents, because other containers may see the same path with nothing mounted on it.
pub(super) fn carry_over(dir: &Path, point: &Path, generation: &Path) -> io::Result<()> {
    let dir = dir.canonicalize()?;
    let Ok(old) = dir.join(point).canonicalize() else { return Ok(()) };
    // A mount point outside every generation is never removed, so it need not move.
    let Some(within) = old.strip_prefix(&dir).ok().filter(|it| it.as_os_str().as_encoded_bytes().starts_with(b".."))
    else {
        return Ok(());
    };
    let new = dir.join(generation).join(point);
    if old.is_dir() {
        move_entries(&new, &old)?;
    } else {
        let contents = ignore_not_found(fs::read(&new))?.unwrap_or_default();
        if fs::read(&old)? != contents {
            // Not truncated first, so that no reader finds it empty.
            let file = fs::File::options().write(true).open(&old)?;
            file.write_all_at(&contents, 0)?;
            file.set_len(contents.len() as u64)?;
        }
        if let Ok(metadata) = fs::metadata(&new) {
            fs::set_permissions(&old, metadata.permissions())?;
        }
    }
    tree::remove(&new)?;
    new.parent().map_or(Ok(()), fs::create_dir_all)?;
    // A link replaces the mount point in the same rename, so that the old path is valid at every moment.
    let up = PathBuf::from("../".repeat(within.iter().count() - 1));
    symlink(up.join(generation).join(point), &new)?;
    renameat_with(CWD, &old, CWD, &new, RenameFlags::EXCHANGE)
        .or_else(|_| fs::remove_file(&new).and_then(|()| fs::rename(&old, &new)))
}

/// Replaces the entries of `to` with those of `from`. A name that is in both exists at every moment.
fn move_entries(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(to)? {
        let entry = entry?;
        if !from.join(entry.file_name()).exists() {
            tree::remove(&entry.path())?;
        }
    }
    for entry in Vec::from_iter(ignore_not_found(fs::read_dir(from))?.into_iter().flatten()) {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        renameat_with(CWD, &source, CWD, &target, RenameFlags::EXCHANGE)
            .or_else(|_| tree::remove(&target).and_then(|()| fs::rename(&source, &target)))?;
    }
    Ok(())
}
