//! Accessors that apply Kubernetes's defaults, since its types make nearly every field optional.

use std::sync::LazyLock;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, EphemeralContainer, Pod, PodSpec};

use crate::{NamespacedName, RestartPolicy};

pub trait PodExt {
    fn full_name(&self) -> NamespacedName;
    /// An empty spec if the pod has none.
    fn pod_spec(&self) -> &PodSpec;

    /// Includes sidecars.
    fn init_containers(&self) -> &[Container] {
        self.pod_spec().init_containers.as_deref().unwrap_or_default()
    }

    fn containers(&self) -> &[Container] {
        &self.pod_spec().containers
    }

    /// Init containers, then regular ones.
    fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers().iter().chain(self.containers())
    }

    fn restart_policy(&self) -> RestartPolicy {
        RestartPolicy::parse(self.pod_spec().restart_policy.as_deref()).unwrap_or(RestartPolicy::Always)
    }

    /// The policy of the regular container that restarts most, which decides whether and how the pod can end.
    fn effective_restart_policy(&self) -> RestartPolicy {
        let policy = self.restart_policy();
        self.containers().iter().map(|container| policy.for_container(container)).min().unwrap_or(policy)
    }

    fn grace_period(&self) -> Duration {
        // Kubernetes reads a negative period as one second.
        let seconds = self.pod_spec().termination_grace_period_seconds.unwrap_or(30);
        Duration::from_secs(u64::try_from(seconds).unwrap_or(1))
    }

    fn uses_host_network(&self) -> bool {
        self.pod_spec().host_network == Some(true)
    }
}

impl PodExt for Pod {
    fn full_name(&self) -> NamespacedName {
        NamespacedName {
            namespace: self.metadata.namespace.clone().unwrap_or_else(|| "default".to_owned()),
            name: self.metadata.name.clone().unwrap_or_default(),
        }
    }

    fn pod_spec(&self) -> &PodSpec {
        static EMPTY: LazyLock<PodSpec> = LazyLock::new(PodSpec::default);
        self.spec.as_ref().unwrap_or(&EMPTY)
    }
}

/// Whether an init container keeps running beside the regular ones.
pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}

/// A pod's ephemeral containers as ordinary ones, each with its `targetContainerName`.
pub fn ephemeral_containers(pod: &Pod) -> Vec<(Container, Option<String>)> {
    let ordinary = |ephemeral: &EphemeralContainer| {
        let container = serde_json::from_value(serde_json::to_value(ephemeral).ok()?).ok()?;
        Some((container, ephemeral.target_container_name.clone()))
    };
    pod.pod_spec().ephemeral_containers.iter().flatten().filter_map(ordinary).collect()
}

/// Carries the handler of a manifest's RuntimeClass to the node, which has no API server to ask.
pub(crate) const HANDLER_ANNOTATION: &str = "k8s.mesosphere.io/runtime-handler";

/// The handler of the RuntimeClass of a pod that was read from a manifest.
pub fn runtime_handler(pod: &Pod) -> Option<&str> {
    pod.metadata.annotations.as_ref()?.get(HANDLER_ANNOTATION).map(String::as_str).filter(|it| !it.is_empty())
}
