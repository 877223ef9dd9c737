//! The wire format.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flate2::{Compress, Decompress};
use tokio_util::codec::{Decoder, Encoder};

use crate::headers::{Headers, compress, compressor, decompress, protocol_error};

const HEADER_SIZE: usize = 8;
/// The first two bytes of a control frame: the control bit, and version 3.
const CONTROL: u16 = 0x8003;
const ID_MASK: u32 = 0x7fff_ffff;
const FIN: u8 = 1;

const SYN_STREAM: u16 = 1;
const SYN_REPLY: u16 = 2;
const RST_STREAM: u16 = 3;
const PING: u16 = 6;
const HEADERS: u16 = 8;

const MAX_CONTROL_FRAME: usize = 64 * 1024;
/// A data frame may have any length that the format allows. It is read and written in chunks of at most this size.
const CHUNK_SIZE: usize = 64 * 1024;

/// Status codes of `RST_STREAM`.
pub(crate) const REFUSED_STREAM: u32 = 3;
pub(crate) const CANCEL: u32 = 5;

/// `fin` ends the sender's half of the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    SynStream { id: u32, headers: Headers, fin: bool },
    SynReply { id: u32, fin: bool },
    Data { id: u32, bytes: Bytes, fin: bool },
    RstStream { id: u32, status: u32 },
    Ping(u32),
}

pub(crate) struct FrameDecoder {
    zlib: Decompress,
    /// The partly read data frame: its stream, the number of bytes left, and whether it ends the stream.
    data: Option<(u32, usize, bool)>,
}

impl FrameDecoder {
    pub(crate) fn new() -> Self {
        Self { zlib: Decompress::new(true), data: None }
    }

    /// `None` for the frame types that Kubernetes does not use.
    fn decode_control(&mut self, kind: u16, fin: bool, mut body: Bytes) -> io::Result<Option<Frame>> {
        let fixed = match kind {
            SYN_STREAM => 10,
            RST_STREAM => 8,
            SYN_REPLY | HEADERS | PING => 4,
            _ => return Ok(None),
        };
        if body.len() < fixed {
            return Err(protocol_error("a control frame is truncated"));
        }
        let block = body.split_off(fixed);
        let first = body.get_u32();
        let id = first & ID_MASK;
        Ok(Some(match kind {
            SYN_STREAM => Frame::SynStream { id, headers: decompress(&mut self.zlib, &block)?, fin },
            RST_STREAM => Frame::RstStream { id, status: body.get_u32() },
            PING => Frame::Ping(first),
            // These headers are unused, but decompressing them keeps the zlib stream in step.
            _ => decompress(&mut self.zlib, &block).map(|_| Frame::SynReply { id, fin })?,
        }))
    }
}

impl Decoder for FrameDecoder {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        loop {
            if let Some((id, left, fin)) = self.data {
                if buffer.is_empty() && left > 0 {
                    buffer.reserve(left.min(CHUNK_SIZE));
                    return Ok(None);
                }
                let bytes = buffer.split_to(left.min(buffer.len()).min(CHUNK_SIZE)).freeze();
                self.data = (bytes.len() < left).then_some((id, left - bytes.len(), fin));
                return Ok(Some(Frame::Data { id, bytes, fin: fin && self.data.is_none() }));
            }
            let Some(mut head) = buffer.get(..HEADER_SIZE) else { return Ok(None) };
            let (first, fin, length) = (head.get_u32(), head.get_u8() & FIN != 0, head.get_uint(3) as usize);
            if first & !ID_MASK == 0 {
                buffer.advance(HEADER_SIZE);
                self.data = Some((first, length, fin));
            } else if (first >> 16) as u16 != CONTROL {
                return Err(protocol_error("the peer does not speak SPDY version 3"));
            } else if length > MAX_CONTROL_FRAME {
                return Err(protocol_error(format!("a control frame exceeds {MAX_CONTROL_FRAME} bytes")));
            } else if buffer.len() < HEADER_SIZE + length {
                return Ok(None);
            } else {
                let body = buffer.split_to(HEADER_SIZE + length).freeze().slice(HEADER_SIZE..);
                if let Some(frame) = self.decode_control(first as u16, fin, body)? {
                    return Ok(Some(frame));
                }
            }
        }
    }
}

