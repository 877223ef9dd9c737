//! Decodes a YAML tree into the Kubernetes types. On their own, those types drop unknown fields silently and stop at
//! the first error.
//!
//! Here a value of the wrong type is reported and read as empty, so that one pass finds every error. No message shows a
//! string that could be a Secret's.

use std::cell::RefCell;

use serde::de::value::{Error, StrDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};

use super::tree::{Entry, Value, YamlNode};
use crate::problem::{nearest, quoted};
use crate::{FieldPath, Problem, Quantity};

#[derive(Default)]
pub(super) struct DecodeReport {
    /// Unknown fields and values of the wrong type.
    pub(super) errors: Vec<Problem>,
    pub(super) warnings: Vec<Problem>,
    /// Where a type refused a value, which ends the pass.
    stopped_at: Option<FieldPath>,
}

/// If there is no value, the last error in the report says why.
pub(super) fn decode<T: DeserializeOwned>(node: &YamlNode) -> (Option<T>, DecodeReport) {
    let report = RefCell::default();
    let decoder = NodeDecoder { value: &node.value, path: FieldPath::default(), outer: &[], report: &report };
    let result = T::deserialize(decoder);
    let mut report: DecodeReport = report.into_inner();
    let decoded = result.map_err(|error| {
        let (path, mut cause) = (report.stopped_at.take().unwrap_or_default(), error.to_string());
        // The base64 decoder's message is obscure, and shows a byte of the value.
        if ["data", "binaryData"].iter().any(|field| path.to_string().starts_with(field)) {
            cause = "must be base64; encode it, or give it as text under a Secret's stringData or a ConfigMap's data"
                .into();
        }
        report.errors.push(Problem { path, cause });
    });
    (decoded.ok(), report)
}

#[derive(Clone)]
struct NodeDecoder<'a> {
    value: &'a Value,
    path: FieldPath,
    /// The fields of the enclosing object, to recognize one that is indented too far.
    outer: &'static [&'static str],
    report: &'a RefCell<DecodeReport>,
}

impl<'a> NodeDecoder<'a> {
    fn report_error(&self, cause: String) {
        self.report.borrow_mut().errors.push(Problem { path: self.path.clone(), cause });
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
        self.report_error(format!("must be {expected}, but reads as {found}{advice}"));
    }

    fn integer<T: TryFrom<i64> + Default>(&self) -> T {
        match self.value {
            Value::Int(number) => match T::try_from(*number) {
                Ok(number) => return number,
                Err(_) => self.report_error(format!("{number} is out of range")),
            },
            Value::Float(number) => self.report_error(format!("{number} must be a whole number, of at most 64 bits")),
            _ => self.mismatch("a whole number"),
        }
        T::default()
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
        let quantity = text.parse::<Quantity>().inspect_err(|error| self.report_error(error.to_string()));
        quantity.unwrap_or_default().to_string()
    }

    fn fields(self, known: Option<&'static [&'static str]>) -> Fields<'a> {
        let entries = if let Value::Map(entries) = self.value { &entries[..] } else { &[] };
        if !matches!(self.value, Value::Map(_)) {
            self.mismatch("a mapping");
        }
        Fields { parent: self, entries: entries.iter(), known, pending: None }
    }

    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        let stop = |_: &Error| _ = self.report.borrow_mut().stopped_at.get_or_insert_with(|| self.path.clone());
        seed.deserialize(self.clone()).inspect_err(stop)
    }
}

impl<'de> Deserializer<'de> for NodeDecoder<'_> {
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
    parent: NodeDecoder<'a>,
    items: std::iter::Enumerate<std::slice::Iter<'a, YamlNode>>,
}

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some((index, item)) = self.items.next() else { return Ok(None) };
        NodeDecoder { value: &item.value, path: self.parent.path.index(index), ..self.parent }.read(seed).map(Some)
    }
}

struct Fields<'a> {
    parent: NodeDecoder<'a>,
    entries: std::slice::Iter<'a, Entry>,
    /// `None` for a mapping whose keys are the user's own.
    known: Option<&'static [&'static str]>,
    pending: Option<NodeDecoder<'a>>,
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
        for Entry { key, node, warning, .. } in &mut self.entries {
            let (key, path) = (&**key, self.parent.path.name(key.to_string()));
            let decoder = NodeDecoder { value: &node.value, path, outer: self.known.unwrap_or(&[]), ..self.parent };
            let warning = warning.as_ref().map(|it| Problem { path: decoder.path.clone(), cause: it.to_string() });
            decoder.report.borrow_mut().warnings.extend(warning);
            match self.known {
                Some(known) if !known.contains(&key) => decoder.report_error(unknown(key, known, self.parent.outer)),
                Some(_) if matches!(decoder.value, Value::Null) => {}
                _ => {
                    self.pending = Some(decoder);
                    return seed.deserialize(StrDeserializer::new(key)).map(Some);
                }
            }
        }
        Ok(None)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.pending.take().ok_or_else(|| de::Error::custom("a value without a key"))?.read(seed)
    }
}
