//! Checks a pod, and prepares what its launch needs.

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::Envelope;
use mesolet_pod::{PodBundle, PodExt, PodName, Problem, support};

use super::resources::{InvalidRequest, ResourceRequest};
use crate::policy::{LaunchConfig, Policy};

const GROUP_LABEL: &str = "scheduling.x-k8s.io/pod-group";
/// Each may be a label or an annotation. The second is that of the coscheduling plugin.
const MIN_SIZE_KEYS: [&str; 2] =
    ["k8s.mesosphere.io/pod-group-min-size", "pod-group.scheduling.sigs.k8s.io/min-available"];

/// Why a pod cannot be sent to any agent.
#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidPod {
    #[error(transparent)]
    Request(#[from] InvalidRequest),
    #[error("it has the label {GROUP_LABEL}, so it needs the annotation {} with a number of pods", MIN_SIZE_KEYS[0])]
    NoGangSize,
    #[error("{0}")]
    Unsupported(Problem),
    #[error("{0}; allow it with --allow-plaintext-secrets")]
    SecretRefused(mesolet_contract::Error),
    #[error(transparent)]
    Encoding(mesolet_contract::Error),
}

impl From<mesolet_contract::Error> for InvalidPod {
    fn from(error: mesolet_contract::Error) -> Self {
        match error {
            mesolet_contract::Error::SecretRefused { .. } => Self::SecretRefused(error),
            _ => Self::Encoding(error),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PodOrigin {
    Manifest,
    /// The pod's executor waits for the bind, and gets changes to the pod from the API server.
    ApiServer,
}

pub(super) struct PreparedPod {
    pub(super) request: ResourceRequest,
    pub(super) gang: Option<GangMembership>,
    /// The task's `data`.
    pub(super) envelope: Vec<u8>,
}

pub(super) struct GangMembership {
    pub(super) group: PodName,
    pub(super) min_size: usize,
}

impl PreparedPod {
    /// `started` says that an executor has accepted the pod already.
    pub(super) fn new(
        bundle: &PodBundle,
        origin: PodOrigin,
        started: bool,
        policy: &Policy,
        launch_config: &LaunchConfig,
    ) -> Result<Self, InvalidPod> {
        let (pod, from_api) = (bundle.pod(), origin == PodOrigin::ApiServer);
        let (request, gang) = (ResourceRequest::new(pod, policy)?, GangMembership::of(pod)?);
        if from_api && started {
            return Ok(Self { request, gang, envelope: Vec::new() });
        }
        // If the kubelet refused such a pod instead, its controller would create one replacement after another.
        if from_api && let Some(problem) = support::review_from_api_server(pod).refusals.pop() {
            return Err(InvalidPod::Unsupported(problem));
        }
        let without_status = Pod { metadata: pod.metadata.clone(), spec: pod.spec.clone(), status: None };
        let envelope = Envelope {
            bundle: PodBundle::new(bundle.uid().clone(), without_status, (**bundle.referenced_objects()).clone()),
            settings: launch_config.settings.clone(),
            output_to_sandbox: launch_config.output_to_sandbox,
            bound_by_api: from_api,
        };
        Ok(Self { request, gang, envelope: envelope.encode(policy.secrets)? })
    }
}

impl GangMembership {
    fn of(pod: &Pod) -> Result<Option<Self>, InvalidPod> {
        let (labels, annotations) = (pod.metadata.labels.as_ref(), pod.metadata.annotations.as_ref());
        let Some(name) = labels.and_then(|labels| labels.get(GROUP_LABEL)).filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let lookup = |key: &str| [annotations, labels].into_iter().flatten().find_map(|all| all.get(key));
        match MIN_SIZE_KEYS.into_iter().find_map(lookup).and_then(|size| size.parse().ok()) {
            Some(min_size @ 1..) => {
                Ok(Some(Self { group: PodName { name: name.clone(), ..pod.full_name() }, min_size }))
            }
            _ => Err(InvalidPod::NoGangSize),
        }
    }
}
