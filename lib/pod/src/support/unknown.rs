//! The fields and values that an API server of a later release knows, and mesolet does not.
//!
//! An API server may fill in a new field for every pod, so an unknown field only raises a warning, unless its place or
//! its name shows that ignoring it would weaken isolation or change the result.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry};
use serde_json::Value;

use super::{Names, Review};
use crate::field::Field;
use crate::problem::quoted;
use crate::{FieldPath, PodExt, Problem};

/// The type, the field, and the values that mesolet knows. It would take any other for the default.
pub(super) const ENUMERATIONS: &[(&str, &str, Names)] = &[
    ("PodSpec", "restartPolicy", "Always OnFailure Never"),
    ("PodSpec", "dnsPolicy", "ClusterFirst ClusterFirstWithHostNet Default None"),
    ("PodSpec", "preemptionPolicy", "PreemptLowerPriority Never"),
    ("Container", "imagePullPolicy", "Always IfNotPresent Never"),
    ("Container", "restartPolicy", "Always OnFailure Never"),
    ("Container", "terminationMessagePolicy", "File FallbackToLogsOnError"),
    ("ContainerRestartRule", "action", "Restart RestartAllContainers"),
    ("ContainerRestartRuleOnExitCodes", "operator", "In NotIn"),
    ("ContainerPort", "protocol", "TCP UDP SCTP"),
    ("VolumeMount", "mountPropagation", "None HostToContainer Bidirectional"),
    ("VolumeMount", "recursiveReadOnly", "Disabled IfPossible Enabled"),
    ("SecurityContext", "procMount", "Default Unmasked"),
    ("Profile", "type", "Localhost RuntimeDefault Unconfined"),
    ("HTTPGetAction", "scheme", "HTTP HTTPS"),
    ("HostPathVolumeSource", "type", "DirectoryOrCreate Directory FileOrCreate File Socket CharDevice BlockDevice"),
    ("PodSecurityContext", "fsGroupChangePolicy", "Always OnRootMismatch"),
    ("PodSecurityContext", "supplementalGroupsPolicy", "Merge Strict"),
    ("PodSecurityContext", "seLinuxChangePolicy", "Recursive MountOption"),
    ("SelectorRequirement", "operator", "In NotIn Exists DoesNotExist Gt Lt"),
    ("TopologySpreadConstraint", "whenUnsatisfiable", "DoNotSchedule ScheduleAnyway"),
    ("TopologySpreadConstraint", "nodeAffinityPolicy", "Honor Ignore"),
    ("TopologySpreadConstraint", "nodeTaintsPolicy", "Honor Ignore"),
    ("Toleration", "operator", "Equal Exists Lt Gt"),
    ("Toleration", "effect", "NoSchedule PreferNoSchedule NoExecute"),
];

const MANAGER: &str = "unknown-to-mesolet";
const UNKNOWN: &str = "this release of mesolet does not know the field";

/// Records in a decoded pod which fields the decoder dropped, each as a list of names and indices.
///
/// The record replaces the pod's managed fields, which mesolet otherwise discards. There it stays with every copy of
/// the pod, and unlike an annotation it is never shown to a container or written back to the API server.
pub fn record_unknown_fields(pod: &mut Pod, paths: &[Value]) {
    let (manager, fields_v1) = (Some(MANAGER.to_owned()), Some(FieldsV1(paths.into())));
    let entry = ManagedFieldsEntry { manager, fields_v1, ..ManagedFieldsEntry::default() };
    pod.metadata.managed_fields = (!paths.is_empty()).then(|| vec![entry]);
}

/// Adds each unknown field that `is_selected` to the refusals or the warnings.
pub(super) fn review_fields(pod: &Pod, is_selected: impl Fn(&FieldPath) -> bool, review: &mut Review) {
    let entries = pod.metadata.managed_fields.iter().flatten().filter(|it| it.manager.as_deref() == Some(MANAGER));
    let paths = entries.filter_map(|entry| entry.fields_v1.as_ref()?.0.as_array()).flatten();
    for steps in paths.filter_map(Value::as_array) {
        let path = steps.iter().fold(FieldPath::default(), |path, step| match step.as_u64() {
            Some(index) => path.index(index as usize),
            None => path.name(step.as_str().unwrap_or_default().to_owned()),
        });
        if !is_selected(&path) {
            continue;
        }
        match why_refused(pod, steps) {
            Some(why) => review.refusals.push(Problem { path, cause: format!("not supported: {UNKNOWN}, {why}") }),
            None => review.warnings.push(Problem { path, cause: format!("ignored: {UNKNOWN}") }),
        }
    }
}

