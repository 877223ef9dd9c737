//! Reading a log that may be spread over rotated files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use mesolet_daemon::{crash, unless_absent};
use tokio_util::sync::CancellationToken;

use super::changes::Changes;
use super::format::{Decoder, LONGEST_LINE, Record};
use super::rotation::rotated;

const CHUNK: usize = 32 * 1024;
/// For as long as the log's directory cannot be watched.
const POLL: Duration = Duration::from_millis(100);

/// The whole log from its start, as it is written and across rotations. It ends once `ended` is cancelled and all has
/// been read. The file need not exist yet. Rotation keeps the files that it has still to read, up to a limit.
pub fn follow(path: PathBuf, ended: CancellationToken) -> BoxStream<'static, io::Result<Record>> {
    let cursor = Cursor { path, last: None, open: None, left: None, holds_files: true };
    batches(cursor, ended).map_ok(|records| stream::iter(records).map(Ok)).try_flatten().boxed()
}

/// As [`follow`], in batches, and from the `last` so many records if that is given.
pub(crate) fn read(
    path: PathBuf,
    last: Option<u64>,
    ended: CancellationToken,
) -> BoxStream<'static, io::Result<Vec<Record>>> {
    batches(Cursor { path, last, open: None, left: None, holds_files: false }, ended)
}

fn batches(cursor: Cursor, ended: CancellationToken) -> BoxStream<'static, io::Result<Vec<Record>>> {
    let batches = stream::try_unfold((cursor, None, ended), |(mut cursor, mut changes, ended)| async move {
        loop {
            // Both come before the read, so that nothing written after it can be missed.
            let complete = ended.is_cancelled();
            if changes.is_none() && !complete {
                changes = cursor.path.parent().and_then(Changes::of);
            }
            let records;
            (records, cursor) = crash::spawn_blocking(move || (cursor.read(complete), cursor)).await?;
            match records? {
                Some(records) => return io::Result::Ok(Some((records, (cursor, changes, ended)))),
                None if complete => return Ok(None),
                None => _ = ended.run_until_cancelled(wait(&mut changes)).await,
            }
        }
    });
    batches.boxed()
}

async fn wait(changes: &mut Option<Changes>) {
    match changes {
        Some(watched) => {
            if !watched.next().await {
                *changes = None;
            }
        }
        None => tokio::time::sleep(POLL).await,
    }
}

struct Cursor {
    path: PathBuf,
    /// Until the first read.
    last: Option<u64>,
    open: Option<Open>,
    /// The file before. containerd may still be emptying a buffer into it after it has begun on the next.
    left: Option<Open>,
    /// It has a shared lock on the file that it reads, which rotation respects.
    holds_files: bool,
}

struct Open {
    file: File,
    decoder: Decoder,
}

impl Cursor {
    /// `None` at the end of what has been written.
    fn read(&mut self, complete: bool) -> io::Result<Option<Vec<Record>>> {
        if let Some(records) = self.last.take() {
            self.open = open_at_last(&self.path, records)?.map(|file| Open { file, decoder: Decoder::default() });
        }
        if let Some(records) = self.read_chunk()? {
            return Ok(Some(records));
        }
        let Some(next) = self.successor()? else { return Ok(None) };
        // The runtime makes the new file before it leaves the old one.
        if !complete && self.open.is_some() && next.metadata()?.len() == 0 {
            return Ok(None);
        }
        if self.holds_files {
            _ = next.try_lock_shared();
            _ = self.open.as_ref().map(|open| open.file.unlock());
        }
        self.left = self.open.replace(Open { file: next, decoder: Decoder::default() });
        Ok(Some(Vec::new()))
    }

    fn read_chunk(&mut self) -> io::Result<Option<Vec<Record>>> {
        let mut chunk = [0; CHUNK];
        for Open { file, decoder } in self.left.iter_mut().chain(&mut self.open) {
            if let length @ 1.. = file.read(&mut chunk)? {
                return Ok(Some(decoder.feed(&chunk[..length])));
            }
        }
        Ok(None)
    }

    fn successor(&self) -> io::Result<Option<File>> {
        // Opened before the listing, so that a rotation between the two hides no file.
        let current = unless_absent(File::open(&self.path))?;
        let own = self.open.as_ref().map(|open| open.file.metadata()).transpose()?;
        let is_own = |file: &File| own.as_ref().zip(file.metadata().ok()).is_some_and(|(a, b)| a.ino() == b.ino());
        if current.as_ref().is_some_and(is_own) {
            return Ok(None);
        }
        let mut files = rotated(&self.path).into_iter().filter_map(|path| File::open(path).ok()).chain(current);
        // The oldest are deleted first, so after a deleted file comes the oldest that is left.
        if own.as_ref().is_some_and(|own| own.nlink() > 0) {
            files.find(is_own);
        }
        Ok(files.next())
    }
}

/// The file that holds the first of the last `records` records, set to read it next.
fn open_at_last(path: &Path, records: u64) -> io::Result<Option<File>> {
    let (mut line_ends, mut oldest, mut chunk) = (0, None, [0; CHUNK]);
    // Opened before the listing, which may then name it again.
    let current = unless_absent(File::open(path))?;
    let inode = |file: &File| file.metadata().ok().map(|file| file.ino());
    let (newest, earlier) = (current.as_ref().and_then(inode), rotated(path));
    let earlier = earlier.iter().rev().filter_map(|path| File::open(path).ok()).filter(|file| inode(file) != newest);
    for mut file in current.into_iter().chain(earlier) {
        let mut end = file.metadata()?.len();
        while end > 0 {
            let start = end.saturating_sub(CHUNK as u64);
            let piece = &mut chunk[..(end - start) as usize];
            file.read_exact_at(piece, start)?;
            for (index, _) in piece.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                if line_ends == records {
                    file.seek(SeekFrom::Start(start + index as u64 + 1))?;
                    return Ok(Some(file));
                }
                line_ends += 1;
            }
            end = start;
        }
        oldest = Some(file);
    }
    Ok(oldest)
}

