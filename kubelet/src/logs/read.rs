//! Reads a log that may be spread over rotated files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use mesolet_daemon::{crash, ignore_not_found};
use tokio_util::sync::CancellationToken;

use super::dir_watcher::DirWatcher;
use super::format::{Decoder, MAX_LINE_LENGTH, Record};
use super::rotation::{all_files, rotated};

const CHUNK_SIZE: usize = 32 * 1024;
/// Used only while the log's directory cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

type Batches = BoxStream<'static, io::Result<Vec<Record>>>;

/// Streams the whole log from its start, as it is written and across rotations. The stream ends once `ended` is
/// cancelled and everything has been read. The file need not exist yet. Rotation keeps the unread files, up to a limit.
pub fn follow(path: PathBuf, ended: CancellationToken) -> BoxStream<'static, io::Result<Record>> {
    let reader = LogReader { path, tail_records: None, current: None, previous: None, locks_files: true };
    batches(reader, ended).map_ok(|records| stream::iter(records).map(Ok)).try_flatten().boxed()
}

/// Like [`follow`], but in batches, and rotation does not wait for it. With `tail_records`, it starts that many records
/// from the end.
pub(crate) fn read(path: PathBuf, tail_records: Option<u64>, ended: CancellationToken) -> Batches {
    batches(LogReader { path, tail_records, current: None, previous: None, locks_files: false }, ended)
}

fn batches(reader: LogReader, ended: CancellationToken) -> Batches {
    let batches = stream::try_unfold((reader, None, ended), |(mut reader, mut watcher, ended)| async move {
        loop {
            // Check for the end and start watching before the read, so that no later write can be missed.
            let complete = ended.is_cancelled();
            if watcher.is_none() && !complete {
                watcher = reader.path.parent().and_then(DirWatcher::new);
            }
            let records;
            (records, reader) = crash::spawn_blocking(move || (reader.read(complete), reader)).await?;
            match records? {
                Some(records) => return io::Result::Ok(Some((records, (reader, watcher, ended)))),
                None if complete => return Ok(None),
                None => _ = ended.run_until_cancelled(wait(&mut watcher)).await,
            }
        }
    });
    batches.boxed()
}

async fn wait(watcher: &mut Option<DirWatcher>) {
    let Some(active) = watcher else { return tokio::time::sleep(POLL_INTERVAL).await };
    if !active.changed().await {
        *watcher = None;
    }
}

struct LogReader {
    path: PathBuf,
    /// How many records from the end to start. The first read takes it.
    tail_records: Option<u64>,
    current: Option<OpenFile>,
    /// The previous file. containerd may still flush a buffer into it after it has started on the next.
    previous: Option<OpenFile>,
    /// Whether to hold a shared lock on the current file, which keeps rotation from removing it.
    locks_files: bool,
}

struct OpenFile {
    file: File,
    decoder: Decoder,
}

impl LogReader {
    /// `None` at the end of what has been written.
    fn read(&mut self, complete: bool) -> io::Result<Option<Vec<Record>>> {
        if let Some(records) = self.tail_records.take() {
            let file = open_at_last(&self.path, records)?;
            self.current = file.map(|file| OpenFile { file, decoder: Decoder::default() });
        }
        if let Some(records) = self.read_chunk()? {
            return Ok(Some(records));
        }
        let Some(next) = self.successor()? else { return Ok(None) };
        // The runtime creates the new file before it stops writing to the old one.
        if !complete && self.current.is_some() && next.metadata()?.len() == 0 {
            return Ok(None);
        }
        if self.locks_files {
            _ = next.try_lock_shared();
            _ = self.current.as_ref().map(|open| open.file.unlock());
        }
        self.previous = self.current.replace(OpenFile { file: next, decoder: Decoder::default() });
        Ok(Some(Vec::new()))
    }

    fn read_chunk(&mut self) -> io::Result<Option<Vec<Record>>> {
        let mut chunk = [0; CHUNK_SIZE];
        for OpenFile { file, decoder } in self.previous.iter_mut().chain(&mut self.current) {
            if let length @ 1.. = file.read(&mut chunk)? {
                return Ok(Some(decoder.feed(&chunk[..length])));
            }
        }
        Ok(None)
    }

