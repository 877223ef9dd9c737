//! The UID and generated name of a pod that has no API server to give it them.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{PodExt, PodUid, runtime_handler};

/// A UID that survives the edits that Kubernetes applies to a running pod (images, metadata other than the name,
/// `activeDeadlineSeconds`, tolerations) and no others. Pods of different `scope`s, such as nodes, never share one.
///
/// Running pods are recognized by this UID, so a change to what is hashed would restart them all on an upgrade.
pub fn stable_uid(pod: &Pod, scope: &str) -> PodUid {
    let mut spec = pod.pod_spec().clone();
    spec.active_deadline_seconds = None;
    spec.tolerations = None;
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        // The default policy follows the image's tag.
        (container.image, container.image_pull_policy) = (None, None);
    }
    let mut identity = json!([scope, pod.full_name().to_string(), spec]);
    // The handler of a manifest's RuntimeClass is an annotation, but only a new pod can get another.
    if let (Some(handler), Value::Array(parts)) = (runtime_handler(pod), &mut identity) {
        parts.push(handler.into());
    }
    Value::sort_all_objects(&mut identity);
    let digest = Sha256::digest(identity.to_string());
    PodUid::from_bytes(std::array::from_fn(|index| digest[index]))
}

/// Five characters for a `generateName`, the same for the same seed.
pub(crate) fn name_suffix(seed: &str) -> String {
    // No vowels, so that the suffix is never a word.
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    Sha256::digest(seed)[..5].iter().map(|byte| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uid(metadata: Value, spec: Value) -> PodUid {
        stable_uid(&serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap(), "node")
    }

    #[test]
    fn only_edits_that_kubernetes_makes_in_place_keep_the_uid() {
        let spec = json!({"containers": [{"name": "c", "image": "a:1"}]});
        let first = uid(json!({"name": "p"}), spec.clone());
        let edited =
            json!({"containers": [{"name": "c", "image": "a:2"}], "activeDeadlineSeconds": 5, "tolerations": [{}]});
        assert_eq!(uid(json!({"name": "p", "labels": {"a": "b"}, "annotations": {"a": "b"}}), edited), first);
        assert_ne!(uid(json!({"name": "p", "namespace": "n"}), spec), first);
        assert_ne!(uid(json!({"name": "p"}), json!({"containers": [{"name": "c", "args": ["x"]}]})), first);
    }

    #[test]
    fn another_runtime_handler_makes_another_pod() {
        let metadata = |handler| json!({"annotations": {"k8s.mesosphere.io/runtime-handler": handler}});
        let [runc, runsc] = ["runc", "runsc"].map(|handler| uid(metadata(handler), json!({"containers": []})));
        assert_ne!(runc, runsc);
    }

    #[test]
    fn the_uid_is_the_same_in_every_release() {
        let uid = uid(json!({"name": "p"}), json!({"containers": [{"name": "c"}]}));
        assert_eq!(uid.as_str(), "59737421-47aa-89df-e067-59ca991a8427");
    }
}
