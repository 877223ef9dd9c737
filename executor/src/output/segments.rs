//! Writes one task's output as a bounded run of segments.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use mesolet_contract::output::{Entry, OLDEST, Record, decode};
use mesolet_daemon::atomic_file;
use tracing::warn;

#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub(super) segment_bytes: u64,
    pub(super) segments: u64,
}

pub(super) struct Segments {
    directory: PathBuf,
    bounds: Bounds,
    number: u64,
    file: File,
    /// Always at the end of a record.
    length: u64,
    /// The segment says that the next goes on, and that is not open yet.
    full: bool,
    /// A write has failed, and readers have not been told.
    lost: bool,
}

impl Segments {
    /// Goes on after what an earlier process wrote, each entry of which `seen` is shown.
    pub(super) fn open(directory: PathBuf, bounds: Bounds, mut seen: impl FnMut(Entry)) -> io::Result<Self> {
        fs::create_dir_all(&directory)?;
        let mut numbers: Vec<u64> =
            fs::read_dir(&directory)?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
        numbers.sort_unstable();
        let (mut length, mut full) = (0, false);
        for number in &numbers {
            let (records, used) = decode(&fs::read(directory.join(number.to_string()))?).map_err(io::Error::other)?;
            (length, full) = (used as u64, records.last() == Some(&Record::Next));
            for record in records {
                if let Record::Entry(entry) = record {
                    seen(entry);
                }
            }
        }
        let number = numbers.last().copied().unwrap_or_default();
        let file = File::options().write(true).create(true).truncate(false).open(directory.join(number.to_string()))?;
        file.set_len(length)?;
        Ok(Self { directory, bounds, number, file, length, full, lost: false })
    }

    /// Output is not worth a pod's life, so on a full disk it is dropped, and the gap is marked.
    pub(super) fn append(&mut self, entries: impl IntoIterator<Item = Entry>) {
        let mut bytes = Vec::new();
        let gap = self.lost.then_some(Entry::Skipped);
        gap.into_iter().chain(entries).for_each(|entry| Record::Entry(entry).encode(&mut bytes));
        let result = self.make_room().and_then(|()| self.write(&bytes));
        if let (Err(error), false) = (&result, self.lost) {
            warn!("a task's output is being dropped: {error}");
        }
        self.lost = result.is_err();
    }

    fn make_room(&mut self) -> io::Result<()> {
        if !self.full && self.length >= self.bounds.segment_bytes {
            self.write_record(&Record::Next)?;
            self.full = true;
        }
        if self.full {
            if let Some(surplus) = (self.number + 1).checked_sub(self.bounds.segments) {
                atomic_file::write_unsynced(
                    &self.directory.join(OLDEST),
                    format!("{}\n", surplus + 1).as_bytes(),
                    0o644,
                )?;
                _ = fs::remove_file(self.directory.join(surplus.to_string()));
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
            self.length += bytes.len() as u64;
            return Ok(());
        };
        // A reader may have taken the whole records among what was written, so only the torn one goes.
        let written = self.file.metadata()?.len().saturating_sub(self.length) as usize;
        self.length += decode(&bytes[..written.min(bytes.len())]).map_or(0, |(_, whole)| whole as u64);
        self.file.set_len(self.length)?;
        Err(error)
    }
}
