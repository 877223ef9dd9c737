//! A pod's UID and name.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Identifies one pod, and is never reused. It is safe as one component of a path, a cgroup name or another ID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PodUid(String);

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not a pod UID: it must be 1 to 64 letters, digits or hyphens")]
pub struct InvalidUid(String);

impl PodUid {
    pub fn new(text: impl Into<String>) -> Result<Self, InvalidUid> {
        let text = text.into();
        let safe = (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        if safe { Ok(Self(text)) } else { Err(InvalidUid(text)) }
    }

    /// Formats 16 bytes as a UUID.
    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let hex = format!("{:032x}", u128::from_be_bytes(bytes));
        Self([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for PodUid {
    type Error = InvalidUid;

    fn try_from(text: String) -> Result<Self, InvalidUid> {
        Self::new(text)
    }
}

impl From<PodUid> for String {
    fn from(uid: PodUid) -> Self {
        uid.0
    }
}

impl fmt::Display for PodUid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The name of a pod or another namespaced object, which only one object of a kind has at a time. Shown as `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NamespacedName {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for NamespacedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_cannot_leave_a_directory() {
        for text in ["", "..", "a/b", "a.b", "a_b", "a\0", &"x".repeat(65)] {
            assert!(PodUid::new(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn bytes_are_formatted_as_a_uuid() {
        assert_eq!(PodUid::from_bytes([1; 16]).as_str(), "01010101-0101-0101-0101-010101010101");
    }
}
