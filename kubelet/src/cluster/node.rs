//! The Node's status, and the Lease that shows it to be alive.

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
use mesolet_kubeapi::events::{About, Event, Recorder};
use mesolet_kubeapi::{Watched, explain, lease, revision, status_code};
use mesolet_pod::Quantity;
use mesolet_runtime::Runtime;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::eviction::Evictor;
use crate::sync::WatchExt;
use crate::{MachineInfo, NodePolicy, admission};

const REPORT_PERIOD: Duration = Duration::from_secs(300);
const RETRY: Duration = Duration::from_secs(1);
/// A Node that is not ready loses its pods' place in their Services, so a restart of the runtime must not count.
const RUNTIME_PATIENCE: Duration = Duration::from_secs(30);
const MOST_IMAGES: usize = 50;

/// `None` until it has been looked for, then whether it exists.
type Seen = watch::Receiver<Option<Option<Node>>>;

/// What the Node's status is computed from.
pub(crate) struct NodeState {
    pub(crate) node: Arc<crate::Node>,
    pub(crate) policy: NodePolicy,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) evictor: Arc<Evictor>,
}

pub(super) async fn keep(state: &NodeState, cluster: &Cluster, recorder: &Recorder) {
    let record = |reason, message| {
        recorder.record(Event { about: About::Node(state.node.name.clone()), warning: false, reason, message });
    };
    record("Starting", "Starting kubelet.".to_owned());
    let api = Api::<Node>::all(cluster.client.clone());
    let ((sender, seen), relisted) = (watch::channel(None), AtomicBool::new(false));
    let follow =
        mesolet_kubeapi::watch(api.clone(), &format!("metadata.name={}", state.node.name)).for_each(|change| {
            match change {
                Watched::Listed(mut all) => {
                    relisted.store(true, Ordering::Relaxed);
                    sender.send_replace(Some(all.pop()));
                }
                Watched::Applied(node) => _ = sender.send_replace(Some(Some(node))),
                Watched::Deleted(_) => _ = sender.send_replace(Some(None)),
                Watched::Failed(_) => {}
            }
            std::future::ready(())
        });
    let reporter = Reporter { state, cluster, api: &api, relisted: &relisted };
    tokio::join!(follow, renew_lease(state, cluster, seen.clone()), reporter.run(seen, record));
}

async fn renew_lease(state: &NodeState, cluster: &Cluster, mut seen: Seen) {
    let uid = |seen: &Option<Option<Node>>| seen.as_ref()?.as_ref()?.metadata.uid.clone();
    let (mut failing, mut last_revision) = (false, None);
    while let Ok(Some(uid)) = seen.wait_for(|seen| uid(seen).is_some()).await.map(|seen| uid(&seen)) {
        // Not the limited client: a node that is busy must not look dead.
        let client = cluster.parts.connection.client(mesolet_kubeapi::Rate::UNLIMITED);
        let renewed = timeout(lease::RENEWAL_PERIOD, lease::renew(&client, &state.node.name, &uid)).await;
        if let (Ok(Err(error)), false) = (&renewed, failing) {
            tracing::warn!("cannot renew the node's Lease, and will keep trying: {}", explain(error));
        }
        if let Ok(Ok(lease)) = &renewed
            && std::mem::replace(&mut last_revision, revision(lease)) > last_revision
        {
            tracing::warn!("the API server has gone back to an earlier state, so everything is listed again");
            cluster.parts.connection.report_restore();
        }
        failing = !matches!(renewed, Ok(Ok(_)));
        sleep(if failing { RETRY } else { lease::RENEWAL_PERIOD }).await;
    }
}

struct Reporter<'a> {
    state: &'a NodeState,
    cluster: &'a Cluster,
    api: &'a Api<Node>,
    /// What was written before a new list may have been undone by a restore of etcd.
    relisted: &'a AtomicBool,
}

struct Condition {
    name: &'static str,
    holds: bool,
    reason: &'static str,
    message: String,
    /// The event of a change to this state.
    event: &'static str,
}

