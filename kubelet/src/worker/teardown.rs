//! The actions that stop a pod's containers, and remove what the pod leaves behind.

use std::time::Duration;

use futures::future::join_all;
use mesolet_daemon::Backoff;
use mesolet_pod::PodUid;
use mesolet_runtime::{ContainerId, SandboxId};

use super::context::{ActionContext, Dependencies};
use crate::crashes::CrashResponse;
use crate::labels::{self, ContainerLabels};
use crate::plan::{Input, RuntimeId};
use crate::{Error, cleanup, user_namespaces, volumes};

impl ActionContext {
    pub(super) async fn stop(&self, id: ContainerId, grace: Duration) -> Input {
        if let Err(error) = self.deps.runtime.stop_container(&id, grace).await {
            self.events.warning("FailedKillPod", format!("error killing pod: {error}"));
        }
        Input::Stopped { id: id.clone(), observed: self.inspect(RuntimeId::Container(id)).await.ok() }
    }

    pub(super) async fn discard(&self, id: ContainerId) -> Input {
        let result = self.deps.runtime.remove_container(&id).await;
        Input::Discarded { id, succeeded: self.log_failure("remove a container", result).is_some() }
    }

    pub(super) async fn stop_sandbox(&self, id: SandboxId) -> Input {
        let result = self.deps.sandbox_stops.run(self.deps.runtime.stop_sandbox(&id)).await;
        Input::SandboxStopped { id, succeeded: self.log_failure("stop its sandbox", result).is_some() }
    }

    pub(super) async fn remove_sandbox(&self, id: SandboxId) -> Input {
        let result = self.deps.runtime.remove_sandbox(&id).await;
        Input::SandboxRemoved { id, succeeded: self.log_failure("remove an old sandbox", result).is_some() }
    }

    pub(super) async fn release(&self) -> Input {
        let (node, uid) = (&self.deps.node, self.bundle.uid());
        cleanup::release_network(node, uid).await;
        let unmount = self.deps.events.metrics.time_unmount(uid, volumes::tear_down(node, uid));
        let succeeded = self.log_failure("remove its cgroup", self.deps.cgroups.remove(uid).await).is_some()
            && self.log_failure("release its volumes", unmount.await).is_some()
            && self.log_failure("release its user IDs", user_namespaces::release(node, uid)).is_some();
        Input::Released { succeeded }
    }

    pub(super) async fn clean_up(&self) -> Input {
        let (node, runtime, uid) = (&self.deps.node, self.deps.runtime.as_ref(), self.bundle.uid());
        let selector = labels::pod_selector(node, uid);
        let remove_containers = async { cleanup::remove_listed(runtime, &runtime.list(&selector).await?).await };
        let succeeded = self.log_failure("remove its containers", remove_containers.await).is_some()
            && self.log_failure("remove its files", cleanup::remove_files(node, uid).await).is_some();
        Input::CleanedUp { succeeded }
    }
}

impl Dependencies {
    /// Removes a pod that has no worker, and retries until it is gone. Without the spec no hooks run, but each
    /// container's labels give its grace period.
    pub(crate) async fn remove_pod(&self, uid: &PodUid, max_grace: Duration) {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
        while let Err(error) = self.try_remove_pod(uid, max_grace).await {
            tracing::warn!("could not remove what is left of pod {uid}, and will try again: {error}");
            tokio::time::sleep(backoff.next_jittered()).await;
        }
    }

    async fn try_remove_pod(&self, uid: &PodUid, max_grace: Duration) -> Result<(), Error> {
        let response = self.crashes.response(uid);
        if response == CrashResponse::KillOnly {
            return Ok(self.cgroups.remove(uid).await?);
        }
        let (node, runtime) = (&self.node, self.runtime.as_ref());
        let listing = runtime.list(&labels::pod_selector(node, uid)).await?;
        let stops = listing.containers.iter().filter(|container| container.running).map(|container| {
            let grace = ContainerLabels::parse(&container.labels).map(|labels| labels.grace).unwrap_or_default();
            runtime.stop_container(&container.id, grace.min(max_grace))
        });
        join_all(stops).await.into_iter().collect::<Result<(), _>>()?;
        self.sandbox_stops.run(cleanup::remove_listed(runtime, &listing)).await?;
        self.cgroups.remove(uid).await?;
        if response == CrashResponse::LeaveFiles {
            tracing::warn!("{} is left as it is, since removing it has crashed mesolet", node.pod_dir(uid).display());
            return Ok(());
        }
        Ok(cleanup::remove_files(node, uid).await?)
    }
}
