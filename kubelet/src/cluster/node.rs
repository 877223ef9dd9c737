//! Writes the Node's status, and renews its Lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use mesolet_config::KubeletConfig;
use mesolet_kubeapi::events::{Event, InvolvedObject, Recorder};
use mesolet_kubeapi::{Watched, explain, lease, resource_version_number, status_code};
use mesolet_pod::Quantity;
use mesolet_pod::admission::allocatable_patch;
use mesolet_runtime::{Error, Image, NetworkProblem, Runtime};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::eviction::Evictor;
use crate::sync::WatchExt;
use crate::{MachineInfo, NodePolicy};

/// How often an unchanged status is written.
const REPORT_PERIOD: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long the runtime may be down before the Node is not ready. Services drop the pods of such a Node, so a restart
/// of the runtime must not count.
const RUNTIME_DOWN_THRESHOLD: Duration = Duration::from_secs(30);
/// Upstream's words, which tools and people search for.
const NETWORK_NOT_READY: &str =
    "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady message:";
const NETWORK_STATUS_TIMEOUT: Duration = RUNTIME_DOWN_THRESHOLD;
const MAX_IMAGES: usize = 50;
const MAX_NAMES_PER_IMAGE: usize = 5;

/// The Node as the watch last delivered it.
#[derive(Clone)]
enum WatchedNode {
    NotListed,
    Missing,
    Present(Arc<Node>),
}

impl WatchedNode {
    fn uid(&self) -> Option<String> {
        let Self::Present(node) = self else { return None };
        node.metadata.uid.clone()
    }
}

/// What the Node's status is computed from.
pub(crate) struct NodeStatusInputs {
    pub(crate) node: Arc<crate::LocalNode>,
    pub(crate) policy: NodePolicy,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) evictor: Arc<Evictor>,
}

pub(super) async fn sync(state: &NodeStatusInputs, cluster: &Cluster, recorder: &Recorder) {
    let about = || InvolvedObject::Node(state.node.name.clone());
    let record_event = |reason: &'static str, message| {
        recorder.record(Event { about: about(), warning: false, reason: reason.into(), message });
    };
    record_event("Starting", "Starting kubelet.".to_owned());
    let api = Api::<Node>::all(cluster.client.clone());
    let ((sender, watched), relisted) = (watch::channel(WatchedNode::NotListed), AtomicBool::new(false));
    let follow = async {
        let mut changes = mesolet_kubeapi::watch(api.clone(), &format!("metadata.name={}", state.node.name));
        while let Some(change) = changes.next().await {
            let is_update = matches!(change, Watched::Applied(_));
            let node = match change {
                Watched::Listed(mut all) => {
                    relisted.store(true, Ordering::Relaxed);
                    all.pop()
                }
                Watched::Applied(node) => Some(node),
                Watched::Deleted(_) => None,
                Watched::Failed(_) => continue,
            };
            let node = node.map(Arc::new);
            match node.clone() {
                Some(node) if is_update => cluster.node_cache.store_if_newer(node),
                node => cluster.node_cache.replace(node),
            }
            sender.send_replace(node.map_or(WatchedNode::Missing, WatchedNode::Present));
        }
    };
    let writer = StatusWriter {
        state,
        cluster,
        api: &api,
        relisted: &relisted,
        last_write: None,
        runtime_down_since: None,
        network_conflict: None,
    };
    let csi_node = keep_csi_node(state, cluster, watched.clone());
    let reads = cluster.node_cache.serve_reads(&api, &state.node.name);
    tokio::join!(
        follow,
        reads,
        renew_lease(state, cluster, watched.clone()),
        csi_node,
        writer.run(watched, record_event)
    );
}

async fn keep_csi_node(state: &NodeStatusInputs, cluster: &Cluster, mut watched: watch::Receiver<WatchedNode>) {
    while let Ok(Some(uid)) = watched.wait_for(|node| node.uid().is_some()).await.map(|node| node.uid()) {
        // Checking again restores one that was deleted, or lost in a restore of etcd.
        let check = async {
            super::csi_node::ensure(&cluster.client, &state.node.name, &uid).await;
            sleep(REPORT_PERIOD).await;
        };
        let node_replaced = async { watched.wait_for(|node| node.uid().as_ref() != Some(&uid)).await.is_ok() };
        tokio::select! {
            () = check => {}
            true = node_replaced => {}
        }
    }
}

