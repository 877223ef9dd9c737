//! The pods that should run, each checked and prepared for its launch, and the queue of those that wait for an offer.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{EncodedKubeletConfig, Envelope, SecretPolicy};
use mesolet_daemon::Backoff;
use mesolet_placement::{Explanation, PodInfo};
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid, Problem, support};
use mesolet_proto::v1::AgentId;

use super::outbox::{Notice, Outbox, Timer};
use super::resources::{InvalidRequest, ResourceRequest};
use crate::policy::{LaunchConfig, Policy};

const FAILED_LAUNCH_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(60));
const GROUP_LABEL: &str = "scheduling.x-k8s.io/pod-group";
/// The keys for a gang's minimum size, as a label or an annotation. The second is the coscheduling plugin's.
const MIN_SIZE_KEYS: [&str; 2] =
    ["k8s.mesosphere.io/pod-group-min-size", "pod-group.scheduling.sigs.k8s.io/min-available"];

#[derive(Default)]
pub(super) struct PodQueue {
    /// Every pod that should run, with a task or without.
    pods: BTreeMap<PodUid, PodEntry>,
    /// The pods that wait for an offer, in the order in which they get one.
    waiting: BTreeMap<Rank, PodUid>,
    /// Counts new pods and changes to pods.
    pub(super) revision: u64,
}

pub(super) struct PodEntry {
    pub(super) bundle: PodBundle,
    pub(super) info: Arc<PodInfo>,
    /// It is the API server's pod, not a manifest's. Its executor waits for the bind, and watches for changes itself.
    pub(super) from_api: bool,
    /// The only agent that may run the pod: that of a static pod, or of the Node in an API server pod's `nodeName`.
    pub(super) pinned_to: Option<AgentId>,
    pub(super) prepared: Result<PreparedPod, InvalidPod>,
    pub(super) rank: Rank,
    pub(super) explanation: Option<Explanation>,
    pub(super) queued_at: Instant,
    /// When offers were, or will be, requested for the pod.
    pub(super) offers_requested_at: Instant,
    backoff: Backoff,
}

/// A pod's place in the queue; the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    /// A pod that can run on only one agent goes before those that could take its room there.
    can_run_elsewhere: bool,
    priority: Reverse<i32>,
    arrival: u64,
}

impl PodEntry {
    pub(super) fn priority(&self) -> i32 {
        self.rank.priority.0
    }

    /// `None` for an invalid pod.
    pub(super) fn request(&self) -> Option<&ResourceRequest> {
        Some(&self.prepared.as_ref().ok()?.request)
    }

    pub(super) fn gang(&self) -> Option<&GangMembership> {
        self.prepared.as_ref().ok()?.gang.as_ref()
    }

    pub(super) fn has_host_ports(&self) -> bool {
        self.request().is_some_and(|request| !request.host_ports.is_empty())
    }
}

