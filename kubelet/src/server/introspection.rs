//! The node's pods and configuration: `/pods`, `/runningpods`, `/spec`, `/configz` and `/debug/pprof`.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use mesolet_config::{KubeletConfig, Settings};
use mesolet_daemon::profile;
use serde_json::{Value, json};

use super::handler::{RequestError, RequestResult, SharedState};
use crate::Capacity;
use crate::labels::{self, ContainerLabels};
use crate::sync::WatchExt;

fn pod_list(items: impl Iterator<Item = Value>) -> Json<Value> {
    Json(json!({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": Value::from_iter(items)}))
}

pub(super) async fn pods(State(state): SharedState) -> Json<Value> {
    pod_list(state.reports.all().iter().map(|report| {
        let mut pod = json!(report.pod);
        pod["status"] = json!(report.status);
        pod
    }))
}

/// The pods that the runtime is running, whatever the kubelet's own state says.
pub(super) async fn running_pods(State(state): SharedState) -> RequestResult<Json<Value>> {
    let listing = state.runtime.list(&labels::node_selector(&state.node)).await.map_err(RequestError::internal)?;
    let sandboxes = listing.sandboxes.iter().filter(|it| it.running).map(|it| &it.labels);
    let containers = listing.containers.iter().filter(|it| it.running).map(|it| &it.labels);
    let mut pods = BTreeMap::<_, Vec<Value>>::new();
    for ContainerLabels { pod, uid, run, .. } in sandboxes.chain(containers).filter_map(ContainerLabels::parse) {
        pods.entry((pod, uid)).or_default().extend(run.map(|it| json!({"name": it.container, "image": it.image})));
    }
    Ok(pod_list(pods.into_iter().map(|((pod, uid), containers)| {
        json!({"metadata": {"name": pod.name, "namespace": pod.namespace, "uid": uid}, "spec": {"containers": containers}})
    })))
}

/// cAdvisor's description of a machine. Its `num_cores` is a whole number, so extra fields give the exact amounts.
pub(super) async fn spec(State(state): SharedState) -> Json<Value> {
    let machine = state.machine.current();
    let exact = |amount: Capacity| json!({"millicpus": amount.cpus.0, "memory": amount.memory.0});
    let id = |file| std::fs::read_to_string(file).unwrap_or_default().trim().to_owned();
    Json(json!({
        "timestamp": jiff::Timestamp::now(),
        "num_cores": machine.capacity.cpus.0.div_ceil(1000),
        "memory_capacity": machine.capacity.memory.0,
        "machine_id": id("/etc/machine-id"),
        "boot_id": id("/proc/sys/kernel/random/boot_id"),
        "capacity": exact(machine.capacity),
        "allocatable": exact(machine.allocatable),
        "allocated": machine.allocated.map(exact),
    }))
}

pub(super) async fn configz(State(state): SharedState) -> Json<Value> {
    let mut settings = KubeletConfig::clone(&state.settings.current());
    let fields = settings.flags().into_iter().filter(|flag| !flag.values().is_empty()).map(|flag| {
        let text = flag.values().join(",");
        let typed = text.parse::<Value>().ok().filter(|value| value.is_boolean() || value.is_number());
        (camel_case(&flag.name), typed.unwrap_or_else(|| text.as_str().into()))
    });
    let mut config = Value::from_iter(fields);
    config["cgroupDriver"] = format!("{:?}", state.runtime.info().cgroup_driver).to_lowercase().into();
    config["cgroupRoot"] = state.node.options.cgroup_root.as_str().into();
    config["podLogsDir"] = state.node.options.pod_logs_dir.to_string_lossy().into();
    Json(json!({"kubeletconfig": config}))
}

pub(super) const PROFILE_INDEX: &str = "/debug/pprof/profile?seconds=30 takes a CPU profile, for `go tool pprof`\n";

#[derive(serde::Deserialize)]
pub(super) struct ProfileQuery {
    seconds: Option<u64>,
}

pub(super) async fn profile(Query(query): Query<ProfileQuery>) -> RequestResult<Vec<u8>> {
    profile::cpu(Duration::from_secs(query.seconds.unwrap_or(30))).await.map_err(|error| match error {
        profile::Error::Length => RequestError::bad_request(format!("{error}\n")),
        profile::Error::Busy => RequestError::new(StatusCode::CONFLICT, format!("{error}\n")),
        _ => RequestError::internal(format!("{error}\n")),
    })
}

/// Converts a flag's name to the name of its field in a KubeletConfiguration.
fn camel_case(flag: &str) -> String {
    let word = |(index, word): (usize, &str)| match word.split_at_checked(1) {
        _ if index == 0 => word.to_owned(),
        _ if ["api", "cfs", "dns", "gc", "qps", "ttl"].contains(&word) => word.to_uppercase(),
        Some((first, rest)) => first.to_uppercase() + rest,
        None => String::new(),
    };
    flag.split('-').enumerate().map(word).collect()
}
