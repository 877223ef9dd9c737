//! Two schedulers and a Lease. They serve the executor, kube-proxy and the CNI plugins, as on a real cluster.

use mesolet_integration::{Machine, Runtime, Signal, pod, wait_for};
use serde_json::{Value, json};

use super::Scheduler;

const CONTROLLERS: &str = "--controllers=certificatesigningrequest-signing-controller,node-ipam-controller,\
    node-lifecycle-controller,replicaset-controller";

#[test]
fn a_standby_finishes_the_rollout_of_a_frozen_leader() {
    rollout(3, Signal::SIGSTOP, "15s");
}

#[test]
#[ignore = "make test-long"]
fn a_standby_finishes_the_rollout_of_fifty_pods_of_a_killed_leader() {
    // So many pods starting beside the API server can starve it for longer than the default Lease.
    rollout(50, Signal::SIGKILL, "60s");
}

fn rollout(count: usize, fault: Signal, lease: &str) {
    let machine = &Machine::start(Runtime::Docker);
    let api = machine.start_control_plane();
    api.start_controllers(&[CONTROLLERS]);
    api.apply(include_str!("../../../../deploy/rbac.yaml"));
    let mesos = machine.start_mesos(&["--hostname=node1", "--resources=cpus:8;mem:8192"]);
    let kubeconfig = api.kubeconfig_for("mesolet-scheduler", None);
    let flags = [
        "--master",
        mesos.master(),
        "--kubeconfig",
        kubeconfig.to_str().unwrap(),
        "--leader-elect-lease-duration",
        lease,
    ];
    let leader = Scheduler::start(machine, 10251, &flags);
    leader.wait_until_ready();
    let standby = Scheduler::start(machine, 10252, &flags);
    standby.process.wait_for_stderr("standing by");

    let mut template = pod("", json!({"automountServiceAccountToken": false, "containers": [{}]}));
    template = json!({"metadata": {"labels": {"app": "a"}}, "spec": template["spec"]});
    let scale = |replicas: usize| {
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": "a"}}, "template": template});
        api.apply(json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "a"}, "spec": spec}));
    };
    machine.step("the leader launches a pod, whose executor fetches kube-proxy");
    scale(1);
    api.wait_for_field("replicaset/a", "/status/readyReplicas", 1);
    let sandboxes = machine.dir().join("agent");
    let is_fetched_proxy =
        |program: &String| program.starts_with(sandboxes.to_str().unwrap()) && program.ends_with("/kube-proxy");
    wait_for("the fetched kube-proxy", || {
        machine.processes().iter().any(|it| it.args.first().is_some_and(is_fetched_proxy))
    });
    machine.step("the leader fails during a rollout, and the standby takes over");
    scale(count - 1);
    wait_for("the leader to be half way", || leader.metric("launches_total") >= count.div_ceil(2) as f64);
    leader.process.signal(fault);
    scale(count);

    standby.wait_until_ready();
    if fault == Signal::SIGSTOP {
        leader.process.signal(Signal::SIGCONT);
        assert!(leader.process.wait().expect_code(1).stderr.contains("lost its Lease"));
    }
    machine.step("every pod runs exactly once");
    api.wait_for_field("replicaset/a", "/status/readyReplicas", count);
    assert_eq!(standby.metric("subscriptions_total"), 1.0, "the old leader did not take the framework back");
    let pods = api.list("pods");
    assert!(pods.len() == count && pods.iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));
    assert_eq!(machine.containers().iter().filter(|container| !container.sandbox).count(), count);
    wait_for("one task a pod", || mesos.tasks().iter().filter(|task| task["state"] == "TASK_RUNNING").count() == count);

    machine.step("a scheduler that is stopped releases its Lease");
    standby.process.signal(Signal::SIGTERM);
    standby.process.wait().success();
    assert_eq!(api.get("-n kube-system lease/mesolet")["spec"]["holderIdentity"], Value::Null);
    machine.step("teardown leaves nothing");
    // `teardown` finds the master's address in the ConfigMap.
    machine.output(machine.mesolet(&["teardown", "--yes", "--kubeconfig"]).arg(api.kubeconfig())).success();
    machine.assert_clean();
}
