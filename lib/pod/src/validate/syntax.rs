//! The formats of names, keys and paths in the Kubernetes API.

use std::net::{IpAddr, Ipv4Addr};

use crate::field::TextFormat;

pub(crate) const DNS_LABEL: TextFormat = TextFormat {
    accepts: |text| text.len() <= 63 && is_label(text),
    rule: "at most 63 lower-case letters, digits or '-', with a letter or digit at each end",
};

pub(crate) const DNS_SUBDOMAIN: TextFormat = TextFormat {
    accepts: is_subdomain,
    rule: "at most 253 lower-case letters, digits, '-' or '.', with a letter or digit at each end and beside each '.'",
};

/// A suffix is appended to it, so it may end in a hyphen.
pub(super) const NAME_PREFIX: TextFormat = TextFormat {
    accepts: |text| match text.strip_suffix('-') {
        Some(stem) if !stem.is_empty() => is_subdomain(&format!("{stem}a")),
        _ => is_subdomain(text),
    },
    rule: "the start of a name: lower-case letters, digits, '-' or '.', beginning with a letter or digit",
};

pub(super) const SEARCH_DOMAIN: TextFormat = TextFormat {
    accepts: |text| {
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_part = |part: &str| is_word(part.strip_prefix('_').unwrap_or(part), is_lower_alphanumeric, "-_");
        text == "." || (name.len() <= 253 && name.split('.').all(is_part))
    },
    rule: "a domain name in lower case",
};

pub(super) const QUALIFIED_NAME: TextFormat = TextFormat {
    accepts: is_qualified_name,
    rule: "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end, after an optional \
           prefix such as \"example.com/\"",
};

pub(super) const ANNOTATION_KEY: TextFormat =
    TextFormat { accepts: |text| is_qualified_name(&text.to_lowercase()), rule: QUALIFIED_NAME.rule };

pub(super) const LABEL_VALUE: TextFormat = TextFormat {
    accepts: |text| text.is_empty() || is_plain_name(text),
    rule: "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end",
};

pub(super) const PORT_NAME: TextFormat = TextFormat {
    accepts: |text| text.len() <= 15 && is_label(text) && !text.contains("--") && text.contains(char::is_alphabetic),
    rule: "a port name: at most 15 lower-case letters, digits or single inner '-', with at least one letter (a port \
           number takes no quotes)",
};

pub(super) const VARIABLE_NAME: TextFormat = TextFormat {
    accepts: |text| text.chars().all(|c| matches!(c, ' '..='~') && c != '='),
    rule: "printable ASCII with no '='",
};

pub(super) const DATA_KEY: TextFormat = TextFormat {
    accepts: |text| {
        let has_valid_characters = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        (1..=253).contains(&text.len()) && has_valid_characters && text != "." && !text.starts_with("..")
    },
    rule: "1 to 253 letters, digits, '-', '_' or '.', and neither be \".\" nor start with \"..\"",
};

pub(super) const HEADER_NAME: TextFormat = TextFormat {
    accepts: |text| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'),
    rule: "letters, digits or '-'",
};

pub(super) const SYSCTL_NAME: TextFormat = TextFormat {
    accepts: |text| text.len() <= 253 && text.split(['.', '/']).all(|part| is_word(part, is_lower_alphanumeric, "-_")),
    rule: "a sysctl name such as \"net.ipv4.tcp_syncookies\"",
};

pub(super) const IP_ADDRESS: TextFormat = TextFormat {
    accepts: |text| text.parse::<IpAddr>().is_ok() || is_padded_ipv4(text),
    rule: "an IP address such as 10.9.8.7 or 2001:db8::1",
};

pub(super) const NO_PARENT_STEP: TextFormat =
    TextFormat { accepts: |text| !has_parent_step(text), rule: "a path with no \"..\" in it" };

pub(super) const DESCENDING_PATH: TextFormat = TextFormat {
    accepts: |text| !text.starts_with('/') && !has_parent_step(text),
    rule: "a relative path with no \"..\" in it",
};

/// Names that start with two dots belong to the volume's atomic updates.
pub(super) const VOLUME_FILE: TextFormat = TextFormat {
    accepts: |text| (DESCENDING_PATH.accepts)(text) && !text.starts_with(".."),
    rule: "a relative path that neither has \"..\" in it nor starts with it",
};

pub(super) const UNPADDED: TextFormat =
    TextFormat { accepts: |text| text.trim() == text, rule: "free of white space at its start and end" };

fn is_word(text: &str, is_edge: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(is_edge) && text.ends_with(is_edge) && text.chars().all(|c| is_edge(c) || inner.contains(c))
}

fn is_lower_alphanumeric(c: char) -> bool {
    c.is_ascii_lowercase() || c.is_ascii_digit()
}

fn is_label(text: &str) -> bool {
    is_word(text, is_lower_alphanumeric, "-")
}

fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_label)
}

fn is_plain_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn is_qualified_name(text: &str) -> bool {
    text.split_once('/').map_or(is_plain_name(text), |(prefix, name)| is_subdomain(prefix) && is_plain_name(name))
}

/// Kubernetes still takes `010.0.0.1`.
fn is_padded_ipv4(text: &str) -> bool {
    let parts: Option<Vec<_>> = text.split('.').map(|part| Some(part.parse::<u8>().ok()?.to_string())).collect();
    !text.contains('+') && parts.is_some_and(|parts| parts.join(".").parse::<Ipv4Addr>().is_ok())
}

fn has_parent_step(path: &str) -> bool {
    path.split('/').any(|step| step == "..")
}
