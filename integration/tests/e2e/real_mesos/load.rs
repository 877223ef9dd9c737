//! An executor that is short of CPU time or of memory.

use std::fs;

use mesolet_integration::*;
use serde_json::json;

const BUSY_PODS: usize = 12;
const RESTARTS: usize = 3;

fn start_scheduler(machine: &Machine, mesos: &Mesos, flags: &[&str]) -> Process {
    fs::create_dir(machine.dir().join("pods")).unwrap();
    let mut command = machine.mesolet(&["scheduler", "--master", mesos.master(), "--pods=pods", "--state-dir=state"]);
    machine.spawn(command.arg("--executor-path").arg(machine.binary()).args(flags))
}

fn running_tasks(mesos: &Mesos) -> usize {
    mesos.tasks().iter().filter(|task| task["state"] == "TASK_RUNNING").count()
}

/// The agent has its default of 2 s for an executor to subscribe again.
#[test]
#[ignore = "make test-real-mesos"]
fn pods_outlive_restarts_of_a_busy_agent() {
    let machine = &Machine::start(Runtime::Cri);
    machine.real_mesos();
    let mesos = machine.start_mesos(&["--resources=cpus:8;mem:4096"]);
    let _scheduler = start_scheduler(machine, &mesos, &[]);
    let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 60});
    let spin = "until [ -e /spin ]; do sleep 1; done; exec timeout 600 sh -c 'while :; do :; done'";
    let names = Vec::from_iter((0..BUSY_PODS).map(|number| format!("busy-{number}")));
    for name in &names {
        let spec =
            json!({"containers": [{"sh": spin, "readinessProbe": probe, "resources": {"requests": {"cpu": "100m"}}}]});
        machine.write(format!("pods/{name}.yaml"), pod(name, spec).to_string());
    }
    let containers = || Vec::from_iter(names.iter().map(|name| machine.wait_for_container(name, "main")));
    let before = containers();
    wait_for("every task to run", || running_tasks(&mesos) == BUSY_PODS);
    before.iter().for_each(|container| fs::write(format!("/proc/{}/root/spin", container.pid), "").unwrap());

    for _ in 0..RESTARTS {
        let rejoined = || mesos.query("GET_AGENTS")["agents"][0]["reregistered_time"].clone();
        let last = rejoined();
        mesos.kill_agent();
        mesos.start_agent();
        wait_for("the agent to rejoin", || rejoined() != last);
        assert_eq!((running_tasks(&mesos), mesos.tasks().len()), (BUSY_PODS, BUSY_PODS));
    }
    assert_eq!(containers(), before);
}

/// Clusterd lowers the executor's memory limit whenever a task ends. No Mesos raises it for the tmpfs of a pod's Secrets,
/// which the kubelet writes.
#[test]
#[ignore = "make test-real-mesos"]
fn the_executor_outlives_a_pod_whose_secrets_exceed_its_memory_and_the_end_of_a_large_task() {
    let machine = &Machine::start(Runtime::Cri);
    machine.real_mesos();
    let mesos = machine.start_mesos(&["--resources=cpus:2;mem:1024", "--isolation=cgroups/cpu,cgroups/mem"]);
    let _scheduler = start_scheduler(machine, &mesos, &["--executor-memory=32Mi", "--allow-plaintext-secrets"]);
    let requesting = |memory| json!({"requests": {"memory": memory}});
    let large = pod("large", json!({"containers": [{"resources": requesting("512Mi")}]}));
    let large = machine.write("pods/large.yaml", large.to_string());
    machine.wait_for_container("large", "main");

    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"a": "a".repeat(1 << 19)}});
    let names = Vec::from_iter((0..96).map(|number| format!("v{number}")));
    let volumes = Vec::from_iter(names.iter().map(|name| json!({"name": name, "secret": {"secretName": "s"}})));
    let mounts = Vec::from_iter(names.iter().map(|name| json!({"name": name, "mountPath": format!("/{name}")})));
    let spec = json!({"containers": [{"resources": requesting("1Mi"), "volumeMounts": mounts}], "volumes": volumes});
    machine.write("pods/small.yaml", format!("{secret}\n---\n{}", pod("small", spec)));
    let small = machine.wait_for_container("small", "main");
    let executors = mesos.query("GET_EXECUTORS");

    fs::remove_file(large).unwrap();
    wait_for("the large task to end", || mesos.tasks().iter().any(|task| task["state"] == "TASK_KILLED"));
    machine.write("pods/next.yaml", pod("next", json!({"containers": [{"resources": requesting("8Mi")}]})).to_string());
    machine.wait_for_container("next", "main");
    assert_eq!((machine.wait_for_container("small", "main"), mesos.query("GET_EXECUTORS")), (small, executors));
}
