//! The actions that stop a pod's containers, and remove what the pod leaves behind.

use std::time::Duration;

use mesolet_runtime::{ContainerId, SandboxId};

use super::context::ActionContext;
use crate::plan::{Input, RuntimeId};
use crate::{cleanup, labels, volumes};

impl ActionContext {
    pub(super) async fn stop(&self, id: ContainerId, grace: Duration) -> Input {
        if let Err(error) = self.deps.runtime.stop_container(&id, grace).await {
            self.events.warning("FailedKillPod", format!("error killing pod: {error}"));
        }
        Input::Stopped(id.clone(), self.inspect(RuntimeId::Container(id)).await.ok())
    }

    pub(super) async fn discard(&self, id: ContainerId) -> Input {
        let result = self.deps.runtime.remove_container(&id).await;
        Input::Discarded(id, self.log_failure("remove a container", result).is_some())
    }

    pub(super) async fn stop_sandbox(&self, id: SandboxId) -> Input {
        let result = self.deps.sandbox_stops.run(self.deps.runtime.stop_sandbox(&id)).await;
        Input::SandboxStopped(id, self.log_failure("stop its sandbox", result).is_some())
    }

    pub(super) async fn remove_sandbox(&self, id: SandboxId) -> Input {
        let result = self.deps.runtime.remove_sandbox(&id).await;
        Input::SandboxRemoved(id, self.log_failure("remove an old sandbox", result).is_some())
    }

    pub(super) async fn release(&self) -> Input {
        let (node, uid) = (&self.deps.node, self.bundle.uid());
        cleanup::release_network(node, uid).await;
        Input::Released(
            self.log_failure("remove its cgroup", self.deps.cgroups.remove(uid).await).is_some()
                && self.log_failure("release its volumes", volumes::tear_down(node, uid).await).is_some(),
        )
    }

    pub(super) async fn clean_up(&self) -> Input {
        let (node, runtime, uid) = (&self.deps.node, self.deps.runtime.as_ref(), self.bundle.uid());
        let selector = labels::pod_selector(node, uid);
        let remove_containers = async { cleanup::remove_listed(runtime, &runtime.list(&selector).await?).await };
        Input::CleanedUp(
            self.log_failure("remove its containers", remove_containers.await).is_some()
                && self.log_failure("remove its files", cleanup::remove_files(node, uid).await).is_some(),
        )
    }
}