impl PodQueue {
    pub(super) fn get(&self, uid: &PodUid) -> Option<&PodEntry> {
        self.pods.get(uid)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &PodEntry> {
        self.pods.values()
    }

    /// Encodes each envelope again with these settings. One that would grow too large keeps its earlier ones.
    pub(super) fn replace_settings(&mut self, settings: &EncodedKubeletConfig, secrets: SecretPolicy) {
        for prepared in self.pods.values_mut().filter_map(|pod| pod.prepared.as_mut().ok()) {
            let replace = |envelope| Envelope { settings: settings.clone(), ..envelope }.encode(secrets);
            if let Ok(envelope) = Envelope::decode(&prepared.envelope).and_then(replace) {
                prepared.envelope = envelope;
            }
        }
    }

    /// The waiting pods with these ranks, in order.
    pub(super) fn waiting(&self, ranks: impl RangeBounds<Rank>) -> impl Iterator<Item = &PodEntry> {
        self.waiting.range(ranks).filter_map(|(_, uid)| self.pods.get(uid))
    }

    /// The waiting pods that only one agent can run.
    pub(super) fn waiting_for_one_node(&self) -> impl Iterator<Item = &PodEntry> {
        self.waiting(..).take_while(|pod| !pod.rank.can_run_elsewhere)
    }

    pub(super) fn is_waiting(&self, pod: &PodEntry) -> bool {
        self.waiting.contains_key(&pod.rank)
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Adds a pod without queueing it, or replaces one. A replaced pod keeps its rank.
    pub(super) fn insert(
        &mut self,
        now: Instant,
        bundle: PodBundle,
        from_api: bool,
        pinned_to: Option<AgentId>,
        prepared: Result<PreparedPod, InvalidPod>,
    ) -> &PodEntry {
        self.revision += 1;
        let info = Arc::new(PodInfo::new(bundle.pod()));
        let new_rank = Rank {
            can_run_elsewhere: pinned_to.is_none() && !(prepared.is_ok() && info.targets_one_node()),
            priority: Reverse(bundle.pod().pod_spec().priority.unwrap_or(0)),
            arrival: self.revision,
        };
        let pod = PodEntry {
            rank: self.pods.get(bundle.uid()).map_or(new_rank, |known| known.rank),
            bundle,
            info,
            from_api,
            pinned_to,
            prepared,
            explanation: None,
            queued_at: now,
            offers_requested_at: now,
            backoff: FAILED_LAUNCH_BACKOFF,
        };
        self.pods.entry(pod.bundle.uid().clone()).insert_entry(pod).into_mut()
    }

    /// Swaps in a version of a pod that differs only in its status.
    pub(super) fn replace_bundle(&mut self, bundle: PodBundle) {
        if let Some(pod) = self.pods.get_mut(bundle.uid()) {
            pod.bundle = bundle;
        }
    }

    pub(super) fn remove(&mut self, uid: &PodUid, out: &mut Outbox) -> Option<PodEntry> {
        self.dequeue(uid, out);
        self.pods.remove(uid)
    }

    /// Returns whether the pod is now waiting. An invalid pod gets an explanation instead.
    pub(super) fn enqueue(&mut self, now: Instant, uid: &PodUid, next_revive: Instant, out: &mut Outbox) -> bool {
        self.dequeue(uid, out);
        let Some(pod) = self.pods.get_mut(uid) else { return false };
        if let Err(invalid) = &pod.prepared {
            let explanation = Explanation::refused(invalid.to_string());
            self.set_explanation(uid, explanation, out);
            return false;
        }
        (pod.queued_at, pod.offers_requested_at) = (now, next_revive);
        self.waiting.insert(pod.rank, uid.clone());
        true
    }

    pub(super) fn dequeue(&mut self, uid: &PodUid, out: &mut Outbox) {
        if let Some(pod) = self.pods.get(uid) {
            self.waiting.remove(&pod.rank);
            out.timers.cancel(&Timer::Requeue(uid.clone()));
            out.timers.cancel(&Timer::Admission(uid.clone()));
        }
    }

    /// Queues the pod again after a backoff, since its task did not start.
    pub(super) fn requeue_later(&mut self, now: Instant, uid: &PodUid, cause: &str, out: &mut Outbox) {
        let Some(pod) = self.pods.get_mut(uid) else { return };
        pod.explanation = Some(Explanation::waiting(format!("its last task did not start: {cause}")));
        out.timers.set(Timer::Requeue(uid.clone()), now + pod.backoff.next_delay());
    }

    pub(super) fn set_explanation(&mut self, uid: &PodUid, explanation: Explanation, out: &mut Outbox) {
        if let Some(pod) = self.pods.get_mut(uid).filter(|pod| pod.explanation.as_ref() != Some(&explanation)) {
            pod.explanation = Some(explanation.clone());
            out.notify(Notice::Pending(uid.clone(), pod.bundle.pod().full_name(), explanation));
        }
    }
}

/// Why a pod cannot be sent to any agent.
#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidPod {
    #[error(transparent)]
    Request(#[from] InvalidRequest),
    #[error("it has the label {GROUP_LABEL}, so it needs the annotation {} with a number of pods", MIN_SIZE_KEYS[0])]
    NoGangSize,
    #[error("{0}")]
    Unsupported(Problem),
    #[error("{0}{hint}", hint = secret_hint(.0))]
    Encoding(#[from] mesolet_contract::Error),
}

fn secret_hint(error: &mesolet_contract::Error) -> &'static str {
    let is_secret = matches!(error, mesolet_contract::Error::SecretRefused { .. });
    if is_secret { "; allow it with --allow-plaintext-secrets" } else { "" }
}

/// What a launch needs, computed once for each version of a pod.
pub(super) struct PreparedPod {
    pub(super) request: ResourceRequest,
    pub(super) gang: Option<GangMembership>,
    /// The task's `data`.
    pub(super) envelope: Vec<u8>,
}

pub(super) struct GangMembership {
    pub(super) group: NamespacedName,
    pub(super) min_size: usize,
}

impl PreparedPod {
    /// `started` says that an executor has accepted the pod already.
    pub(super) fn new(
        bundle: &PodBundle,
        from_api: bool,
        started: bool,
        policy: &Policy,
        launch_config: &LaunchConfig,
    ) -> Result<Self, InvalidPod> {
        let pod = bundle.pod();
        let (request, gang) = (ResourceRequest::new(pod, policy)?, GangMembership::of(pod)?);
        if from_api && started {
            return Ok(Self { request, gang, envelope: Vec::new() });
        }
        // An unsupported pod stays pending. If the kubelet failed it, its controller would replace it endlessly.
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
        let name = labels.and_then(|labels| labels.get(GROUP_LABEL));
        let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
        let lookup = |key: &str| [annotations, labels].into_iter().flatten().find_map(|all| all.get(key));
        let min_size = MIN_SIZE_KEYS.into_iter().find_map(lookup).and_then(|size| size.parse::<usize>().ok());
        let min_size = min_size.filter(|size| *size > 0).ok_or(InvalidPod::NoGangSize)?;
        Ok(Some(Self { group: NamespacedName { name: name.clone(), ..pod.full_name() }, min_size }))
    }
}
