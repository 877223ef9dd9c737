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
/// Unlike `mountinfo` it omits the source of a bind mount, whose path a pod can make megabytes long.
const TABLE: &str = "/proc/thread-self/mounts";

pub(super) fn make_point(path: &Path, is_dir: bool) -> io::Result<()> {
    if is_dir {
        return fs::create_dir_all(path);
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::File::create_new(path).map(drop)
}

/// Returns whether it had to be mounted.
pub(super) fn tmpfs(dir: &Path, size: Bytes) -> io::Result<bool> {
    if fs::metadata(dir)?.dev() != fs::metadata(dir.join(".."))?.dev() {
        return Ok(false);
    }
    let with = |options: String| mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), Some(options.as_str()));
    // Linux has had `noswap` since 6.4.
    let mounted = with(format!("size={},noswap", size.0)).or_else(|_| with(format!("size={}", size.0)));
    mounted.map(|()| true).map_err(|error| io::Error::other(format!("mounting a tmpfs: {error}")))
}

pub(super) fn bind(source: &Path, target: &Path) -> io::Result<()> {
    Ok(mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)?)
}

/// Afterwards nothing is mounted at `dir` or below it.
pub(super) fn unmount_below(dir: &Path) -> io::Result<()> {
    let mut before = usize::MAX;
    loop {
        let table = fs::read(TABLE)?;
        let mut points: Vec<_> = mount_points(&table).filter(|point| point.starts_with(dir)).collect();
        if points.is_empty() {
            return Ok(());
        }
        if std::mem::replace(&mut before, points.len()) <= points.len() {
            return Err(io::Error::other(format!("{} is still mounted", points[0].display())));
        }
        // Only the outermost are named: the paths to the others go through directories that a container controls.
        points.sort();
        points.dedup_by(|inner, outer| inner.starts_with(outer));
        points.iter().try_for_each(|point| detach(point))?;
    }
}

fn detach(point: &Path) -> io::Result<()> {
    // A bind shares its mounts with its source. Unmounting them here must not unmount them there.
    let cut = mount(NONE, point, NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE);
    match cut.and_then(|()| umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
        Err(error) => Err(io::Error::other(format!("unmounting {}: {error}", point.display()))),
    }
}

fn mount_points(table: &[u8]) -> impl Iterator<Item = PathBuf> {
    table.split(|&byte| byte == b'\n').filter_map(|line| line.split(|&byte| byte == b' ').nth(1)).map(unescape)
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
    fn mount_points_are_read_with_their_escapes() {
        let table = b"proc /proc proc rw 0 0\nt /my\\040pods/a\\134b tmpfs rw 0 0\n";
        assert_eq!(mount_points(table).collect::<Vec<_>>(), [Path::new("/proc"), Path::new("/my pods/a\\b")]);
    }
}
