//! The records of a task's output in the sandbox.

#![no_main]

use mesolet_contract::Error;
use mesolet_contract::output::{Entry, Record, decode};
use mesolet_fuzz::{Chunker, with_heap_limit};

/// As a reader of a growing file does: each time from the end of the last whole record.
fn follow(chunker: Chunker, file: &[u8]) -> Result<(Vec<Record>, usize), Error> {
    let (mut records, mut offset, mut written) = (Vec::new(), 0, 0);
    for chunk in chunker.split(file) {
        written += chunk.len();
        let (more, used) = decode(&file[offset..written])?;
        records.extend(more);
        offset += used;
    }
    Ok((records, offset))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((chunker, file)) = Chunker::from_input(input) else { return };
    let whole = with_heap_limit(4096 + 128 * file.len(), || decode(file));
    assert_eq!(follow(chunker, file), whole);

    // A container may print anything, records too.
    let printed =
        Entry::Output { container: "c".into(), attempt: 0, stderr: false, time_nanos: -1, bytes: file.into() };
    let mut records = whole.map(|(records, _)| records).unwrap_or_default();
    records.push(Record::Entry(printed));
    records.retain(|record| !matches!(record, Record::Entry(Entry::Output { bytes, .. }) if bytes.is_empty()));
    let mut written = Vec::new();
    records.iter().for_each(|record| record.encode(&mut written));
    assert_eq!(decode(&written), Ok((records, written.len())));
});
