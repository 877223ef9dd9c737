//! Finding and removing what this node made for pods that no one wants any more.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use mesolet_daemon::{Backoff, crash};
use mesolet_pod::{PodName, PodUid};
use mesolet_podsource::Source;
use mesolet_runtime::{Labels, Listing, Runtime};

use crate::crashes::Handling;
use crate::labels::{self, Mark};
use crate::plan::Live;
use crate::worker::Tools;
use crate::{Crashes, Error, Node, cgroups, logs, pod_dirs, trash, volumes};

/// A runtime goes on with a call whose caller has died, so a container can appear after the others were removed.
const LAST_CALLS: Duration = Duration::from_millis(700);
const PODS_SWEPT_AT_ONCE: usize = 16;

/// What the node holds of one pod.
#[derive(Clone, Debug, Default)]
pub(crate) struct Remains {
    /// Unknown if only files or a cgroup are left.
    pub(crate) name: Option<PodName>,
    pub(crate) source: Option<Source>,
    pub(crate) live: BTreeSet<Live>,
}

pub(crate) async fn survey(tools: &Tools) -> Result<BTreeMap<PodUid, Remains>, Error> {
    let node = &tools.host.node;
    let listing = tools.host.runtime.list(&labels::node_selector(node)).await?;
    trash::empty_in_background(node);
    let on_disk = pod_dirs::own(node)?.into_iter().chain(tools.tree.pods()?);
    let mut found: BTreeMap<_, _> = on_disk.map(|uid| (uid, Remains::default())).collect();
    let sandboxes = listing.sandboxes.into_iter().map(|it| (it.labels, it.running, Live::Sandbox(it.id)));
    let containers = listing.containers.into_iter().map(|it| (it.labels, it.running, Live::Container(it.id)));
    for (labels, running, live) in sandboxes.chain(containers) {
        let Some(mark) = Mark::read(&labels) else { continue };
        let remains = found.entry(mark.uid).or_default();
        (remains.name, remains.source) = (Some(mark.pod), mark.source);
        remains.live.extend(running.then_some(live));
    }
    Ok(found)
}

/// The node's directory is locked, so the incarnation that made these is dead, and its tasks with it.
pub(crate) async fn remove_other_incarnations(node: &Node, runtime: &dyn Runtime) -> Result<(), Error> {
    let mut listing = runtime.list(&labels::node_selector(node)).await?;
    adopt_dirs(node, &listing);
    pod_dirs::warn_of_others(node)?;
    let is_foreign = |labels: &Labels| Mark::read(labels).is_some_and(|mark| mark.incarnation != node.incarnation);
    listing.sandboxes.retain(|sandbox| is_foreign(&sandbox.labels));
    listing.containers.retain(|container| is_foreign(&container.labels));
    Ok(remove_listed(runtime, &listing).await?)
}

