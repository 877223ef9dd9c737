//! Finding and removing what this node made for pods that no one wants any more.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures::future::join_all;
use mesolet_daemon::unless_absent;
use mesolet_pod::{PodName, PodUid};
use mesolet_podsource::Source;
use mesolet_runtime::{Labels, Listing, Runtime};

use crate::labels::{self, Mark};
use crate::plan::Live;
use crate::worker::Tools;
use crate::{Error, Node, cgroups, logs, volumes};

/// A runtime goes on with a call whose caller has died, so a container can appear after the others were removed.
const LAST_CALLS: Duration = Duration::from_millis(700);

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
    let on_disk = pods_on_disk(node)?.into_iter().chain(tools.tree.pods()?);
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
    let is_foreign = |labels: &Labels| Mark::read(labels).is_some_and(|mark| mark.incarnation != node.incarnation);
    listing.sandboxes.retain(|sandbox| is_foreign(&sandbox.labels));
    listing.containers.retain(|container| is_foreign(&container.labels));
    Ok(remove_listed(runtime, &listing).await?)
}

/// With no spec at hand there are no hooks to run, but each container has the grace period in its labels.
pub(crate) async fn remove_pod(tools: &Tools, uid: &PodUid, longest_grace: Duration) -> Result<(), Error> {
    let (node, runtime) = (&tools.host.node, tools.host.runtime.as_ref());
    let listing = runtime.list(&labels::pod_selector(node, uid)).await?;
    let stops = listing.containers.iter().filter(|container| container.running).map(|container| {
        let grace = Mark::read(&container.labels).map(|mark| mark.grace).unwrap_or_default();
        runtime.stop_container(&container.id, grace.min(longest_grace))
    });
    join_all(stops).await.into_iter().collect::<Result<(), _>>()?;
    tools.sandbox_stops.take(remove_listed(runtime, &listing)).await?;
    tools.tree.remove_pod(uid).await?;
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

pub(crate) async fn remove_files(node: &Node, uid: &PodUid) -> io::Result<()> {
    volumes::tear_down(node, uid).await?;
    logs::remove_pod(node, uid)?;
    unless_absent(tokio::fs::remove_dir_all(node.pod_dir(uid)).await).map(drop)
}

fn pods_on_disk(node: &Node) -> io::Result<Vec<PodUid>> {
    let Some(entries) = unless_absent(fs::read_dir(node.pods_dir()))? else { return Ok(Vec::new()) };
    let names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| PodUid::new(name.to_str()?).ok()).collect())
}

/// With no kubelet running: kills the node's pods at once, then connects to the runtime and removes their containers,
/// mounts, cgroups, files and logs. It does all that it can even if the runtime is away, and may be called again.
pub async fn sweep(
    node: &Node,
    connect: impl Future<Output = mesolet_runtime::Result<Arc<dyn Runtime>>>,
) -> Result<(), Error> {
    let mut results = vec![cgroups::kill_all(node).await.map_err(Error::from)];
    let pods = pods_on_disk(node)?;
    let remove_containers = async {
        let (runtime, selector) = (connect.await?, labels::node_selector(node));
        let first = remove_matching(runtime.as_ref(), &selector).await;
        if pods.is_empty() {
            return first;
        }
        tokio::time::sleep(LAST_CALLS).await;
        remove_matching(runtime.as_ref(), &selector).await
    };
    let containers = remove_containers.await;
    results.push(cgroups::destroy(node).await.map_err(Error::from));
    for uid in &pods {
        // Releasing a sandbox's address takes a file in the pod's directory.
        let files =
            if containers.is_ok() { remove_files(node, uid).await } else { volumes::tear_down(node, uid).await };
        results.push(files.map_err(Error::from));
    }
    containers?;
    results.into_iter().collect()
}