fn why_refused(pod: &Pod, steps: &[Value]) -> Option<&'static str> {
    // The API server adds this volume to every pod itself.
    let is_api_access = || {
        let index = steps.get(2).and_then(Value::as_u64);
        let volume = index.and_then(|index| pod.pod_spec().volumes.as_ref()?.get(index as usize));
        volume.is_some_and(|volume| volume.name.starts_with("kube-api-access-"))
    };
    let names: Vec<_> = steps.iter().filter_map(Value::as_str).collect();
    Some(match names[..] {
        ["spec", "volumes", ..] if is_api_access() => return None,
        ["spec", "workloadRef" | "schedulingGroup"] => "and would place the pod without the rest of its group",
        ["spec", name] if name.starts_with("host") => "which may isolate the pod from its node",
        [.., "bindMountOptions"] => "and would mount the volume without these options",
        [.., "user" | "defaultUser"] | [.., "emptyDir", "mode"] if names[1] == "volumes" => {
            "and would give the files another owner or mode"
        }
        [.., "httpGet", "protocol"] | [.., "grpc", "mode"] => "and would call the container with another protocol",
        ["spec", "volumes", _] | [.., "projected", "sources", _] | [.., "valueFrom" | "envFrom", _] => {
            "which names a source of data"
        }
        _ if names.contains(&"securityContext") => "which may restrict the pod",
        _ => return None,
    })
}

/// Reports each field of `object`, which has the named type, whose value is not one that mesolet knows.
pub(super) fn refuse_values(type_name: &str, object: &Field) {
    for (_, name, known) in ENUMERATIONS.iter().filter(|(name, ..)| *name == type_name) {
        let Some(field) = object.non_empty(name) else { continue };
        if known.split_whitespace().all(|value| value != field.text()) {
            let value = quoted(field.text());
            field.fail(format!("not supported: this release of mesolet does not know the value {value}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::support::{review_ephemeral, review_from_api_server};

    fn pod_with(unknown: &str) -> Pod {
        let volumes = json!([{"name": "v"}, {"name": "kube-api-access-x"}]);
        let spec =
            json!({"containers": [{}], "ephemeralContainers": [{"name": "a"}, {"name": "b"}], "volumes": volumes});
        let mut pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        let steps = unknown.split('.').map(|step| step.parse::<u64>().map_or(json!(step), Value::from));
        record_unknown_fields(&mut pod, &[steps.collect()]);
        pod
    }

    fn counts(review: Review) -> (usize, usize) {
        (review.refusals.len(), review.warnings.len())
    }

    #[test]
    fn an_unknown_field_is_refused_only_where_ignoring_it_could_do_harm() {
        for refused in [
            "spec.workloadRef",
            "spec.hostCgroups",
            "spec.containers.0.securityContext.capabilities.ambient",
            "spec.containers.0.volumeMounts.0.bindMountOptions",
            "spec.containers.0.env.0.valueFrom.vaultRef",
            "spec.containers.0.livenessProbe.grpc.mode",
            "spec.volumes.0.bucket",
            "spec.volumes.0.secret.items.0.user",
            "spec.volumes.0.projected.sources.1.bucket",
        ] {
            assert_eq!(counts(review_from_api_server(&pod_with(refused))), (1, 0), "{refused}");
        }
        for warned in ["spec.evictionResponders", "spec.containers.0.new", "spec.volumes.1.projected.sources.3.new"] {
            assert_eq!(counts(review_from_api_server(&pod_with(warned))), (0, 1), "{warned}");
        }
    }

    #[test]
    fn an_unknown_field_of_an_ephemeral_container_concerns_only_that_container() {
        let pod = pod_with("spec.ephemeralContainers.1.securityContext.new");
        assert_eq!(counts(review_from_api_server(&pod)), (0, 0));
        let reviews = crate::ephemeral_containers(&pod).into_iter().map(|(it, _)| counts(review_ephemeral(&pod, &it)));
        assert_eq!(Vec::from_iter(reviews), [(0, 0), (1, 0)]);
    }

    #[test]
    fn an_unknown_value_is_refused() {
        let spec =
            json!({"containers": [], "tolerations": [{"operator": "Gt"}, {"operator": "Matches"}, {"operator": ""}]});
        let refusals = review_from_api_server(&serde_json::from_value(json!({"spec": spec})).unwrap()).refusals;
        let expected =
            r#"spec.tolerations[1].operator: not supported: this release of mesolet does not know the value "Matches""#;
        assert_eq!(Vec::from_iter(refusals.iter().map(ToString::to_string)), [expected]);
    }
}
