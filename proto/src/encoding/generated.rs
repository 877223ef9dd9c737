//! The tables that `build.rs` writes, and the trait implementations of each message.

use super::schema::{Field, FieldKind, Label, Schema};
use super::{Message, json};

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
