//! Image names: `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`.

use std::fmt;
use std::str::FromStr;

pub(super) const DOCKER_HUB: &str = "docker.io";
const INVALID: &str = "invalid reference format";

/// With the default registry and tag filled in, so that two spellings of one name are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Reference {
    pub(super) registry: String,
    pub(super) path: String,
    /// `:TAG` or `@DIGEST`. Beside a digest a tag means nothing.
    version: String,
}

impl Reference {
    /// What a registry grants access to.
    pub(super) fn repository(&self) -> String {
        format!("{}/{}", self.registry, self.path)
    }
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if is_hex(text, 64) {
            return Err(format!("invalid repository name ({text}), cannot specify 64-byte hexadecimal strings"));
        }
        let (named, digest) = text.split_once('@').map_or((text, None), |(named, digest)| (named, Some(digest)));
        let (registry, rest) = match named.split_once('/') {
            Some(("index.docker.io", rest)) => (DOCKER_HUB, rest),
            Some((first, rest)) if first == "localhost" || first.contains(['.', ':']) || has_capitals(first) => {
                (first, rest)
            }
            _ => (DOCKER_HUB, named),
        };
        let (path, tag) = rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
        let path =
            if registry == DOCKER_HUB && !path.contains('/') { format!("library/{path}") } else { path.to_owned() };
        if has_capitals(&path) {
            return Err(format!("{INVALID}: repository name ({path}) must be lowercase"));
        }
        if !(is_registry(registry) && path.split('/').all(is_component) && tag.is_none_or(is_tag)) {
            return Err(INVALID.to_owned());
        }
        if path.len() > 255 {
            return Err("repository name must not be more than 255 characters".to_owned());
        }
        let version = match digest {
            Some(digest) if is_digest(digest) => format!("@{digest}"),
            Some(_) => return Err(format!("{INVALID}: a digest is `sha256:` and 64 hexadecimal digits")),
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

/// The full spelling, or the text itself if it is no name.
pub(super) fn in_full(text: &str) -> String {
    text.parse::<Reference>().map_or_else(|_| text.to_owned(), |reference| reference.to_string())
}

/// The pod's own spelling, with a tag if it has none: which registry a short name means is the runtime's business.
pub(super) fn with_tag(text: &str) -> String {
    let versioned = text.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if versioned { text.to_owned() } else { format!("{text}:latest") }
}

fn has_capitals(text: &str) -> bool {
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

fn is_component(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    let separator = |gap: &str| matches!(gap, "." | "_" | "__") || gap.bytes().all(|byte| byte == b'-');
    text.starts_with(plain) && text.ends_with(plain) && text.split(plain).all(separator)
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

pub(super) fn split_port(registry: &str) -> (&str, Option<&str>) {
    match registry.rsplit_once(':') {
        Some((host, port)) if !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit()) => (host, Some(port)),
        _ => (registry, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_the_default_registry_and_tag() {
        let digest = format!("sha256:{}", "0".repeat(64));
        for (text, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("index.docker.io/a/b__c--d.e:V_1", "docker.io/a/b__c--d.e:V_1"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/a/b", "[::1]:5000/a/b:latest"),
            (&format!("r.example/a:1@{digest}"), &format!("r.example/a@{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), full);
        }
        assert_eq!([with_tag("r:1/a"), with_tag("r:1/a:2")], ["r:1/a:latest", "r:1/a:2"]);
    }

    #[test]
    fn what_is_no_name_is_refused() {
        let long = "a".repeat(256);
        for text in
            ["", " a", "a:", "a::b", "a//b", "r.x/../b", "a..b", "a_", "a?x=1", "é", "r:x/a", "a@sha256:1", &long]
        {
            assert!(text.parse::<Reference>().is_err(), "{text:?}");
        }
        assert_eq!(
            "localhost:1/UPPER::case".parse::<Reference>().unwrap_err(),
            "invalid reference format: repository name (UPPER) must be lowercase"
        );
    }
}
