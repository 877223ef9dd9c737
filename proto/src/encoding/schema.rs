//! What is known of each message's fields. `build.rs` writes the tables.

use super::{Message, json};

pub struct Schema(pub(super) &'static [Field]);

pub(super) struct Field {
    pub(super) name: &'static str,
    pub(super) number: u32,
    pub(super) label: Label,
    pub(super) kind: Kind,
    /// As the `.proto` file spells it.
    pub(super) default: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Label {
    Optional,
    Required,
    Repeated,
    /// Repeated entries of `key` and `value`.
    Map,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Bool,
    Signed,
    Unsigned,
    Double,
    String,
    Bytes,
    Enum(&'static [(&'static str, i32)]),
    Message(&'static Schema),
}

/// Serde's form is Mesos's JSON with no defaults filled in, so that a stored message keeps its unset fields unset.
macro_rules! message {
    ($type:ty, $schema:ident) => {
        impl Message for $type {
            fn schema() -> &'static Schema {
                &$schema
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                json::to_value(self, json::Defaults::Omit).serialize(serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                json::from_value(&serde_json::Value::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/schemas.rs"));
