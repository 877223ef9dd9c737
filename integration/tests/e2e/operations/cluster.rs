//! A cluster of two agents, each on its own subnet, from its first Service, through maintenance, to its teardown.

use mesolet_integration::{Cluster, Machine, Runtime, pod, wait_for};
use serde_json::{Value, json};

use crate::network::services;

#[test]
fn services_maintenance_and_teardown_work_on_cri() {
    services_maintenance_and_teardown_work(Runtime::Cri);
}

#[test]
#[ignore = "make test-long"]
fn services_maintenance_and_teardown_work_on_docker() {
    services_maintenance_and_teardown_work(Runtime::Docker);
}

#[test]
#[ignore = "make test-long"]
fn a_disruption_budget_on_one_node_does_not_delay_the_drain_of_another() {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(Runtime::Cri, 2, &[]);
    for (name, node) in [("first", "agent-1"), ("guarded", "agent-1"), ("last", "agent-2")] {
        let mut pod = pod(name, json!({"nodeName": node, "containers": [{}]}));
        pod["metadata"]["labels"] = json!({"app": name});
        cluster.apply(pod);
        cluster.wait_for_condition(&format!("pod/{name}"), "Ready");
    }
    cluster.apply(
        "---\n{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: b},
          spec: {minAvailable: 1, selector: {matchLabels: {app: guarded}}}}",
    );
    cluster.wait_for_field("pdb/b", "/status/currentHealthy", 1);
    let machines = json!([{"hostname": "agent-1", "ip": "10.201.0.2"}, {"hostname": "agent-2", "ip": "10.201.0.3"}]);
    let windows = json!([{"machine_ids": machines, "unavailability": {"start": {"nanoseconds": 0}}}]);
    let schedule = json!({"schedule": {"windows": windows}});
    cluster.call_master(&json!({"type": "UPDATE_MAINTENANCE_SCHEDULE", "update_maintenance_schedule": schedule}));

    cluster.wait_until_gone("pod/first");
    assert_eq!(cluster.get("node/agent-2")["spec"]["unschedulable"], true);
    cluster.wait_until_gone("pod/last");
    assert_eq!(cluster.get("pod/guarded")["status"]["phase"], "Running");
    assert!(!cluster.log("control", "scheduler").contains("cannot evict"));
}

fn services_maintenance_and_teardown_work(runtime: Runtime) {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(runtime, 2, &["--subnets=2"]);
    services::check_across_agents(&machine, &cluster);
    crate::network::load_balancers::check_tcp_and_udp(&machine, &cluster);
    machine.check("maintenance cordons a node and evicts its pods within their budgets", || maintenance(&cluster));

    wait_for("the node's rules and routes", || services::rules_and_routes(&cluster, "agent-1") == [true; 3]);
    machine.check("teardown refuses the master of another cluster", || {
        let other_mesos = machine.start_mesos(&[]);
        let mut mistaken = machine.mesolet(&["teardown", "--yes", "--master", other_mesos.master()]);
        let refusal = machine.output(mistaken.arg("--kubeconfig").arg(cluster.kubeconfig())).expect_code(1).stderr;
        assert!(refusal.contains("check --master") && cluster.list("nodes").len() == 2, "{refusal}");
    });
    machine.step("teardown removes the Nodes, and their rules and routes");
    let mut teardown = machine.mesolet(&["teardown", "--yes", "--master", cluster.master_url()]);
    let stdout = machine.output(teardown.arg("--kubeconfig").arg(cluster.kubeconfig())).success().stdout;
    assert!(stdout.contains("Nodes: 2\n    agent-1\n    agent-2\n"), "{stdout}");
    assert_eq!(cluster.list("nodes"), [Value::Null; 0]);
    wait_for("the node's rules and routes to go", || services::rules_and_routes(&cluster, "agent-1") == [false; 3]);
}

fn maintenance(cluster: &Cluster) {
    for name in ["free", "guarded"] {
        let mut pod = pod(name, json!({"nodeName": "agent-2", "containers": [{}]}));
        pod["metadata"]["labels"] = json!({"app": name});
        cluster.apply(pod);
    }
    cluster.apply(
        "---\n{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: b},
          spec: {minAvailable: 1, selector: {matchLabels: {app: guarded}}}}",
    );
    cluster.wait_for_field("pdb/b", "/status/currentHealthy", 1);
    cluster.wait_for_condition("pod/free", "Ready");
    cluster.kubectl(&["cordon", "agent-1"]);
    let schedule = |windows: Value| {
        let call = json!({"type": "UPDATE_MAINTENANCE_SCHEDULE", "update_maintenance_schedule": {"schedule": {"windows": windows}}});
        cluster.call_master(&call);
    };
    let machines = json!([{"hostname": "agent-2", "ip": cluster.host("agent-2").address}]);
    schedule(json!([{"machine_ids": machines, "unavailability": {"start": {"nanoseconds": 0}}}]));

    cluster.wait_for_field("node/agent-2", "/spec/unschedulable", true);
    cluster.wait_until_gone("pod/free");
    wait_for("the refusal of the guarded pod's eviction", || {
        let metrics = cluster.kubectl(&["get", "--raw=/metrics"]);
        metrics.lines().any(|line| line.contains(r#"code="429""#) && line.contains(r#"subresource="eviction""#))
    });
    assert_eq!(cluster.get("pod/guarded")["status"]["phase"], "Running");
    cluster.kubectl(&["delete", "pdb/b"]);
    cluster.wait_until_gone("pod/guarded");

    schedule(json!([]));
    cluster.wait_for_field("node/agent-2", "/spec/unschedulable", Value::Null);
    assert_eq!(cluster.get("node/agent-1")["spec"]["unschedulable"], true, "an operator's cordon stays");
}
