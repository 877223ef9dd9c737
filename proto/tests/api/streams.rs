//! What real Mesos sent over one task's life, and the same events as its own protobuf library prints them.

use std::fmt::Debug;
use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mesolet_proto::v1::{executor, master, scheduler};
use mesolet_proto::{Encoding, Message, recordio};
use serde_json::{Map, Value};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../integration/mesos-conformance/streams");

#[test]
fn the_scheduler_stream_decodes_however_it_is_split() {
    check::<scheduler::Event>("scheduler");
}

#[test]
fn the_executor_stream_decodes_however_it_is_split() {
    check::<executor::Event>("executor");
}

#[test]
fn the_operator_stream_decodes_however_it_is_split() {
    check::<master::Event>("operator");
}

fn check<E: Message + serde::Serialize + serde::de::DeserializeOwned + PartialEq + Debug>(name: &str) {
    let stream = fs::read(format!("{FOLDER}/{name}.recordio")).unwrap();
    let whole = records([stream.as_slice()]);
    assert_eq!(records(stream.chunks(1)), whole);
    for split in 0..stream.len() {
        assert_eq!(records([&stream[..split], &stream[split..]]), whole);
    }
    assert_eq!(Vec::from_iter(whole.iter().flat_map(|record| recordio::encode(record))), stream);

    let printed = fs::read_to_string(format!("{FOLDER}/{name}.txt")).unwrap();
    assert_eq!(whole.len(), printed.lines().count());
    for (record, mut line) in whole.iter().zip(printed.lines()) {
        let event: E = Encoding::Protobuf.decode(record).unwrap();
        let expected = parse_text_format(&mut line);
        assert_eq!(without_lists_of_one(serde_json::to_value(&event).unwrap()), expected);
        assert_eq!(serde_json::from_value::<E>(expected).unwrap(), event);
    }
}

fn records<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<bytes::Bytes> {
    let mut decoder = recordio::Decoder::default();
    let mut records = Vec::new();
    for chunk in chunks {
        decoder.push(chunk);
        records.extend(std::iter::from_fn(|| decoder.next_record().unwrap()));
    }
    assert!(decoder.is_empty());
    records
}

/// The text format does not show that a field with one value is a list.
fn without_lists_of_one(value: Value) -> Value {
    match value {
        Value::Array(mut items) if items.len() == 1 => without_lists_of_one(items.remove(0)),
        Value::Array(items) => items.into_iter().map(without_lists_of_one).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| (name, without_lists_of_one(value))).collect(),
        other => other,
    }
}

fn parse_text_format(text: &mut &str) -> Value {
    let mut fields = Map::new();
    loop {
        let (name, value) = match word(text) {
            "" | "}" => return Value::Object(fields),
            name if name.ends_with(':') => (name.trim_end_matches(':'), scalar(name, text)),
            name => {
                assert_eq!(word(text), "{");
                (name, parse_text_format(text))
            }
        };
        match fields.entry(name).or_insert(Value::Null) {
            slot @ Value::Null => *slot = value,
            Value::Array(items) => items.push(value),
            slot => *slot = Value::Array(vec![slot.take(), value]),
        }
    }
}

fn word<'a>(text: &mut &'a str) -> &'a str {
    let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
    *text = rest;
    word
}

fn scalar(name: &str, text: &mut &str) -> Value {
    let Some(quoted) = text.strip_prefix('"') else {
        let word = word(text);
        // serde_json may misread the last bit of a 17-digit timestamp.
        let fraction = word.parse::<f64>().ok().filter(|_| word.contains('.'));
        return fraction.map_or_else(|| word.parse().unwrap_or_else(|_| word.into()), Value::from);
    };
    let (mut rest, mut bytes) = (quoted.as_bytes(), Vec::new());
    loop {
        let (byte, length) = match *rest {
            [b'"', ..] => break,
            [b'\\', a @ b'0'..=b'3', b, c, ..] => ((a - b'0') * 64 + (b - b'0') * 8 + (c - b'0'), 4),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', byte, ..] => (byte, 2),
            _ => (rest[0], 1),
        };
        bytes.push(byte);
        rest = &rest[length..];
    }
    *text = quoted[quoted.len() - rest.len() + 1..].trim_start();
    if name == "data:" || name.ends_with("uuid:") {
        STANDARD.encode(bytes).into()
    } else {
        String::from_utf8(bytes).unwrap().into()
    }
}