/// The end of a finished log: at most `lines` lines, and of those at most the last `bytes` bytes.
pub(crate) fn tail(path: &Path, lines: usize, bytes: usize) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for path in rotated(path).into_iter().chain([path.to_owned()]).rev() {
        let Some(mut file) = unless_absent(File::open(path))? else { continue };
        // Enough even if every byte has a record of its own.
        let window = bytes.saturating_mul(64).saturating_add(LONGEST_LINE) as u64;
        let start = file.metadata()?.len().saturating_sub(window);
        file.seek(SeekFrom::Start(start))?;
        let mut raw = Vec::new();
        file.take(window).read_to_end(&mut raw)?;
        let mut decoder = if start == 0 { Decoder::default() } else { Decoder::mid_line() };
        text = decoder.feed(&raw).into_iter().flat_map(|record| record.bytes).chain(text).collect();
        if text.len() >= bytes {
            break;
        }
    }
    let in_lines: usize = text.split_inclusive(|byte| *byte == b'\n').rev().take(lines).map(<[u8]>::len).sum();
    Ok(text.split_off(text.len() - in_lines.min(bytes)))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    fn append(path: &Path, records: &[&str]) {
        let mut file = File::options().create(true).append(true).open(path).unwrap();
        records.iter().for_each(|record| writeln!(file, "2026-01-02T03:04:05Z stdout {record}").unwrap());
    }

    async fn next(log: &mut BoxStream<'static, io::Result<Record>>) -> Option<String> {
        let record = tokio::time::timeout(Duration::from_secs(60), log.next()).await.expect("a record or the end");
        record.map(|record| String::from_utf8(record.unwrap().bytes).unwrap())
    }

    #[tokio::test]
    async fn a_follower_sees_each_line_once_across_rotations() {
        let dir = tempfile::tempdir().unwrap();
        let (path, ended) = (dir.path().join("c/0.log"), CancellationToken::new());
        let old = |n: u32| dir.path().join(format!("c/0.log.20260102-03040{n}"));
        let mut log = follow(path.clone(), ended.clone());
        assert!(futures::poll!(log.next()).is_pending());
        fs::create_dir(dir.path().join("c")).unwrap();
        append(&old(1), &["F 1"]);
        append(&path, &["F 2"]);
        assert_eq!([next(&mut log).await.unwrap(), next(&mut log).await.unwrap()], ["1\n", "2\n"]);

        fs::rename(&path, old(2)).unwrap();
        append(&path, &[]);
        assert!(futures::poll!(log.next()).is_pending());
        append(&old(2), &["F written before the runtime changed files"]);
        assert_eq!(next(&mut log).await.unwrap(), "written before the runtime changed files\n");

        append(&path, &["F 3"]);
        fs::rename(&path, old(3)).unwrap();
        [1, 2].into_iter().for_each(|n| fs::remove_file(old(n)).unwrap());
        append(&path, &["P 4"]);
        ended.cancel();
        assert_eq!([next(&mut log).await.unwrap(), next(&mut log).await.unwrap()], ["3\n", "4"]);
        assert_eq!(next(&mut log).await, None);
    }

    #[tokio::test]
    async fn the_last_records_are_found_across_files_and_a_late_one_is_not_lost() {
        let dir = tempfile::tempdir().unwrap();
        let (path, old) = (dir.path().join("0.log"), dir.path().join("0.log.20260102-030405"));
        append(&old, &["F 1", &format!("F {}", "2".repeat(CHUNK))]);
        append(&path, &["F 3", "F 4"]);
        let (mut follower, ended) = (follow(path.clone(), CancellationToken::new()), CancellationToken::new());
        ended.cancel();
        for (last, expected) in [(0, ""), (1, "4"), (2, "34"), (3, "234"), (4, "1234"), (9, "1234")] {
            let records = read(path.clone(), Some(last), ended.clone()).try_concat().await.unwrap();
            assert_eq!(Vec::from_iter(records.iter().map(|record| record.bytes[0])), expected.as_bytes());
        }
        while next(&mut follower).await.unwrap() != "4\n" {}
        append(&old, &["F late"]);
        assert_eq!(next(&mut follower).await.unwrap(), "late\n");
    }

    #[tokio::test]
    async fn one_follower_leaving_does_not_deafen_another() {
        let dir = tempfile::tempdir().unwrap();
        let (leaving, mut staying) = (Changes::of(dir.path()).unwrap(), Changes::of(dir.path()).unwrap());
        drop(leaving);
        append(&dir.path().join("0.log"), &["F 1"]);
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), staying.next()).await, Ok(true));
    }

    #[tokio::test]
    async fn a_log_that_never_began_ends_empty() {
        let ended = CancellationToken::new();
        ended.cancel();
        assert_eq!(next(&mut follow("/nonexistent/0.log".into(), ended)).await, None);
    }

    #[test]
    fn the_tail_is_cut_by_lines_then_bytes_and_reaches_into_rotated_files() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        append(&dir.path().join("0.log.20260102-030405"), &["F one", "P tw"]);
        append(&path, &["F o", "F three"]);
        assert_eq!(tail(&path, 2, 100).unwrap(), b"two\nthree\n");
        assert_eq!(tail(&path, 80, 4).unwrap(), b"ree\n");
        append(&path, &[format!("P {}", "0".repeat(16_000)).as_str(); 80]);
        append(&path, &["F END"]);
        assert_eq!(tail(&path, 80, 6).unwrap(), b"00END\n");
    }
}
