//! Mounting and unmounting.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mesolet_pod::Bytes;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

const NONE: Option<&str> = None;
/// `mountinfo` is avoided because it includes the source of each bind mount. A pod can make that path megabytes long:
/// moving one sub-path 8,000 directories deep grew `mountinfo` from 2 kB to 2 MB, and left this table at 1.4 kB.
const MOUNT_TABLE: &str = "/proc/thread-self/mounts";

pub(super) fn create_mount_point(path: &Path, is_dir: bool) -> io::Result<()> {
    if is_dir {
        return fs::create_dir_all(path);
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::File::create_new(path).map(drop)
}

/// Mounts a tmpfs unless something is mounted at `dir`. Returns whether it did.
pub(super) fn ensure_tmpfs(dir: &Path, size: Bytes) -> io::Result<bool> {
    if has_own_file_system(dir)? {
        return Ok(false);
    }
    let mount_with =
        |options: String| mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), Some(options.as_str()));
    // Linux has had `noswap` since 6.4.
    let mounted = mount_with(format!("size={},noswap", size.0)).or_else(|_| mount_with(format!("size={}", size.0)));
    mounted.map(|()| true).map_err(|error| io::Error::other(format!("mounting a tmpfs: {error}")))
}

/// Mounts a hugetlbfs unless something is mounted at `dir`. Returns whether it did.
pub(super) fn ensure_hugetlbfs(dir: &Path, page_size: Bytes) -> io::Result<bool> {
    if has_own_file_system(dir)? {
        return Ok(false);
    }
    let options = format!("pagesize={}", page_size.0);
    let mounted = mount(Some("nodev"), dir, Some("hugetlbfs"), MsFlags::empty(), Some(options.as_str()));
    mounted.map(|()| true).map_err(|error| io::Error::other(format!("mounting huge pages of {page_size}: {error}")))
}

fn has_own_file_system(dir: &Path) -> io::Result<bool> {
    Ok(fs::metadata(dir)?.dev() != fs::metadata(dir.join(".."))?.dev())
}

/// The `options` are added to those of the source's mount, and never remove any.
pub(super) fn bind(source: &Path, target: &Path, options: &[String]) -> io::Result<()> {
    let mount_error = |errno| io::Error::other(format!("mounting {}: {}", source.display(), io::Error::from(errno)));
    mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE).map_err(mount_error)?;
    if options.is_empty() {
        return Ok(());
    }
    let inherited = options_at(target)?.unwrap_or_default();
    let flags: MsFlags =
        inherited.split(',').chain(options.iter().map(String::as_str)).filter_map(option_flags).collect();
    mount(NONE, target, NONE, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | flags, NONE).map_err(mount_error)
}

/// `None` for an option that a bind mount cannot have, such as one that is specific to a file system.
pub(super) fn option_flags(option: &str) -> Option<MsFlags> {
    Some(match option {
        "ro" => MsFlags::MS_RDONLY,
        "nosuid" => MsFlags::MS_NOSUID,
        "nodev" => MsFlags::MS_NODEV,
        "noexec" => MsFlags::MS_NOEXEC,
        "noatime" => MsFlags::MS_NOATIME,
        "nodiratime" => MsFlags::MS_NODIRATIME,
        "relatime" => MsFlags::MS_RELATIME,
        "strictatime" => MsFlags::MS_STRICTATIME,
        "nosymfollow" => MsFlags::from_bits_retain(libc::MS_NOSYMFOLLOW),
        "user" | "users" => MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC,
        "owner" | "group" => MsFlags::MS_NOSUID | MsFlags::MS_NODEV,
        "defaults" | "bind" | "rw" | "suid" | "dev" | "exec" | "atime" | "diratime" | "symfollow" => MsFlags::empty(),
        _ => return None,
    })
}

/// The options of the topmost mount at `dir`, if there is one.
pub(super) fn options_at(dir: &Path) -> io::Result<Option<String>> {
    let (table, dir) = (fs::read(MOUNT_TABLE)?, resolve_parent(dir));
    let found = parse_table(&table).filter(|(point, _)| *point == dir).last();
    Ok(found.map(|(_, options)| String::from_utf8_lossy(options).into_owned()))
}

/// The mount table has resolved paths, and an operator may have made the `pods` directory a symbolic link.
fn resolve_parent(path: &Path) -> PathBuf {
    let resolved = path.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)));
    resolved.unwrap_or_else(|| path.to_owned())
}

/// Unmounts everything at and below `dir`.
pub(super) fn unmount_below(dir: &Path) -> io::Result<()> {
    let (dir, mut previous_count) = (resolve_parent(dir), usize::MAX);
    loop {
        let table = fs::read(MOUNT_TABLE)?;
        let mut points: Vec<_> =
            parse_table(&table).map(|(point, _)| point).filter(|point| point.starts_with(&dir)).collect();
        if points.is_empty() {
            return Ok(());
        }
        if std::mem::replace(&mut previous_count, points.len()) <= points.len() {
            return Err(io::Error::other(format!("{} is still mounted", points[0].display())));
        }
        // Detach only the outermost mounts: the paths to the others go through directories that a container controls.
        points.sort();
        points.dedup_by(|inner, outer| inner.starts_with(outer));
        points.iter().try_for_each(|point| detach(point))?;
    }
}

fn detach(point: &Path) -> io::Result<()> {
    // A bind mount is a peer of its source. Make it private first, or unmounting would propagate to the source.
    let made_private = mount(NONE, point, NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE);
    match made_private.and_then(|()| umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
        Err(error) => Err(io::Error::other(format!("unmounting {}: {error}", point.display()))),
    }
}

/// Each mount point, with its options. `procfs` 0.18 cannot do this: it fails on the whole table if one path is not
/// UTF-8, which a pod can cause, and it leaves a space in a path as `\040`.
fn parse_table(table: &[u8]) -> impl Iterator<Item = (PathBuf, &[u8])> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ');
        Some((unescape(fields.nth(1)?), fields.nth(1)?))
    })
}

/// The kernel writes a space, tab, newline or backslash as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_that_is_not_utf_8_is_read_exactly() {
        let table = Vec::from_iter(parse_table(b"t /a\xff tmpfs ro 0 0\n"));
        assert_eq!(table, [(OsString::from_vec(b"/a\xff".to_vec()).into(), &b"ro"[..])]);
    }

    #[test]
    fn mount_points_are_read_with_their_escapes() {
        let table = b"proc /proc proc rw 0 0\nt /my\\040pods/a\\134b tmpfs rw 0 0\n";
        assert_eq!(
            parse_table(table).map(|(point, _)| point).collect::<Vec<_>>(),
            [Path::new("/proc"), Path::new("/my pods/a\\b")]
        );
    }
}
