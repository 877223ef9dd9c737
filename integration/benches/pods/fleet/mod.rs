//! The two schedulers alone, one after the other, on a real API server whose Nodes have no machines.

mod master;

use std::thread;
use std::time::Duration;

use mesolet_contract::annotations::AGENT_ID;
use mesolet_integration::{IMAGE, Machine, Process, wait_for};
use mesolet_scheduler::FRAMEWORK_ID;
use serde_json::{Value, json};

use crate::api::{self, Api};
use crate::{FLEETS, Measure, Results, Side, stacks, usage};

const FRAMEWORK: &str = "fleet";
const CPUS: usize = 32;
const MEMORY_MIB: usize = 131_072;
const PODS: usize = 1000;

fn node_name(number: usize) -> String {
    format!("node{number}")
}

/// As a kubelet would report it, less its images.
fn node(number: usize) -> Value {
    let name = node_name(number);
    let amounts = json!({"cpu": CPUS.to_string(), "memory": format!("{MEMORY_MIB}Mi"), "ephemeral-storage": "100000Mi", "pods": "250"});
    let condition = |(kind, status)| json!({"type": kind, "status": status, "reason": "Kubelet", "message": "as the kubelet finds it"});
    let conditions =
        [("MemoryPressure", "False"), ("DiskPressure", "False"), ("PIDPressure", "False"), ("Ready", "True")];
    let addresses = json!([
        {"type": "InternalIP", "address": format!("10.1.{}.{}", number / 256, number % 256)},
        {"type": "Hostname", "address": name},
    ]);
    json!({
        "metadata": {
            "name": name,
            "labels": mesolet_pod::standard_node_labels(&name),
            "annotations": {AGENT_ID: name, FRAMEWORK_ID: FRAMEWORK},
        },
        "status": {"capacity": amounts, "allocatable": amounts, "conditions": conditions.map(condition), "addresses": addresses},
    })
}

fn pod(name: String) -> Value {
    let resources = json!({"requests": {"cpu": "100m", "memory": "128Mi"}});
    let containers = [json!({"name": "main", "image": IMAGE, "resources": resources})];
    json!({"metadata": {"name": name, "labels": {"app": "fleet"}}, "spec": {"containers": containers}})
}

pub(crate) fn measure(results: &mut Results) {
    let machine = Machine::without_runtime();
    let plane = machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
    let api = Api::new(&plane);
    let mut made = 0;
    for nodes in FLEETS {
        api.add_nodes(&Vec::from_iter((std::mem::replace(&mut made, nodes)..nodes).map(node)));
        for side in [Side::Upstream, Side::Mesolet] {
            eprintln!("{side:?} on {nodes} nodes");
            let tasks = tokio::runtime::Runtime::new().unwrap();
            let scheduler = if side == Side::Mesolet {
                let listener = tasks.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
                let address = listener.local_addr().unwrap().to_string();
                tasks.spawn(master::serve(listener, nodes));
                // The Nodes are older than the framework, so only a scheduler that starts with its ID takes them.
                let first = stacks::our_scheduler(&machine, &plane, &address);
                wait_for("the framework's ID", || {
                    plane.get("-n kube-system configmap/mesolet")["data"].to_string().contains(FRAMEWORK)
                });
                drop(first);
                stacks::our_scheduler(&machine, &plane, &address)
            } else {
                stacks::kube_scheduler(&machine, &plane)
            };
            let (cpu, memory) = place(&api, &scheduler, &format!("{side:?}-{nodes}").to_lowercase());
            results.insert((side, Measure::PlacingCpu(nodes)), vec![cpu]);
            results.insert((side, Measure::SchedulerMemory(nodes)), vec![memory]);
            drop(scheduler);
            api.remove_all();
        }
    }
}

/// Microseconds of CPU for each pod, and MiB after the last. The first pod shows that the scheduler has started.
fn place(api: &Api, scheduler: &Process, prefix: &str) -> (f64, f64) {
    let pods = Vec::from_iter((0..=PODS).map(|number| pod(format!("{prefix}-{number}"))));
    let pids = [scheduler.pid()];
    api.create_until(&pods[..1], api::bound);
    let before = stable_cpu_time(&pids);
    api.create_until(&pods[1..], api::bound);
    ((stable_cpu_time(&pids) - before) * 1000.0 / PODS as f64, usage::memory(&pids))
}

/// The CPU time so far, once it has all but stopped growing: events are written well after their binds.
fn stable_cpu_time(pids: &[i32]) -> f64 {
    loop {
        let before = usage::cpu_time(pids);
        thread::sleep(Duration::from_secs(3));
        if usage::cpu_time(pids) - before <= 10.0 {
            return before;
        }
    }
}
