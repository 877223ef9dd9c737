//! `mesolet node restart`, and the settings that only a new executor gets.

use mesolet_integration::{Cluster, Machine, Runtime, http, pod, wait_for};
use serde_json::{Value, json};

const NODE: &str = "node/agent-1";

fn controller(kind: &str, name: &str) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": pod(name, json!({"containers": [{}]}))["spec"]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn wait_for_rollout(states: [&str; 2]) {
    wait_for("the rollout", || {
        let mut agents = http::get("10.201.0.1:10251", "/api/v1/agents").ok()?.ok().ok()?.json().as_array()?.clone();
        agents.sort_by_key(|agent| agent["node"].to_string());
        agents.iter().map(|agent| &agent["rollout"]).eq(&states).then_some(())
    });
}

#[track_caller]
fn assert_is_released(cluster: &Cluster) {
    let node = cluster.get(NODE);
    let annotations = node["metadata"]["annotations"].to_string();
    assert!(node["spec"]["unschedulable"].is_null() && !annotations.contains("restart"), "{node}");
}

#[test]
#[ignore = "make test-long"]
fn a_restart_keeps_to_budgets_and_applies_the_settings_that_an_upgrade_cannot() {
    let machine = Machine::without_runtime();
    let settings = format!("--arg=scheduler=--settings={}", machine.write("settings.yaml", "{}").display());
    let cluster = machine.start_cluster(Runtime::Cri, 2, &[&settings]);
    let restart = |args: &[&str]| {
        let mut command = machine.mesolet(&[&["node", "restart"], args].concat());
        command.env("KUBECONFIG", cluster.kubeconfig());
        command
    };
    cluster.kubectl(&["cordon", "agent-2"]);
    [controller("Deployment", "web"), controller("DaemonSet", "shipper")].into_iter().for_each(|it| cluster.apply(it));
    cluster.apply(pod("bare", json!({"nodeName": "agent-1", "containers": [{}]})));
    cluster.kubectl(&["create", "pdb", "web", "--selector=app=web", "--min-available=1"]);
    cluster.wait_for_field("pdb/web", "/status/currentHealthy", 1);
    cluster.wait_for_field("daemonset/shipper", "/status/numberReady", 2);
    cluster.kubectl(&["uncordon", "agent-2"]);

    machine.step("the rollout says which executors need a restart");
    machine.write("settings.yaml", "pod-logs-dir: /var/log/moved");
    cluster.stop("scheduler");
    machine.check("with no scheduler, nothing is cordoned or evicted", || {
        let stderr = machine.output(restart(&["agent-1", "--force", "--timeout=3s"])).expect_code(1).stderr;
        assert!(stderr.contains("while waiting for a scheduler to answer"), "{stderr}");
        assert!(!stderr.contains("cordon") && !stderr.contains("evict"), "{stderr}");
        assert_is_released(&cluster);
    });
    cluster.start("scheduler");
    wait_for_rollout(["needsRestart"; 2]);

    machine.check("an unknown Node, and a pod that nothing would replace, are refused", || {
        assert!(machine.output(restart(&["agent-9"])).expect_code(1).stderr.contains("no such Node"));
        let stderr = machine.output(restart(&["agent-1"])).expect_code(1).stderr;
        assert!(stderr.contains("default/bare; give --force"), "{stderr}");
        assert_is_released(&cluster);
    });
    machine.check("a timeout or Ctrl-C names the budget, and uncordons the Node", || {
        let stderr = machine.output(restart(&["agent-1", "--force", "--timeout=5s"])).expect_code(1).stderr;
        assert!(stderr.contains("--timeout has passed") && stderr.contains("budget web needs 1 healthy"), "{stderr}");
        assert_is_released(&cluster);
        let interrupted = machine.spawn(restart(&["agent-1", "--force"]));
        interrupted.wait_for_stderr("budget web");
        interrupted.press_ctrl_c();
        interrupted.wait().expect_code(130);
        assert_is_released(&cluster);
    });

    machine.step("the restart goes on once the budget allows it");
    let restarting = machine.spawn(restart(&["agent-1", "--force"]));
    restarting.wait_for_stderr("budget web");
    cluster.kubectl(&["scale", "deployment/web", "--replicas=2"]);
    println!("{}", restarting.wait().success());
    assert_is_released(&cluster);
    wait_for_rollout(["current", "needsRestart"]);
    wait_for("the DaemonSet's pod to log in the new place", || {
        cluster.on("agent-1", &["ls", "/var/log/moved"]).stdout.contains("shipper")
    });

    machine.step("kubectl drain ends an executor that needs a restart, though it has a DaemonSet's pod");
    cluster.kubectl(&["drain", "agent-2", "--ignore-daemonsets"]);
    wait_for_rollout(["current"; 2]);
    cluster.wait_for_field("daemonset/shipper", "/status/numberReady", 2);
    cluster.assert_tasks_match_pods();
}
