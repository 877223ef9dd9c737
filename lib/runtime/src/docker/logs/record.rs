//! One message of a container's output: out of Docker's stream, and into and out of the CRI log format.

use std::io::Write;

use bytes::{Buf, Bytes, BytesMut};
use jiff::Timestamp;

/// The size at which Docker cuts a long line into several messages.
const MAX_MESSAGE: usize = 16 * 1024;
const FRAME_HEADER: usize = 8;
/// Docker's timestamp and the space after it: `2006-01-02T15:04:05.000000000Z `.
const TIMESTAMP_LENGTH: usize = 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Record {
    /// Every piece of a long line has the time of the first.
    pub time: Timestamp,
    pub stream: Stream,
    pub text: Bytes,
    pub ends_line: bool,
}

impl Record {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let stream = if self.stream == Stream::Stdout { "stdout" } else { "stderr" };
        // Writing to memory cannot fail.
        let _ = write!(out, "{:.9} {stream} {} ", self.time, if self.ends_line { 'F' } else { 'P' });
        out.extend_from_slice(&self.text);
        out.push(b'\n');
    }

    /// Parses a line of the log file, without its text.
    pub(super) fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |&byte| byte == b' ');
        let time = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let stream = if fields.next()? == b"stderr" { Stream::Stderr } else { Stream::Stdout };
        Some(Self { time, stream, text: Bytes::new(), ends_line: fields.next()? == b"F" })
    }

    /// The `local` log driver drops the newline after the last piece of a long line, which is the first short one.
    pub(super) fn is_last_piece(&self) -> bool {
        self.text.len() < MAX_MESSAGE
    }

    fn from_message(stream: Stream, mut message: Bytes) -> Option<Self> {
        let time = str::from_utf8(message.get(..TIMESTAMP_LENGTH - 1)?).ok()?.parse().ok()?;
        message.advance(TIMESTAMP_LENGTH.min(message.len()));
        let ends_line = message.ends_with(b"\n");
        if ends_line {
            message.truncate(message.len() - if message.ends_with(b"\r\n") { 2 } else { 1 });
        }
        Some(Self { time, stream, text: message, ends_line })
    }
}

/// Splits the body of Docker's log endpoint. bollard's own decoder would hold a terminal's output, without bound,
/// until a newline came.
pub(super) struct Decoder {
    tty: bool,
    buffer: BytesMut,
}

impl Decoder {
    pub(super) fn new(tty: bool) -> Self {
        Self { tty, buffer: BytesMut::new() }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) -> Vec<Record> {
        self.buffer.extend_from_slice(bytes);
        let mut records = Vec::new();
        while let Some((stream, message)) = if self.tty { self.unframed() } else { self.framed() } {
            records.extend(stream.and_then(|stream| Record::from_message(stream, message)));
        }
        records
    }

    /// What a terminal printed last, if no newline followed.
    pub(super) fn finish(self) -> Option<Record> {
        Record::from_message(Stream::Stdout, self.buffer.freeze()).filter(|_| self.tty)
    }

    fn framed(&mut self) -> Option<(Option<Stream>, Bytes)> {
        let &[kind, _, _, _, a, b, c, d] = self.buffer.first_chunk::<FRAME_HEADER>()?;
        let end = FRAME_HEADER + u32::from_be_bytes([a, b, c, d]) as usize;
        let message = (self.buffer.len() >= end).then(|| self.buffer.split_to(end).freeze().slice(FRAME_HEADER..))?;
        let stream = match kind {
            1 => Some(Stream::Stdout),
            2 => Some(Stream::Stderr),
            _ => None,
        };
        Some((stream, message))
    }

    /// A message ends at a newline, or where the next piece of a long line repeats its timestamp.
    fn unframed(&mut self) -> Option<(Option<Stream>, Bytes)> {
        let stamp = self.buffer.get(..TIMESTAMP_LENGTH)?;
        let line_end = self.buffer.iter().position(|&byte| byte == b'\n').map(|at| at + 1);
        let line = &self.buffer[..line_end.unwrap_or(self.buffer.len())];
        let piece = TIMESTAMP_LENGTH + MAX_MESSAGE;
        let mut later = line.get(piece..).unwrap_or_default().windows(TIMESTAMP_LENGTH);
        let piece_end = later.position(|window| window == stamp).map(|at| piece + at);
        Some((Some(Stream::Stdout), self.buffer.split_to(piece_end.or(line_end)?).freeze()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: &str = "2024-05-06T07:08:09.000000100Z";

    /// The same however the bytes arrive.
    fn relayed(tty: bool, body: &[u8]) -> String {
        let outputs = [1000, 7, body.len()].map(|size| {
            let (mut decoder, mut out) = (Decoder::new(tty), Vec::new());
            let records: Vec<_> = body.chunks(size).flat_map(|chunk| decoder.push(chunk)).collect();
            records.into_iter().chain(decoder.finish()).for_each(|record| record.write(&mut out));
            String::from_utf8(out).unwrap()
        });
        assert!(outputs.iter().all(|output| *output == outputs[0]));
        outputs[0].clone()
    }

    #[test]
    fn frames_keep_their_stream_and_the_daemons_own_errors_are_left_out() {
        let frame = |kind: u8, text: &str| {
            let message = format!("{TIME} {text}");
            [&[kind, 0, 0, 0][..], &(message.len() as u32).to_be_bytes(), message.as_bytes()].concat()
        };
        let body = [frame(1, "a b\n"), frame(2, "\n"), frame(3, "oops\n"), frame(1, "rest")].concat();
        assert_eq!(relayed(false, &body), format!("{TIME} stdout F a b\n{TIME} stderr F \n{TIME} stdout P rest\n"));
    }

    #[test]
    fn a_terminals_long_line_is_split_at_the_repeated_timestamp() {
        let piece = "x".repeat(MAX_MESSAGE);
        let body = format!("{TIME} {piece}{TIME} end\r\n{TIME} $ ");
        let expected = format!("{TIME} stdout P {piece}\n{TIME} stdout F end\n{TIME} stdout P $ \n");
        assert_eq!(relayed(true, body.as_bytes()), expected);
    }
}
