//! RecordIO, the framing of every subscription: a length in decimal, a newline, then that many bytes.

use bytes::{Buf, Bytes, BytesMut};

/// The limit on one record. The largest real one is an operator's first event, the whole cluster's state.
pub const MAX_RECORD_BYTES: usize = 256 << 20;

/// The digits of the largest 64-bit number.
const MAX_LENGTH_DIGITS: usize = 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the stream is not RecordIO: a record starts with {0:?} and not with its length")]
    NoLength(String),
    #[error("a record of {length} bytes is over the limit of {limit}")]
    TooLarge { length: u128, limit: usize },
}

pub fn encode(record: &[u8]) -> Bytes {
    [format!("{}\n", record.len()).as_bytes(), record].concat().into()
}

/// Turns chunks, split anywhere, into records. Memory grows with the bytes that arrive, not with a claimed length.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: BytesMut,
}

impl Decoder {
    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole record, or `None` until more is pushed. A stream cannot recover from an error.
    pub fn next_record(&mut self) -> Result<Option<Bytes>, Error> {
        let head = &self.buffer[..self.buffer.len().min(MAX_LENGTH_DIGITS + 1)];
        let digits = head.iter().take_while(|byte| byte.is_ascii_digit()).count();
        match head.get(digits) {
            None if digits <= MAX_LENGTH_DIGITS => return Ok(None),
            Some(b'\n') if digits > 0 => {}
            _ => return Err(Error::NoLength(String::from_utf8_lossy(head).into_owned())),
        }
        let length = head[..digits].iter().fold(0, |sum, digit| sum * 10 + u128::from(digit - b'0'));
        let within_limit = usize::try_from(length).ok().filter(|&length| length <= MAX_RECORD_BYTES);
        let length = within_limit.ok_or(Error::TooLarge { length, limit: MAX_RECORD_BYTES })?;
        if self.buffer.len() - digits - 1 < length {
            return Ok(None);
        }
        self.buffer.advance(digits + 1);
        Ok(Some(self.buffer.split_to(length).freeze()))
    }

    /// False in the middle of a record.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(bytes: &[u8]) -> Result<Option<Bytes>, Error> {
        let mut decoder = Decoder::default();
        decoder.push(bytes);
        decoder.next_record()
    }

    #[test]
    fn a_record_may_be_empty_or_hold_newlines() {
        for record in [&b""[..], b"1\n2\n3"] {
            assert_eq!(first(&encode(record)), Ok(Some(Bytes::from_static(record))));
        }
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        assert_eq!(first(b"268435456\n"), Ok(None));
        assert_eq!(first(b"268435457\n"), Err(Error::TooLarge { length: 268_435_457, limit: MAX_RECORD_BYTES }));
        assert!(matches!(first(b"99999999999999999999\n"), Err(Error::TooLarge { .. })));
    }

    #[test]
    fn a_record_that_does_not_start_with_a_length_is_refused_at_once() {
        for bytes in [&b"<html>"[..], b"\n", b"-1\n", b"1 \n", &[b'0'; 21]] {
            assert!(matches!(first(bytes), Err(Error::NoLength(_))), "{bytes:?}");
        }
    }
}
