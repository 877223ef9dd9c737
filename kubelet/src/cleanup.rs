//! Finds the pods that are present on the node, and removes their containers and files, knowing only their UIDs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mesolet_daemon::crash;
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_podsource::Source;
use mesolet_runtime::{Labels, Listing, Runtime};

use crate::cgroups::{self, PodCgroups};
use crate::crashes::CrashResponse;
use crate::labels::{self, ContainerLabels};
use crate::plan::RuntimeId;
use crate::{Crashes, Error, LocalNode, logs, pod_dirs, spec, trash, volumes};

/// A runtime completes a call whose caller has died, so a container can appear this long after the others were removed.
const IN_FLIGHT_CALL_WAIT: Duration = Duration::from_millis(700);
const CONCURRENT_REMOVALS: usize = 16;

/// A pod that has containers, files or a cgroup on the node.
#[derive(Clone, Debug, Default)]
pub(crate) struct FoundPod {
    /// `None` if only files or a cgroup are left.
    pub(crate) name: Option<NamespacedName>,
    pub(crate) source: Option<Source>,
    pub(crate) running: BTreeSet<RuntimeId>,
}

pub(crate) type FoundPods = BTreeMap<PodUid, FoundPod>;

/// The pods that have containers, files or a cgroup on the node. Also resumes emptying the trash.
pub(crate) async fn find_pods(
    node: &LocalNode,
    runtime: &dyn Runtime,
    tree: &dyn PodCgroups,
) -> Result<FoundPods, Error> {
    let listing = runtime.list(&labels::node_selector(node)).await?;
    trash::empty_in_background(node);
    let on_disk = pod_dirs::list_own(node)?.into_iter().chain(tree.list());
    let mut found: FoundPods = on_disk.map(|uid| (uid, FoundPod::default())).collect();
    let sandboxes = listing.sandboxes.into_iter().map(|it| (it.labels, it.running, RuntimeId::Sandbox(it.id)));
    let containers = listing.containers.into_iter().map(|it| (it.labels, it.running, RuntimeId::Container(it.id)));
    for (labels, running, id) in sandboxes.chain(containers) {
        let Some(labels) = ContainerLabels::parse(&labels) else { continue };
        let pod = found.entry(labels.uid).or_default();
        (pod.name, pod.source) = (Some(labels.pod), labels.source);
        if running {
            pod.running.insert(id);
        }
    }
    Ok(found)
}

/// Removes the containers of other incarnations. The caller holds the node's lock, so those incarnations are dead.
pub(crate) async fn remove_other_incarnations(node: &LocalNode, runtime: &dyn Runtime) -> Result<(), Error> {
    let mut listing = list_and_mark_dirs(node, runtime).await?;
    pod_dirs::warn_of_others(node)?;
    let is_other =
        |labels: &Labels| ContainerLabels::parse(labels).is_some_and(|it| it.incarnation != node.incarnation);
    listing.sandboxes.retain(|sandbox| is_other(&sandbox.labels));
    listing.containers.retain(|container| is_other(&container.labels));
    Ok(remove_listed(runtime, &listing).await?)
}

/// A container's labels may be the only proof that a directory is this node's, so the directory is marked before the
/// container is removed.
async fn list_and_mark_dirs(node: &LocalNode, runtime: &dyn Runtime) -> mesolet_runtime::Result<Listing> {
    let listing = runtime.list(&labels::node_selector(node)).await?;
    let labels = listing.sandboxes.iter().map(|it| &it.labels).chain(listing.containers.iter().map(|it| &it.labels));
    for labels in labels.filter_map(ContainerLabels::parse) {
        pod_dirs::mark_as_own(node, &labels.uid);
    }
    Ok(listing)
}

/// Removes every pod of a node on which no kubelet is running. It kills their processes first, then connects to the
/// runtime and removes their containers, mounts, cgroups, files and logs.
///
/// It does all that it can even if the runtime is down, and may be called again.
pub async fn sweep(
    node: &LocalNode,
    connect: impl Future<Output = mesolet_runtime::Result<Arc<dyn Runtime>>>,
) -> Result<(), Error> {
    let mut results = vec![cgroups::kill_all(node).await];
    let crashes = Crashes::open(node.root_dir());
    let containers = async { remove_all_containers(node, connect.await?.as_ref()).await }.await;
    results.push(cgroups::destroy(node).await);
    // The files stay if any container may remain: releasing a sandbox's address needs a file in the pod's directory.
    let can_remove_files = containers.is_ok();
    let mut pods = pod_dirs::list_own(node)?;
    pods.retain(|uid| crashes.response(uid) < CrashResponse::LeaveFiles);
    // Nothing restarts this process if it crashes, so pods that have caused a crash come last, one at a time.
    let (crashed_before, others): (Vec<_>, Vec<_>) = pods.into_iter().partition(|uid| crashes.count(uid) > 0);
    for pods in others.chunks(CONCURRENT_REMOVALS).chain(crashed_before.chunks(1)) {
        let removals = pods.iter().map(|uid| {
            crash::scope(uid.as_str(), async move {
                if can_remove_files { remove_files(node, uid).await } else { volumes::tear_down(node, uid).await }
            })
        });
        results.extend(join_all(removals).await);
    }
    containers?;
    Ok(results.into_iter().collect::<Result<(), _>>()?)
}

async fn remove_all_containers(node: &LocalNode, runtime: &dyn Runtime) -> mesolet_runtime::Result<()> {
    let remove_all = || async { remove_listed(runtime, &list_and_mark_dirs(node, runtime).await?).await };
    let first = remove_all().await;
    if pod_dirs::list_own(node).is_ok_and(|pods| pods.is_empty()) {
        return first;
    }
    tokio::time::sleep(IN_FLIGHT_CALL_WAIT).await;
    remove_all().await
}

pub(crate) async fn remove_listed(runtime: &dyn Runtime, listing: &Listing) -> mesolet_runtime::Result<()> {
    let containers = join_all(listing.containers.iter().map(|container| runtime.remove_container(&container.id))).await;
    let sandboxes = join_all(listing.sandboxes.iter().map(|sandbox| runtime.remove_sandbox(&sandbox.id))).await;
    containers.into_iter().chain(sandboxes).collect()
}

/// A failure is only logged, since a CNI plugin that could not add a pod often cannot delete it either.
pub(crate) async fn release_network(node: &LocalNode, uid: &PodUid) {
    if let Err(error) = mesolet_runtime::release_network(&node.pod_dir(uid).join(spec::RUNTIME_DIR)).await {
        tracing::warn!("could not release the address of pod {uid}: {error}");
    }
}

/// Removes the volumes, logs and directory of a pod that is known to be this node's.
pub(crate) async fn remove_files(node: &LocalNode, uid: &PodUid) -> io::Result<()> {
    release_network(node, uid).await;
    volumes::tear_down(node, uid).await?;
    let (node, uid) = (node.clone(), uid.clone());
    let remove = move || {
        let has_dir = pod_dirs::mark_as_own(&node, &uid);
        logs::remove_pod(&node, &uid, has_dir)?;
        if has_dir { trash::discard(&node, &node.pod_dir(&uid)) } else { Ok(()) }
    };
    crash::spawn_blocking(remove).await?
}