impl Reporter<'_> {
    async fn run(&self, mut seen: Seen, record: impl Fn(&'static str, String)) {
        let (mut machine, mut written, mut complaint) = (self.state.machine.clone(), None, String::new());
        let mut runtime_silent_since = None;
        // What is allocated changes with every task, and is no part of the status.
        let size = |machine: &MachineInfo| (machine.capacity, machine.allocatable);
        loop {
            let reported = size(&self.state.machine.current());
            let node = seen.borrow_and_update().clone();
            if self.relisted.swap(false, Ordering::Relaxed) {
                written = None;
            }
            let result = match node {
                Some(Some(node)) => self.report(&node, &mut written, &mut runtime_silent_since, &record).await,
                Some(None) if self.cluster.parts.register_node => self.register().await,
                _ => Ok(()),
            };
            let error = result.err().map(|error| explain(&error)).unwrap_or_default();
            if !error.is_empty() && error != complaint {
                tracing::warn!("cannot write the Node, and will keep trying: {error}");
            }
            complaint = error;
            let period = self.state.settings.current().api_client.node_status_update_frequency;
            let resized = async { machine.wait_for(|now| size(now) != reported).await.is_ok() };
            tokio::select! {
                () = sleep(if complaint.is_empty() { period } else { RETRY }) => {}
                Ok(()) = seen.changed() => {}
                true = resized => {}
            }
        }
    }

    async fn register(&self) -> kube::Result<()> {
        let labels = mesolet_pod::standard_node_labels(&self.state.node.name);
        let metadata = ObjectMeta { name: Some(self.state.node.name.clone()), labels: Some(labels), ..<_>::default() };
        match self.api.create(&PostParams::default(), &Node { metadata, ..<_>::default() }).await {
            Err(error) if status_code(&error) != Some(409) => Err(error),
            _ => Ok(()),
        }
    }

    /// `written` is what was last sent, when, and the version of the Node that it gave.
    async fn report(
        &self,
        node: &Node,
        written: &mut Option<(Value, Instant, Option<u128>)>,
        runtime_silent_since: &mut Option<Instant>,
        record: impl Fn(&'static str, String),
    ) -> kube::Result<()> {
        let since = runtime_silent_since.unwrap_or_else(Instant::now);
        let images = timeout(RUNTIME_PATIENCE, self.state.runtime.images()).await;
        let images = images.map_or(Err("it does not answer".to_owned()), |images| images.map_err(|e| e.to_string()));
        *runtime_silent_since = images.is_err().then_some(since);
        let conditions = self.conditions(images.as_ref().err().filter(|_| since.elapsed() >= RUNTIME_PATIENCE));
        let stored = node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        let unchanged =
            |new: &Condition| stored.iter().find(|old| old.type_ == new.name && old.status == word(new.holds));

        let mut status = self.facts(node, images.ok());
        let summary = json!([status, conditions.iter().map(|new| (new.reason, &new.message)).collect::<Vec<_>>()]);
        if let Some((last, time, own_version)) = written
            && *last == summary
            && time.elapsed() < REPORT_PERIOD
        {
            // Others write here too: the node controller, when it has not heard from this node.
            let is_ours = |new| unchanged(new).is_some_and(|old| old.reason.as_deref() == Some(new.reason));
            if revision(node) <= *own_version || conditions.iter().all(is_ours) {
                return Ok(());
            }
        }
        let now = Some(Time(Timestamp::now()));
        let whole = |new: &Condition| NodeCondition {
            type_: new.name.to_owned(),
            status: word(new.holds).to_owned(),
            reason: Some(new.reason.to_owned()),
            message: Some(new.message.clone()),
            last_heartbeat_time: now.clone(),
            last_transition_time: unchanged(new).map_or(now.clone(), |old| old.last_transition_time.clone()),
        };
        status["conditions"] = json!(conditions.iter().map(whole).collect::<Vec<_>>());
        let (name, patch) = (&self.state.node.name, Patch::Strategic(json!({"status": status})));
        let patched = self.api.patch_status(name, &PatchParams::default(), &patch).await?;
        *written = Some((summary, Instant::now(), revision(&patched)));
        for changed in conditions.iter().filter(|new| unchanged(new).is_none()) {
            record(changed.event, format!("Node {name} status is now: {}", changed.event));
        }
        Ok(())
    }

    fn conditions(&self, runtime_error: Option<&String>) -> Vec<Condition> {
        let pressed = self.state.evictor.conditions();
        let pressure = |name, [reason, event, message]: [&'static str; 3], eased: [&'static str; 3]| {
            let holds = pressed.contains(&name);
            let [reason, event, message] = if holds { [reason, event, message] } else { eased };
            Condition { name, holds, reason, event, message: format!("kubelet has {message}") }
        };
        let (reason, event, message) = match runtime_error {
            None => ("KubeletReady", "NodeReady", "kubelet is posting ready status".to_owned()),
            Some(error) => ("KubeletNotReady", "NodeNotReady", format!("container runtime is down: {error}")),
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
            Condition { name: "Ready", holds: runtime_error.is_none(), reason, event, message },
        ]
    }

    /// All of the status but its conditions.
    fn facts(&self, node: &Node, images: Option<Vec<mesolet_runtime::Image>>) -> Value {
        let (state, machine, runtime) = (self.state, self.state.machine.current(), self.state.runtime.info());
        let reports_all = state.policy.report_disk_and_addresses;
        let disk = nix::sys::statvfs::statvfs(state.node.root_dir()).ok().filter(|_| reports_all);
        let [capacity, allocatable] = [machine.capacity, machine.allocatable].map(|amounts| {
            let mut list = BTreeMap::from([
                ("cpu", Quantity::from_milli(amounts.cpus.0).to_string()),
                ("memory", Quantity::from_bytes(amounts.memory.0).to_string()),
                ("pods", admission::pod_capacity(&machine, &state.settings.current()).to_string()),
            ]);
            list.extend(disk.map(|disk| ("ephemeral-storage", (disk.blocks() * disk.fragment_size()).to_string())));
            list
        });
        let line = |path| std::fs::read_to_string(path).unwrap_or_default().trim().to_owned();
        let release = line("/etc/os-release");
        let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
        let mut status = json!({
            "capacity": capacity,
            "allocatable": allocatable,
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.cluster.parts.kubelet_port}},
            "nodeInfo": {
                "architecture": mesolet_pod::ARCHITECTURE,
                "bootID": line("/proc/sys/kernel/random/boot_id"),
                "containerRuntimeVersion": format!("{}://{}", runtime.name, runtime.version),
                "kernelVersion": line("/proc/sys/kernel/osrelease"),
                "kubeletVersion": concat!("v1.34.0+mesolet.", env!("CARGO_PKG_VERSION")),
                "machineID": line("/etc/machine-id"),
                "operatingSystem": "linux",
                "osImage": system.trim_matches('"'),
                "systemUUID": line("/sys/class/dmi/id/product_uuid"),
            },
        });
        if reports_all || node.status.as_ref().is_none_or(|status| status.addresses.is_none()) {
            let address = |kind, address| json!({"type": kind, "address": address});
            let (ip, name) = (state.node.ip.to_string(), state.node.name.clone());
            status["addresses"] = json!([address("InternalIP", ip), address("Hostname", name), {"$patch": "replace"}]);
        }
        if let Some(mut images) = images {
            images.sort_by(|a, b| (b.size, &a.id).cmp(&(a.size, &b.id)));
            let entry = |image: mesolet_runtime::Image| json!({"names": image.digests.iter().chain(&image.tags).take(5).collect::<Vec<_>>(), "sizeBytes": image.size});
            status["images"] = images.into_iter().take(MOST_IMAGES).map(entry).collect();
        }
        status
    }
}

fn word(holds: bool) -> &'static str {
    if holds { "True" } else { "False" }
}