async fn renew_lease(state: &NodeStatusInputs, cluster: &Cluster, mut watched: watch::Receiver<WatchedNode>) {
    let (mut failing, mut last_version) = (false, None);
    while let Ok(Some(uid)) = watched.wait_for(|node| node.uid().is_some()).await.map(|node| node.uid()) {
        // Lease renewals bypass the rate limit, so that a busy node does not appear dead.
        let client = cluster.parts.connection.client(mesolet_kubeapi::Rate::UNLIMITED);
        let renewed = timeout(lease::RENEWAL_PERIOD, lease::renew(&client, &state.node.name, &uid)).await;
        if let (Ok(Err(error)), false) = (&renewed, failing) {
            tracing::warn!("cannot renew the node's Lease, and will keep trying: {}", explain(error));
        }
        if let Ok(Ok(lease)) = &renewed
            && std::mem::replace(&mut last_version, resource_version_number(lease)) > last_version
        {
            tracing::warn!("the API server has gone back to an earlier state, so everything is listed again");
            cluster.parts.connection.report_restore();
        }
        failing = !matches!(renewed, Ok(Ok(_)));
        sleep(if failing { RETRY_INTERVAL } else { lease::RENEWAL_PERIOD }).await;
    }
}

/// Whether the Node has the capacity and the allocatable resources of this status, which anyone may have overwritten.
fn has_amounts(node: &Node, status: &Value) -> bool {
    let Some(stored) = &node.status else { return false };
    [(&stored.capacity, "capacity"), (&stored.allocatable, "allocatable")].into_iter().all(|(stored, list)| {
        status[list].as_object().into_iter().flatten().all(|(resource, wanted)| {
            let stored = stored.as_ref().and_then(|all| Quantity::try_from(all.get(resource)?).ok());
            stored == wanted.as_str().and_then(|text| text.parse().ok())
        })
    })
}

struct StatusWriter<'a> {
    state: &'a NodeStatusInputs,
    cluster: &'a Cluster,
    api: &'a Api<Node>,
    /// Set when the watch lists the Node again. etcd may have been restored meanwhile, which would undo `last_write`.
    relisted: &'a AtomicBool,
    last_write: Option<LastWrite>,
    runtime_down_since: Option<Instant>,
    network_conflict: Option<String>,
}

struct LastWrite {
    /// The status without its timestamps.
    summary: Value,
    time: Instant,
    /// The Node's resource version after the write.
    resource_version: Option<u128>,
}

struct Condition {
    name: &'static str,
    status: &'static str,
    reason: &'static str,
    message: String,
    /// The reason of the event for a transition to this state.
    event: &'static str,
}

/// CNI networks and clouds write this condition too, so it is left alone unless there is a conflict, or has been one.
fn network_unavailable(conflict: Option<&str>, stored: &[NodeCondition]) -> Option<Condition> {
    let (status, reason, event, message) = match conflict {
        Some(message) => ("True", NetworkProblem::CONFLICT_REASON, "NodeNetworkUnavailable", message),
        None if stored.iter().any(|old| old.reason.as_deref() == Some(NetworkProblem::CONFLICT_REASON)) => {
            ("False", "NoConflictingCNIConfiguration", "NodeNetworkAvailable", "no CNI file contradicts --pod-network")
        }
        None => return None,
    };
    Some(Condition { name: NetworkProblem::CONFLICT_CONDITION, status, reason, event, message: message.to_owned() })
}

