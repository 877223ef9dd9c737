//! Depth-first traversal with no recursion and few descriptors.
//!
//! Only some of the current directory's ancestors stay open, and the others are opened again from above. `..` is never
//! used: it leads out of the tree if a directory has been moved, and on a bind mount it costs as much as the depth.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use rustix::fs::{Dir, DirEntry, FileType, OFlags};

use super::entry::Entry;

/// Memory grows with the depth, to 6 MiB, so only one traversal at a time goes deeper than this.
const EXCLUSIVE_DEPTH: usize = 512;
static DEEP_TRAVERSAL: Mutex<()> = Mutex::new(());

/// Where a subdirectory is listed in its parent.
#[derive(Clone, Copy)]
struct Position {
    inode: u64,
    start: i64,
    end: i64,
}

struct OpenDir {
    dir: Dir,
    depth: usize,
    /// The directory's name in its parent.
    name: CString,
    offset: i64,
}

struct Cursor {
    /// From the root down to the current directory.
    path: Vec<Position>,
    current: OpenDir,
    /// The ancestors that are open, the root first.
    ancestors: Vec<OpenDir>,
}

/// `enter` is given each directory and its depth, and returns whether to descend. `visit` is called for each entry
/// below `root`, and for a directory after its contents. An error about one entry does not end the traversal; the first
/// is returned.
pub(super) fn traverse(
    root: OwnedFd,
    max_depth: usize,
    stop: &dyn Fn() -> bool,
    enter: &mut dyn FnMut(&Entry<'_>, usize) -> bool,
    visit: &mut dyn FnMut(&Entry<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let current = OpenDir { dir: Dir::new(root)?, depth: 0, name: CString::default(), offset: 0 };
    let mut cursor = Cursor { path: Vec::new(), current, ancestors: Vec::new() };
    let (mut result, mut deep_guard) = (Ok(()), None);
    while !stop() {
        let next = cursor.current.read().unwrap_or_else(|error| {
            keep_first(&mut result, Err(error));
            None
        });
        let Some((listed, position)) = next else {
            if cursor.path.is_empty() {
                return result;
            }
            if let Some(name) = cursor.leave()? {
                keep_first(&mut result, visit(&Entry { parent: cursor.current.dir.fd()?, name: &name }));
            }
            continue;
        };
        let (entry, depth) = (Entry { parent: cursor.current.dir.fd()?, name: listed.file_name() }, cursor.path.len());
        if matches!(listed.file_type(), FileType::Directory | FileType::Unknown) && enter(&entry, depth + 1) {
            match entry.open(OFlags::DIRECTORY) {
                Ok(Some(_)) if depth == max_depth => {
                    let cause = format!("it is more than {max_depth} directories deep");
                    result = Err(io::Error::new(io::ErrorKind::InvalidFilename, cause));
                }
                Ok(Some(dir)) => {
                    if depth >= EXCLUSIVE_DEPTH && deep_guard.is_none() {
                        deep_guard = lock_deep(stop);
                    }
                    cursor.path.push(position);
                    cursor.descend(dir, listed.file_name().to_owned())?;
                    continue;
                }
                opened => keep_first(&mut result, opened.map(drop)),
            }
        }
        keep_first(&mut result, visit(&entry));
    }
    Err(io::ErrorKind::Interrupted.into())
}

fn keep_first(result: &mut io::Result<()>, next: io::Result<()>) {
    if result.is_ok() {
        *result = next;
    }
}

fn lock_deep(stop: &dyn Fn() -> bool) -> Option<MutexGuard<'static, ()>> {
    while !stop() {
        match DEEP_TRAVERSAL.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    None
}

/// The nearest 8 ancestors stay open, every 8th of the nearest 64, and so on. That is at most 44 at the greatest
/// depth, and on the way back up a directory is opened again about once for each power of 8.
pub(super) fn stays_open(ancestor: usize, depth: usize) -> bool {
    ancestor == 0 || depth - ancestor <= 8 << (ancestor.trailing_zeros() / 3 * 3)
}

impl Cursor {
    fn descend(&mut self, dir: OwnedFd, name: CString) -> io::Result<()> {
        let depth = self.current.depth + 1;
        let child = OpenDir { dir: Dir::new(dir)?, depth, name, offset: 0 };
        self.ancestors.push(std::mem::replace(&mut self.current, child));
        // A step down closes at most one ancestor.
        if let Some(index) = self.ancestors.iter().rposition(|ancestor| !stays_open(ancestor.depth, depth)) {
            self.ancestors.remove(index);
        }
        Ok(())
    }

    /// Goes to the parent, and returns the name of the directory that it left. If the parent has been moved, it goes to
    /// the deepest ancestor that is still in place, and returns `None`.
    fn leave(&mut self) -> io::Result<Option<CString>> {
        let Some(ancestor) = self.ancestors.pop() else { return Ok(None) };
        let left = std::mem::replace(&mut self.current, ancestor);
        let is_parent = self.current.depth + 1 >= left.depth;
        let name = if is_parent { Some(left.name) } else { self.reopen_parent_of(left.depth)? };
        self.path.truncate(self.current.depth);
        Ok(name)
    }

    fn reopen_parent_of(&mut self, depth: usize) -> io::Result<Option<CString>> {
        while let Some(name) = self.current.find(self.path[self.current.depth])? {
            if self.current.depth + 1 == depth {
                return Ok(Some(name));
            }
            let entry = Entry { parent: self.current.dir.fd()?, name: &name };
            let Some(dir) = entry.open(OFlags::DIRECTORY)? else { break };
            self.descend(dir, name)?;
        }
        Ok(None)
    }
}

impl OpenDir {
    fn read(&mut self) -> io::Result<Option<(DirEntry, Position)>> {
        while let Some(listed) = self.dir.read().transpose()? {
            let start = std::mem::replace(&mut self.offset, listed.offset());
            let position = Position { inode: listed.ino(), start, end: self.offset };
            if !matches!(listed.file_name().to_bytes(), b"." | b"..") {
                return Ok(Some((listed, position)));
            }
        }
        Ok(None)
    }

    fn seek(&mut self, offset: i64) -> io::Result<()> {
        self.offset = offset;
        Ok(self.dir.seek(offset)?)
    }

    /// Returns the entry's current name. The next read continues after the entry, or after its old position if it is gone.
    fn find(&mut self, wanted: Position) -> io::Result<Option<CString>> {
        // Before Linux 6.6, the offsets of a tmpfs shift as entries come and go.
        for start in [wanted.start, 0] {
            self.seek(start)?;
            while let Some((listed, position)) = self.read()? {
                if position.inode == wanted.inode {
                    return Ok(Some(listed.file_name().to_owned()));
                }
            }
        }
        self.seek(wanted.end).map(|()| None)
    }
}
