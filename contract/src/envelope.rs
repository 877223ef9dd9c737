//! The envelope: a task's pod and the kubelet's settings. It goes in `TaskInfo.data`, which Mesos neither stores nor
//! serves.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid, ReferencedObjects};
use mesolet_proto::v1::{AgentId, ExecutorInfo, Resource, TaskInfo};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{EncodedKubeletConfig, Error, TaskId, versioned, volumes};

const NAME_IN_ERRORS: &str = "the task's data";

/// Write it only with [`Self::encode`], which checks its Secrets and its size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    #[serde(serialize_with = "serialize_bundle", deserialize_with = "deserialize_bundle")]
    pub bundle: PodBundle,
    pub settings: EncodedKubeletConfig,
    /// Whether the executor writes the task's [`output`](crate::output).
    pub output_to_sandbox: bool,
    /// The pod comes from an API server. The executor runs the API server's copy, once that is bound to this task.
    pub bound_by_api: bool,
}

/// Whether Secrets may pass through Mesos.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretPolicy {
    Refuse,
    Send,
}

impl SecretPolicy {
    pub(crate) fn check(self, bundle: &PodBundle) -> Result<(), Error> {
        let (Self::Refuse, Some(secret)) = (self, bundle.referenced_objects().secrets.first()) else { return Ok(()) };
        let secret = secret.metadata.name.clone().unwrap_or_default();
        Err(Error::SecretRefused { pod: bundle.pod().full_name(), secret })
    }
}

#[derive(Serialize, Deserialize)]
struct StoredBundle<'a> {
    uid: PodUid,
    pod: Cow<'a, Pod>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    config_maps: Cow<'a, [ConfigMap]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    secrets: Cow<'a, [Secret]>,
}

pub(crate) fn serialize_bundle<S: Serializer>(bundle: &PodBundle, serializer: S) -> Result<S::Ok, S::Error> {
    let (uid, pod) = (bundle.uid().clone(), Cow::Borrowed(&**bundle.pod()));
    let ReferencedObjects { config_maps, secrets } = &**bundle.referenced_objects();
    StoredBundle { uid, pod, config_maps: config_maps.into(), secrets: secrets.into() }.serialize(serializer)
}

pub(crate) fn deserialize_bundle<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PodBundle, D::Error> {
    let StoredBundle { uid, pod, config_maps, secrets } = StoredBundle::deserialize(deserializer)?;
    let objects = ReferencedObjects { config_maps: config_maps.into_owned(), secrets: secrets.into_owned() };
    Ok(PodBundle::new(uid, pod.into_owned(), objects))
}

impl Envelope {
    pub fn encode(&self, secrets: SecretPolicy) -> Result<Vec<u8>, Error> {
        secrets.check(&self.bundle)?;
        versioned::encode_within_limit("the pod with its ConfigMaps and Secrets", self)
    }

    /// The pod is not validated.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        versioned::decode(NAME_IN_ERRORS, bytes)
    }
}

/// The task has no `limits`: on cgroup v2 the agent aborts when a task with an infinite memory limit ends.
pub fn task_info(
    id: &TaskId,
    pod: &NamespacedName,
    envelope: Vec<u8>,
    agent_id: AgentId,
    executor: ExecutorInfo,
    mut resources: Vec<Resource>,
) -> TaskInfo {
    for volume in resources.iter_mut().filter_map(|resource| resource.disk.as_mut()?.volume.as_mut()) {
        volume.container_path = volumes::CONTAINER_PATH.to_owned();
    }
    TaskInfo {
        // Mesos-DNS makes a host name of it, so the most specific part goes first.
        name: format!("{}.{}", pod.name, pod.namespace),
        task_id: id.to_mesos(),
        agent_id,
        resources,
        executor: Some(executor),
        data: Some(envelope),
        ..TaskInfo::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_BYTES;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"bundle":{"uid":"u-1","pod":{"apiVersion":"v1","kind":"Pod","#,
        r#""metadata":{"name":"web","uid":"u-1"},"spec":{"containers":[{"image":"nginx","name":"main"}]}},"#,
        r#""config_maps":[{"apiVersion":"v1","kind":"ConfigMap","data":{"a":"b"},"metadata":{"name":"conf"}}],"#,
        r#""secrets":[{"apiVersion":"v1","kind":"Secret","data":{"key":"aHVudGVyMg=="},"metadata":{"name":"db"}}]},"#,
        r#""settings":{"generation":3,"flags":{"max-pods":"9"}},"output_to_sandbox":true,"bound_by_api":false}"#,
    );

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let envelope = Envelope::decode(VERSION_1.as_bytes()).unwrap();
        assert_eq!(envelope.bundle.pod().full_name().to_string(), "default/web");
        assert_eq!((envelope.settings.generation, envelope.output_to_sandbox), (3, true));
        assert_eq!(String::from_utf8(envelope.encode(SecretPolicy::Send).unwrap()).unwrap(), VERSION_1);
    }

    #[test]
    fn a_new_field_is_ignored_and_a_new_version_is_refused() {
        let wider = VERSION_1.replacen('{', r#"{"later":[1],"#, 1);
        assert_eq!(Envelope::decode(wider.as_bytes()), Envelope::decode(VERSION_1.as_bytes()));
        assert_eq!(Envelope::decode(br#"{"version":2}"#), Err(Error::Version { what: NAME_IN_ERRORS, version: 2 }));
    }

    #[test]
    fn a_secret_is_refused_by_name_unless_allowed() {
        let refusal = Envelope::decode(VERSION_1.as_bytes()).unwrap().encode(SecretPolicy::Refuse).unwrap_err();
        assert!(refusal.to_string().contains(r#"default/web needs the Secret "db""#), "{refusal}");
    }

    #[test]
    fn the_error_for_bad_data_does_not_quote_it() {
        let error = Envelope::decode(br#"{"version":1,"bundle":"hunter2"}"#).unwrap_err().to_string();
        assert!(error.ends_with("unexpected value at line 1 column 31"), "{error}");
    }

    #[test]
    fn the_size_limit_holds_both_ways() {
        let mut envelope = Envelope::decode(VERSION_1.as_bytes()).unwrap();
        envelope.settings.flags.insert("big".into(), "x".repeat(MAX_BYTES));
        assert!(matches!(envelope.encode(SecretPolicy::Send), Err(Error::TooLarge { .. })));
        assert!(matches!(Envelope::decode(&vec![b' '; MAX_BYTES + 1]), Err(Error::TooLarge { .. })));
    }
}
