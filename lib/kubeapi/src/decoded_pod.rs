//! Decodes a pod, and notes the fields of its spec that the Kubernetes types of this release lack.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use kube::api::ObjectMeta;
use mesolet_pod::support::record_unknown_fields;
use serde::{Deserialize, Deserializer};
use serde_ignored::Path;
use serde_json::Value;

/// Takes the place of [`Pod`] in an `Api` whose pods will be placed or run.
#[derive(Clone, Debug)]
pub struct DecodedPod {
    pod: Pod,
    unknown_fields: Vec<Value>,
}

impl DecodedPod {
    pub fn into_pod(mut self) -> Pod {
        record_unknown_fields(&mut self.pod, &self.unknown_fields);
        self.pod
    }
}

impl<'de> Deserialize<'de> for DecodedPod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown_fields = Vec::new();
        let pod = serde_ignored::deserialize(deserializer, |path| {
            let steps = steps(&path);
            // The metadata and the status ask nothing of a node.
            if steps.first().is_some_and(|top| top == "spec") {
                unknown_fields.push(steps.into());
            }
        })?;
        Ok(Self { pod, unknown_fields })
    }
}

fn steps(path: &Path) -> Vec<Value> {
    let (parent, step) = match path {
        Path::Root => return Vec::new(),
        Path::Seq { parent, index } => (parent, Some(Value::from(*index))),
        Path::Map { parent, key } => (parent, Some(Value::from(key.as_str()))),
        Path::Some { parent } | Path::NewtypeStruct { parent } | Path::NewtypeVariant { parent } => (parent, None),
    };
    let mut steps = steps(parent);
    steps.extend(step);
    steps
}

impl Resource for DecodedPod {
    type DynamicType = ();
    type Scope = <Pod as Resource>::Scope;

    fn kind(dynamic: &()) -> Cow<'_, str> {
        Pod::kind(dynamic)
    }

    fn group(dynamic: &()) -> Cow<'_, str> {
        Pod::group(dynamic)
    }

    fn version(dynamic: &()) -> Cow<'_, str> {
        Pod::version(dynamic)
    }

    fn plural(dynamic: &()) -> Cow<'_, str> {
        Pod::plural(dynamic)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.pod.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.pod.metadata
    }
}

#[cfg(test)]
mod tests {
    use kube::api::WatchEvent;
    use mesolet_pod::Problem;
    use mesolet_pod::support::review_from_api_server;

    use super::*;

    #[test]
    fn unknown_fields_at_any_depth_of_the_spec_reach_the_review() {
        let object = r#"{"apiVersion": "v1", "kind": "Pod", "metadata": {"new": 1}, "status": {"resources": {}}, "spec": {
            "workloadRef": {"name": "w", "podGroup": "g"},
            "containers": [{"name": "a"}, {"name": "b", "ports": [{"containerPort": 1, "new": [{}]}]}]}}"#;
        for event in [
            format!(r#"{{"type": "ADDED", "object": {object}}}"#),
            format!(r#"{{"object": {object}, "type": "ADDED"}}"#),
        ] {
            let WatchEvent::<DecodedPod>::Added(decoded) = serde_json::from_str(&event).unwrap() else { panic!() };
            let review = review_from_api_server(&decoded.into_pod());
            let paths = |problems: &[Problem]| Vec::from_iter(problems.iter().map(|it| it.path.to_string()));
            assert_eq!(paths(&review.refusals), ["spec.workloadRef"]);
            assert_eq!(paths(&review.warnings), ["spec.containers[1].ports[0].new"]);
        }
    }
}
