//! `--pod-network`: a CNI network that a DaemonSet installs, and the change to mesolet's own.

use std::fs;

use mesolet_integration::{Cluster, Machine, Runtime, http, pod, wait_for};
use serde_json::{Value, json};

use super::echo_server;

const NODE: &str = "node/agent-1";
const CONF_DIR: &str = "/var/lib/cni/net.d";
const NOT_READY: &str = "container runtime network not ready: NetworkReady=false reason:NetworkPluginNotReady";

#[test]
fn pods_wait_for_a_cni_network_on_cri() {
    let machine = Machine::without_runtime();
    pods_wait_for_the_cni_network(&machine, &start(&machine, Runtime::Cri));
}

#[test]
#[ignore = "make test-long"]
fn only_the_scheduler_changes_the_network_on_cri() {
    only_the_scheduler_changes_the_network(Runtime::Cri);
}

#[test]
#[ignore = "make test-long"]
fn only_the_scheduler_changes_the_network_on_docker() {
    only_the_scheduler_changes_the_network(Runtime::Docker);
}

fn start(machine: &Machine, runtime: Runtime) -> Cluster<'_> {
    let settings = machine.write("settings.yaml", "{pod-network: cni}");
    let settings = format!("--arg=scheduler=--settings={}", settings.display());
    machine.start_cluster(runtime, 1, &[&settings, "--arg=scheduler=--leader-elect=false"])
}

/// Writes a configuration for the real plugins, as flannel's and Calico's do.
fn installer() -> Value {
    let ipam = json!({"type": "host-local", "ranges": [[{"subnet": "10.66.0.0/24"}]]});
    let network = json!({"cniVersion": "1.0.0", "name": "theirs", "plugins": [{"type": "ptp", "ipam": ipam}]});
    let script = format!("echo '{network}' >/conf/new && mv /conf/new /conf/10-theirs.conflist; exec sleep 3600");
    let spec = json!({
        "hostNetwork": true,
        "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [{"name": "conf", "hostPath": {"path": CONF_DIR}}],
        "containers": [{"sh": script, "volumeMounts": [{"name": "conf", "mountPath": "/conf"}]}],
    });
    let labels = json!({"app": "installer"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("installer", spec)["spec"]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "installer"}, "spec": spec})
}

/// A pod that does not wait for its Node to be ready.
fn apply_eager_pod(cluster: &Cluster, name: &str) {
    let spec = json!({"tolerations": [{"operator": "Exists"}], "containers": [{"sh": echo_server(name)}]});
    cluster.apply(pod(name, spec));
}

#[track_caller]
fn wait_until_not_ready(cluster: &Cluster, words: &[&str]) {
    wait_for("the Node to be not ready", || {
        let conditions = cluster.get(NODE)["status"]["conditions"].take();
        let ready =
            conditions.as_array().into_iter().flatten().find(|it| it["type"] == "Ready" && it["status"] == "False");
        let message = ready.and_then(|it| it["message"].as_str()).unwrap_or_default();
        (message.starts_with(NOT_READY) && words.iter().all(|it| message.contains(it)))
            .then_some(())
            .ok_or(conditions.clone())
    });
}

/// The Node stays ready, and its only taint evicts no pod.
#[track_caller]
fn wait_for_conflict(cluster: &Cluster, file: &str) {
    wait_for("the Node to refuse new pods", || {
        let node = cluster.get(NODE);
        let holds = |kind: &str, words: &str| {
            let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
            conditions
                .any(|it| it["type"] == kind && it["status"] == "True" && it["message"].to_string().contains(words))
        };
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let taints = Vec::from_iter(taints.map(|it| json!([it["key"], it["effect"]])));
        let is_tainted = taints == [json!(["node.kubernetes.io/network-unavailable", "NoSchedule"])];
        (holds("Ready", "") && holds("NetworkUnavailable", file) && is_tainted).then_some(()).ok_or(node.clone())
    });
}

#[track_caller]
fn wait_for_refusal(cluster: &Cluster, pod: &str, words: &str) {
    wait_for("the sandbox to be refused", || {
        let events = cluster.list("events");
        events.iter().any(|it| it["involvedObject"]["name"] == pod && it["message"].to_string().contains(words))
    });
    assert_eq!(cluster.get(&format!("pod/{pod}"))["status"]["podIP"], Value::Null);
}

#[track_caller]
pub(crate) fn address(cluster: &Cluster, pod: &str) -> String {
    cluster.wait_for_condition(&format!("pod/{pod}"), "Ready")["status"]["podIP"].as_str().unwrap().to_owned()
}

