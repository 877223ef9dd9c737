//! Image names: `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`, with the grammar and the error texts that Kubernetes has.
//!
//! The parser in `oci-spec` 0.10 disagrees with Kubernetes. It refuses `[::1]:5000/app`, sends `Registry/app` to Docker
//! Hub, and accepts `app:é`, a digest in upper case and a bare image ID. It also never reports an upper-case repository
//! name as such.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

pub const DOCKER_HUB: &str = "docker.io";
const MAX_PATH_LENGTH: usize = 255;

/// An image name with the default registry and tag filled in, so that two spellings of one name are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub registry: String,
    pub path: String,
    /// `:TAG` or `@DIGEST`. A tag beside a digest has no effect, and is dropped.
    version: String,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("invalid repository name ({0}), cannot specify 64-byte hexadecimal strings")]
    ImageId(String),
    #[error("invalid reference format: repository name ({0}) must be lowercase")]
    Uppercase(String),
    #[error("invalid reference format")]
    Format,
    #[error("repository name must not be more than {MAX_PATH_LENGTH} characters")]
    TooLong,
    #[error("invalid reference format: a digest is `sha256:` and 64 hexadecimal digits")]
    Digest,
}

impl Reference {
    /// The registry and path: the unit to which a registry grants access.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.path)
    }
}

impl FromStr for Reference {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if is_hex(text, 64) {
            return Err(ParseError::ImageId(text.to_owned()));
        }
        let (named, digest) = text.split_once('@').map_or((text, None), |(named, digest)| (named, Some(digest)));
        let (registry, rest) = match named.split_once('/') {
            Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((first, rest)) if first == "localhost" || first.contains(['.', ':']) || has_uppercase(first) => {
                (first, rest)
            }
            _ => (DOCKER_HUB, named),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
        let path =
            if registry == DOCKER_HUB && !path.contains('/') { format!("library/{path}") } else { path.to_owned() };
        if has_uppercase(&path) {
            return Err(ParseError::Uppercase(path));
        }
        if !(is_registry(registry) && path.split('/').all(is_path_component) && tag.is_none_or(is_tag)) {
            return Err(ParseError::Format);
        }
        if path.len() > MAX_PATH_LENGTH {
            return Err(ParseError::TooLong);
        }
        let version = match digest {
            Some(digest) if is_digest(digest) => format!("@{digest}"),
            Some(_) => return Err(ParseError::Digest),
            None => format!(":{}", tag.unwrap_or("latest")),
        };
        Ok(Self { registry: registry.to_owned(), path, version })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}{}", self.registry, self.path, self.version)
    }
}

/// The name with its registry and either a tag or a digest, as containerd stores it. An invalid name is left unchanged.
pub fn normalize(name: &str) -> String {
    name.parse::<Reference>().map_or_else(|_| name.to_owned(), |reference| reference.to_string())
}

/// Adds `:latest` to a name with no tag or digest. It adds no registry, since the runtime resolves short names.
pub fn with_default_tag(name: &str) -> String {
    let versioned = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if versioned { name.to_owned() } else { format!("{name}:latest") }
}

/// Docker's API takes an image's name or ID as a part of the request's path, which the name must not be able to change.
pub(crate) fn check_path_safe(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@+[]".contains(c);
    if name.chars().all(allowed) && name.split('/').all(|part| !matches!(part, "" | "." | "..")) {
        return Ok(());
    }
    Err(Error::Failed(format!("{name:?} is not an image name: write it as [REGISTRY/]NAME[:TAG][@DIGEST]")))
}

fn has_uppercase(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_uppercase())
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_digest(text: &str) -> bool {
    let algorithms = [("sha256:", 64), ("sha384:", 96), ("sha512:", 128)];
    algorithms.into_iter().any(|(name, length)| text.strip_prefix(name).is_some_and(|hex| is_hex(hex, length)))
}

fn is_tag(text: &str) -> bool {
    let allowed = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    allowed && (1..=128).contains(&text.len()) && !text.starts_with(['.', '-'])
}

fn is_path_component(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    let separator = |gap: &str| matches!(gap, "." | "_" | "__") || gap.bytes().all(|byte| byte == b'-');
    text.starts_with(alphanumeric) && text.ends_with(alphanumeric) && text.split(alphanumeric).all(separator)
}

fn is_registry(text: &str) -> bool {
    let label = |label: &str| {
        let allowed = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        allowed && !label.is_empty() && !label.starts_with('-') && !label.ends_with('-')
    };
    let (host, _) = split_port(text);
    match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(label),
    }
}

/// Splits `HOST[:PORT]`.
pub fn split_port(registry: &str) -> (&str, Option<&str>) {
    match registry.rsplit_once(':') {
        Some((host, port)) if !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit()) => (host, Some(port)),
        _ => (registry, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_the_default_registry_and_exactly_one_version() {
        let digest = format!("sha256:{}", "0".repeat(64));
        for (name, expected) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("docker.io/pause:1", "docker.io/library/pause:1"),
            ("team/pause:1", "docker.io/team/pause:1"),
            ("index.docker.io/a/b__c--d.e:V_1", "docker.io/a/b__c--d.e:V_1"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("localhost:5000/pause", "localhost:5000/pause:latest"),
            ("Registry/app", "Registry/app:latest"),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
            (&format!("r.example/a:1@{digest}"), &format!("r.example/a@{digest}")),
        ] {
            assert_eq!(name.parse::<Reference>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn the_default_tag_is_added_only_to_a_name_with_no_version() {
        assert_eq!(["r:1/a", "r:1/a:2"].map(with_default_tag), ["r:1/a:latest", "r:1/a:2"]);
    }

    #[test]
    fn an_invalid_name_is_refused() {
        let (long, id) = ("a".repeat(256), "a".repeat(64));
        let malformed = ["", " a", "a:", "a::b", "a//b", "r.x/../b", "a..b", "a_", "a?x=1", "é", "a:é", "r:x/a"];
        for name in malformed.into_iter().chain(["a@sha256:1", &long, &id]) {
            assert!(name.parse::<Reference>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn an_uppercase_repository_is_refused_with_upstreams_text() {
        assert_eq!(
            "localhost:1/UPPER::case".parse::<Reference>().unwrap_err().to_string(),
            "invalid reference format: repository name (UPPER) must be lowercase"
        );
    }

    #[test]
    fn a_name_cannot_change_the_path_of_a_request() {
        for name in ["", "../containers/x", "a?b", "a#b", "a%2f", "a b", "/a", "a\\b"] {
            assert!(check_path_safe(name).is_err(), "{name:?}");
        }
        assert_eq!(check_path_safe("localhost:1/a_b/c.d:e-f@sha256:00"), Ok(()));
    }
}
