//! A container's log file, which is also the only record of how far copying got.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use mesolet_daemon::page_cache;

use super::cursor::Cursor;
use super::record::Record;

const TAIL_BYTES: u64 = 256 * 1024;

pub(super) fn open(path: &Path) -> io::Result<File> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    OpenOptions::new().create(true).read(true).append(true).mode(0o640).open(path)
}

/// Writes all of `lines` or none, so that a full disk leaves no partial line.
pub(super) fn append(mut file: &File, lines: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(lines).or_else(|error| file.set_len(length).and(Err(error)))?;
    if page_cache::flush_is_due(length, length + lines.len() as u64) {
        page_cache::flush(file);
    }
    Ok(())
}

/// Finds where an earlier process stopped, and cuts off a line that it left incomplete.
pub(super) fn recover(file: &File, path: &Path) -> io::Result<Cursor> {
    let (start, mut cursor) = (start_of_tail(file)?, Cursor::default());
    // If the file holds at most the pieces of one line, what came before is in the file that was rotated last.
    if start.is_none()
        && let Some(rotated) = last_rotated(path)
    {
        let rotated = File::open(rotated)?;
        scan(&rotated, start_of_tail(&rotated)?.unwrap_or(0), u64::MAX, |record| cursor.advance(&record))?;
    }
    let complete_length = scan(file, start.unwrap_or(0), u64::MAX, |record| cursor.advance(&record))?;
    if complete_length < file.metadata()?.len() {
        file.set_len(complete_length)?;
    }
    Ok(cursor)
}

/// An offset whose next record is older than the last record, if the file has such a record.
fn start_of_tail(file: &File) -> io::Result<Option<u64>> {
    let length = file.metadata()?.len();
    let (mut size, mut last) = (TAIL_BYTES, None);
    scan(file, length.saturating_sub(TAIL_BYTES), TAIL_BYTES, |record| last = Some(record.time))?;
    loop {
        let (start, mut first) = (length.saturating_sub(size), None);
        scan(file, start, TAIL_BYTES, |record| _ = first.get_or_insert(record.time))?;
        if first.zip(last).is_some_and(|(first, last)| first < last) {
            return Ok(Some(start));
        } else if start == 0 {
            return Ok(None);
        }
        size *= 2;
    }
}

/// Visits the records that lie wholly within `length` bytes after `start`, and returns where the last ends. All pieces
/// of a line have one time, so a tail can be as long as the file, and is never held in memory whole.
fn scan(mut file: &File, start: u64, length: u64, mut visit: impl FnMut(Record)) -> io::Result<u64> {
    file.seek(SeekFrom::Start(start))?;
    let (mut reader, mut end, mut line) = (BufReader::new(file.take(length)), start, Vec::new());
    if start > 0 {
        end += reader.skip_until(b'\n')? as u64;
    }
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        end += line.len() as u64;
        Record::parse(&line[..line.len() - 1]).into_iter().for_each(&mut visit);
        line.clear();
    }
    Ok(end)
}

/// Rotation adds a time to the name, and leaves the newest file uncompressed.
fn last_rotated(path: &Path) -> Option<PathBuf> {
    let prefix = format!("{}.", path.file_name()?.to_str()?);
    let is_rotated = |name: &str| name.starts_with(&prefix) && !name.ends_with(".gz") && !name.ends_with(".tmp");
    let entries = fs::read_dir(path.parent()?).ok()?.flatten();
    entries.filter(|entry| entry.file_name().to_str().is_some_and(is_rotated)).map(|entry| entry.path()).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = "1970-01-01T00:01:40.000000000Z stdout F whole\n";

    #[test]
    fn recovery_cuts_a_partial_line_and_resumes_before_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        fs::write(&path, format!("{LINE}1970-01-01T00:09:00.000000000Z stdout F to")).unwrap();
        assert_eq!(recover(&open(&path).unwrap(), &path).unwrap().rewind().as_millisecond(), 99_750);
        assert_eq!(fs::read_to_string(&path).unwrap(), LINE);
    }

    #[test]
    fn recovery_counts_every_piece_of_a_line_that_is_far_longer_than_one_read() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        let piece = format!("1970-01-01T00:09:00.000000000Z stdout P {}\n", "x".repeat(16384));
        fs::write(&path, LINE.repeat(10_000) + &piece.repeat(100)).unwrap();
        let mut cursor = recover(&open(&path).unwrap(), &path).unwrap();
        cursor.rewind();
        let replayed = (0..103).filter_map(|_| cursor.accept(Record::parse(piece.as_bytes()).unwrap()));
        assert_eq!(replayed.count(), 3);
    }

    #[test]
    fn recovery_looks_in_the_rotated_file_when_the_new_one_is_empty() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        fs::write(dir.path().join("0.log.20240101-000000.gz"), "").unwrap();
        fs::write(dir.path().join("0.log.20240102-000000"), LINE).unwrap();
        assert_eq!(recover(&open(&path).unwrap(), &path).unwrap().rewind().as_millisecond(), 99_750);
    }
}
