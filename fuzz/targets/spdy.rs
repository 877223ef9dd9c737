//! SPDY frames and their compressed headers.

#![no_main]

#[allow(dead_code, reason = "the session uses the rest")]
#[path = "../../lib/spdy/src/frame.rs"]
mod frame;
#[path = "../../lib/spdy/src/headers.rs"]
mod headers;

use std::io;

use bytes::BytesMut;
use frame::{Frame, FrameDecoder, FrameEncoder};
use mesolet_fuzz::{Chunker, with_heap_limit};
use tokio_util::codec::{Decoder, Encoder};

/// zlib's window, one block of headers, and a read buffer for a piece of data.
const SESSION_BYTES: usize = 512 << 10;

fn each_frame<'a>(chunks: impl IntoIterator<Item = &'a [u8]>, mut take: impl FnMut(Frame)) -> io::Result<()> {
    let (mut reading, mut buffer) = (FrameDecoder::new(), BytesMut::new());
    for chunk in chunks {
        buffer.extend_from_slice(chunk);
        while let Some(frame) = reading.decode(&mut buffer)? {
            take(frame);
        }
    }
    Ok(())
}

/// With the pieces of a stream's data joined, since those follow the chunks.
fn read<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Frame>, Result<(), String>) {
    let mut frames = Vec::new();
    let end = each_frame(chunks, |frame| match (frames.last_mut(), frame) {
        (Some(Frame::Data { id, bytes, fin }), Frame::Data { id: next, bytes: more, fin: ends })
            if *id == next && !*fin =>
        {
            (*bytes, *fin) = ([&bytes[..], &more[..]].concat().into(), ends);
        }
        (_, frame) => frames.push(frame),
    });
    (frames, end.map_err(|error| error.to_string()))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((chunker, wire)) = Chunker::from_input(input) else { return };
    _ = with_heap_limit(SESSION_BYTES + 4 * wire.len(), || each_frame(chunker.split(wire), drop));
    let whole = read([wire]);
    assert_eq!(read(chunker.split(wire)), whole);

    // Bytes that are not UTF-8 grow when they are decoded, perhaps past the limit on a block.
    let fits = |frame: &Frame| match frame {
        Frame::SynStream { headers, .. } => headers.iter().map(|(k, v)| 8 + k.len() + v.len()).sum::<usize>() < 16_000,
        _ => true,
    };
    if !whole.0.is_empty() && whole.0.iter().all(fits) {
        let (mut writing, mut written) = (FrameEncoder::new().unwrap(), BytesMut::new());
        whole.0.iter().for_each(|frame| writing.encode(frame.clone(), &mut written).unwrap());
        assert_eq!(read(chunker.split(&written)), (whole.0, Ok(())));
    }
});
