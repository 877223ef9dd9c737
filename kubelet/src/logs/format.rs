//! The CRI log format: one record on each line, as `TIME STREAM TAGS CONTENT`.

/// Longer lines are skipped. By default, runtimes split output into records of 16 KiB.
pub(super) const MAX_LINE_LENGTH: usize = 1 << 20;

/// One record of a log: a line with its newline, or a part of a long or unfinished one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub time: jiff::Timestamp,
    pub stderr: bool,
    pub bytes: Vec<u8>,
}

impl Record {
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |byte| *byte == b' ');
        let time = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let stderr = match fields.next()? {
            b"stdout" => false,
            b"stderr" => true,
            _ => return None,
        };
        let partial = fields.next()?.split(|byte| *byte == b':').next() == Some(b"P");
        let mut bytes = fields.next()?.to_vec();
        bytes.extend((!partial).then_some(b'\n'));
        Some(Self { time, stderr, bytes })
    }
}

/// Decodes a log from chunks of any size, and skips lines that are not records.
#[derive(Default)]
pub(super) struct Decoder {
    line: Vec<u8>,
    skipping: bool,
}

impl Decoder {
    /// For reading from the middle of a line, the rest of which is skipped.
    pub(super) fn mid_line() -> Self {
        Self { line: Vec::new(), skipping: true }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) -> Vec<Record> {
        let mut records = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.skipping |= self.line.len() + piece.len() > MAX_LINE_LENGTH;
            if !self.skipping {
                self.line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                records.extend(self.line.strip_suffix(b"\n").and_then(Record::parse));
                self.line.clear();
                self.skipping = false;
            }
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_decodes_the_same_wherever_it_is_split() {
        let log = b"2026-01-02T03:04:05.123456789Z stdout P a b\n2026-01-02T04:04:05+01:00 stderr F:x \xff\r\n\
            torn\n2026-01-02T03:04:05Z stdin F x\n2026-01-02T03:04:05Z stdout F \n2026-01-02T03:04:05Z stdout F unfin";
        for cut in 0..log.len() {
            let mut decoder = Decoder::default();
            let records = [decoder.feed(&log[..cut]), decoder.feed(&log[cut..])].concat();
            let read: Vec<_> = records.iter().map(|record| (record.stderr, &record.bytes[..])).collect();
            assert_eq!(read, [(false, &b"a b"[..]), (true, b"\xff\r\n"), (false, b"\n")]);
            assert_eq!(records[1].time.to_string(), "2026-01-02T03:04:05Z");
        }
    }

    #[test]
    fn an_endless_line_is_dropped_in_bounded_memory() {
        let mut decoder = Decoder::default();
        decoder.feed(b"2026-01-02T03:04:05Z stdout F ");
        for _ in 0..3 {
            assert_eq!(decoder.feed(&vec![b'x'; MAX_LINE_LENGTH / 2]), []);
            assert!(decoder.line.len() <= MAX_LINE_LENGTH);
        }
        let records = decoder.feed(b"x\n2026-01-02T03:04:05Z stdout F next\n");
        assert_eq!(records.into_iter().map(|record| record.bytes).collect::<Vec<_>>(), [b"next\n"]);
    }
}
