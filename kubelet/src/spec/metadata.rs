//! The labels and annotations of a pod that its sandbox gets.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::Pod;
use mesolet_runtime::Labels;

/// A listing of all sandboxes repeats them, and containerd sends no response over 16 MiB.
pub(super) const MAX_BYTES: usize = 32 << 10;
/// A copy of the whole pod, which no runtime reads.
const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// mesolet and the runtime recognize sandboxes and containers by such labels.
const RESERVED_LABELS: [&str; 4] = ["io.mesolet.", "io.kubernetes.", "io.cri-containerd.", "runtime.mesolet/"];
/// What an entry takes in a listing, on top of its key and value.
const ENTRY_OVERHEAD: usize = 8;

pub(super) struct Metadata {
    pub(super) labels: Labels,
    pub(super) annotations: Labels,
    /// The keys that were left out to stay within `MAX_BYTES`, the largest entry first.
    pub(super) omitted: Vec<String>,
}

pub(super) fn of(pod: &Pod) -> Metadata {
    let mut labels = pod.metadata.labels.clone().unwrap_or_default();
    labels.retain(|key, _| !RESERVED_LABELS.iter().any(|prefix| key.starts_with(prefix)));
    let mut annotations = pod.metadata.annotations.clone().unwrap_or_default();
    annotations.remove(LAST_APPLIED_ANNOTATION);

    let (mut maps, mut entries, mut omitted) = ([labels, annotations], Vec::new(), Vec::new());
    for (index, map) in maps.iter().enumerate() {
        entries.extend(map.iter().map(|(key, value)| (key.len() + value.len() + ENTRY_OVERHEAD, index, key.clone())));
    }
    entries.sort_by_key(|(size, ..)| Reverse(*size));
    let mut total: usize = entries.iter().map(|(size, ..)| size).sum();
    for (size, index, key) in entries {
        if total <= MAX_BYTES {
            break;
        }
        total -= size;
        maps[index].remove(&key);
        omitted.push(key);
    }
    let [labels, annotations] = maps;
    Metadata { labels, annotations, omitted }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn metadata(metadata: Value) -> Metadata {
        of(&serde_json::from_value(json!({"metadata": metadata})).unwrap())
    }

    #[test]
    fn a_label_cannot_pass_for_one_of_the_nodes() {
        let labels = json!({"io.cilium/app": "a", "io.kubernetes.container.name": "b", "io.mesolet.attempt": "c"});
        assert_eq!(Vec::from_iter(metadata(json!({"labels": labels})).labels.into_keys()), ["io.cilium/app"]);
    }

    #[test]
    fn the_largest_entries_are_left_out_until_the_rest_fit() {
        let text = |kibibytes: usize| "x".repeat(kibibytes << 10);
        let annotations = json!({"huge": text(200), "large": text(20), "fits": text(19)});
        let kept = metadata(json!({"labels": {"app": "web"}, "annotations": annotations}));
        assert_eq!(kept.omitted, ["huge", "large"]);
        assert!(kept.labels.contains_key("app") && kept.annotations.keys().eq(["fits"]));
    }
}
