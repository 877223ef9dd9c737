//! The protobuf wire format, field by field, and proto2's rules for it.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

use super::schema::{FieldKind, Label, Schema};
use super::{DecodeError, Message, malformed};

/// prost's own limit. Only `ContainerId` can nest this deep.
const MAX_DEPTH: u32 = 100;

#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Varint(u64),
    Double(f64),
    Bytes(&'a [u8]),
}

pub(super) fn decode<M: Message>(bytes: &[u8]) -> Result<M, DecodeError> {
    let mut known = Vec::with_capacity(bytes.len());
    copy_known(M::schema(), bytes, 0, &mut known)?;
    M::decode(known.as_slice()).map_err(malformed)
}

/// Appends the message without its unknown fields and enum values. prost's getters would show such a value as the
/// enum's first: a reason from a newer Mesos would read as `REASON_COMMAND_EXECUTOR_FAILED`.
fn copy_known(schema: &Schema, mut bytes: &[u8], depth: u32, known: &mut Vec<u8>) -> Result<(), DecodeError> {
    if depth > MAX_DEPTH {
        return Err(malformed(format_args!("messages nest more than {MAX_DEPTH} deep")));
    }
    // A bit for each field. The build checks that no message has more.
    let mut seen = 0_u64;
    while let Some((number, payload)) = take(&mut bytes)? {
        let Some(index) = schema.0.iter().position(|field| field.number == number) else { continue };
        let field = &schema.0[index];
        match (field.kind, payload) {
            (FieldKind::Enum(names), Payload::Varint(value)) if names.iter().all(|name| name.1 != value as i32) => {
                continue;
            }
            (FieldKind::Message(inner), Payload::Bytes(body)) => {
                let start = known.len();
                copy_known(inner, body, depth + 1, known).map_err(|error| match error {
                    DecodeError::MissingField(path) => DecodeError::MissingField(format!("{}.{path}", field.name)),
                    other => other,
                })?;
                // Its length is known only now, and goes before it.
                let length = known.len() - start;
                encode_key(number, WireType::LengthDelimited, known);
                encode_varint(length as u64, known);
                known[start..].rotate_left(length);
            }
            // proto2 does not hold strings to UTF-8, and one stray byte in a label must not make the whole event
            // unreadable.
            (FieldKind::String, Payload::Bytes(text)) => {
                put(number, Payload::Bytes(String::from_utf8_lossy(text).as_bytes()), known);
            }
            _ => put(number, payload, known),
        }
        seen |= 1 << index;
    }
    let mut unseen = schema.0.iter().enumerate().filter(|(index, _)| seen & (1 << index) == 0);
    let missing = unseen.find(|(_, field)| field.label == Label::Required);
    missing.map_or(Ok(()), |(_, field)| Err(DecodeError::MissingField(field.name.to_owned())))
}

/// The next field's number and payload. Wire types that no Mesos message has are skipped.
pub(super) fn take<'a>(bytes: &mut &'a [u8]) -> Result<Option<(u32, Payload<'a>)>, DecodeError> {
    let truncated = || malformed("the message ends in the middle of a field");
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(bytes).map_err(malformed)?;
        let payload = match wire_type {
            WireType::Varint => Payload::Varint(decode_varint(bytes).map_err(malformed)?),
            WireType::SixtyFourBit => {
                let (value, rest) = bytes.split_first_chunk().ok_or_else(truncated)?;
                *bytes = rest;
                Payload::Double(f64::from_le_bytes(*value))
            }
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(bytes).map_err(malformed)?).map_err(malformed)?;
                Payload::Bytes(bytes.split_off(..length).ok_or_else(truncated)?)
            }
            other => {
                skip_field(other, number, bytes, DecodeContext::default()).map_err(malformed)?;
                continue;
            }
        };
        return Ok(Some((number, payload)));
    }
    Ok(None)
}

pub(super) fn put(number: u32, payload: Payload<'_>, out: &mut Vec<u8>) {
    match payload {
        Payload::Varint(value) => prost::encoding::uint64::encode(number, &value, out),
        Payload::Double(value) => prost::encoding::double::encode(number, &value, out),
        Payload::Bytes(body) => {
            encode_key(number, WireType::LengthDelimited, out);
            encode_varint(body.len() as u64, out);
            out.extend_from_slice(body);
        }
    }
}