pub(crate) async fn remove_pod_with_retries(tools: &Tools, uid: &PodUid, longest_grace: Duration) {
    let mut backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
    while let Err(error) = remove_pod(tools, uid, longest_grace).await {
        tracing::warn!("could not remove what is left of pod {uid}, and will try again: {error}");
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

/// With no spec at hand there are no hooks to run, but each container has the grace period in its labels.
async fn remove_pod(tools: &Tools, uid: &PodUid, longest_grace: Duration) -> Result<(), Error> {
    let handling = tools.host.crashes.handling(uid);
    if handling == Handling::KillOnly {
        return Ok(tools.tree.remove_pod(uid).await?);
    }
    let (node, runtime) = (&tools.host.node, tools.host.runtime.as_ref());
    let listing = runtime.list(&labels::pod_selector(node, uid)).await?;
    let stops = listing.containers.iter().filter(|container| container.running).map(|container| {
        let grace = Mark::read(&container.labels).map(|mark| mark.grace).unwrap_or_default();
        runtime.stop_container(&container.id, grace.min(longest_grace))
    });
    join_all(stops).await.into_iter().collect::<Result<(), _>>()?;
    tools.sandbox_stops.take(remove_listed(runtime, &listing)).await?;
    tools.tree.remove_pod(uid).await?;
    if handling == Handling::LeaveFiles {
        tracing::warn!("{} is left as it is, since removing it has crashed mesolet", node.pod_dir(uid).display());
        return Ok(());
    }
    Ok(remove_files(node, uid).await?)
}

pub(crate) async fn remove_matching(runtime: &dyn Runtime, selector: &Labels) -> mesolet_runtime::Result<()> {
    remove_listed(runtime, &runtime.list(selector).await?).await
}

async fn remove_listed(runtime: &dyn Runtime, listing: &Listing) -> mesolet_runtime::Result<()> {
    let containers = join_all(listing.containers.iter().map(|container| runtime.remove_container(&container.id))).await;
    let sandboxes = join_all(listing.sandboxes.iter().map(|sandbox| runtime.remove_sandbox(&sandbox.id))).await;
    containers.into_iter().chain(sandboxes).collect()
}

/// A failure is passed over, since a plugin that could not add a pod often cannot delete it either.
pub(crate) async fn release_network(node: &Node, uid: &PodUid) {
    if let Err(error) = mesolet_runtime::release_network(&node.pod_dir(uid).join(crate::spec::RUNTIME_DIR)).await {
        tracing::warn!("could not release the address of pod {uid}: {error}");
    }
}

/// For a pod that is known to be this node's.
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

/// A container's labels may be the only proof that a directory is this node's, so it is marked before they go.
fn adopt_dirs(node: &Node, listing: &Listing) {
    let labels = listing.sandboxes.iter().map(|it| &it.labels).chain(listing.containers.iter().map(|it| &it.labels));
    labels.filter_map(Mark::read).for_each(|mark| _ = pod_dirs::adopt(node, &mark.uid));
}

/// With no kubelet running: kills the node's pods at once, then connects to the runtime and removes their containers,
/// mounts, cgroups, files and logs. It does all that it can even if the runtime is away, and may be called again.
pub async fn sweep(
    node: &Node,
    connect: impl Future<Output = mesolet_runtime::Result<Arc<dyn Runtime>>>,
) -> Result<(), Error> {
    let mut results = vec![cgroups::kill_all(node).await.map_err(Error::from)];
    let crashes = Crashes::open(node.root_dir());
    let remove_containers = async {
        let (runtime, selector) = (connect.await?, labels::node_selector(node));
        let remove_all = || async {
            let listing = runtime.list(&selector).await?;
            adopt_dirs(node, &listing);
            remove_listed(runtime.as_ref(), &listing).await
        };
        let first = remove_all().await;
        if pod_dirs::own(node).is_ok_and(|pods| pods.is_empty()) {
            return first;
        }
        tokio::time::sleep(LAST_CALLS).await;
        remove_all().await
    };
    let containers = remove_containers.await;
    results.push(cgroups::destroy(node).await.map_err(Error::from));
    // Releasing a sandbox's address takes a file in the pod's directory.
    let (whole, mut pods) = (containers.is_ok(), pod_dirs::own(node)?);
    pods.retain(|uid| crashes.handling(uid) < Handling::LeaveFiles);
    // Nothing restarts a warden that crashes, so the pods that may crash it come last.
    let (suspects, others): (Vec<_>, Vec<_>) = pods.into_iter().partition(|uid| crashes.count(uid) > 0);
    for pods in others.chunks(PODS_SWEPT_AT_ONCE).chain(suspects.chunks(1)) {
        let removals = pods.iter().map(|uid| {
            crash::scope(uid.as_str(), async move {
                if whole { remove_files(node, uid).await } else { volumes::tear_down(node, uid).await }
            })
        });
        results.extend(join_all(removals).await.into_iter().map(|files| files.map_err(Error::from)));
    }
    containers?;
    results.into_iter().collect()
}
