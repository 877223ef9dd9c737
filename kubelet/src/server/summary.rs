//! `/stats/summary`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::routing::{MethodRouter, get};
use axum::{Extension, Json};
use mesolet_pod::PodExt;
use serde_json::{Value, json};

use super::handler::{Parameters, ServerState, SharedState};
use super::stats::{self, CgroupStats, DiskCache, InterfaceStats, NodeStats, PodDiskUsage, PodStats};
use crate::cgroups::Usage;

/// A CPU rate needs two readings. This interval spans several periods of a CPU limit.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);

pub(super) fn route() -> MethodRouter<Arc<ServerState>> {
    get(summary).layer(Extension(DiskCache::default()))
}

async fn summary(State(state): SharedState, cache: Extension<DiskCache>, query: Query<Parameters>) -> Json<Value> {
    let only_cpu_and_memory = query.get("only_cpu_and_memory").is_some_and(|only| only == "true" || only == "1");
    let disks = if only_cpu_and_memory { BTreeMap::new() } else { stats::disks(&state, &cache).await };
    let before = stats::read(state.clone()).await;
    tokio::time::sleep(SAMPLE_INTERVAL).await;
    let now = stats::read(state.clone()).await;
    let builder = SummaryBuilder::new(&before, &now, &state);

    let mut node = builder.usage(&now.node, Some(before.node.cpu));
    node["nodeName"] = state.node.name.as_str().into();
    node["startTime"] = json!(now.booted);
    let system_container = |pods| merge(builder.cgroup_usage(pods), json!({"name": "pods", "startTime": now.booted}));
    node["systemContainers"] = now.all_pods.iter().map(system_container).collect();
    if !only_cpu_and_memory {
        let rlimit = crate::stats::process_ids()
            .map(|ids| json!({"time": builder.time, "maxpid": ids.capacity, "curproc": ids.capacity - ids.available}));
        let rest = json!({
            "network": builder.network(&now.network),
            "fs": builder.node_fs,
            "runtime": {"imageFs": builder.image_fs, "containerFs": builder.image_fs},
            "rlimit": rlimit,
        });
        node = merge(node, rest);
    }
    let pods = now.pods.iter().map(|pod| builder.pod(pod, only_cpu_and_memory, disks.get(&pod.report.uid)));
    Json(json!({"node": node, "pods": Value::from_iter(pods)}))
}

/// Adds the fields of `more` that are not null.
fn merge(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
    }
    object
}

struct SummaryBuilder<'a> {
    time: String,
    elapsed: f64,
    /// By cgroup.
    cpu_before: BTreeMap<&'a str, Duration>,
    node_fs: Value,
    image_fs: Value,
}

impl<'a> SummaryBuilder<'a> {
    fn new(before: &'a NodeStats, now: &NodeStats, state: &ServerState) -> Self {
        let time = format!("{:.0}", now.time);
        let pod_cgroups =
            before.pods.iter().flat_map(|pod| pod.containers.iter().map(|it| &it.cgroup).chain([&pod.cgroup]));
        let file_system = |dir: Option<&Path>| {
            let Some((bytes, inodes)) = dir.and_then(crate::stats::file_system) else { return Value::Null };
            json!({
                "time": time, "availableBytes": bytes.available, "capacityBytes": bytes.capacity,
                "usedBytes": bytes.capacity.saturating_sub(bytes.available), "inodesFree": inodes.available,
                "inodes": inodes.capacity, "inodesUsed": inodes.capacity.saturating_sub(inodes.available),
            })
        };
        Self {
            elapsed: now.time.duration_since(before.time).as_secs_f64().max(SAMPLE_INTERVAL.as_secs_f64()),
            cpu_before: pod_cgroups.chain(&before.all_pods).map(|it| (it.id.as_str(), it.usage.cpu)).collect(),
            node_fs: file_system(Some(state.node.root_dir())),
            image_fs: file_system(state.runtime.info().image_dir.as_deref()),
            time,
        }
    }

    fn cgroup_usage(&self, cgroup: &CgroupStats) -> Value {
        self.usage(&cgroup.usage, self.cpu_before.get(cgroup.id.as_str()).copied())
    }

    /// A cgroup that did not exist at the first reading has used all of its CPU time since then.
    fn usage(&self, usage: &Usage, cpu_before: Option<Duration>) -> Value {
        let rate = usage.cpu.saturating_sub(cpu_before.unwrap_or_default()).div_f64(self.elapsed);
        let (rate, total) = (rate.as_nanos() as u64, usage.cpu.as_nanos() as u64);
        let cpu = json!({"time": self.time, "usageNanoCores": rate, "usageCoreNanoSeconds": total});
        let memory = json!({
            "time": self.time, "usageBytes": usage.memory.0, "workingSetBytes": usage.working_set.0,
            "rssBytes": usage.anonymous.0, "pageFaults": usage.page_faults, "majorPageFaults": usage.major_page_faults,
        });
        let available = usage.memory_limit.map(|limit| limit.0.saturating_sub(usage.working_set.0));
        json!({"cpu": cpu, "memory": merge(memory, json!({"availableBytes": available}))})
    }

    fn network(&self, interfaces: &[InterfaceStats]) -> Value {
        let to_json = |InterfaceStats { name, received, sent }: &InterfaceStats| {
            json!({
                "name": name, "rxBytes": received.bytes, "rxErrors": received.errors, "txBytes": sent.bytes,
                "txErrors": sent.errors,
            })
        };
        let default = interfaces.iter().find(|it| it.name == "eth0").or(interfaces.first());
        let all: Value = interfaces.iter().map(to_json).collect();
        default.map_or(Value::Null, |default| merge(to_json(default), json!({"time": self.time, "interfaces": all})))
    }

    fn pod(&self, pod: &PodStats, only_cpu_and_memory: bool, disk: Option<&PodDiskUsage>) -> Value {
        let fs_usage = |file_system: &Value, used: Option<u64>| {
            let mut stats = merge(json!({"time": self.time}), file_system.clone());
            stats.as_object_mut()?.remove("inodesUsed");
            Some(merge(stats, json!({"usedBytes": used?})))
        };
        let containers = pod.containers.iter().map(|container| {
            let (name, started) = (&container.name, container.started);
            let rootfs = fs_usage(&self.image_fs, disk.and_then(|disk| disk.layers.get(name).copied()));
            let logs = fs_usage(&self.node_fs, disk.and_then(|disk| disk.logs.get(name).copied()));
            let fields = json!({"name": name, "startTime": started, "rootfs": rootfs, "logs": logs});
            merge(self.cgroup_usage(&container.cgroup), fields)
        });
        let volume =
            |(name, used): (&String, &u64)| Some(merge(fs_usage(&self.node_fs, Some(*used))?, json!({"name": name})));
        let volumes = disk.map(|disk| Value::from_iter(disk.volumes.iter().filter_map(volume)));
        let total =
            disk.map(|disk| [&disk.layers, &disk.logs, &disk.volumes].into_iter().flat_map(BTreeMap::values).sum());
        let name = pod.report.pod.full_name();
        let fields = json!({
            "podRef": {"name": name.name, "namespace": name.namespace, "uid": pod.report.uid},
            "startTime": pod.report.status.start_time,
            "containers": Value::from_iter(containers),
            "network": (!only_cpu_and_memory).then(|| self.network(&pod.network)),
            "volume": volumes,
            "ephemeral-storage": fs_usage(&self.node_fs, total),
            "process_stats": (!only_cpu_and_memory).then(|| json!({"process_count": pod.cgroup.usage.processes})),
        });
        merge(self.cgroup_usage(&pod.cgroup), fields)
    }
}
