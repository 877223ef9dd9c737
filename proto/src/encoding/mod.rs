//! Protobuf and Mesos's JSON behind one interface.
//!
//! prost knows only the wire format, and neither required fields nor closed enums. So `wire` applies proto2's rules
//! before prost decodes, and `json` translates to and from the wire format; both work from the tables in `schema`.

mod json;
mod schema;
mod wire;

use self::schema::{Field, FieldKind, Label, Schema};

/// Any message of [`crate::v1`].
pub trait Message: prost::Message + Default + 'static {
    #[doc(hidden)]
    fn schema() -> &'static Schema;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Protobuf,
    Json,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    /// Holds the field's path. An enum value that this version does not know counts as missing.
    #[error("Missing required fields: {0}")]
    MissingField(String),
    #[error("{0}")]
    Malformed(String),
}

impl Encoding {
    pub const fn media_type(self) -> &'static str {
        match self {
            Self::Protobuf => "application/x-protobuf",
            Self::Json => "application/json",
        }
    }

    /// Exact, as in Mesos: `application/json; charset=utf-8` is no match.
    pub fn from_media_type(media_type: &str) -> Option<Self> {
        [Self::Protobuf, Self::Json].into_iter().find(|encoding| encoding.media_type() == media_type)
    }

    /// As in Mesos, JSON also shows the declared default of a field that is not set.
    pub fn encode<M: Message>(self, message: &M) -> Vec<u8> {
        match self {
            Self::Protobuf => message.encode_to_vec(),
            Self::Json => json::to_value(message, json::Defaults::Show).to_string().into_bytes(),
        }
    }

    /// Skips unknown fields and unknown enum values, and refuses a message that lacks a required field.
    pub fn decode<M: Message>(self, bytes: &[u8]) -> Result<M, DecodeError> {
        match self {
            Self::Protobuf => wire::decode(bytes),
            Self::Json => json::from_value(&serde_json::from_slice(bytes).map_err(malformed)?),
        }
    }
}

fn malformed(cause: impl ToString) -> DecodeError {
    DecodeError::Malformed(cause.to_string())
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

// The table of each message, and its `message!`.
include!(concat!(env!("OUT_DIR"), "/schemas.rs"));
