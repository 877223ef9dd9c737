//! Someone else removes or rewinds what mesolet relies on: containers, a Node, the ConfigMap, or etcd itself.

use std::fs;

use mesolet_integration::{Runtime, Signal, http, wait_for};
use mesolet_runtime::{ContainerState, Labels, RuntimeKind, RuntimeOptions};
use serde_json::{Value, json};

use super::processes::replace;
use super::scenarios::pod_of;
use super::{Cell, Impact, Timing};
use crate::faults::invariants::{has_condition, has_ended, name, uid};
use crate::faults::monitor;
use crate::faults::testbed::{AGENTS, Testbed};
use crate::faults::workload::{SERVE, has_recorded, manifest, pinned};

const VICTIM: &str = AGENTS[0];
const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/mesolet";
/// More than the cluster writes by itself while the cell lasts, so that the restored etcd stays behind.
const LOST_REVISIONS: usize = 1500;
const LATER_PORT: u16 = 30083;

pub(super) fn cells() -> Vec<Cell> {
    vec![
        Cell::new("pruned-containers", Impact::None, Timing::HeldPods, pruned_containers),
        Cell::new("deleted-node", Impact::Unready, Timing::HeldPods, deleted_node),
        Cell::new("deleted-config-map", Impact::None, Timing::HeldPods, deleted_config_map),
        Cell::new("restored-etcd", Impact::AllUnready, Timing::Last, restored_etcd),
    ]
}

/// A pod's init container and two of its three others end, the last while the child is frozen, and are removed before
/// a new child lists them. Each records its start under a name of its own, so the ledger shows any second run.
fn pruned_containers(testbed: &Testbed) {
    testbed.release();
    // Docker's prune waits for a container that is being started.
    wait_for("the held start", || has_condition(&pod_of(testbed, "starting"), "Ready"));
    wait_for("the held exit", || has_ended(&pod_of(testbed, "exiting")));

    let pod_name = format!("pruned-{}", testbed.next_serial());
    let container = |name: &str, script: &str| {
        let mut container = manifest(testbed, &pod_name, script)["spec"]["containers"][0].take();
        container["name"] = name.into();
        container["env"][0] = json!({"name": "NAME", "value": format!("{pod_name}-{name}")});
        container
    };
    let mut pod = pinned(manifest(testbed, &pod_name, SERVE), VICTIM);
    pod["spec"]["restartPolicy"] = "Never".into();
    pod["spec"]["initContainers"] = json!([container("init", "started")]);
    let unseen = format!("started; until [ -e /ledger/{pod_name} ]; do sleep 0.2; done");
    pod["spec"]["containers"] =
        json!([container("seen", "started; exit 3"), container("serving", SERVE), container("unseen", &unseen)]);
    testbed.api.create("pods", &pod).unwrap();
    let state_is = |list: &str, index: usize, state: &str| {
        wait_for(&format!("{list}[{index}] to be {state}"), || {
            let status = pod_of(testbed, "pruned")["status"].take();
            Some(status[list][index]["state"][state].clone()).filter(Value::is_object).ok_or(status.to_string())
        })
    };
    state_is("containerStatuses", 0, "terminated");
    state_is("containerStatuses", 2, "running");
    let unseen =
        pod_of(testbed, "pruned")["status"]["containerStatuses"][2]["containerID"].as_str().unwrap().to_owned();

    let child = testbed.process(VICTIM, "child", None);
    child.signal(Signal::SIGSTOP);
    testbed.machine.write(format!("ledger/{pod_name}"), "");
    wait_for("the last of them to be pruned", || prune(testbed).iter().any(|id| unseen.ends_with(id)));
    replace(testbed, "child", Signal::SIGKILL);

    assert_eq!(state_is("containerStatuses", 2, "terminated")["reason"], "ContainerStatusUnknown");
    assert_eq!(state_is("containerStatuses", 0, "terminated")["exitCode"], 3);
    assert_eq!(state_is("initContainerStatuses", 0, "terminated")["reason"], "Completed");
    assert!(has_condition(&pod_of(testbed, "pruned"), "Initialized"));
    // The pod can never be Ready again, so the cluster would not become stable with it.
    testbed.api.delete(&format!("pods/{pod_name}"), None).unwrap();
}

/// As `docker container prune` and `crictl rm` do. Returns the IDs of the containers that went.
fn prune(testbed: &Testbed) -> Vec<String> {
    let host = testbed.host(VICTIM);
    if testbed.runtime == Runtime::Docker {
        let reply =
            http::request(host.path("/run/docker.sock").to_str().unwrap(), "POST", "/containers/prune", &[], b"");
        let pruned = reply.and_then(http::Reply::ok).unwrap().json()["ContainersDeleted"].take();
        return serde_json::from_value::<Option<_>>(pruned).unwrap().unwrap_or_default();
    }
    let endpoint = format!("unix://{}", host.path("/run/containerd/containerd.sock").display());
    let options = RuntimeOptions {
        runtime: Some(RuntimeKind::Cri),
        container_runtime_endpoint: Some(endpoint),
        ..RuntimeOptions::default()
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let runtime = mesolet_runtime::connect(&options).await.unwrap();
        let mut pruned = Vec::new();
        for listed in runtime.list(&Labels::new()).await.unwrap().containers {
            let status = runtime.container(&listed.id).await.unwrap();
            if status.is_some_and(|it| matches!(it.state, ContainerState::Exited(_))) {
                runtime.remove_container(&listed.id).await.unwrap();
                pruned.push(listed.id.0);
            }
        }
        pruned
    })
}

