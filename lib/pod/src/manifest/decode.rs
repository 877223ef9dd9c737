//! From a tree to the Kubernetes types, which by themselves drop unknown fields silently and stop at the first fault.
//!
//! A value of the wrong type is noted and read as empty, so one pass finds every fault. No message shows a text's
//! value where that could be a Secret's.

use std::cell::RefCell;

use serde::de::value::{Error, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};

use super::tree::{Entry, Node, Value};
use crate::problem::{nearest, quoted};
use crate::{FieldPath, Problem, Quantity};

#[derive(Default)]
pub(super) struct Findings {
    /// Unknown fields and values of the wrong type.
    pub(super) faults: Vec<Problem>,
    pub(super) surprises: Vec<Problem>,
    /// Where a type refused a value, which ends the pass.
    stopped_at: Option<FieldPath>,
}

/// With no value, the last of the faults says why.
pub(super) fn decode<T: DeserializeOwned>(node: &Node) -> (Option<T>, Findings) {
    let findings = RefCell::default();
    let result =
        T::deserialize(Cursor { value: &node.value, path: FieldPath::default(), outer: &[], findings: &findings });
    let mut findings: Findings = findings.into_inner();
    let decoded = result.map_err(|error| {
        let (path, mut cause) = (findings.stopped_at.take().unwrap_or_default(), error.to_string());
        // The decoder's own words are obscure, and show a byte of the value.
        if ["data", "binaryData"].iter().any(|field| path.to_string().starts_with(field)) {
            cause = "must be base64; encode it, or give it as text under a Secret's stringData or a ConfigMap's data"
                .into();
        }
        findings.faults.push(Problem { path, cause });
    });
    (decoded.ok(), findings)
}

#[derive(Clone)]
struct Cursor<'a> {
    value: &'a Value,
    path: FieldPath,
    /// The fields of the enclosing object, to recognize one that is indented too far.
    outer: &'static [&'static str],
    findings: &'a RefCell<Findings>,
}

impl<'a> Cursor<'a> {
    fn fault(&self, cause: String) {
        self.findings.borrow_mut().faults.push(Problem { path: self.path.clone(), cause });
    }

    fn mismatch(&self, expected: &str) {
        let found = match self.value {
            Value::Null => return,
            Value::Bool(_) => "true or false",
            Value::Int(_) | Value::Float(_) => "a number",
            Value::Text(_) => "text",
            Value::List(_) => "a list",
            Value::Map(_) => "a mapping",
        };
        let advice = match (self.value, expected) {
            (Value::Bool(_) | Value::Int(_) | Value::Float(_), "text") => "; put it in quotes",
            (Value::Map(_), "text") => "; if it has \": \" in it, put it in quotes",
            (Value::Text(text), "true or false") if matches!(&**text, "true" | "false") => "; take the quotes away",
            (Value::Text(text), "a whole number") if text.parse::<i64>().is_ok() => "; take the quotes away",
            (_, "a list") => "; start each item with \"- \"",
            _ => "",
        };
        self.fault(format!("must be {expected}, but reads as {found}{advice}"));
    }

    fn integer<T: TryFrom<i64> + Default>(&self) -> T {
        match self.value {
            Value::Int(number) => {
                T::try_from(*number).inspect_err(|_| self.fault(format!("{number} is out of range"))).ok()
            }
            Value::Float(number) => {
                self.fault(format!("{number} must be a whole number, of at most 64 bits"));
                None
            }
            _ => {
                self.mismatch("a whole number");
                None
            }
        }
        .unwrap_or_default()
    }

