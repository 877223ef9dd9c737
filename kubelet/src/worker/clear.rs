//! Ending a pod's containers, and removing what it leaves.

use std::fmt::Display;
use std::time::Duration;

use mesolet_runtime::{ContainerId, SandboxId};

use super::Errand;
use crate::plan::{Input, Live};
use crate::{labels, leftovers, volumes};

impl Errand {
    fn worked(&self, doing: &str, result: Result<(), impl Display>) -> bool {
        result.inspect_err(|error| self.complain(doing, error)).is_ok()
    }

    pub(super) async fn stop(&self, id: ContainerId, grace: Duration) -> Input {
        if let Err(error) = self.host().runtime.stop_container(&id, grace).await {
            self.events.warning("FailedKillPod", format!("error killing pod: {error}"));
        }
        Input::Stopped(id.clone(), self.look_at(Live::Container(id)).await.ok())
    }

    pub(super) async fn discard(&self, id: ContainerId) -> Input {
        let worked = self.worked("remove a container", self.host().runtime.remove_container(&id).await);
        Input::Discarded(id, worked)
    }

    pub(super) async fn stop_sandbox(&self, id: SandboxId) -> Input {
        let stopped = self.tools.sandbox_stops.take(self.host().runtime.stop_sandbox(&id)).await;
        let worked = self.worked("stop its sandbox", stopped);
        Input::SandboxStopped(id, worked)
    }

    pub(super) async fn remove_sandbox(&self, id: SandboxId) -> Input {
        let worked = self.worked("remove an old sandbox", self.host().runtime.remove_sandbox(&id).await);
        Input::SandboxRemoved(id, worked)
    }

    pub(super) async fn release(&self) -> Input {
        let uid = self.bundle.uid();
        leftovers::release_network(&self.host().node, uid).await;
        Input::Released(
            self.worked("remove its cgroup", self.tools.tree.remove_pod(uid).await)
                && self.worked("release its volumes", volumes::tear_down(&self.host().node, uid).await),
        )
    }

    pub(super) async fn clear(&self) -> Input {
        let (host, uid) = (self.host(), self.bundle.uid());
        let selector = labels::pod_selector(&host.node, uid);
        Input::CleanedUp(
            self.worked("remove its containers", leftovers::remove_matching(host.runtime.as_ref(), &selector).await)
                && self.worked("remove its files", leftovers::remove_files(&host.node, uid).await),
        )
    }
}
