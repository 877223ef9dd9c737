//! Why a resource, an attribute or a role is invalid.

use crate::v1::value;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidResource {
    #[error("{entry:?}: {cause}")]
    InEntry { entry: String, cause: Box<Self> },
    #[error("not a JSON array of resources: {cause}")]
    Json { cause: String },
    /// The text form is malformed. `hint` says how to write it.
    #[error("{hint}")]
    Syntax { hint: &'static str },
    #[error("it is given twice, with different types")]
    ConflictingTypes,
    #[error(
        "{0:?} is not a role: no part between slashes may be empty, '.', '..' or '*', start with '-', or hold white space"
    )]
    Role(String),
    /// The message does not have exactly the one value field that its type calls for.
    #[error("Invalid {} resource", .0.as_str_name().to_lowercase())]
    ValueField(value::Type),
    /// Another of Mesos's checks on a `Resource` failed. `rule` follows Mesos's wording.
    #[error("{rule}")]
    Validation { rule: &'static str },
}
