//! The labels in which this back end stores data that Docker has no field for, so that it outlives this process.

use std::collections::HashMap;

use crate::Labels;

/// `SANDBOX` or `CONTAINER`. The suffix is the version of this whole set of labels.
pub(super) const KIND: &str = "runtime.mesolet/kind.v1";
pub(super) const SANDBOX: &str = "sandbox";
pub(super) const CONTAINER: &str = "container";
/// On a container: its sandbox's ID, its image's name, and its log file.
pub(super) const SANDBOX_ID: &str = "runtime.mesolet/sandbox";
pub(super) const IMAGE: &str = "runtime.mesolet/image";
pub(super) const LOG: &str = "runtime.mesolet/log";
/// On a container: not empty if it has a recursively read-only mount.
pub(super) const RECURSIVE_READ_ONLY: &str = "runtime.mesolet/recursive-read-only";
/// On a container: why it cannot start, or empty.
pub(super) const START_ERROR: &str = "runtime.mesolet/start-error";
/// On a sandbox: the directory that holds its CNI record, or empty.
pub(super) const CNI_STATE: &str = "runtime.mesolet/cni-state";
/// The keys of the caller's labels, since Docker merges the image's labels with them.
const KEYS: &str = "runtime.mesolet/keys";

pub(super) type DockerLabels = HashMap<String, String>;

/// The caller's `labels`, with this back end's `own`.
pub(super) fn store(labels: &Labels, own: &[(&str, &str)]) -> DockerLabels {
    let keys = serde_json::Value::from_iter(labels.keys().cloned()).to_string();
    let own = own.iter().map(|&(key, value)| (key.to_owned(), value.to_owned()));
    labels.clone().into_iter().chain(own).chain([(KEYS.to_owned(), keys)]).collect()
}

pub(super) fn of_caller(stored: &DockerLabels) -> Labels {
    let keys: Vec<String> = serde_json::from_str(get(stored, KEYS)).unwrap_or_default();
    keys.into_iter().filter_map(|key| stored.get(&key).cloned().map(|value| (key, value))).collect()
}

pub(super) fn get<'a>(stored: &'a DockerLabels, key: &str) -> &'a str {
    stored.get(key).map_or("", String::as_str)
}

/// Docker's filter for mesolet's containers that carry all of `selector`.
pub(super) fn filter(selector: &Labels) -> HashMap<String, Vec<String>> {
    let wanted = selector.iter().map(|(key, value)| format!("{key}={value}"));
    HashMap::from([("label".to_owned(), wanted.chain([KIND.to_owned()]).collect())])
}
