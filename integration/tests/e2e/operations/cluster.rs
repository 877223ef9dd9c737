//! A cluster of two agents from its first Service, through maintenance, to its teardown.

use mesolet_integration::{Cluster, Machine, Runtime, pod, wait_for};
use serde_json::{Value, json};

use crate::network::services;

#[test]
fn services_cross_agents_maintenance_keeps_to_budgets_and_teardown_leaves_nothing_on_cri() {
    life_of_a_cluster(Runtime::Cri);
}

#[test]
#[ignore = "make test-long"]
fn services_cross_agents_maintenance_keeps_to_budgets_and_teardown_leaves_nothing_on_docker() {
    life_of_a_cluster(Runtime::Docker);
}

#[test]
#[ignore = "make test-long"]
fn a_budget_that_holds_one_node_back_delays_no_other() {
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

fn life_of_a_cluster(runtime: Runtime) {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(runtime, 2, &[]);
    services::reach_across_agents(&cluster);
    maintenance_cordons_and_evicts_within_budgets(&cluster);

    assert_eq!(services::traces(&cluster, "agent-1"), [true; 3]);
    let stranger = machine.start_mesos(&[]);
    let mut mistaken = machine.mesolet(&["teardown", "--yes", "--master", stranger.master()]);
    let refusal = machine.output(mistaken.arg("--kubeconfig").arg(cluster.kubeconfig())).expect_code(1).stderr;
    assert!(refusal.contains("check --master") && cluster.list("nodes").len() == 2, "{refusal}");
    let mut teardown = machine.mesolet(&["teardown", "--yes", "--master", cluster.master_url()]);
    let said = machine.output(teardown.arg("--kubeconfig").arg(cluster.kubeconfig())).success().stdout;
    assert!(said.contains("Nodes: 2\n    agent-1\n    agent-2\n"), "{said}");
    assert_eq!(cluster.list("nodes"), [Value::Null; 0]);
    wait_for("the node's rules and routes to go", || services::traces(&cluster, "agent-1") == [false; 3]);
}

fn maintenance_cordons_and_evicts_within_budgets(cluster: &Cluster) {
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
    let machines = json!([{"hostname": "agent-2", "ip": "10.201.0.3"}]);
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
