//! The RecordIO framing of Mesos's event streams.

#![no_main]

use bytes::Bytes;
use mesolet_fuzz::{Chunker, with_heap_limit};
use mesolet_proto::recordio::{Decoder, Error, encode};

/// The documented limit on a record.
const LIMIT: usize = 256 << 20;

/// The records, and then whether the stream ended between two of them.
fn read<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Bytes>, Result<bool, Error>) {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(next) = decoder.next_record().transpose() {
            match next {
                Ok(record) => records.push(record),
                // How much the error quotes depends on how much has arrived.
                Err(Error::NoLength(_)) => return (records, Err(Error::NoLength(String::new()))),
                Err(error) => return (records, Err(error)),
            }
        }
    }
    (records, Ok(decoder.is_empty()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((chunker, wire)) = Chunker::from_input(input) else { return };
    let whole = with_heap_limit(1024 + 64 * wire.len(), || read([wire]));
    assert_eq!(read(chunker.split(wire)), whole);

    let first_line = wire.iter().position(|byte| *byte == b'\n').map(|end| &wire[..end]);
    let digits = first_line.filter(|line| line.iter().all(u8::is_ascii_digit));
    if digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok()).is_some_and(|length: usize| length > LIMIT) {
        assert!(whole.0.is_empty() && whole.1.is_err());
    }

    let records = Vec::from_iter(wire.split(|byte| *byte == 0).map(Bytes::copy_from_slice));
    let written = Vec::from_iter(records.iter().flat_map(|record| encode(record)));
    assert_eq!(read(chunker.split(&written)), (records, Ok(true)));
});