    fn quantity(&self) -> String {
        let text = match self.value {
            Value::Text(text) => text.to_string(),
            Value::Int(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            _ => {
                self.mismatch("a quantity");
                "0".to_owned()
            }
        };
        text.parse::<Quantity>().inspect_err(|error| self.fault(error.to_string())).unwrap_or_default().to_string()
    }

    fn fields(self, known: Option<&'static [&'static str]>) -> Fields<'a> {
        let entries = if let Value::Map(entries) = self.value { &entries[..] } else { &[] };
        if !matches!(self.value, Value::Map(_)) {
            self.mismatch("a mapping");
        }
        Fields { parent: self, entries: entries.iter(), known, pending: None }
    }

    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.clone()).inspect_err(|_| self.stop())
    }

    fn stop(&self) {
        self.findings.borrow_mut().stopped_at.get_or_insert_with(|| self.path.clone());
    }
}

impl<'de> Deserializer<'de> for Cursor<'_> {
    type Error = Error;

    /// Only a port, which is a number or a name, leaves its type open.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.value {
            Value::Text(text) => visitor.visit_str(text),
            _ => visitor.visit_i32(self.integer()),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if !matches!(self.value, Value::Bool(_)) {
            self.mismatch("true or false");
        }
        visitor.visit_bool(matches!(self.value, Value::Bool(true)))
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i32(self.integer())
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.integer())
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Value::Text(text) = self.value {
            return visitor.visit_str(text);
        }
        self.mismatch("text");
        visitor.visit_str("")
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.value, Value::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        match name {
            "Quantity" => visitor.visit_string(self.quantity()),
            // The API server's record of who set which field.
            "FieldsV1" => visitor.visit_newtype_struct(de::value::UnitDeserializer::new()),
            _ => visitor.visit_newtype_struct(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = if let Value::List(items) = self.value { &items[..] } else { &[] };
        if !matches!(self.value, Value::List(_)) {
            self.mismatch("a list");
        }
        visitor.visit_seq(Items { parent: self, items: items.iter().enumerate() })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.fields(None))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(self.fields(Some(known)))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct enum identifier
    }
}

struct Items<'a> {
    parent: Cursor<'a>,
    items: std::iter::Enumerate<std::slice::Iter<'a, Node>>,
}

impl<'a> Items<'a> {
    fn advance(&mut self) -> Option<Cursor<'a>> {
        let (index, item) = self.items.next()?;
        Some(Cursor { value: &item.value, path: self.parent.path.index(index), ..self.parent })
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.advance().map(|cursor| cursor.read(seed)).transpose()
    }
}

struct Fields<'a> {
    parent: Cursor<'a>,
    entries: std::slice::Iter<'a, Entry>,
    /// `None` for a mapping whose keys are the user's own.
    known: Option<&'static [&'static str]>,
    pending: Option<Cursor<'a>>,
}

impl<'a> Fields<'a> {
    fn advance(&mut self) -> Option<&'a str> {
        for entry in &mut self.entries {
            let (key, path) = (&*entry.key, self.parent.path.name(entry.key.to_string()));
            let cursor = Cursor { value: &entry.node.value, path, outer: self.known.unwrap_or(&[]), ..self.parent };
            if let Some(surprise) = &entry.surprise {
                let problem = Problem { path: cursor.path.clone(), cause: surprise.to_string() };
                cursor.findings.borrow_mut().surprises.push(problem);
            }
            match self.known {
                Some(known) if !known.contains(&key) => cursor.fault(unknown(key, known, self.parent.outer)),
                Some(_) if matches!(cursor.value, Value::Null) => {}
                _ => {
                    self.pending = Some(cursor);
                    return Some(key);
                }
            }
        }
        None
    }
}

fn unknown(key: &str, known: &[&str], outer: &[&str]) -> String {
    match nearest(key, known.iter().copied()) {
        _ if outer.contains(&key) => "unknown field here; it belongs one level up, so check its indentation".to_owned(),
        Some(guess) => format!("unknown field; did you mean {}?", quoted(guess)),
        None if known.len() <= 8 => format!("unknown field; the fields here are {}", known.join(", ")),
        None => "unknown field; check its spelling and its indentation".to_owned(),
    }
}

impl<'de> de::MapAccess<'de> for Fields<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.advance().map(|key| seed.deserialize(StrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.pending.take().ok_or_else(|| de::Error::custom("a value without a key"))?.read(seed)
    }
}
