//! Writes one task's output as numbered files, called segments, and removes the oldest beyond a limit.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use mesolet_contract::output::{Entry, MAX_READ_BYTES, OLDEST_SEGMENT_FILE, Record, decode};
use mesolet_daemon::{atomic_file, page_cache};
use tracing::warn;

#[derive(Clone, Copy, Debug)]
pub(super) struct SegmentLimits {
    pub(super) segment_bytes: u64,
    pub(super) segments: u64,
}

pub(super) struct Segments {
    directory: PathBuf,
    limits: SegmentLimits,
    number: u64,
    file: File,
    /// Always at the end of a record.
    length: u64,
    /// The segment ends with `Record::Next`, and the next one is not open yet.
    full: bool,
    /// A write has failed, and no [`Entry::Skipped`] marks the gap yet.
    has_gap: bool,
    flush_is_due: bool,
}

impl Segments {
    /// Appends after whatever an earlier process wrote, and calls `visit` with each of those entries.
    pub(super) fn open(directory: PathBuf, limits: SegmentLimits, mut visit: impl FnMut(Entry)) -> io::Result<Self> {
        fs::create_dir_all(&directory)?;
        let mut numbers: Vec<u64> =
            fs::read_dir(&directory)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
        numbers.sort_unstable();
        let (mut length, mut full) = (0, false);
        for number in &numbers {
            full = false;
            length = read_segment(&directory.join(number.to_string()), |record| {
                full = record == Record::Next;
                if let Record::Entry(entry) = record {
                    visit(entry);
                }
            })?;
        }
        let number = numbers.last().copied().unwrap_or_default();
        let file = File::options().write(true).create(true).truncate(false).open(directory.join(number.to_string()))?;
        file.set_len(length)?;
        Ok(Self { directory, limits, number, file, length, full, has_gap: false, flush_is_due: false })
    }

    /// The open segment, if enough has been written since the last time for its dirty pages to need flushing.
    pub(super) fn take_unflushed(&mut self) -> Option<File> {
        std::mem::take(&mut self.flush_is_due).then(|| self.file.try_clone().ok())?
    }

    /// On a full disk the output is dropped and the gap is marked, so that the pod keeps running.
    pub(super) fn append(&mut self, entries: impl IntoIterator<Item = Entry>) {
        let mut bytes = Vec::new();
        let gap = self.has_gap.then_some(Entry::Skipped);
        gap.into_iter().chain(entries).for_each(|entry| Record::Entry(entry).encode(&mut bytes));
        let result = self.make_room().and_then(|()| self.write(&bytes));
        if let (Err(error), false) = (&result, self.has_gap) {
            warn!("a task's output is being dropped: {error}");
        }
        self.has_gap = result.is_err();
    }

    fn make_room(&mut self) -> io::Result<()> {
        if !self.full && self.length >= self.limits.segment_bytes {
            self.write_record(&Record::Next)?;
            self.full = true;
        }
        if self.full {
            if let Some(to_remove) = (self.number + 1).checked_sub(self.limits.segments) {
                let oldest = format!("{}\n", to_remove + 1);
                atomic_file::write_unsynced(&self.directory.join(OLDEST_SEGMENT_FILE), oldest.as_bytes(), 0o644)?;
                _ = fs::remove_file(self.directory.join(to_remove.to_string()));
            }
            self.file = File::create(self.directory.join((self.number + 1).to_string()))?;
            (self.number, self.length, self.full) = (self.number + 1, 0, false);
        }
        if self.length == 0 { self.write_record(&Record::Start) } else { Ok(()) }
    }

    fn write_record(&mut self, record: &Record) -> io::Result<()> {
        let mut bytes = Vec::new();
        record.encode(&mut bytes);
        self.write(&bytes)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Err(error) = self.file.write_all_at(bytes, self.length) else {
            self.flush_is_due |= page_cache::flush_is_due(self.length, self.length + bytes.len() as u64);
            self.length += bytes.len() as u64;
            return Ok(());
        };
        // A reader may already have read the complete records, so only the partial last one is truncated.
        let written = self.file.metadata()?.len().saturating_sub(self.length) as usize;
        self.length += decode(&bytes[..written.min(bytes.len())]).map_or(0, |(_, whole)| whole as u64);
        self.file.set_len(self.length)?;
        Err(error)
    }
}

/// Visits a segment's whole records, a piece at a time, and returns how many bytes they take.
fn read_segment(path: &Path, mut visit: impl FnMut(Record)) -> io::Result<u64> {
    let (file, mut unread, mut length) = (File::open(path)?, Vec::new(), 0);
    while (&file).take(MAX_READ_BYTES as u64).read_to_end(&mut unread)? > 0 {
        let (records, used) = decode(&unread).map_err(io::Error::other)?;
        records.into_iter().for_each(&mut visit);
        unread.drain(..used);
        length += used as u64;
    }
    Ok(length)
}
