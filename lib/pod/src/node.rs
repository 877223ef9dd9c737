//! The labels that every node has.

use std::collections::BTreeMap;

/// This program's architecture, as Go's `GOARCH` names it.
pub const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    b"x86" => "386",
    b"powerpc64" => "ppc64le",
    _ => std::env::consts::ARCH,
};

pub fn standard_node_labels(node_name: &str) -> BTreeMap<String, String> {
    let labels = [("hostname", node_name), ("os", "linux"), ("arch", ARCHITECTURE)];
    labels.into_iter().map(|(name, value)| (format!("kubernetes.io/{name}"), value.to_owned())).collect()
}
