//! Removes a pod's containers, cgroup and files, knowing only its UID.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mesolet_daemon::{Backoff, crash};
use mesolet_pod::PodUid;
use mesolet_runtime::{Listing, Runtime};

use crate::crashes::CrashResponse;
use crate::labels::{self, ContainerLabels};
use crate::pod_cgroups::PodCgroups;
use crate::throttle::Throttle;
use crate::{Crashes, Error, Node, logs, pod_dirs, spec, trash, volumes};

/// Removes pods that have no worker.
pub(crate) struct PodRemover {
    pub(crate) node: Arc<Node>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) cgroups: Arc<dyn PodCgroups>,
    pub(crate) crashes: Arc<Crashes>,
    pub(crate) sandbox_stops: Arc<Throttle>,
}

impl PodRemover {
    /// Retries until the pod is removed. Without the spec no hooks run, but each container's labels give its grace
    /// period.
    pub(crate) async fn remove(&self, uid: &PodUid, max_grace: Duration) {
        let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
        while let Err(error) = self.try_remove(uid, max_grace).await {
            tracing::warn!("could not remove what is left of pod {uid}, and will try again: {error}");
            tokio::time::sleep(backoff.next_jittered()).await;
        }
    }

    async fn try_remove(&self, uid: &PodUid, max_grace: Duration) -> Result<(), Error> {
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
        self.sandbox_stops.run(remove_listed(runtime, &listing)).await?;
        self.cgroups.remove(uid).await?;
        if response == CrashResponse::LeaveFiles {
            tracing::warn!("{} is left as it is, since removing it has crashed mesolet", node.pod_dir(uid).display());
            return Ok(());
        }
        Ok(remove_files(node, uid).await?)
    }
}

pub(crate) async fn remove_listed(runtime: &dyn Runtime, listing: &Listing) -> mesolet_runtime::Result<()> {
    let containers = join_all(listing.containers.iter().map(|container| runtime.remove_container(&container.id))).await;
    let sandboxes = join_all(listing.sandboxes.iter().map(|sandbox| runtime.remove_sandbox(&sandbox.id))).await;
    containers.into_iter().chain(sandboxes).collect()
}

/// A failure is only logged, since a CNI plugin that could not add a pod often cannot delete it either.
pub(crate) async fn release_network(node: &Node, uid: &PodUid) {
    if let Err(error) = mesolet_runtime::release_network(&node.pod_dir(uid).join(spec::RUNTIME_DIR)).await {
        tracing::warn!("could not release the address of pod {uid}: {error}");
    }
}

/// Removes the volumes, logs and directory of a pod that is known to be this node's.
pub(crate) async fn remove_files(node: &Node, uid: &PodUid) -> io::Result<()> {
    release_network(node, uid).await;
    volumes::tear_down(node, uid).await?;
    let (node, uid) = (node.clone(), uid.clone());
    let remove = move || {
        let has_dir = pod_dirs::adopt(&node, &uid);
        logs::remove_pod(&node, &uid, has_dir)?;
        if has_dir { trash::discard(&node, &node.pod_dir(&uid)) } else { Ok(()) }
    };
    crash::spawn_blocking(remove).await?
}
