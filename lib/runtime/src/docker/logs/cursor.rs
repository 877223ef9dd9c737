//! How far a log has been copied. Docker can only replay from a time, so the overlap is recognised and dropped.

use std::time::Duration;

use jiff::Timestamp;

use super::record::{Record, Stream};

/// Docker timestamps a message before it stores it, so the two streams can be stored slightly out of order.
const MAX_REORDERING: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default)]
pub(super) struct Cursor {
    /// The last record copied.
    last: Option<(Stream, Timestamp)>,
    /// For each stream, the time of its last record and how many of its records have had that time.
    runs: [(Timestamp, usize); 2],
    /// For each stream, whether a line is unfinished.
    open: [bool; 2],
    /// During a replay: how many records with the stream and time of `last` are still to be dropped.
    overlap: usize,
}

impl Cursor {
    /// Begins a replay, and returns the time from which to ask for it.
    pub(super) fn rewind(&mut self) -> Timestamp {
        let Some((stream, time)) = self.last else { return Timestamp::UNIX_EPOCH };
        self.overlap = self.runs[stream as usize].1;
        let unfinished = self.runs.iter().zip(self.open).filter(|(_, open)| *open).map(|(run, _)| run.0);
        unfinished.fold(time, Timestamp::min).checked_sub(MAX_REORDERING).unwrap_or_default()
    }

    /// Returns the record if it is new.
    pub(super) fn accept(&mut self, mut record: Record) -> Option<Record> {
        if self.overlap > 0 {
            // A record later than every copied one means that Docker has rotated the last copied record away.
            if self.runs.iter().all(|run| record.time > run.0) {
                self.overlap = 0;
            } else {
                self.overlap -= usize::from(self.last == Some((record.stream, record.time)));
                return None;
            }
        }
        record.ends_line |= self.open[record.stream as usize] && record.is_last_piece();
        self.advance(&record);
        Some(record)
    }

    pub(super) fn advance(&mut self, record: &Record) {
        let run = &mut self.runs[record.stream as usize];
        *run = (record.time, if run.0 == record.time { run.1 + 1 } else { 1 });
        self.open[record.stream as usize] = !record.ends_line;
        self.last = Some((record.stream, record.time));
    }
}

#[cfg(test)]
mod tests {
    use super::Stream::{Stderr, Stdout};
    use super::*;

    fn record(stream: Stream, second: i64, length: usize, ends_line: bool) -> Record {
        Record { time: Timestamp::from_second(second).unwrap(), stream, text: vec![b'x'; length].into(), ends_line }
    }

    #[test]
    fn a_reconnection_at_any_record_loses_and_repeats_nothing() {
        let stored = [
            record(Stdout, 100, 1, true),
            record(Stdout, 100, 2, true),
            Record { time: Timestamp::from_millisecond(99_900).unwrap(), ..record(Stderr, 0, 3, true) },
            record(Stderr, 101, 16384, false),
            record(Stdout, 150, 4, true),
            record(Stderr, 101, 16384, false),
            record(Stdout, 160, 5, true),
            record(Stderr, 101, 6, false),
            record(Stdout, 170, 7, false),
        ];
        let mut expected = stored.to_vec();
        expected[7].ends_line = true;
        for first in 0..=stored.len() {
            let mut cursor = Cursor::default();
            let mut copied = Vec::new();
            for end in [first, stored.len(), stored.len()] {
                let since = cursor.rewind();
                let replay = stored[..end].iter().filter(|record| record.time >= since);
                copied.extend(replay.filter_map(|record| cursor.accept(record.clone())));
            }
            assert_eq!(copied, expected, "break after {first}");
        }
    }

    #[test]
    fn copying_continues_when_docker_has_dropped_the_last_record() {
        let mut cursor = Cursor::default();
        cursor.advance(&record(Stdout, 100, 1, true));
        cursor.rewind();
        assert!(cursor.accept(record(Stderr, 101, 1, true)).is_some());
    }
}
