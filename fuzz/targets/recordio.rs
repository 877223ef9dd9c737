#![no_main]

use bytes::Bytes;
use mesolet_fuzz::{cuts, within};
use mesolet_proto::recordio::{Decoder, Error, MAX_RECORD_BYTES, encode};

/// The records, and then whether the stream ended between two of them.
fn read<'a>(limit: usize, chunks: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Bytes>, Result<bool, Error>) {
    let (mut decoder, mut records) = (Decoder::with_limit(limit), Vec::new());
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(next) = decoder.next_record().transpose() {
            match next {
                Ok(record) => records.push(record),
                // How much it quotes depends on how much has arrived.
                Err(Error::NoLength(_)) => return (records, Err(Error::NoLength(String::new()))),
                Err(error) => return (records, Err(error)),
            }
        }
    }
    (records, Ok(decoder.is_empty()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((cuts, wire)) = cuts(input) else { return };
    for limit in [9, MAX_RECORD_BYTES] {
        let whole = within(1024 + 64 * wire.len(), || read(limit, [wire]));
        assert!(whole.0.iter().all(|record| record.len() <= limit));
        assert_eq!(read(limit, cuts.of(wire)), whole);
    }

    let records = Vec::from_iter(wire.split(|byte| *byte == 0).map(Bytes::copy_from_slice));
    let written = Vec::from_iter(records.iter().flat_map(|record| encode(record)));
    assert_eq!(read(MAX_RECORD_BYTES, cuts.of(&written)), (records, Ok(true)));
});
