//! Walking and removing directory trees that an untrusted process may change, even during the walk.
//!
//! Every step is taken from an open directory, so no path grows long, no link is followed and no mount is entered.
//! Stack, memory and descriptors are bounded whatever the tree's shape. The calls block.
//!
//! - `entry`: one name in an open directory; `traversal`: the order in which entries are visited.

mod entry;
#[cfg(test)]
mod tests;
mod traversal;

use std::ffi::CString;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, renameat};
use rustix::io::Errno;

use self::entry::Entry;
use self::traversal::traverse;
use crate::io_error::{ignore_not_found, with_path};

/// [`walk`] enters no directory below this depth.
pub const MAX_DEPTH: usize = 1 << 18;
/// Removal moves a directory at this depth to the top of the tree, so it has no limit on depth.
const MOVE_UP_DEPTH: usize = 256;
/// How many passes removal makes while entries remain, because they are new or cannot be removed.
const REMOVAL_PASSES: u32 = 4;

/// Calls `visit` for everything in the directory `root`, for each directory after its contents, and last for `root`.
/// Each file is opened with `O_PATH`, so a link is the link itself, and a pipe or device is not touched.
///
/// The walk continues past an entry that it cannot open, and returns the first such error at the end. The error's kind is
/// `InvalidFilename` if the tree is deeper than [`MAX_DEPTH`], and `Interrupted` if `stop` ended the walk.
pub fn walk(root: &Path, stop: &dyn Fn() -> bool, mut visit: impl FnMut(&File, &Metadata)) -> io::Result<()> {
    let mut run = || {
        let top = File::from(open_directory(root, OFlags::RDONLY)?);
        traverse(top.try_clone()?.into(), MAX_DEPTH, stop, &mut |_, _| true, &mut |entry| {
            if let Some(file) = entry.open(OFlags::PATH)?.map(File::from) {
                visit(&file, &file.metadata()?);
            }
            Ok(())
        })?;
        visit(&top, &top.metadata()?);
        Ok(())
    };
    run().map_err(|error| with_path("walk", root, &error))
}

/// Removes a file, a link or a whole tree, if it is there. A mount point stays, with its contents, and is an error.
pub fn remove(path: &Path) -> io::Result<()> {
    remove_until(path, &|| false)
}

/// Like [`remove`], but fails with `Interrupted` once `stop` returns true. Whatever remains is still below `path`.
pub fn remove_until(path: &Path, stop: &dyn Fn() -> bool) -> io::Result<()> {
    let run = || {
        let name = CString::new(path.file_name().ok_or(Errno::INVAL)?.as_bytes())?;
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let Some(parent) = ignore_not_found(open_directory(parent, OFlags::PATH))? else { return Ok(()) };
        remove_entry(&Entry { parent: parent.as_fd(), name: &name }, stop)
    };
    run().map_err(|error| with_path("remove", path, &error))
}

fn remove_entry(top: &Entry<'_>, stop: &dyn Fn() -> bool) -> io::Result<()> {
    let (mut passes, mut last_pass) = (0, Ok(()));
    loop {
        match top.unlink() {
            Err(error) if error.kind() != io::ErrorKind::DirectoryNotEmpty => return Err(error),
            Err(error) if passes == REMOVAL_PASSES => return last_pass.and(Err(error)),
            Err(_) => {}
            Ok(()) => return Ok(()),
        }
        let mut moved = false;
        if let Some(root) = top.open(OFlags::DIRECTORY)? {
            // If the move fails, as it can on a full disk, the directory is entered where it is.
            let mut enter = |dir: &Entry<'_>, depth: usize| {
                let name = || format!(".moved-{:016x}", fastrand::u64(..));
                let renamed = depth >= MOVE_UP_DEPTH && renameat(dir.parent, dir.name, &root, name()).is_ok();
                moved |= renamed;
                !renamed
            };
            last_pass = traverse(root.try_clone()?, MAX_DEPTH, stop, &mut enter, &mut |entry| entry.unlink());
        }
        if last_pass.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {
            return last_pass;
        }
        passes += u32::from(!moved);
    }
}

fn open_directory(path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}
