//! `make bench-placement`: the time that the scheduler's core takes to place one pod, in full clusters of different sizes.

#![allow(clippy::unwrap_used, reason = "a failure is a failed benchmark")]

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_scheduler::{PlacementHarness, Policy};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::json;

const PODS_PER_AGENT: usize = 15;
/// The same at every size, so that each selector matches ten times the pods on ten times the agents.
const APPS: usize = 30;
const ZONES: usize = 5;
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";

/// A third of the apps keep their pods on different hosts, a third spread them over zones and hosts, and a third do both.
fn pod(app: usize) -> Pod {
    let labels = json!({"app": format!("app-{app}")});
    let spread = |key, when| json!({"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": when, "labelSelector": {"matchLabels": labels}});
    let mut spec = json!({"containers": [{"name": "c", "image": "a", "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}}}]});
    if !app.is_multiple_of(3) {
        let apart = json!([{"topologyKey": HOST, "labelSelector": {"matchLabels": labels}}]);
        spec["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    }
    if app % 3 != 1 {
        spec["topologySpreadConstraints"] = json!([spread(ZONE, "DoNotSchedule"), spread(HOST, "ScheduleAnyway")]);
    }
    serde_json::from_value(json!({"metadata": {"name": "p", "namespace": "n", "labels": labels}, "spec": spec}))
        .unwrap()
}

fn time_per_pod(agents: usize) -> Duration {
    let mut cluster = PlacementHarness::new(Policy::default(), Instant::now());
    for number in 0..agents {
        let name = name(number);
        let node =
            json!({"metadata": {"name": name, "labels": {HOST: name, ZONE: format!("zone-{}", number % ZONES)}}});
        cluster
            .set_node(&serde_json::from_value(node).unwrap(), "cpus:16;mem:65536;ports:[31000-32000]".parse().unwrap());
    }
    let apps: Vec<_> = (0..APPS).map(pod).collect();
    let existing_pod = |agent: usize, slot: usize| {
        let mut pod = apps[(agent / ZONES + slot) % APPS].clone();
        pod.spec.as_mut().unwrap().node_name = Some(name(agent));
        pod
    };
    let existing_pods =
        (0..PODS_PER_AGENT - 1).flat_map(|slot| (0..agents).map(move |agent| existing_pod(agent, slot)));
    assert!(cluster.place(existing_pods).iter().all(Option::is_some), "an existing pod found no room");
    // One more pod for each agent. The time includes handling an offer from each, and computing every affinity count afresh.
    let start = cpu_time();
    let nodes = cluster.place(apps.iter().cycle().take(agents).cloned());
    let time = cpu_time() - start;
    assert!(nodes.iter().all(Option::is_some), "a pod found no agent");
    time / agents as u32
}

fn name(agent: usize) -> String {
    format!("agent-{agent:05}")
}

/// CPU time, since other programs on the machine disturb it less than they do wall time.
fn cpu_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds().unsigned_abs())
}

fn main() {
    let sizes: Vec<usize> = std::env::args().filter_map(|arg| arg.parse().ok()).collect();
    let [small, large] = sizes[..] else {
        return println!("give two numbers of agents, as `make bench-placement` does");
    };
    let times = [small, large].map(|agents| {
        let time = time_per_pod(agents);
        println!("{agents:>6} agents, {:>7} pods: {time:.1?} a pod", agents * PODS_PER_AGENT);
        time
    });
    let ratio = times[1].div_duration_f64(times[0]);
    println!("ratio {ratio:.2}; the target is at most 2");
    std::process::exit(i32::from(ratio > 2.0));
}
