//! Replaces all of a volume's files at once, in upstream's layout, which programs watch for changes.
//!
//! The files are in a directory named for the time. `..data` links to it, and each top-level name links into `..data`,
//! so renaming one link changes them all.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use mesolet_daemon::{tree, unless_absent};

const DATA: &str = "..data";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct File {
    pub(super) bytes: Vec<u8>,
    pub(super) mode: u32,
    pub(super) owner: Option<u32>,
}

/// By paths that [`relative`] has passed.
pub(super) type Files = BTreeMap<PathBuf, File>;

pub(super) fn relative(path: &str) -> Result<PathBuf, String> {
    let clean: PathBuf = Path::new(path).components().filter(|part| *part != Component::CurDir).collect();
    let plain = clean.components().all(|part| matches!(part, Component::Normal(_)));
    if plain && clean.to_str().is_some_and(|clean| !clean.is_empty() && !clean.starts_with("..")) {
        return Ok(clean);
    }
    Err(format!("invalid path {path:?}: it must be relative, and neither contain nor start with '..'"))
}

/// With a `group`, everything belongs to it and is readable by it.
pub(super) fn write(dir: &Path, mut files: Files, group: Option<u32>) -> io::Result<()> {
    if group.is_some() {
        files.values_mut().for_each(|file| file.mode |= 0o440);
    }
    let link = |target: &Path, path: &Path| symlink(target, path).and_then(|()| lchown(path, None, group));
    let mut current = fs::read_link(dir.join(DATA)).ok().filter(|current| holds(&dir.join(current), &files));
    if current.is_none() {
        let generation = jiff::Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S.%9f").to_string();
        if let Err(error) = fill(&dir.join(&generation), &files, group) {
            _ = tree::remove(&dir.join(&generation));
            return Err(error);
        }
        let next = dir.join("..data_tmp");
        unless_absent(fs::remove_file(&next))?;
        link(Path::new(&generation), &next)?;
        fs::rename(&next, dir.join(DATA))?;
        current = Some(generation.into());
    }
    let mut unlinked: BTreeSet<_> = files.keys().filter_map(|path| path.iter().next()).collect();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == DATA || Some(Path::new(&name)) == current.as_deref() || unlinked.remove(name.as_os_str()) {
            continue;
        }
        // What is neither a link nor an old generation is the mount point of another volume.
        if entry.file_type()?.is_symlink() || name.as_encoded_bytes().starts_with(b"..") {
            tree::remove(&entry.path())?;
        }
    }
    unlinked.into_iter().try_for_each(|name: &OsStr| link(&Path::new(DATA).join(name), &dir.join(name)))
}

fn holds(generation: &Path, files: &Files) -> bool {
    let same = |(path, file): (&PathBuf, &File)| {
        let path = generation.join(path);
        fs::metadata(&path).is_ok_and(|found| found.permissions().mode() & 0o777 == file.mode)
            && fs::read(&path).is_ok_and(|bytes| bytes == file.bytes)
    };
    count_files(generation).is_ok_and(|count| count == files.len()) && files.iter().all(same)
}

fn count_files(dir: &Path) -> io::Result<usize> {
    let count = |entry: fs::DirEntry| if entry.file_type()?.is_dir() { count_files(&entry.path()) } else { Ok(1) };
    fs::read_dir(dir)?.map(|entry| count(entry?)).sum()
}

fn fill(generation: &Path, files: &Files, group: Option<u32>) -> io::Result<()> {
    let own = |path: &Path, owner, mode| {
        chown(path, owner, group)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    let dirs: BTreeSet<_> = files.keys().flat_map(|path| path.ancestors().skip(1)).chain([Path::new("")]).collect();
    for dir in dirs.into_iter().map(|dir| generation.join(dir)) {
        fs::create_dir(&dir)?;
        own(&dir, None, if group.is_some() { 0o2755 } else { 0o755 })?;
    }
    for (name, file) in files {
        let path = generation.join(name);
        let written = fs::write(&path, &file.bytes).and_then(|()| own(&path, file.owner, file.mode));
        written.map_err(|error| io::Error::new(error.kind(), format!("writing {}: {error}", name.display())))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(dir: &Path, files: &[(&str, &str)]) -> io::Result<PathBuf> {
        let file = |(path, text): &(&str, &str)| {
            (relative(path).unwrap(), File { bytes: text.as_bytes().into(), mode: 0o640, owner: None })
        };
        write(dir, files.iter().map(file).collect(), None)?;
        fs::read_link(dir.join(DATA))
    }

    fn names(dir: &Path) -> BTreeSet<PathBuf> {
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into()).collect()
    }

    #[test]
    fn files_change_together_and_only_when_they_differ() {
        let dir = tempfile::tempdir().unwrap();
        let first = put(dir.path(), &[("a", "1"), ("./sub/b", "2")]).unwrap();
        assert_eq!(fs::read_to_string(dir.path().join("sub/b")).unwrap(), "2");
        assert_eq!(put(dir.path(), &[("a", "1"), ("sub/b", "2")]).unwrap(), first);
        fs::create_dir(dir.path().join("mount-point")).unwrap();
        let second = put(dir.path(), &[("a", "1")]).unwrap();
        assert_eq!(names(dir.path()), [second, DATA.into(), "a".into(), "mount-point".into()].into());
    }

    #[test]
    fn a_write_that_fails_keeps_the_last_files() {
        let dir = tempfile::tempdir().unwrap();
        let first = put(dir.path(), &[("a", "1")]).unwrap();
        assert!(put(dir.path(), &[("a", "2"), ("a/b", "3")]).is_err());
        assert_eq!(fs::read_to_string(dir.path().join("a")).unwrap(), "1");
        assert_eq!(names(dir.path()), [first, DATA.into(), "a".into()].into());
    }

    #[test]
    fn no_path_leaves_the_volume_or_meets_its_own_files() {
        for path in ["", ".", "/etc/passwd", "../x", "a/../../x", "..data", "./..data/x"] {
            assert!(relative(path).is_err(), "{path}");
        }
    }
}
