//! Which objects are read: pods, those that hold the template of one, and those that a pod refers to.

use k8s_openapi::api::apps::v1::{DaemonSetSpec, DeploymentSpec, ReplicaSetSpec, StatefulSetSpec};
use k8s_openapi::api::batch::v1::{CronJobSpec, JobSpec};
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaimVolumeSource, PodSpec, PodTemplateSpec, ReplicationControllerSpec, Volume,
};
use k8s_openapi::api::node::v1::{Overhead, RuntimeClass, Scheduling};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::decode::{DecodeReport, decode};
use super::tree::YamlNode;

pub(super) struct Kind {
    pub(super) name: &'static str,
    /// The current one first, then those that Kubernetes has retired.
    pub(super) versions: Names,
    pub(super) category: Category,
}

pub(super) enum Category {
    Workload(Template),
    ConfigMap,
    Secret,
    RuntimeClass,
}

pub(super) struct Template {
    /// Where in the object the pod's `metadata` and `spec` are.
    pub(super) path: Names,
    pub(super) restart_policies: Names,
    /// Returns the object's own metadata, and its pod template.
    pub(super) decode: Decode,
}

type Names = &'static [&'static str];
type Decode = fn(&YamlNode) -> Decoded;
type Decoded = (Option<(ObjectMeta, PodTemplateSpec)>, DecodeReport);

const ANY: &[&str] = &["Always", "OnFailure", "Never"];
const BATCH: &[&str] = &["OnFailure", "Never"];
pub(super) const LONG_RUNNING: &[&str] = &["Always"];
const APPS: &[&str] = &["apps/v1", "apps/v1beta1", "apps/v1beta2", "extensions/v1beta1"];
const IN_SPEC: &[&str] = &["spec", "template"];

pub(super) static KINDS: [Kind; 12] = [
    workload("Pod", &["v1"], &[], ANY, |node| {
        object(node, |metadata, spec: PodSpec| PodTemplateSpec { metadata: Some(metadata.clone()), spec: Some(spec) })
    }),
    workload("PodTemplate", &["v1"], &["template"], ANY, |node| {
        let (object, report) = decode::<PodTemplate>(node);
        (object.map(|object| (object.metadata, object.template)), report)
    }),
    workload("ReplicationController", &["v1"], IN_SPEC, LONG_RUNNING, |node| {
        object(node, |_, spec: ReplicationControllerSpec| spec.template.unwrap_or_default())
    }),
    workload("ReplicaSet", APPS, IN_SPEC, LONG_RUNNING, |node| {
        object(node, |_, spec: ReplicaSetSpec| spec.template.unwrap_or_default())
    }),
    workload("Deployment", APPS, IN_SPEC, LONG_RUNNING, |node| object(node, |_, spec: DeploymentSpec| spec.template)),
    workload("DaemonSet", APPS, IN_SPEC, LONG_RUNNING, |node| object(node, |_, spec: DaemonSetSpec| spec.template)),
    workload("StatefulSet", APPS, IN_SPEC, LONG_RUNNING, |node| object(node, first_replica_template)),
    workload("Job", &["batch/v1"], IN_SPEC, BATCH, |node| object(node, |_, spec: JobSpec| spec.template)),
    workload("CronJob", &["batch/v1", "batch/v1beta1"], &["spec", "jobTemplate", "spec", "template"], BATCH, |node| {
        object(node, |_, spec: CronJobSpec| spec.job_template.spec.unwrap_or_default().template)
    }),
    Kind { name: "ConfigMap", versions: &["v1"], category: Category::ConfigMap },
    Kind { name: "Secret", versions: &["v1"], category: Category::Secret },
    Kind {
        name: "RuntimeClass",
        versions: &["node.k8s.io/v1", "node.k8s.io/v1beta1"],
        category: Category::RuntimeClass,
    },
];

const fn workload(name: &'static str, versions: Names, path: Names, restart_policies: Names, decode: Decode) -> Kind {
    Kind { name, versions, category: Category::Workload(Template { path, restart_policies, decode }) }
}

/// Any object with a spec. Its status is ignored, so an object that was exported from a cluster can be used as it is.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object<Spec> {
    _api_version: IgnoredAny,
    _kind: IgnoredAny,
    metadata: ObjectMeta,
    spec: Spec,
    _status: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodTemplate {
    _api_version: IgnoredAny,
    _kind: IgnoredAny,
    metadata: ObjectMeta,
    template: PodTemplateSpec,
}

/// Unlike [`RuntimeClass`], it accepts a retired `apiVersion`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AnyRuntimeClass {
    _api_version: IgnoredAny,
    _kind: IgnoredAny,
    metadata: ObjectMeta,
    handler: String,
    overhead: Option<Overhead>,
    scheduling: Option<Scheduling>,
}

pub(super) fn decode_runtime_class(node: &YamlNode) -> (Option<RuntimeClass>, DecodeReport) {
    let (class, report) = decode::<AnyRuntimeClass>(node);
    let convert = |AnyRuntimeClass { metadata, handler, overhead, scheduling, .. }| RuntimeClass {
        metadata,
        handler,
        overhead,
        scheduling,
    };
    (class.map(convert), report)
}

fn object<T: Default + DeserializeOwned>(node: &YamlNode, template: fn(&ObjectMeta, T) -> PodTemplateSpec) -> Decoded {
    let (object, report) = decode::<Object<T>>(node);
    (object.map(|Object { metadata, spec, .. }| (metadata.clone(), template(&metadata, spec))), report)
}

/// Adds the hostname and the claims that the StatefulSet controller would give the first replica.
fn first_replica_template(metadata: &ObjectMeta, set: StatefulSetSpec) -> PodTemplateSpec {
    let mut template = set.template;
    let Some(spec) = &mut template.spec else { return template };
    let ordinal = set.ordinals.and_then(|ordinals| ordinals.start).unwrap_or(0);
    let replica = metadata.name.as_ref().map(|name| format!("{name}-{ordinal}"));
    for name in set.volume_claim_templates.into_iter().flatten().filter_map(|claim| claim.metadata.name) {
        let claim_name = format!("{name}-{}", replica.as_deref().unwrap_or_default());
        let claim = PersistentVolumeClaimVolumeSource { claim_name, read_only: None };
        let volume = Volume { name, persistent_volume_claim: Some(claim), ..Volume::default() };
        let volumes = spec.volumes.get_or_insert_default();
        match volumes.iter_mut().find(|declared| declared.name == volume.name) {
            Some(declared) => *declared = volume,
            None => volumes.push(volume),
        }
    }
    (spec.hostname, spec.subdomain) = (replica, set.service_name);
    template
}
