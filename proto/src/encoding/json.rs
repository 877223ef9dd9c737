//! Mesos's JSON, which is not protobuf's: `snake_case` names only, and 64-bit integers as numbers.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use serde_json::{Map, Number, Value};

use super::schema::{Field, FieldKind, Label, Schema};
use super::wire::{self, Payload};
use super::{DecodeError, Message, malformed};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Defaults {
    Show,
    Omit,
}

pub(super) fn to_value<M: Message>(message: &M, defaults: Defaults) -> Value {
    write_message(M::schema(), &message.encode_to_vec(), defaults)
}

pub(super) fn from_value<M: Message>(value: &Value) -> Result<M, DecodeError> {
    let object = value.as_object().ok_or_else(|| malformed("Expecting a JSON object"))?;
    wire::decode(&read_message(M::schema(), object)?)
}

/// `bytes` come from prost's encoder, so they are well formed.
fn write_message(schema: &Schema, mut bytes: &[u8], defaults: Defaults) -> Value {
    let mut object = Map::new();
    while let Ok(Some((number, payload))) = wire::take(&mut bytes) {
        let Some(field) = schema.0.iter().find(|field| field.number == number) else { continue };
        let Some(mut value) = write_value(field.kind, payload, defaults) else { continue };
        let slot = object.entry(field.name).or_insert(Value::Null);
        match (field.label, slot) {
            (Label::Optional | Label::Required, slot) => *slot = value,
            (Label::Repeated, Value::Array(items)) => items.push(value),
            (Label::Repeated, slot) => *slot = Value::Array(vec![value]),
            (Label::Map, slot) => {
                // prost leaves out a key or a value that is its type's default.
                let key = value["key"].as_str().unwrap_or_default().to_owned();
                slot[key] = value.get_mut("value").map_or_else(|| default_map_value(field), Value::take);
            }
        }
    }
    if defaults == Defaults::Show {
        for field in schema.0 {
            if let Some(default) = field.default {
                object.entry(field.name).or_insert_with(|| default.parse().unwrap_or_else(|_| default.into()));
            }
        }
    }
    Value::Object(object)
}

/// Maps hold messages, and the only required field in those is a scalar's `value`.
fn default_map_value(map: &Field) -> Value {
    let FieldKind::Message(Schema([_, Field { kind: FieldKind::Message(schema), .. }])) = map.kind else {
        return Value::Null;
    };
    schema.0.iter().filter(|field| field.label == Label::Required).map(|field| (field.name, 0.0)).collect()
}

fn write_value(kind: FieldKind, payload: Payload<'_>, defaults: Defaults) -> Option<Value> {
    Some(match (kind, payload) {
        (FieldKind::Bool, Payload::Varint(value)) => (value != 0).into(),
        (FieldKind::Signed, Payload::Varint(value)) => value.cast_signed().into(),
        (FieldKind::Unsigned, Payload::Varint(value)) => value.into(),
        (FieldKind::Enum(names), Payload::Varint(value)) => names.iter().find(|name| name.1 == value as i32)?.0.into(),
        (FieldKind::Double, Payload::Double(f64::INFINITY)) => "Infinity".into(),
        (FieldKind::Double, Payload::Double(f64::NEG_INFINITY)) => "-Infinity".into(),
        (FieldKind::Double, Payload::Double(value)) => value.into(),
        (FieldKind::String, Payload::Bytes(text)) => String::from_utf8_lossy(text).into(),
        (FieldKind::Bytes, Payload::Bytes(data)) => STANDARD.encode(data).into(),
        (FieldKind::Message(schema), Payload::Bytes(body)) => write_message(schema, body, defaults),
        _ => return None,
    })
}

fn read_message(schema: &Schema, object: &Map<String, Value>) -> Result<Vec<u8>, DecodeError> {
    let mut out = Vec::new();
    for field in schema.0 {
        if let Some(value) = object.get(field.name) {
            read_field(field, value, &mut out)?;
        }
    }
    Ok(out)
}

/// As lenient as Mesos and no more: `null` means unset, a lone value is a list of one, and numbers may be quoted.
fn read_field(field: &Field, value: &Value, out: &mut Vec<u8>) -> Result<(), DecodeError> {
    let unexpected = |what| malformed(format_args!("Not expecting a JSON {what} for field '{}'", field.name));
    let invalid = |what| malformed(format_args!("Failed to parse {value} as {what} for field '{}'", field.name));
    let mut put = |payload: Payload<'_>| wire::put(field.number, payload, out);
    match (value, field.kind) {
        (Value::Null, _) => {}
        (Value::Array(items), _) if matches!(field.label, Label::Repeated | Label::Map) => {
            items.iter().try_for_each(|item| read_field(field, item, out))?;
        }
        (Value::Array(_), _) => return Err(unexpected("array")),
        (Value::Object(entries), FieldKind::Message(Schema([key_field, value_field]))) if field.label == Label::Map => {
            for (key, value) in entries {
                let mut entry = Vec::new();
                wire::put(key_field.number, Payload::Bytes(key.as_bytes()), &mut entry);
                read_field(value_field, value, &mut entry)?;
                put(Payload::Bytes(&entry));
            }
        }
        (Value::Object(object), FieldKind::Message(schema)) => put(Payload::Bytes(&read_message(schema, object)?)),
        (Value::Object(_), _) => return Err(unexpected("object")),
        (Value::Bool(value), FieldKind::Bool) => put(Payload::Varint(u64::from(*value))),
        (Value::Bool(_), _) => return Err(unexpected("boolean")),
        (Value::Number(number), kind) => put(read_number(kind, number).ok_or_else(|| unexpected("number"))?),
        (Value::String(text), FieldKind::String) => put(Payload::Bytes(text.as_bytes())),
        (Value::String(text), FieldKind::Bytes) => {
            let data = STANDARD_NO_PAD.decode(text.trim_end_matches('=')).map_err(|cause| {
                malformed(format_args!("Failed to base64 decode bytes field '{}': {cause}", field.name))
            })?;
            put(Payload::Bytes(&data));
        }
        (Value::String(text), FieldKind::Enum(values)) => {
            if let Some(&(_, number)) = values.iter().find(|known| known.0 == text) {
                put(Payload::Varint(i64::from(number).cast_unsigned()));
            }
        }
        (Value::String(text), FieldKind::Bool) => {
            put(Payload::Varint(text.parse::<bool>().map_err(|_| invalid("a boolean"))?.into()))
        }
        (Value::String(text), FieldKind::Double) if text == "Infinity" => put(Payload::Double(f64::INFINITY)),
        (Value::String(text), FieldKind::Double) if text == "-Infinity" => put(Payload::Double(f64::NEG_INFINITY)),
        (Value::String(_), FieldKind::Message(_)) => return Err(unexpected("string")),
        (Value::String(text), kind) => {
            let number = text.parse().ok().and_then(|number| read_number(kind, &number));
            put(number.ok_or_else(|| invalid("a number"))?);
        }
    }
    Ok(())
}

fn read_number(kind: FieldKind, number: &Number) -> Option<Payload<'static>> {
    match kind {
        FieldKind::Double => number.as_f64().map(Payload::Double),
        FieldKind::Signed | FieldKind::Unsigned => {
            let signed = || number.as_i64().or_else(|| number.as_f64().map(|value| value as i64));
            number.as_u64().or_else(|| signed().map(i64::cast_unsigned)).map(Payload::Varint)
        }
        _ => None,
    }
}
