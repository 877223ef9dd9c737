//! `/stats/summary`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use mesolet_pod::PodExt;
use serde_json::{Value, json};

use super::stats::{Figures, Interface, Measured, Meter, PodDisk, PodFigures};
use crate::cgroups::Usage;

/// A rate of CPU use takes two readings. This spans several periods of a CPU limit.
const BETWEEN_READINGS: Duration = Duration::from_millis(500);

pub(super) async fn get(State(meter): State<Arc<Meter>>, Query(query): Query<BTreeMap<String, String>>) -> Json<Value> {
    let brief = query.get("only_cpu_and_memory").is_some_and(|only| only == "true" || only == "1");
    let disks = if brief { BTreeMap::new() } else { meter.disks().await };
    let before = meter.read().await;
    tokio::time::sleep(BETWEEN_READINGS).await;
    let now = meter.read().await;
    let (state, writer) = (&meter.state, Writer::new(&before, &now, &meter));

    let mut node = writer.usage(&now.node, Some(before.node.cpu));
    node["nodeName"] = state.node.name.as_str().into();
    node["startTime"] = json!(now.booted);
    let system =
        now.all_pods.iter().map(|pods| with(writer.measured(pods), json!({"name": "pods", "startTime": now.booted})));
    node["systemContainers"] = system.collect();
    if !brief {
        let pids = crate::stats::process_ids();
        let rest = json!({
            "network": writer.network(&now.network),
            "fs": writer.node_fs,
            "runtime": {"imageFs": writer.image_fs, "containerFs": writer.image_fs},
            "rlimit": pids.map(|ids| json!({"time": writer.time, "maxpid": ids.capacity, "curproc": ids.capacity - ids.available})),
        });
        node = with(node, rest);
    }
    let pods: Value = now.pods.iter().map(|pod| writer.pod(pod, brief, disks.get(&pod.report.uid))).collect();
    Json(json!({"node": node, "pods": pods}))
}

/// Adds the fields of `more` that are not null.
fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more.into_iter().filter(|(_, value)| !value.is_null()));
    }
    object
}

struct Writer<'a> {
    time: String,
    elapsed: f64,
    /// By cgroup.
    cpu_before: BTreeMap<&'a str, Duration>,
    node_fs: Value,
    image_fs: Value,
}

impl<'a> Writer<'a> {
    fn new(before: &'a Figures, now: &Figures, meter: &Meter) -> Self {
        let time = format!("{:.0}", now.time);
        let of_pods = before.pods.iter().flat_map(|pod| pod.containers.iter().map(|it| &it.own).chain([&pod.own]));
        let file_system = |dir: Option<&Path>| {
            let Some((bytes, inodes)) = dir.and_then(crate::stats::file_system) else { return Value::Null };
            json!({
                "time": time, "availableBytes": bytes.available, "capacityBytes": bytes.capacity,
                "usedBytes": bytes.capacity.saturating_sub(bytes.available), "inodesFree": inodes.available,
                "inodes": inodes.capacity, "inodesUsed": inodes.capacity.saturating_sub(inodes.available),
            })
        };
        Self {
            elapsed: now.time.duration_since(before.time).as_secs_f64().max(BETWEEN_READINGS.as_secs_f64()),
            cpu_before: of_pods.chain(&before.all_pods).map(|it| (it.cgroup.as_str(), it.usage.cpu)).collect(),
            node_fs: file_system(Some(meter.state.node.root_dir())),
            image_fs: file_system(meter.state.runtime.info().image_dir.as_deref()),
            time,
        }
    }

    fn measured(&self, it: &Measured) -> Value {
        self.usage(&it.usage, self.cpu_before.get(it.cgroup.as_str()).copied())
    }

    /// What was not there at the first reading has used all its time since.
    fn usage(&self, usage: &Usage, cpu_before: Option<Duration>) -> Value {
        let rate = usage.cpu.saturating_sub(cpu_before.unwrap_or_default()).div_f64(self.elapsed);
        let cpu = json!({"time": self.time, "usageNanoCores": rate.as_nanos() as u64, "usageCoreNanoSeconds": usage.cpu.as_nanos() as u64});
        let memory = json!({
            "time": self.time, "usageBytes": usage.memory.0, "workingSetBytes": usage.working_set.0,
            "rssBytes": usage.anonymous.0, "pageFaults": usage.page_faults, "majorPageFaults": usage.major_page_faults,
        });
        let available = usage.memory_limit.map(|limit| limit.0.saturating_sub(usage.working_set.0));
        json!({"cpu": cpu, "memory": with(memory, json!({"availableBytes": available}))})
    }

    fn network(&self, interfaces: &[Interface]) -> Value {
        let one = |Interface { name, received, sent }: &Interface| json!({"name": name, "rxBytes": received.bytes, "rxErrors": received.errors, "txBytes": sent.bytes, "txErrors": sent.errors});
        let main = interfaces.iter().find(|it| it.name == "eth0").or(interfaces.first());
        let all: Value = interfaces.iter().map(one).collect();
        main.map_or(Value::Null, |main| with(one(main), json!({"time": self.time, "interfaces": all})))
    }

    fn pod(&self, pod: &PodFigures, brief: bool, disk: Option<&PodDisk>) -> Value {
        let share = |file_system: &Value, used: Option<u64>| {
            let mut share = with(json!({"time": self.time}), file_system.clone());
            share.as_object_mut()?.remove("inodesUsed");
            Some(with(share, json!({"usedBytes": used?})))
        };
        let containers = pod.containers.iter().map(|container| {
            let (name, started) = (&container.name, container.started);
            let rootfs = share(&self.image_fs, disk.and_then(|disk| disk.layers.get(name).copied()));
            let logs = share(&self.node_fs, disk.and_then(|disk| disk.logs.get(name).copied()));
            with(
                self.measured(&container.own),
                json!({"name": name, "startTime": started, "rootfs": rootfs, "logs": logs}),
            )
        });
        let volumes = disk.map(|disk| {
            let volume =
                |(name, used): (&String, &u64)| Some(with(share(&self.node_fs, Some(*used))?, json!({"name": name})));
            Value::from_iter(disk.volumes.iter().filter_map(volume))
        });
        let total =
            disk.map(|disk| [&disk.layers, &disk.logs, &disk.volumes].into_iter().flat_map(BTreeMap::values).sum());
        let name = pod.report.pod.full_name();
        let fields = json!({
            "podRef": {"name": name.name, "namespace": name.namespace, "uid": pod.report.uid},
            "startTime": pod.report.status.start_time,
            "containers": Value::from_iter(containers),
            "network": (!brief).then(|| self.network(&pod.network)),
            "volume": volumes,
            "ephemeral-storage": share(&self.node_fs, total),
            "process_stats": (!brief).then(|| json!({"process_count": pod.own.usage.processes})),
        });
        with(self.measured(&pod.own), fields)
    }
}
