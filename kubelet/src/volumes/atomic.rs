//! Replaces all of a volume's files at once. The layout is upstream's, because programs watch it for changes.
//!
//! Each version of the files, a *generation*, is a directory named by a timestamp. `..data` links to the current one,
//! and each top-level name links into `..data`, so replacing that one link changes every file.
//!
//! A mount inside the volume is attached to the file that was at its path when the container started, and is lost if
//! that file is removed. So that file is moved into each new generation, and the kernel moves the mount with it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::{ignore_not_found, tree};
use mesolet_pod::PodExt;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{VolumeError, clean_path};

const DATA: &str = "..data";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct File {
    pub(super) bytes: Vec<u8>,
    pub(super) mode: u32,
    pub(super) owner: Option<u32>,
}

/// Keyed by paths from [`validate_path`].
pub(super) type Files = BTreeMap<PathBuf, File>;

pub(super) fn validate_path(path: &str) -> Result<PathBuf, VolumeError> {
    let clean: PathBuf = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
    let is_normal = clean.components().all(|part| matches!(part, Component::Normal(_)));
    if is_normal && clean.to_str().is_some_and(|clean| !clean.is_empty() && !clean.starts_with("..")) {
        return Ok(clean);
    }
    Err(VolumeError::InvalidPath(path.to_owned()))
}

/// The mounts into and out of the volume, which an update must preserve.
#[derive(Default)]
pub(super) struct MountsInUse {
    pub(super) mount_points: BTreeSet<PathBuf>,
    /// The inodes of the directories that are mounted as sub-paths.
    pub(super) sub_paths: BTreeSet<u64>,
}

/// With a `group`, that group owns every file and can read it.
pub(super) fn write(dir: &Path, mut files: Files, group: Option<u32>, in_use: &MountsInUse) -> io::Result<()> {
    if group.is_some() {
        files.values_mut().for_each(|file| file.mode |= 0o440);
    }
    if !is_up_to_date(&dir.join(DATA), &files, &in_use.mount_points) {
        let generation = PathBuf::from(jiff::Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S.%9f").to_string());
        if let Err(error) = write_generation(&dir.join(&generation), &files, group) {
            _ = tree::remove(&dir.join(&generation));
            return Err(error);
        }
        // A nested mount point is moved before the one that contains it, while its path is still valid.
        for point in in_use.mount_points.iter().rev() {
            if let Err(error) = carry_over(dir, point, &generation) {
                tracing::warn!("cannot preserve the mount at {}: {error}", dir.join(point).display());
            }
        }
        let next = dir.join("..data_tmp");
        ignore_not_found(fs::remove_file(&next))?;
        link(&generation, &next, group)?;
        fs::rename(&next, dir.join(DATA))?;
    }
    link_names(dir, group)?;
    remove_outdated(dir, &in_use.sub_paths)
}

/// Links each top-level name of the current generation. Fails if there is no generation yet.
pub(super) fn link_names(dir: &Path, group: Option<u32>) -> io::Result<()> {
    for entry in fs::read_dir(dir.join(DATA))? {
        let name = entry?.file_name();
        if dir.join(&name).symlink_metadata().is_err() {
            link(&Path::new(DATA).join(&name), &dir.join(&name), group)?;
        }
    }
    Ok(())
}

fn link(target: &Path, path: &Path, group: Option<u32>) -> io::Result<()> {
    symlink(target, path).and_then(|()| lchown(path, None, group))
}

fn remove_outdated(dir: &Path, sub_paths: &BTreeSet<u64>) -> io::Result<()> {
    let current = fs::read_link(dir.join(DATA))?;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (name, path) = (entry.file_name(), entry.path());
        let is_outdated = if entry.file_type()?.is_symlink() {
            !path.exists()
        } else {
            // An entry that is neither a link nor a generation is the mount point of another volume.
            name.as_encoded_bytes().starts_with(b"..") && name != current && !contains_inode(&path, sub_paths)
        };
        if is_outdated {
            tree::remove(&path)?;
        }
    }
    Ok(())
}

fn contains_inode(generation: &Path, inodes: &BTreeSet<u64>) -> bool {
    let mut found = false;
    _ = tree::walk(generation, &|| inodes.is_empty(), |_, file| found |= inodes.contains(&file.ino()));
    found
}

fn is_up_to_date(generation: &Path, files: &Files, mount_points: &BTreeSet<PathBuf>) -> bool {
    let is_file = |path: &Path| fs::symlink_metadata(generation.join(path)).is_ok_and(|found| found.is_file());
    let same = |(path, file): (&PathBuf, &File)| {
        let path = generation.join(path);
        fs::symlink_metadata(&path).is_ok_and(|found| found.is_file() && found.mode() & 0o777 == file.mode)
            && fs::read(&path).is_ok_and(|bytes| bytes == file.bytes)
    };
    let extra_mount_points = mount_points.iter().filter(|point| !files.contains_key(*point) && is_file(point)).count();
    let mut count = 0;
    tree::walk(generation, &|| false, |_, found| count += usize::from(!found.is_dir())).is_ok()
        && count == files.len() + extra_mount_points
        && files.iter().all(same)
}

