//! A Node that is deleted, and whose pod CIDR is given to another Node.

use mesolet_integration::{Machine, Runtime, pod, wait_for};
use serde_json::json;

use super::echo_server;

#[test]
#[ignore = "make test-long"]
fn pods_move_to_a_new_range_if_theirs_has_gone_to_another_node_on_cri() {
    pods_move_to_a_new_range(Runtime::Cri);
}

#[test]
#[ignore = "make test-long"]
fn pods_move_to_a_new_range_if_theirs_has_gone_to_another_node_on_docker() {
    pods_move_to_a_new_range(Runtime::Docker);
}

fn pods_move_to_a_new_range(runtime: Runtime) {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(runtime, 1, &["--arg=scheduler=--leader-elect=false"]);
    for (name, policy) in [("server", "Always"), ("once", "Never")] {
        cluster.apply(pod(name, json!({"restartPolicy": policy, "containers": [{"sh": echo_server(name)}]})));
    }
    let [before, _] = ["pod/server", "pod/once"].map(|pod| cluster.wait_for_condition(pod, "Ready"));
    let range = cluster.get("node/agent-1")["spec"]["podCIDR"].take();
    cluster.stop("scheduler");
    cluster.kubectl(&["delete", "node/agent-1"]);
    let spec = json!({"podCIDR": range});
    cluster.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}, "spec": spec}));
    cluster.start("scheduler");

    wait_for("a new address", || {
        let ip = cluster.get("pod/server")["status"]["podIP"].take();
        ip.is_string() && ip != before["status"]["podIP"]
    });
    let path = "/api/v1/namespaces/default/pods/server:8080/proxy/";
    wait_for("an answer there", || cluster.try_kubectl(&["get", "--raw", path]).stdout.starts_with("server"));
    wait_for("the old range's bridge and rules to go", || {
        let network = cluster.on("agent-1", &["sh", "-c", "ip route; iptables-save"]).success().stdout;
        (!network.contains(range.as_str().unwrap())).then_some(()).ok_or(network)
    });
    let once = cluster.wait_for_field("pod/once", "/status/phase", "Failed");
    assert_eq!(once["status"]["containerStatuses"][0]["restartCount"], 0);
}