    fn successor(&self) -> io::Result<Option<File>> {
        // Opened before the listing, so that a rotation between the two hides no file.
        let newest = ignore_not_found(File::open(&self.path))?;
        let reading = self.current.as_ref().map(|open| open.file.metadata()).transpose()?;
        let is_being_read =
            |file: &File| reading.as_ref().zip(file.metadata().ok()).is_some_and(|(a, b)| a.ino() == b.ino());
        if newest.as_ref().is_some_and(is_being_read) {
            return Ok(None);
        }
        let mut files = rotated(&self.path).into_iter().filter_map(|path| File::open(path).ok()).chain(newest);
        // The oldest files are deleted first, so the successor of a deleted file is the oldest that remains.
        if reading.as_ref().is_some_and(|reading| reading.nlink() > 0) {
            files.find(is_being_read);
        }
        Ok(files.next())
    }
}

/// Opens the file that holds the first of the last `records` records, positioned at that record.
fn open_at_last(path: &Path, records: u64) -> io::Result<Option<File>> {
    let (mut line_ends, mut oldest, mut chunk) = (0, None, [0; CHUNK_SIZE]);
    // Opened before the listing. After a rotation between the two, the listing includes the same file.
    let current = ignore_not_found(File::open(path))?;
    let inode = |file: &File| file.metadata().ok().map(|file| file.ino());
    let (newest, earlier) = (current.as_ref().and_then(inode), rotated(path));
    let earlier = earlier.iter().rev().filter_map(|path| File::open(path).ok()).filter(|file| inode(file) != newest);
    for mut file in current.into_iter().chain(earlier) {
        let mut end = file.metadata()?.len();
        while end > 0 {
            let start = end.saturating_sub(CHUNK_SIZE as u64);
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
    for path in all_files(path).rev() {
        let Some(mut file) = ignore_not_found(File::open(path))? else { continue };
        // Large enough even if every byte is in a record of its own.
        let window = bytes.saturating_mul(64).saturating_add(MAX_LINE_LENGTH) as u64;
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
    async fn a_tail_starts_at_the_right_record_across_files() {
        let dir = tempfile::tempdir().unwrap();
        let (path, old) = (dir.path().join("0.log"), dir.path().join("0.log.20260102-030405"));
        append(&old, &["F 1", &format!("F {}", "2".repeat(CHUNK_SIZE))]);
        append(&path, &["F 3", "F 4"]);
        let ended = CancellationToken::new();
        ended.cancel();
        for (tail_records, expected) in [(0, ""), (1, "4"), (2, "34"), (3, "234"), (4, "1234"), (9, "1234")] {
            let records = read(path.clone(), Some(tail_records), ended.clone()).try_concat().await.unwrap();
            assert_eq!(Vec::from_iter(records.iter().map(|record| record.bytes[0])), expected.as_bytes());
        }
    }

    #[tokio::test]
    async fn a_record_that_is_flushed_to_the_previous_file_is_not_lost() {
        let dir = tempfile::tempdir().unwrap();
        let (path, old) = (dir.path().join("0.log"), dir.path().join("0.log.20260102-030405"));
        append(&old, &["F 1"]);
        append(&path, &["F 4"]);
        let mut follower = follow(path, CancellationToken::new());
        while next(&mut follower).await.unwrap() != "4\n" {}
        append(&old, &["F late"]);
        assert_eq!(next(&mut follower).await.unwrap(), "late\n");
    }

    #[tokio::test]
    async fn dropping_one_watcher_of_a_directory_does_not_affect_another() {
        let dir = tempfile::tempdir().unwrap();
        let (leaving, mut staying) = (DirWatcher::new(dir.path()).unwrap(), DirWatcher::new(dir.path()).unwrap());
        drop(leaving);
        append(&dir.path().join("0.log"), &["F 1"]);
        assert_eq!(tokio::time::timeout(Duration::from_secs(60), staying.changed()).await, Ok(true));
    }

    #[tokio::test]
    async fn a_log_that_was_never_created_is_empty() {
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
