//! The Node of an agent that cannot run pods is not ready, and says why.

use std::net::TcpListener;
use std::os::unix::fs::symlink;

use mesolet_integration::*;
use serde_json::json;

use super::fixture::{Fixture, NODE};

fn domain(region: &str) -> String {
    format!("--domain={}", json!({"fault_domain": {"region": {"name": region}, "zone": {"name": "a"}}}))
}

#[test]
fn a_node_is_not_ready_while_mesos_does_not_offer_it_or_its_executors_fail() {
    let machine = Machine::start(Runtime::Cri);
    let fixture = Fixture::start(&machine, &[&domain("near")], &[&domain("far")]);
    let _second = fixture.mesos.start_second_agent(&["--resources=cpus:1;mem:1024;gpus:1"]);

    machine.step("an agent in another region, or with GPUs, is not offered");
    let scheduler = fixture.start_scheduler(&[]);
    assert!(fixture.wait_for_node(NODE, "False", "NotOffered").contains("--use-remote-agents"));
    assert!(fixture.wait_for_node("node/second-5052", "False", "NotOffered").contains("--use-gpu-agents"));
    fixture.create_pod("web", json!({"nodeSelector": {"kubernetes.io/hostname": NODE_NAME}, "containers": [{}]}));
    scheduler.wait_for_stderr("not ready (Mesos does not offer the agent to this framework: it is in the region");
    drop(scheduler);

    machine.step("executors that do not start make the Node unready");
    let path = machine.dir().join("not-yet-installed");
    let flags = ["--use-remote-agents", &format!("--executor-path={}", path.display())];
    let _scheduler = fixture.start_scheduler(&flags);
    assert!(fixture.wait_for_node(NODE, "False", "ExecutorFailed").contains("doctor"));

    machine.check("status says why", || {
        let status =
            machine.output(machine.mesolet(&["status", "--kubeconfig"]).arg(fixture.plane.kubeconfig())).stdout;
        assert!(status.contains("executors do not start there") && status.contains("--use-gpu-agents"), "{status}");
    });

    machine.step("it is ready again once one starts, on a port from the offer if 10250 is taken");
    let _taken = TcpListener::bind((NODE_IP, 10250)).unwrap();
    symlink(machine.binary(), path).unwrap();
    fixture.wait_until_running("web");
    let node = fixture.plane.wait_for_condition(NODE, "Ready");
    assert_eq!(node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], 32000);
    assert_eq!(fixture.plane.kubectl(&["exec", "web", "--", "echo", "reached"]), "reached\n");
}

#[test]
#[ignore = "make test-long"]
fn a_node_is_not_ready_while_its_agent_is_full_or_drained() {
    let machine = Machine::start(Runtime::Cri);
    let fixture = Fixture::start(&machine, &[], &[]);
    let scheduler = fixture.start_scheduler(&["--executor-memory=5Gi"]);
    let message = fixture.wait_for_node(NODE, "False", "NoRoomForExecutor");
    assert!(message.contains("5120 MiB") && message.contains("offers only 4 cpus, 4096 MiB"), "{message}");
    drop(scheduler);

    machine.step("a drain ends the executor, and the agent gets another once it is reactivated");
    let _scheduler = fixture.start_scheduler(&[]);
    fixture.wait_for_node(NODE, "True", "KubeletReady");
    fixture.call_for_agent("DRAIN_AGENT", json!({}));
    fixture.wait_for_node(NODE, "False", "AgentDeactivated");
    assert_eq!(fixture.executors().len(), 0);
    fixture.call_for_agent("REACTIVATE_AGENT", json!({}));
    fixture.wait_for_node(NODE, "True", "KubeletReady");
}
