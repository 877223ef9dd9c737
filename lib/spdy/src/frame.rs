//! The wire format.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::{Decoder, Encoder};

use crate::headers::{Headers, Packer, Unpacker};
use crate::violation;

const HEAD: usize = 8;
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
/// A data frame may have any length that the format allows. It is read and written in pieces of at most this size.
const PIECE: usize = 64 * 1024;

/// The status of a reset.
pub(crate) const REFUSED: u32 = 3;
pub(crate) const CANCELLED: u32 = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Open { id: u32, headers: Headers, last: bool },
    Reply { id: u32, last: bool },
    Data { id: u32, bytes: Bytes, last: bool },
    Reset { id: u32, status: u32 },
    Ping(u32),
}

pub(crate) struct Reading {
    headers: Unpacker,
    /// The data frame under way: its stream, the bytes still to come, and whether it ends the stream.
    data: Option<(u32, usize, bool)>,
}

impl Reading {
    pub(crate) fn new() -> Self {
        Self { headers: Unpacker::new(), data: None }
    }

    /// `None` for the kinds that Kubernetes gives no meaning.
    fn control(&mut self, kind: u16, last: bool, mut body: Bytes) -> io::Result<Option<Frame>> {
        let fixed = match kind {
            SYN_STREAM => 10,
            RST_STREAM => 8,
            SYN_REPLY | HEADERS | PING => 4,
            _ => return Ok(None),
        };
        if body.len() < fixed {
            return Err(violation("a control frame is cut short"));
        }
        let block = body.split_off(fixed);
        let first = body.get_u32();
        let id = first & ID_MASK;
        Ok(Some(match kind {
            SYN_STREAM => Frame::Open { id, headers: self.headers.unpack(&block)?, last },
            RST_STREAM => Frame::Reset { id, status: body.get_u32() },
            PING => Frame::Ping(first),
            // Their headers mean nothing, but later blocks build on them.
            _ => self.headers.unpack(&block).map(|_| Frame::Reply { id, last })?,
        }))
    }
}

impl Decoder for Reading {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Frame>> {
        loop {
            if let Some((id, left, last)) = self.data {
                if buffer.is_empty() && left > 0 {
                    buffer.reserve(left.min(PIECE));
                    return Ok(None);
                }
                let bytes = buffer.split_to(left.min(buffer.len()).min(PIECE)).freeze();
                self.data = (bytes.len() < left).then_some((id, left - bytes.len(), last));
                return Ok(Some(Frame::Data { id, bytes, last: last && self.data.is_none() }));
            }
            let Some(mut head) = buffer.get(..HEAD) else { return Ok(None) };
            let (first, last, length) = (head.get_u32(), head.get_u8() & FIN != 0, head.get_uint(3) as usize);
            if first & !ID_MASK == 0 {
                buffer.advance(HEAD);
                self.data = Some((first, length, last));
            } else if (first >> 16) as u16 != CONTROL {
                return Err(violation("the peer does not speak SPDY version 3"));
            } else if length > MAX_CONTROL_FRAME {
                return Err(violation(format!("a control frame exceeds {MAX_CONTROL_FRAME} bytes")));
            } else if buffer.len() < HEAD + length {
                return Ok(None);
            } else {
                let body = buffer.split_to(HEAD + length).freeze().slice(HEAD..);
                if let Some(frame) = self.control(first as u16, last, body)? {
                    return Ok(Some(frame));
                }
            }
        }
    }
}

pub(crate) struct Writing(Packer);

impl Writing {
    pub(crate) fn new() -> io::Result<Self> {
        Packer::new().map(Self)
    }
}

impl Encoder<Frame> for Writing {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, out: &mut BytesMut) -> io::Result<()> {
        let mut put = |first: u32, last: bool, parts: &[&[u8]]| {
            out.put_u32(first);
            out.put_u8(if last { FIN } else { 0 });
            out.put_uint(parts.iter().map(|part| part.len() as u64).sum(), 3);
            parts.iter().for_each(|part| out.extend_from_slice(part));
        };
        let control = |kind: u16| u32::from(CONTROL) << 16 | u32::from(kind);
        match frame {
            Frame::Open { id, headers, last } => {
                put(control(SYN_STREAM), last, &[&id.to_be_bytes(), &[0; 6], &self.0.pack(&headers)?]);
            }
            Frame::Reply { id, last } => {
                put(control(SYN_REPLY), last, &[&id.to_be_bytes(), &self.0.pack(&Headers::new())?]);
            }
            Frame::Data { id, mut bytes, last } => {
                while bytes.len() > PIECE {
                    put(id, false, &[&bytes.split_to(PIECE)]);
                }
                put(id, last, &[&bytes]);
            }
            Frame::Reset { id, status } => put(control(RST_STREAM), false, &[&id.to_be_bytes(), &status.to_be_bytes()]),
            Frame::Ping(number) => put(control(PING), false, &[&number.to_be_bytes()]),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(wire: &[u8], at_a_time: usize) -> io::Result<Vec<Frame>> {
        let (mut reading, mut buffer, mut frames) = (Reading::new(), BytesMut::new(), Vec::new());
        for chunk in wire.chunks(at_a_time) {
            buffer.extend_from_slice(chunk);
            while let Some(frame) = reading.decode(&mut buffer)? {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    #[test]
    fn frames_survive_a_split_at_any_byte_and_unknown_kinds_are_skipped() {
        let frames = [
            Frame::Open { id: 1, headers: Headers::from([("port".into(), "80".into())]), last: false },
            Frame::Reply { id: 1, last: true },
            Frame::Data { id: 1, bytes: "x".into(), last: false },
            Frame::Data { id: 1, bytes: Bytes::new(), last: true },
            Frame::Reset { id: 1, status: CANCELLED },
            Frame::Ping(u32::MAX),
        ];
        let settings = [0x80, 3, 0, 4, 0, 0, 0, 4, 0, 0, 0, 0];
        let (mut writing, mut wire) = (Writing::new().unwrap(), BytesMut::from(&settings[..]));
        frames.iter().for_each(|frame| writing.encode(frame.clone(), &mut wire).unwrap());
        for at_a_time in 1..=wire.len() {
            assert_eq!(decode(&wire, at_a_time).unwrap(), frames);
        }
    }

    #[test]
    fn a_long_data_frame_comes_in_pieces_and_only_its_last_ends_the_stream() {
        let wire = [&[0, 0, 0, 1, FIN, 2, 0, 0][..], &[7; 2 * PIECE]].concat();
        let piece = |last| Frame::Data { id: 1, bytes: vec![7; PIECE].into(), last };
        assert!(decode(&wire, wire.len()).unwrap() == [piece(false), piece(true)]);
    }

    #[test]
    fn a_bad_control_frame_is_refused_without_waiting_for_more() {
        for (wire, cause) in [
            (&[0x80, 2, 0, 1, 0, 0, 0, 0][..], "version 3"),
            (&[0x80, 3, 0, 1, 0, 0xff, 0, 0], "exceeds"),
            (&[0x80, 3, 0, 3, 0, 0, 0, 1, 0], "cut short"),
            (&[0x80, 3, 0, 2, 0, 0, 0, 4, 0, 0, 0, 1], "cut short"),
        ] {
            assert!(decode(wire, 64).unwrap_err().to_string().contains(cause), "{wire:?}");
        }
    }
}
