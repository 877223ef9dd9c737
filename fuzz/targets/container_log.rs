//! A container's log lines: as Docker sends them, and in the CRI format that the kubelet reads.

#![no_main]

#[path = "../../kubelet/src/logs/format.rs"]
mod cri;
#[allow(dead_code, reason = "the relay uses the rest")]
#[path = "../../lib/runtime/src/docker/logs/record.rs"]
mod docker;

use mesolet_fuzz::{Chunker, with_heap_limit};

/// The first of these in an input is replaced by 16 KiB, so that short inputs reach the size at which Docker splits a
/// line.
const MAX_READ_BYTES: &[u8] = b"<piece>";

fn expand(input: &[u8]) -> Vec<u8> {
    match input.windows(MAX_READ_BYTES.len()).position(|window| window == MAX_READ_BYTES) {
        Some(at) => [&input[..at], &[b'x'; 16 << 10], &input[at + MAX_READ_BYTES.len()..]].concat(),
        None => input.to_vec(),
    }
}

fn read_cri<'a>(mut decoder: cri::Decoder, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<cri::Record> {
    chunks.into_iter().flat_map(|chunk| decoder.feed(chunk)).collect()
}

fn read_docker<'a>(tty: bool, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<docker::Record> {
    let mut decoder = docker::Decoder::new(tty);
    let records = Vec::from_iter(chunks.into_iter().flat_map(|chunk| decoder.push(chunk)));
    records.into_iter().chain(decoder.finish()).collect()
}

fn check_cri(chunker: Chunker, log: &[u8]) {
    let whole = with_heap_limit(4096 + 16 * log.len(), || read_cri(cri::Decoder::default(), [log]));
    assert!(read_cri(cri::Decoder::default(), chunker.split(log)) == whole);
    assert!(whole.ends_with(&read_cri(cri::Decoder::mid_line(), [log])));
}

fn check_docker(chunker: Chunker, tty: bool, body: &[u8]) {
    let whole = with_heap_limit(4096 + 16 * body.len(), || read_docker(tty, [body]));
    assert!(read_docker(tty, chunker.split(body)) == whole);
    // Docker ends a message at the first newline.
    for record in whole.iter().filter(|record| !record.text.contains(&b'\n')) {
        let mut line = Vec::new();
        record.write(&mut line);
        assert_eq!(docker::Record::parse(&line), Some(docker::Record { text: Default::default(), ..record.clone() }));
        let bytes = [&record.text[..], if record.ends_line { b"\n" } else { b"" }].concat();
        let expected = cri::Record { time: record.time, stderr: record.stream == docker::Stream::Stderr, bytes };
        assert_eq!(read_cri(cri::Decoder::default(), [&line[..]]), [expected]);
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((chunker, input)) = Chunker::from_input(input) else { return };
    let log = expand(input);
    check_cri(chunker, &log);
    check_docker(chunker, false, &log);
    check_docker(chunker, true, &log);
});
