//! A container's log file, which is also the only record of how far copying got.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::cursor::Cursor;
use super::record::Record;

const TAIL: u64 = 256 * 1024;

pub(super) fn open(path: &Path) -> io::Result<File> {
    if let Some(dir) = path.parent() {
        fs::create_dir_all(dir)?;
    }
    OpenOptions::new().create(true).read(true).append(true).mode(0o640).open(path)
}

/// Writes all of `lines` or none, so that a full disk leaves no torn line.
pub(super) fn append(mut file: &File, lines: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(lines).or_else(|error| file.set_len(length).and(Err(error)))
}

/// Finds where an earlier process stopped, and cuts off a line that it left torn.
pub(super) fn recover(file: &File, path: &Path) -> io::Result<Cursor> {
    let (mut records, whole) = tail(file)?;
    if whole < file.metadata()?.len() {
        file.set_len(whole)?;
    }
    // If the file holds at most the pieces of one line, what came before is in the file that was rotated last.
    if records.first().map(|first| first.time) == records.last().map(|last| last.time)
        && let Some(rotated) = last_rotated(path)
    {
        records.splice(..0, tail(&File::open(rotated)?)?.0);
    }
    let mut cursor = Cursor::default();
    records.iter().for_each(|record| cursor.advance(record));
    Ok(cursor)
}

/// The last records, back to one that is older than the very last; and the length of the file's whole lines.
fn tail(file: &File) -> io::Result<(Vec<Record>, u64)> {
    let length = file.metadata()?.len();
    let mut size = TAIL;
    loop {
        let start = length.saturating_sub(size);
        let mut bytes = vec![0; (length - start) as usize];
        file.read_exact_at(&mut bytes, start)?;
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let lines = bytes[..whole].split(|&byte| byte == b'\n').skip(usize::from(start > 0));
        let records: Vec<_> = lines.filter_map(Record::parse).collect();
        if start == 0 || records.first().zip(records.last()).is_some_and(|(first, last)| first.time < last.time) {
            return Ok((records, start + whole as u64));
        }
        size *= 2;
    }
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
    fn recovery_cuts_a_torn_line_and_resumes_before_it() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        fs::write(&path, format!("{LINE}1970-01-01T00:09:00.000000000Z stdout F to")).unwrap();
        assert_eq!(recover(&open(&path).unwrap(), &path).unwrap().rewind().as_millisecond(), 99_750);
        assert_eq!(fs::read_to_string(&path).unwrap(), LINE);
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
