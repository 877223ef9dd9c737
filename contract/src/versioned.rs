//! JSON objects whose first field is the format's version.

use mesolet_pod::NamespacedName;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most that an envelope or a message may hold. Kubernetes allows a pod or a ConfigMap about 1 MiB each.
pub const MAX_BYTES: usize = 8 << 20;

const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum Error {
    #[error("{what} takes {size} bytes, and the limit is {MAX_BYTES}; move large files from ConfigMaps to an image")]
    TooLarge { what: &'static str, size: usize },
    #[error(
        "pod {pod} needs the Secret {secret:?}, which would pass through Mesos, perhaps unencrypted, and sending Secrets \
         is not allowed"
    )]
    SecretRefused { pod: NamespacedName, secret: String },
    #[error(
        "{what} has version {version}, and this mesolet reads version {VERSION}; run the same mesolet on both sides"
    )]
    Version { what: &'static str, version: u32 },
    #[error("{what} is not as mesolet writes it: {cause}")]
    Malformed { what: &'static str, cause: String },
}

pub(crate) fn encode<T: Serialize>(body: &T) -> Vec<u8> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        version: u32,
        #[serde(flatten)]
        body: &'a T,
    }
    serde_json::to_vec(&Versioned { version: VERSION, body }).expect("these types have only strings as keys")
}

pub(crate) fn encode_within_limit<T: Serialize>(what: &'static str, body: &T) -> Result<Vec<u8>, Error> {
    let bytes = encode(body);
    if bytes.len() > MAX_BYTES { Err(Error::TooLarge { what, size: bytes.len() }) } else { Ok(bytes) }
}

pub(crate) fn decode<T: DeserializeOwned>(what: &'static str, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct VersionOnly {
        version: u32,
    }
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge { what, size: bytes.len() });
    }
    match serde_json::from_slice(bytes).map_err(|error| malformed(what, &error))? {
        VersionOnly { version: VERSION } => serde_json::from_slice(bytes).map_err(|error| malformed(what, &error)),
        VersionOnly { version } => Err(Error::Version { what, version }),
    }
}

/// The parser's own message may quote the input, which may be a secret.
fn malformed(what: &'static str, error: &serde_json::Error) -> Error {
    let text = error.to_string();
    let cause = match error.is_data() && !text.starts_with("missing field") {
        true => format!("unexpected value at line {} column {}", error.line(), error.column()),
        false => text,
    };
    Error::Malformed { what, cause }
}