fn pods_wait_for_the_cni_network(machine: &Machine, cluster: &Cluster) {
    machine.step("with no network, the Node is not ready, and no pod gets the bridge of an earlier executor");
    wait_until_not_ready(cluster, &["cni plugin not initialized", CONF_DIR]);
    // With a sandbox on the runtime, the executor cannot remove the stale file.
    let tolerations = json!([{"operator": "Exists"}]);
    cluster.apply(pod("on-host", json!({"hostNetwork": true, "tolerations": tolerations, "containers": [{}]})));
    cluster.wait_for_field("pod/on-host", "/status/phase", "Running");
    let ipam = json!({"type": "host-local", "subnet": "10.244.77.0/24"});
    let plugins = json!([{"type": "bridge", "bridge": "mesolet0a1b2c", "ipam": ipam}]);
    let stale = json!({"cniVersion": "0.4.0", "name": "mesolet0a1b2c", "plugins": plugins});
    fs::write(cluster.host("agent-1").path(CONF_DIR).join("zz-mesolet.conflist"), stale.to_string()).unwrap();
    apply_eager_pod(cluster, "eager");
    cluster.apply(pod("patient", json!({"containers": [{}]})));
    wait_for_refusal(cluster, "eager", "cni plugin not initialized");
    wait_until_not_ready(cluster, &[]);
    assert_eq!(cluster.get("pod/patient")["spec"]["nodeName"], Value::Null);

    machine.step("a DaemonSet installs the network, and both pods get its addresses");
    cluster.apply(installer());
    for pod in ["eager", "patient"] {
        assert!(address(cluster, pod).starts_with("10.66.0."), "{pod}");
    }
    let traces = cluster.on("agent-1", &["sh", "-c", "ip link; iptables-save"]).success().stdout;
    assert!(!traces.contains("mesolet"), "{traces}");
}

fn only_the_scheduler_changes_the_network(runtime: Runtime) {
    let machine = &Machine::without_runtime();
    let cluster = &start(machine, runtime);
    pods_wait_for_the_cni_network(machine, cluster);
    let restart_scheduler = |settings: &str, meanwhile: &[&str], rollout: &str| {
        cluster.stop("scheduler");
        machine.write("settings.yaml", settings);
        cluster.kubectl(meanwhile);
        cluster.start("scheduler");
        wait_for(&format!("the rollout to be {rollout}"), || {
            http::get("10.201.0.1:10251", "/api/v1/agents")
                .and_then(http::Reply::ok)
                .is_ok_and(|it| it.json()[0]["rollout"] == rollout)
        });
    };
    machine.step("with no flag the network stays, even if the scheduler's record of it is gone");
    // The loss comes first: the generation then restarts from the clock, which two earlier schedulers would be ahead of.
    restart_scheduler("{}", &["delete", "configmap/mesolet", "--namespace=kube-system"], "current");
    assert!(cluster.log("control", "scheduler").contains("taking --pod-network cni, since the pod default/installer-"));
    restart_scheduler("{}", &["version"], "current");
    assert_eq!(cluster.log("control", "scheduler").matches("taking --pod-network").count(), 1);

    machine.step("another network takes a new executor, which takes no pod while the file is there");
    restart_scheduler("{pod-network: mesolet}", &["delete", "daemonset/installer"], "needsRestart");
    cluster.apply(pod("between", json!({"containers": [{}]})));
    assert!(address(cluster, "between").starts_with("10.66.0."));
    let mut restart = machine.mesolet(&["node", "restart", "agent-1", "--force"]);
    let restart = machine.spawn(restart.env("KUBECONFIG", cluster.kubeconfig()));
    let file = format!("{CONF_DIR}/10-theirs.conflist");
    wait_for_conflict(cluster, &file);
    cluster.on("agent-1", &["rm", &file]).success();
    restart.wait().success();
    cluster.apply(pod("first", json!({"containers": [{"sh": echo_server("first")}]})));
    let first = address(cluster, "first");
    assert!(first.starts_with("10.244."), "{first}");

    machine.step("a file that comes later takes no pod, and leaves the running ones alone");
    cluster.apply(installer());
    wait_for_conflict(cluster, &file);
    cluster.apply(pod("third", json!({"containers": [{}]})));
    apply_eager_pod(cluster, "second");
    wait_for_refusal(cluster, "second", &file);
    assert_eq!(cluster.get("pod/third")["spec"]["nodeName"], Value::Null);
    assert!(
        cluster.kubectl(&["get", "--raw", "/api/v1/namespaces/default/pods/first:8080/proxy/"]).starts_with("first")
    );
    cluster.kubectl(&["delete", "daemonset/installer"]);
    cluster.on("agent-1", &["rm", &file]).success();
    for pod in ["second", "third"] {
        assert!(address(cluster, pod).starts_with("10.244."), "{pod}");
    }
    assert_eq!(address(cluster, "first"), first);
}
