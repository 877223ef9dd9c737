//! Follows a task's output. It says what to read, and the caller reads it.

use super::{Entry, OLDEST, Record, decode, directory};
use crate::{Error, TaskId};

/// It holds no part of a record between reads, so a writer that crashed in the middle of one may write it anew.
#[derive(Clone, Debug)]
pub struct Reader {
    directory: String,
    segment: u64,
    offset: u64,
    step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Reading,
    CaughtUp,
    /// The segment is not there: either not yet or no longer.
    Seeking,
    Ended,
}

impl Reader {
    pub fn new(task: &TaskId) -> Self {
        Self { directory: directory(task), segment: 0, offset: 0, step: Step::Reading }
    }

    /// The file, relative to the sandbox, and the offset at which to read [`PIECE`](super::PIECE) bytes.
    pub fn wanted(&self) -> (String, u64) {
        match self.step {
            Step::Seeking => (format!("{}/{OLDEST}", self.directory), 0),
            _ => (format!("{}/{}", self.directory, self.segment), self.offset),
        }
    }

    /// Takes what was [`wanted`](Self::wanted), or `None` if there is no such file.
    pub fn feed(&mut self, piece: Option<&[u8]>) -> Result<Vec<Entry>, Error> {
        match (self.step, piece) {
            (Step::Ended, _) => {}
            (Step::Seeking, piece) => {
                let oldest = piece.and_then(|bytes| str::from_utf8(bytes).ok()?.trim().parse().ok());
                if let Some(oldest) = oldest.filter(|oldest| *oldest > self.segment) {
                    (self.segment, self.offset, self.step) = (oldest, 0, Step::Reading);
                    return Ok(vec![Entry::Skipped]);
                }
                self.step = Step::CaughtUp;
            }
            (_, Some(piece)) => return self.read(piece),
            (_, None) => self.step = Step::Seeking,
        }
        Ok(Vec::new())
    }

    fn read(&mut self, piece: &[u8]) -> Result<Vec<Entry>, Error> {
        let (records, used) = decode(piece)?;
        self.offset += used as u64;
        self.step = if used == 0 { Step::CaughtUp } else { Step::Reading };
        let mut entries = Vec::new();
        for record in records {
            match record {
                Record::Start => {}
                Record::Next => (self.segment, self.offset) = (self.segment.saturating_add(1), 0),
                Record::Entry(entry) => {
                    if entry == Entry::End {
                        self.step = Step::Ended;
                    }
                    entries.push(entry);
                }
            }
        }
        Ok(entries)
    }

    /// Whether the last read found nothing new.
    pub fn caught_up(&self) -> bool {
        matches!(self.step, Step::CaughtUp | Step::Ended)
    }

    pub fn ended(&self) -> bool {
        self.step == Step::Ended
    }
}