impl StatusWriter<'_> {
    async fn run(mut self, mut watched: watch::Receiver<WatchedNode>, record_event: impl Fn(&'static str, String)) {
        let (mut machine, mut last_error) = (self.state.machine.clone(), None);
        // `allocated` changes with every pod, and is not part of the status.
        let size = |machine: &MachineInfo| (machine.capacity, machine.allocatable);
        loop {
            let reported = size(&self.state.machine.current());
            let node = watched.borrow_and_update().clone();
            self.check_network().await;
            let network_changed = self.cluster.network_readiness.changed();
            if self.relisted.swap(false, Ordering::Relaxed) {
                self.last_write = None;
            }
            let result = match node {
                WatchedNode::Present(node) => self.write_status(&node, &record_event).await,
                WatchedNode::Missing if self.cluster.parts.register_node => self.register().await,
                _ => Ok(()),
            };
            let error = result.err().map(|error| explain(&error));
            if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("cannot write the Node, and will keep trying: {error}");
            }
            last_error = error;
            let period = self.state.settings.current().api_client.node_status_update_frequency;
            let is_settled = last_error.is_none() && self.cluster.network_readiness.problems().is_none();
            let resized = async { machine.wait_for(|now| size(now) != reported).await.is_ok() };
            tokio::select! {
                () = sleep(if is_settled { period } else { RETRY_INTERVAL }) => {}
                Ok(()) = watched.changed() => {}
                true = resized => {}
                () = network_changed => {}
            }
        }
    }

    /// A runtime that is down leaves the last answer as it is.
    async fn check_network(&mut self) {
        let problem = match timeout(NETWORK_STATUS_TIMEOUT, self.state.runtime.network_problem()).await {
            Ok(Ok(problem)) => problem,
            Ok(Err(_)) => return,
            Err(_) => Some(NetworkProblem::NotReady(format!(
                "the network gave no status in {} s",
                NETWORK_STATUS_TIMEOUT.as_secs()
            ))),
        };
        let (not_ready, conflict) = match problem {
            Some(NetworkProblem::NotReady(message)) => (Some(message), None),
            Some(NetworkProblem::Conflict(message)) => (None, Some(message)),
            None => (None, None),
        };
        self.cluster.network_readiness.set("cni", not_ready);
        self.network_conflict = conflict;
    }

    async fn register(&self) -> kube::Result<()> {
        let labels = mesolet_pod::standard_node_labels(&self.state.node.name);
        let metadata = ObjectMeta { name: Some(self.state.node.name.clone()), labels: Some(labels), ..<_>::default() };
        match self.api.create(&PostParams::default(), &Node { metadata, ..<_>::default() }).await {
            Err(error) if status_code(&error) != Some(409) => Err(error),
            _ => Ok(()),
        }
    }

    async fn write_status(&mut self, node: &Node, record_event: impl Fn(&'static str, String)) -> kube::Result<()> {
        let since = self.runtime_down_since.unwrap_or_else(Instant::now);
        let images = timeout(RUNTIME_DOWN_THRESHOLD, self.state.runtime.images()).await;
        let images = images.unwrap_or_else(|_| Err(Error::Unavailable("it does not answer".to_owned())));
        self.runtime_down_since = images.is_err().then_some(since);
        let mut conditions =
            self.conditions(images.as_ref().err().filter(|_| since.elapsed() >= RUNTIME_DOWN_THRESHOLD));
        let stored = node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        conditions.extend(network_unavailable(self.network_conflict.as_deref(), stored));
        let unchanged = |new: &Condition| stored.iter().find(|old| old.type_ == new.name && old.status == new.status);

        let mut status = self.status_without_conditions(node, images.ok());
        let summary = json!([status, conditions.iter().map(|new| (new.reason, &new.message)).collect::<Vec<_>>()]);
        let extended = allocatable_patch(node);
        if let Some(last) = &self.last_write
            && last.summary == summary
            && last.time.elapsed() < REPORT_PERIOD
        {
            // The node controller overwrites the conditions when it misses this node's heartbeats.
            let is_intact = |new| unchanged(new).is_some_and(|old| old.reason.as_deref() == Some(new.reason));
            let needs_no_change = conditions.iter().all(is_intact) && extended.is_empty() && has_amounts(node, &status);
            if needs_no_change || resource_version_number(node) <= last.resource_version && extended.is_empty() {
                return Ok(());
            }
        }
        for (resource, amount) in extended {
            status["allocatable"][resource] = json!(amount);
        }
        let now = Some(Time(Timestamp::now()));
        let to_api = |new: &Condition| NodeCondition {
            type_: new.name.to_owned(),
            status: new.status.to_owned(),
            reason: Some(new.reason.to_owned()),
            message: Some(new.message.clone()),
            last_heartbeat_time: now.clone(),
            last_transition_time: unchanged(new).map_or(now.clone(), |old| old.last_transition_time.clone()),
        };
        status["conditions"] = json!(conditions.iter().map(to_api).collect::<Vec<_>>());
        let (name, patch) = (&self.state.node.name, Patch::Strategic(json!({"status": status})));
        let patched = self.api.patch_status(name, &PatchParams::default(), &patch).await?;
        self.last_write =
            Some(LastWrite { summary, time: Instant::now(), resource_version: resource_version_number(&patched) });
        for changed in conditions.iter().filter(|new| unchanged(new).is_none()) {
            record_event(changed.event, format!("Node {name} status is now: {}", changed.event));
        }
        Ok(())
    }

    fn conditions(&self, runtime_error: Option<&Error>) -> Vec<Condition> {
        let status = |is_true| if is_true { "True" } else { "False" };
        let under_pressure = self.state.evictor.conditions();
        let pressure = |name, if_true: [&'static str; 3], if_false: [&'static str; 3]| {
            let is_true = under_pressure.contains(&name);
            let [reason, event, message] = if is_true { if_true } else { if_false };
            Condition { name, status: status(is_true), reason, event, message: format!("kubelet has {message}") }
        };
        let network =
            self.cluster.network_readiness.problems().map(|problems| format!("{NETWORK_NOT_READY}{problems}"));
        let problem = runtime_error.map(|error| format!("container runtime is down: {error}")).or(network);
        let is_ready = problem.is_none();
        let (reason, event, message) = match problem {
            None => ("KubeletReady", "NodeReady", "kubelet is posting ready status".to_owned()),
            Some(problem) => ("KubeletNotReady", "NodeNotReady", problem),
        };
        vec![
            pressure(
                "MemoryPressure",
                ["KubeletHasInsufficientMemory", "NodeHasInsufficientMemory", "insufficient memory available"],
                ["KubeletHasSufficientMemory", "NodeHasSufficientMemory", "sufficient memory available"],
            ),
            pressure(
                "DiskPressure",
                ["KubeletHasDiskPressure", "NodeHasDiskPressure", "disk pressure"],
                ["KubeletHasNoDiskPressure", "NodeHasNoDiskPressure", "no disk pressure"],
            ),
            pressure(
                "PIDPressure",
                ["KubeletHasInsufficientPID", "NodeHasInsufficientPID", "insufficient PID available"],
                ["KubeletHasSufficientPID", "NodeHasSufficientPID", "sufficient PID available"],
            ),
            Condition { name: "Ready", status: status(is_ready), reason, event, message },
        ]
    }

    fn status_without_conditions(&self, node: &Node, images: Option<Vec<Image>>) -> Value {
        let (state, machine, runtime) = (self.state, self.state.machine.current(), self.state.runtime.info());
        let reports_disk_and_addresses = state.policy.report_disk_and_addresses;
        let disk = nix::sys::statvfs::statvfs(state.node.root_dir()).ok().filter(|_| reports_disk_and_addresses);
        let (huge_pages, features) = (crate::huge_pages::capacity(), state.runtime.features());
        let [capacity, allocatable] = [machine.capacity, machine.allocatable].map(|amounts| {
            let mut list = BTreeMap::from([
                ("cpu", Quantity::from_milli(amounts.cpus.0).to_string()),
                ("memory", Quantity::from_bytes(amounts.memory.0).to_string()),
                ("pods", machine.pod_capacity(&state.settings.current()).to_string()),
            ]);
            list.extend(disk.map(|disk| ("ephemeral-storage", (disk.blocks() * disk.fragment_size()).to_string())));
            list.extend(huge_pages.iter().map(|(name, total)| (name.as_str(), total.to_string())));
            list
        });
        let read = |path| std::fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let release = read("/etc/os-release");
        let os_image = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
        let handlers = Vec::from_iter(features.handlers.iter().map(|(name, handler)| {
            let (recursive, users) = (handler.recursive_read_only_mounts, handler.user_namespaces);
            json!({"name": name, "features": {"recursiveReadOnlyMounts": recursive, "userNamespaces": users}})
        }));
        let mut status = json!({
            // A null removes what an earlier runtime reported.
            "features": features.supplemental_groups_policy.then(|| json!({"supplementalGroupsPolicy": true})),
            "runtimeHandlers": (!handlers.is_empty()).then_some(handlers),
            "capacity": capacity,
            "allocatable": allocatable,
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.cluster.parts.kubelet_port}},
            "nodeInfo": {
                "architecture": mesolet_pod::ARCHITECTURE,
                "bootID": read("/proc/sys/kernel/random/boot_id"),
                "containerRuntimeVersion": format!("{}://{}", runtime.name, runtime.version),
                "kernelVersion": read("/proc/sys/kernel/osrelease"),
                "kubeletVersion": crate::node::KUBELET_VERSION,
                "machineID": read("/etc/machine-id"),
                "operatingSystem": "linux",
                "osImage": os_image.trim_matches('"'),
                "systemUUID": read("/sys/class/dmi/id/product_uuid"),
            },
        });
        if reports_disk_and_addresses || node.status.as_ref().is_none_or(|status| status.addresses.is_none()) {
            let address = |kind, address| json!({"type": kind, "address": address});
            let (ip, name) = (state.node.ip.to_string(), state.node.name.clone());
            status["addresses"] = json!([address("InternalIP", ip), address("Hostname", name), {"$patch": "replace"}]);
        }
        if let Some(mut images) = images {
            images.sort_by(|a, b| (b.size, &a.id).cmp(&(a.size, &b.id)));
            let entry = |image: Image| {
                let names = Vec::from_iter(image.digests.iter().chain(&image.tags).take(MAX_NAMES_PER_IMAGE));
                json!({"names": names, "sizeBytes": image.size})
            };
            status["images"] = images.into_iter().take(MAX_IMAGES).map(entry).collect();
        }
        status
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kubelets_own_network_unavailable_is_cleared() {
        let status = |conflict, reason: &str| {
            let stored = [NodeCondition { reason: Some(reason.to_owned()), ..<_>::default() }];
            network_unavailable(conflict, &stored).map(|condition| condition.status)
        };
        assert_eq!(status(Some("a file"), "CalicoIsUp"), Some("True"));
        assert_eq!(status(None, NetworkProblem::CONFLICT_REASON), Some("False"));
        assert_eq!(status(None, "NoRouteCreated"), None);
    }
}
