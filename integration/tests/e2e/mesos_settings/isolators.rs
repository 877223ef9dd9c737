//! No pod or Service makes an agent that enforces disk quotas and ports destroy the executor.

use std::net::TcpStream;

use mesolet_integration::*;
use serde_json::json;

use super::fixture::{Fixture, NODE};

const ENFORCING: [&str; 4] = [
    "--enforce-container-disk-quota=true",
    "--container-disk-watch-interval=200ms",
    "--enforce-container-ports=true",
    "--container-ports-watch-interval=200ms",
];

#[test]
fn the_executor_outlives_a_small_disk_request_an_overfull_volume_and_ports_that_no_task_holds() {
    let machine = Machine::start(Runtime::Cri);
    // On cgroup v1 Clusterd's agent needs a cgroup isolator, which the local Mesos does not have.
    let isolation = match mesos_installation() {
        Some(_) => "--isolation=disk/du,network/ports,cgroups/cpu",
        None => "--isolation=disk/du,network/ports",
    };
    let cgroups = format!("--cgroups-root={}/mesos", machine.cgroup_root().trim_start_matches('/'));
    let fixture = Fixture::start(&machine, &[], &[&ENFORCING[..], &[&cgroups, isolation]].concat());
    // The agent fetches the executor, so that the sandbox holds it.
    let flags = ["--executor-path=", "--run-proxy=true", "--conntrack-max-per-core=0"];
    let _scheduler = fixture.start_scheduler(&flags);
    fixture.create_pod("small", json!({"containers": [{"resources": {"requests": {"ephemeral-storage": "50Mi"}}}]}));
    let small = fixture.wait_until_running("small");
    let executors = fixture.executors();

    fixture.create_pod_with_claim("full", "exec sleep 3600");
    let full = fixture.wait_until_running("full");
    machine.exec(&full, "head -c 32000000 /dev/urandom >/data/big && sync").success();

    let spec = json!({
        "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 30123, "ports": [{"port": 80}],
    });
    fixture.plane.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "local"}, "spec": spec}));
    for port in [10250, 10256, 30123] {
        wait_for(&format!("a listener on port {port}"), || TcpStream::connect((NODE_IP, port)));
    }

    fixture.plane.wait_for_field(NODE, "/status/daemonEndpoints/kubeletEndpoint/Port", 10250);

    // The agent checks both limits many times while this pod runs.
    fixture.create_pod("witness", json!({"restartPolicy": "Never", "containers": [{"sh": "sleep 3"}]}));
    fixture.plane.wait_for_field("pod/witness", "/status/phase", "Succeeded");
    assert_eq!(fixture.executors(), executors);
    assert_eq!(["small", "full"].map(|name| fixture.wait_until_running(name)), [small, full]);

    machine.check("the agent's file API does not show a volume", || {
        let task = fixture.mesos.tasks().into_iter().find(|task| task["name"] == "full.default").unwrap();
        let [framework, executor] = ["framework_id", "executor_id"].map(|id| task[id]["value"].as_str().unwrap());
        let path = format!("/frameworks/{framework}/executors/{executor}/runs/latest");
        let files =
            machine.call_mesos(fixture.mesos.agent(), &json!({"type": "LIST_FILES", "list_files": {"path": path}}));
        assert!(files.to_string().contains("stderr") && !files.to_string().contains("pvc-"), "{files}");
    });
}
