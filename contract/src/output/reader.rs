//! Follows a task's output without doing I/O: the reader says which file and offset to read, and the caller reads it.

use super::{Entry, OLDEST_SEGMENT_FILE, Record, decode, directory};
use crate::{Error, TaskId};

/// Buffers no partial record between reads, because a writer that crashed in the middle of one rewrites it.
#[derive(Clone, Debug)]
pub struct Reader {
    directory: String,
    segment: u64,
    offset: u64,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Reading,
    CaughtUp,
    /// The segment is missing. [`OLDEST_SEGMENT_FILE`] tells whether it was removed, or is yet to be written.
    FindingOldest,
    Ended,
}

impl Reader {
    pub fn new(task: &TaskId) -> Self {
        Self { directory: directory(task), segment: 0, offset: 0, state: State::Reading }
    }

    /// The file, relative to the sandbox, and the offset from which to read up to [`super::MAX_READ_BYTES`].
    pub fn next_read(&self) -> (String, u64) {
        match self.state {
            State::FindingOldest => (format!("{}/{OLDEST_SEGMENT_FILE}", self.directory), 0),
            _ => (format!("{}/{}", self.directory, self.segment), self.offset),
        }
    }

    /// Decodes the bytes read at [`Self::next_read`]. `piece` is `None` if there is no such file.
    pub fn handle_read(&mut self, piece: Option<&[u8]>) -> Result<Vec<Entry>, Error> {
        match (self.state, piece) {
            (State::Ended, _) => {}
            (State::FindingOldest, piece) => {
                let oldest = piece.and_then(|bytes| str::from_utf8(bytes).ok()?.trim().parse().ok());
                if let Some(oldest) = oldest.filter(|oldest| *oldest > self.segment) {
                    (self.segment, self.offset, self.state) = (oldest, 0, State::Reading);
                    return Ok(vec![Entry::Skipped]);
                }
                self.state = State::CaughtUp;
            }
            (_, Some(piece)) => return self.read(piece),
            (_, None) => self.state = State::FindingOldest,
        }
        Ok(Vec::new())
    }

    fn read(&mut self, piece: &[u8]) -> Result<Vec<Entry>, Error> {
        let (records, used) = decode(piece)?;
        self.offset += used as u64;
        self.state = if used == 0 { State::CaughtUp } else { State::Reading };
        let mut entries = Vec::new();
        for record in records {
            match record {
                Record::Start => {}
                Record::Next => (self.segment, self.offset) = (self.segment.saturating_add(1), 0),
                Record::Entry(entry) => {
                    if entry == Entry::End {
                        self.state = State::Ended;
                    }
                    entries.push(entry);
                }
            }
        }
        Ok(entries)
    }

    /// Whether the last read found nothing new.
    pub fn caught_up(&self) -> bool {
        matches!(self.state, State::CaughtUp | State::Ended)
    }

    pub fn ended(&self) -> bool {
        self.state == State::Ended
    }
}
