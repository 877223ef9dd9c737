//! What a worker needs in order to perform an action.

use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_config::KubeletConfig;
use mesolet_network::{PodGate, PoliciesSynced};
use mesolet_pod::{PodBundle, PodExt};
use mesolet_podsource::Source;
use mesolet_runtime::{ContainerId, Runtime};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::router::EventRouter;
use crate::cgroups::PodCgroups;
use crate::cluster::{ApiObjects, Cluster};
use crate::events::{EventLog, EventRecorder};
use crate::images::Images;
use crate::objects::Objects;
use crate::probes::ProbeTarget;
use crate::report::ReportStore;
use crate::throttle::Throttle;
use crate::volumes::MountedVolumes;
use crate::{Crashes, LocalNode, MachineInfo, NodePolicy, logs};

/// What all workers share.
pub(crate) struct Dependencies {
    pub(crate) node: Arc<LocalNode>,
    pub(crate) policy: NodePolicy,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) clock: Box<dyn Fn() -> Timestamp + Send + Sync>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) cgroups: Arc<dyn PodCgroups>,
    pub(crate) images: Arc<Images>,
    pub(crate) cluster: Option<Arc<Cluster>>,
    /// `None` if the node has no firewall for its pods.
    pub(crate) gate: Option<PodGate>,
    pub(crate) reports: Arc<ReportStore>,
    pub(crate) events: Arc<EventLog>,
    pub(crate) router: Arc<EventRouter>,
    pub(crate) sandbox_starts: Throttle,
    pub(crate) sandbox_stops: Throttle,
    pub(crate) crashes: Arc<Crashes>,
}

/// Actions run concurrently, so each gets a clone of this: the pod as it was when the action began.
#[derive(Clone)]
pub(crate) struct ActionContext {
    pub(super) deps: Arc<Dependencies>,
    pub(super) source: Source,
    pub(super) bundle: PodBundle,
    /// Set during a resize, while the pod's cgroup must allow for the old size too.
    pub(super) pod_for_cgroup: Option<Arc<Pod>>,
    pub(super) objects: Arc<dyn Objects>,
    pub(super) ephemeral_containers: Arc<[Container]>,
    pub(super) events: EventRecorder,
    /// The pod's `startTime`.
    pub(super) started: Timestamp,
    pub(super) ips: Vec<IpAddr>,
    /// A container has been created in the current sandbox.
    pub(super) sandbox_has_containers: bool,
    pub(super) policies_synced: PoliciesSynced,
    pub(super) prepared: Arc<Mutex<Prepared>>,
    /// Why the last checkpoint could not be saved. No container starts while this is set.
    pub(super) checkpoint_error: Option<Arc<std::io::Error>>,
    /// Cancelled when the pod begins to stop.
    pub(super) stopping: CancellationToken,
}

/// The result of `Action::Prepare`, which later actions use.
#[derive(Default)]
pub(super) struct Prepared {
    pub(super) cgroup_parent: String,
    pub(super) volumes: MountedVolumes,
}

impl ActionContext {
    pub(crate) fn new(deps: Arc<Dependencies>, source: Source, bundle: PodBundle) -> Self {
        let objects: Arc<dyn Objects> = match deps.cluster.clone().filter(|_| source == Source::ApiServer) {
            Some(cluster) => Arc::new(ApiObjects::new(cluster, bundle.pod().clone())),
            None => bundle.referenced_objects().clone(),
        };
        Self {
            events: deps.events.recorder(bundle.uid(), bundle.pod().full_name()),
            started: (deps.clock)(),
            deps,
            source,
            objects,
            ephemeral_containers: ephemeral_containers(bundle.pod()),
            bundle,
            pod_for_cgroup: None,
            ips: Vec::new(),
            sandbox_has_containers: false,
            policies_synced: <_>::default(),
            prepared: Arc::default(),
            checkpoint_error: None,
            stopping: CancellationToken::new(),
        }
    }

    /// Takes a new version of the pod. Returns whether the ConfigMaps and Secrets that came with it have changed.
    pub(super) fn update(&mut self, bundle: PodBundle) -> bool {
        let objects_changed = bundle.referenced_objects() != self.bundle.referenced_objects();
        if objects_changed {
            self.objects = bundle.referenced_objects().clone();
        }
        self.ephemeral_containers = ephemeral_containers(bundle.pod());
        self.bundle = bundle;
        objects_changed
    }

    pub(super) fn now(&self) -> Timestamp {
        (self.deps.clock)()
    }

    pub(super) fn pod(&self) -> &Pod {
        self.bundle.pod()
    }

    pub(super) fn pod_for_cgroup(&self) -> &Pod {
        self.pod_for_cgroup.as_deref().unwrap_or(self.pod())
    }

    pub(super) fn container(&self, name: &str) -> Option<&Container> {
        self.pod().all_containers().chain(self.ephemeral_containers.iter()).find(|container| container.name == name)
    }

    pub(super) fn events_of(&self, container: &str) -> EventRecorder {
        self.events.container(self.pod(), container)
    }

    pub(super) fn log_path(&self, container: &str, attempt: u32) -> PathBuf {
        logs::path(&self.deps.node, &self.pod().full_name(), self.bundle.uid(), container, attempt)
    }

    pub(super) fn probe_target<'a>(&'a self, container: &str, id: &'a ContainerId) -> Option<ProbeTarget<'a>> {
        let (runtime, ip, events) = (self.deps.runtime.as_ref(), self.ips.first().copied(), self.events_of(container));
        Some(ProbeTarget {
            runtime,
            id,
            container: self.container(container)?,
            ip,
            gate: self.gate(),
            events,
            stopping: &self.stopping,
        })
    }

    /// Logs the failure of a step that will be retried. Returns `None` if it failed.
    pub(super) fn log_failure<T>(&self, step: &str, result: Result<T, impl Display>) -> Option<T> {
        let pod = self.pod().full_name();
        result.inspect_err(|error| tracing::warn!(%pod, "could not {step}, and will try again: {error}")).ok()
    }
}

fn ephemeral_containers(pod: &Pod) -> Arc<[Container]> {
    mesolet_pod::ephemeral_containers(pod).into_iter().map(|(container, _)| container).collect()
}