fn write_generation(generation: &Path, files: &Files, group: Option<u32>) -> io::Result<()> {
    let set_owner_and_mode = |path: &Path, owner, mode| {
        chown(path, owner, group)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    let dirs: BTreeSet<_> = files.keys().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect();
    for dir in dirs.into_iter().map(|dir| generation.join(dir)) {
        fs::create_dir(&dir)?;
        set_owner_and_mode(&dir, None, if group.is_some() { 0o2755 } else { 0o755 })?;
    }
    for (name, file) in files {
        let path = generation.join(name);
        let written = fs::write(&path, &file.bytes).and_then(|()| set_owner_and_mode(&path, file.owner, file.mode));
        written.map_err(|error| io::Error::new(error.kind(), format!("writing {}: {error}", name.display())))?;
    }
    Ok(())
}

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
fn carry_over(dir: &Path, point: &Path, generation: &Path) -> io::Result<()> {
    let dir = dir.canonicalize()?;
    let Ok(old) = dir.join(point).canonicalize() else { return Ok(()) };
    // A mount point outside every generation is never removed, so it need not move.
    let within = old.strip_prefix(&dir).ok().filter(|it| it.as_os_str().as_encoded_bytes().starts_with(b".."));
    let Some(within) = within else { return Ok(()) };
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

#[cfg(test)]
mod tests {
    use super::*;

    fn put(dir: &Path, files: &[(&str, &str)]) -> io::Result<PathBuf> {
        put_with(dir, files, &MountsInUse::default())
    }

    fn put_with(dir: &Path, files: &[(&str, &str)], in_use: &MountsInUse) -> io::Result<PathBuf> {
        let file = |(path, text): &(&str, &str)| {
            (validate_path(path).unwrap(), File { bytes: text.as_bytes().into(), mode: 0o640, owner: None })
        };
        write(dir, files.iter().map(file).collect(), None, in_use)?;
        fs::read_link(dir.join(DATA))
    }

    fn names(dir: &Path) -> BTreeSet<PathBuf> {
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into()).collect()
    }

    #[test]
    fn writing_the_same_files_keeps_the_generation() {
        let dir = tempfile::tempdir().unwrap();
        let first = put(dir.path(), &[("a", "1"), ("./sub/b", "2")]).unwrap();
        assert_eq!(fs::read_to_string(dir.path().join("sub/b")).unwrap(), "2");
        assert_eq!(put(dir.path(), &[("a", "1"), ("sub/b", "2")]).unwrap(), first);
    }

    #[test]
    fn an_update_removes_old_files_but_not_the_mount_point_of_another_volume() {
        let dir = tempfile::tempdir().unwrap();
        put(dir.path(), &[("a", "1"), ("sub/b", "2")]).unwrap();
        fs::create_dir(dir.path().join("mount-point")).unwrap();
        let second = put(dir.path(), &[("a", "1")]).unwrap();
        assert_eq!(names(dir.path()), [second, DATA.into(), "a".into(), "mount-point".into()].into());
    }

    #[test]
    fn a_mount_point_is_the_same_file_in_every_generation_and_shows_the_current_contents() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = temporary.path();
        let points = ["key", "sub/file", "sub/dir", "covered", "covered/inner"].map(PathBuf::from);
        let in_use = MountsInUse { mount_points: points.clone().into(), ..MountsInUse::default() };
        let version = |text| [("key", text), ("sub/b", text), ("covered/c", text)];
        let first = put_with(dir, &version("1"), &in_use).unwrap();
        fs::create_dir(dir.join("sub/dir")).unwrap();
        ["sub/file", "covered/inner"].iter().for_each(|file| fs::write(dir.join(file), "").unwrap());
        // Held open, so that no new file can get the same inode.
        let held = points.each_ref().map(|point| fs::File::open(dir.join(point)).unwrap());
        let inodes = || points.each_ref().map(|point| fs::metadata(dir.join(point)).unwrap().ino());
        assert_eq!(put_with(dir, &version("1"), &in_use).unwrap(), first);

        let second = put_with(dir, &version("2"), &in_use).unwrap();
        assert_eq!(version("").map(|(path, _)| fs::read_to_string(dir.join(path)).unwrap()), ["2"; 3]);
        assert_eq!(put_with(dir, &version("2"), &in_use).unwrap(), second);
        put_with(dir, &[], &in_use).unwrap();
        assert_eq!(inodes(), held.each_ref().map(|file| file.metadata().unwrap().ino()));
        assert!(!dir.join("sub/b").exists() && !dir.join("covered/c").exists() && !dir.join(second).exists());
        assert_eq!(fs::read(dir.join("key")).unwrap(), b"");
    }

    #[test]
    fn a_failed_write_keeps_the_previous_files() {
        let dir = tempfile::tempdir().unwrap();
        let first = put(dir.path(), &[("a", "1")]).unwrap();
        assert!(put(dir.path(), &[("a", "2"), ("a/b", "3")]).is_err());
        assert_eq!(fs::read_to_string(dir.path().join("a")).unwrap(), "1");
        assert_eq!(names(dir.path()), [first, DATA.into(), "a".into()].into());
    }

    #[test]
    fn a_path_outside_the_volume_or_starting_with_two_dots_is_invalid() {
        for path in ["", ".", "/etc/passwd", "../x", "a/../../x", "..data", "./..data/x"] {
            assert!(validate_path(path).is_err(), "{path}");
        }
    }
}
