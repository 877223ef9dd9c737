//! Identifiers: building, showing and validating them.

use std::fmt;

use crate::v1::{AgentId, ContainerId, ExecutorId, FrameworkId, OfferId, OperationId, TaskId};

/// The longest file name: agents name directories after IDs.
pub const MAX_ID_BYTES: usize = 255;

/// The wording is Mesos's.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidId {
    #[error("ID must not be empty")]
    Empty,
    #[error("ID must not be greater than {MAX_ID_BYTES} characters")]
    TooLong,
    #[error("'{0}' is disallowed")]
    Dots(String),
    #[error("'{}' contains invalid characters", .0.escape_debug())]
    Characters(String),
}

pub fn validate_id(id: &str) -> Result<(), InvalidId> {
    match id {
        "" => Err(InvalidId::Empty),
        "." | ".." => Err(InvalidId::Dots(id.to_owned())),
        _ if id.len() > MAX_ID_BYTES => Err(InvalidId::TooLong),
        _ if id.contains(|c: char| c.is_ascii_control() || c == '/' || c == '\\') => {
            Err(InvalidId::Characters(id.to_owned()))
        }
        _ => Ok(()),
    }
}

macro_rules! id {
    ($name:ident $(, $extra_field:ident)?) => {
        impl $name {
            pub fn new(value: impl Into<String>) -> Self {
                Self { value: value.into() $(, $extra_field: None)? }
            }

            pub fn as_str(&self) -> &str {
                &self.value
            }

            pub fn validate(&self) -> Result<(), InvalidId> {
                validate_id(&self.value)
            }
        }

        impl From<&str> for $name {
            fn from(value: &str) -> Self {
                Self::new(value)
            }
        }

        impl From<String> for $name {
            fn from(value: String) -> Self {
                Self::new(value)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.value)
            }
        }
    };
}

id!(AgentId);
id!(ContainerId, parent);
id!(ExecutorId);
id!(FrameworkId);
id!(OfferId);
id!(OperationId);
id!(TaskId);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_must_be_a_file_name() {
        for id in ["a", "...", "pod.web_1:é", &"x".repeat(255)] {
            assert_eq!(validate_id(id), Ok(()), "{id}");
        }
        for id in ["", ".", "..", "a/b", "a\\b", "a\nb", "a\x7f", &"x".repeat(256), &"é".repeat(128)] {
            assert!(TaskId::new(id).validate().is_err(), "{id}");
        }
    }
}