pub(crate) struct FrameEncoder(Compress);

impl FrameEncoder {
    pub(crate) fn new() -> io::Result<Self> {
        compressor().map(Self)
    }
}

impl Encoder<Frame> for FrameEncoder {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, out: &mut BytesMut) -> io::Result<()> {
        let mut put = |first: u32, fin: bool, parts: &[&[u8]]| {
            out.put_u32(first);
            out.put_u8(if fin { FIN } else { 0 });
            out.put_uint(parts.iter().map(|part| part.len() as u64).sum(), 3);
            parts.iter().for_each(|part| out.extend_from_slice(part));
        };
        let control = |kind: u16| u32::from(CONTROL) << 16 | u32::from(kind);
        match frame {
            Frame::SynStream { id, headers, fin } => {
                put(control(SYN_STREAM), fin, &[&id.to_be_bytes(), &[0; 6], &compress(&mut self.0, &headers)?]);
            }
            Frame::SynReply { id, fin } => {
                put(control(SYN_REPLY), fin, &[&id.to_be_bytes(), &compress(&mut self.0, &Headers::new())?]);
            }
            Frame::Data { id, mut bytes, fin } => {
                while bytes.len() > CHUNK_SIZE {
                    put(id, false, &[&bytes.split_to(CHUNK_SIZE)]);
                }
                put(id, fin, &[&bytes]);
            }
            Frame::RstStream { id, status } => {
                put(control(RST_STREAM), false, &[&id.to_be_bytes(), &status.to_be_bytes()])
            }
            Frame::Ping(number) => put(control(PING), false, &[&number.to_be_bytes()]),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(wire: &[u8], at_a_time: usize) -> io::Result<Vec<Frame>> {
        let (mut decoder, mut buffer, mut frames) = (FrameDecoder::new(), BytesMut::new(), Vec::new());
        for chunk in wire.chunks(at_a_time) {
            buffer.extend_from_slice(chunk);
            while let Some(frame) = decoder.decode(&mut buffer)? {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    #[test]
    fn frames_survive_a_split_at_any_byte_and_unknown_kinds_are_skipped() {
        let frames = [
            Frame::SynStream { id: 1, headers: Headers::from([("port".into(), "80".into())]), fin: false },
            Frame::SynReply { id: 1, fin: true },
            Frame::Data { id: 1, bytes: "x".into(), fin: false },
            Frame::Data { id: 1, bytes: Bytes::new(), fin: true },
            Frame::RstStream { id: 1, status: CANCEL },
            Frame::Ping(u32::MAX),
        ];
        let settings = [0x80, 3, 0, 4, 0, 0, 0, 4, 0, 0, 0, 0];
        let (mut encoder, mut wire) = (FrameEncoder::new().unwrap(), BytesMut::from(&settings[..]));
        frames.iter().for_each(|frame| encoder.encode(frame.clone(), &mut wire).unwrap());
        for at_a_time in 1..=wire.len() {
            assert_eq!(decode(&wire, at_a_time).unwrap(), frames);
        }
    }

    #[test]
    fn a_long_data_frame_comes_in_chunks_and_only_its_last_ends_the_stream() {
        let wire = [&[0, 0, 0, 1, FIN, 2, 0, 0][..], &[7; 2 * CHUNK_SIZE]].concat();
        let chunk = |fin| Frame::Data { id: 1, bytes: vec![7; CHUNK_SIZE].into(), fin };
        assert!(decode(&wire, wire.len()).unwrap() == [chunk(false), chunk(true)]);
    }

    #[test]
    fn a_bad_control_frame_is_refused_without_waiting_for_more() {
        for (wire, cause) in [
            (&[0x80, 2, 0, 1, 0, 0, 0, 0][..], "version 3"),
            (&[0x80, 3, 0, 1, 0, 0xff, 0, 0], "exceeds"),
            (&[0x80, 3, 0, 3, 0, 0, 0, 1, 0], "truncated"),
            (&[0x80, 3, 0, 2, 0, 0, 0, 4, 0, 0, 0, 1], "truncated"),
        ] {
            assert!(decode(wire, 64).unwrap_err().to_string().contains(cause), "{wire:?}");
        }
    }
}