fn deleted_node(testbed: &Testbed) {
    let path = format!("/api/v1/nodes/{VICTIM}");
    let old = testbed.api.get(&path).unwrap();
    testbed.api.delete(&path, None).unwrap();
    testbed.release();
    let new = wait_for("a new Node", || {
        testbed.api.get(&path).ok().filter(|it| uid(it) != uid(&old) && has_condition(it, "Ready"))
    });
    assert_eq!(new["spec"]["podCIDR"], old["spec"]["podCIDR"]);
}

/// Deletes the ConfigMap once while the scheduler runs, and once while it is stopped.
fn deleted_config_map(testbed: &Testbed) {
    let framework = || {
        wait_for("the ConfigMap", || {
            let journal = testbed.api.get(CONFIG_MAP).ok()?["data"]["journal.json"].as_str()?.parse::<Value>().unwrap();
            journal["framework"].as_str().map(str::to_owned)
        })
    };
    let before = framework();
    testbed.api.delete(CONFIG_MAP, None).unwrap();
    testbed.release();
    assert_eq!(framework(), before);

    testbed.cluster.stop("scheduler");
    testbed.api.delete(CONFIG_MAP, None).unwrap();
    testbed.cluster.start("scheduler");
    assert_eq!(framework(), before);
    let frameworks = testbed.query("GET_FRAMEWORKS").unwrap();
    assert_eq!(frameworks["frameworks"].as_array().unwrap().len(), 1, "{frameworks}");
}

/// The snapshot has each pod in its held stage. By the restore all have moved on, and one more pod runs that the
/// snapshot lacks. Kubernetes's control plane is restarted, as its manual asks, but no part of mesolet is.
fn restored_etcd(testbed: &Testbed) {
    const CONTROL_PLANE: [&str; 3] = ["kube-controller-manager", "kube-apiserver", "etcd"];
    let dir = testbed.cluster.dir();
    let etcdctl = |args: &str| {
        let keys = "--cacert=pki/etcd-ca.crt --cert=pki/etcd.crt --key=pki/etcd.key";
        let script = format!("cd {}; etcdctl --endpoints=https://127.0.0.1:2379 {keys} {args}", dir.display());
        testbed.cluster.on("control", &["sh", "-ec", &script]).success();
    };
    let run = |prefix: &str| {
        let name = format!("{prefix}-{}", testbed.next_serial());
        wait_for("a pod to be made", || testbed.api.create("pods", &pinned(manifest(testbed, &name, SERVE), VICTIM)));
        wait_for(&format!("{name} to start"), || has_recorded(testbed, "started", &name));
    };
    etcdctl("snapshot save copy.db");
    let stopping = format!("pods/{}", name(&pod_of(testbed, "stopping")));
    testbed.release();
    testbed.api.create("configmaps", &json!({"metadata": {"name": "counter"}})).unwrap();
    for count in 0..LOST_REVISIONS {
        testbed.api.merge("configmaps/counter", &json!({"data": {"count": count.to_string()}})).unwrap();
    }
    run("forgotten");
    for app in ["launching", "pulling", "starting"] {
        wait_for(&format!("{app} to run"), || has_condition(&pod_of(testbed, app), "Ready"));
    }
    wait_for("the exit", || has_ended(&pod_of(testbed, "exiting")));
    wait_for("the deletion", || testbed.api.get(&stopping).is_ok_and(|pod| pod.is_null()));

    CONTROL_PLANE.iter().for_each(|part| testbed.cluster.stop(part));
    fs::rename(dir.join("etcd"), dir.join("etcd.lost")).unwrap();
    let peer = "https://127.0.0.1:2380";
    etcdctl(&format!(
        "snapshot restore copy.db --data-dir=etcd --name=local --initial-cluster=local={peer} \
         --initial-advertise-peer-urls={peer}"
    ));
    CONTROL_PLANE.iter().rev().for_each(|part| testbed.cluster.start(part));
    wait_for("the restored state", || testbed.api.get("configmaps/counter").is_ok_and(|it| it.is_null()));
    run("later");
    let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": LATER_PORT}]);
    let spec = json!({"type": "NodePort", "selector": {"app": "later"}, "ports": ports});
    testbed.api.create("services", &json!({"metadata": {"name": "later"}, "spec": spec})).unwrap();
    for agent in AGENTS {
        let address = format!("{}:{LATER_PORT}", testbed.host(agent).address);
        wait_for(&format!("the new Service to answer on {agent}"), || monitor::fetch(&address));
    }
}
