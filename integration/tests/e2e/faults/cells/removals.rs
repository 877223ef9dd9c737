//! Someone else removes or rewinds what mesolet relies on: containers, a Node, the ConfigMap, or etcd itself.

use std::fs;

use mesolet_integration::{Runtime, Signal, http, wait_for};
use mesolet_runtime::{ContainerState, Kind, Labels, Options};
use serde_json::{Value, json};

use super::processes::replace;
use super::stories::pod_of;
use super::{Cell, Harm, Scope};
use crate::faults::invariants::{has_ended, holds, name, uid};
use crate::faults::rig::{AGENTS, Rig};
use crate::faults::witness;
use crate::faults::workload::{SERVE, has_noted, manifest, pinned};

const VICTIM: &str = AGENTS[0];
const CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/mesolet";
/// More than the cluster writes by itself while the cell lasts, so that the restored etcd stays behind.
const LOST_REVISIONS: usize = 1500;
const LATER_PORT: u16 = 30083;

pub(super) fn cells() -> Vec<Cell> {
    vec![
        Cell::new("pruned-containers", Harm::None, Scope::Staged, pruned_containers),
        Cell::new("deleted-node", Harm::Unready, Scope::Staged, deleted_node),
        Cell::new("deleted-config-map", Harm::None, Scope::Staged, deleted_config_map),
        Cell::new("restored-etcd", Harm::AllUnready, Scope::Last, restored_etcd),
    ]
}

/// A pod's init container and two of its three others end, the last of them unseen, and are removed before a new
/// child looks. Each notes its start under a name of its own, so the ledger shows any second run.
fn pruned_containers(rig: &Rig) {
    rig.release();
    // Docker's prune waits for a container that is being started.
    wait_for("the held start", || holds(&pod_of(rig, "starting"), "Ready"));
    wait_for("the held exit", || has_ended(&pod_of(rig, "exiting")));

    let pod_name = format!("pruned-{}", rig.next_serial());
    let container = |name: &str, script: &str| {
        let mut container = manifest(rig, &pod_name, script)["spec"]["containers"][0].take();
        container["name"] = name.into();
        container["env"][0] = json!({"name": "NAME", "value": format!("{pod_name}-{name}")});
        container
    };
    let mut pod = pinned(manifest(rig, &pod_name, SERVE), VICTIM);
    pod["spec"]["restartPolicy"] = "Never".into();
    pod["spec"]["initContainers"] = json!([container("init", "started")]);
    let unseen = format!("started; until [ -e /ledger/{pod_name} ]; do sleep 0.2; done");
    pod["spec"]["containers"] =
        json!([container("seen", "started; exit 3"), container("serving", SERVE), container("unseen", &unseen)]);
    rig.api.create("pods", &pod).unwrap();
    let state_is = |list: &str, index: usize, state: &str| {
        wait_for(&format!("{list}[{index}] to be {state}"), || {
            let status = pod_of(rig, "pruned")["status"].take();
            Some(status[list][index]["state"][state].clone()).filter(Value::is_object).ok_or(status.to_string())
        })
    };
    state_is("containerStatuses", 0, "terminated");
    state_is("containerStatuses", 2, "running");
    let unseen = pod_of(rig, "pruned")["status"]["containerStatuses"][2]["containerID"].as_str().unwrap().to_owned();

    let child = rig.process(VICTIM, "child", None);
    child.signal(Signal::SIGSTOP);
    rig.machine.write(format!("ledger/{pod_name}"), "");
    wait_for("the last of them to be pruned", || prune(rig).iter().any(|id| unseen.ends_with(id)));
    replace(rig, "child", Signal::SIGKILL);

    assert_eq!(state_is("containerStatuses", 2, "terminated")["reason"], "ContainerStatusUnknown");
    assert_eq!(state_is("containerStatuses", 0, "terminated")["exitCode"], 3);
    assert_eq!(state_is("initContainerStatuses", 0, "terminated")["reason"], "Completed");
    assert!(holds(&pod_of(rig, "pruned"), "Initialized"));
    // It can never be Ready again, so the cluster is not at rest while it is there.
    rig.api.delete(&format!("pods/{pod_name}"), None).unwrap();
}

/// As `docker container prune` and `crictl rm` do. Returns the IDs of the containers that went.
fn prune(rig: &Rig) -> Vec<String> {
    let host = rig.host(VICTIM);
    if rig.runtime == Runtime::Docker {
        let reply =
            http::request(host.path("/run/docker.sock").to_str().unwrap(), "POST", "/containers/prune", &[], b"");
        let pruned = reply.and_then(http::Reply::ok).unwrap().json()["ContainersDeleted"].take();
        return serde_json::from_value::<Option<_>>(pruned).unwrap().unwrap_or_default();
    }
    let endpoint = format!("unix://{}", host.path("/run/containerd/containerd.sock").display());
    let options =
        Options { runtime: Some(Kind::Cri), container_runtime_endpoint: Some(endpoint), ..Options::default() };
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

fn deleted_node(rig: &Rig) {
    let path = format!("/api/v1/nodes/{VICTIM}");
    let old = rig.api.get(&path).unwrap();
    rig.api.delete(&path, None).unwrap();
    rig.release();
    let new =
        wait_for("a new Node", || rig.api.get(&path).ok().filter(|it| uid(it) != uid(&old) && holds(it, "Ready")));
    assert_eq!(new["spec"]["podCIDR"], old["spec"]["podCIDR"]);
}

/// Once under the leader's eyes, and once while there is no scheduler.
fn deleted_config_map(rig: &Rig) {
    let framework = || {
        wait_for("the ConfigMap", || {
            let journal = rig.api.get(CONFIG_MAP).ok()?["data"]["journal.json"].as_str()?.parse::<Value>().unwrap();
            journal["framework"].as_str().map(str::to_owned)
        })
    };
    let before = framework();
    rig.api.delete(CONFIG_MAP, None).unwrap();
    rig.release();
    assert_eq!(framework(), before);

    rig.cluster.stop("scheduler");
    rig.api.delete(CONFIG_MAP, None).unwrap();
    rig.cluster.start("scheduler");
    assert_eq!(framework(), before);
    let frameworks = rig.ask("GET_FRAMEWORKS").unwrap();
    assert_eq!(frameworks["frameworks"].as_array().unwrap().len(), 1, "{frameworks}");
}

/// The copy holds each pod in its stage. By the restore all have moved on, and one more runs that the copy lacks. As
/// Kubernetes's manual asks, its control plane is restarted. Nothing of mesolet is.
fn restored_etcd(rig: &Rig) {
    const CONTROL_PLANE: [&str; 3] = ["kube-controller-manager", "kube-apiserver", "etcd"];
    let dir = rig.cluster.dir();
    let etcdctl = |args: &str| {
        let keys = "--cacert=pki/etcd-ca.crt --cert=pki/etcd.crt --key=pki/etcd.key";
        let script = format!("cd {}; etcdctl --endpoints=https://127.0.0.1:2379 {keys} {args}", dir.display());
        rig.cluster.on("control", &["sh", "-ec", &script]).success();
    };
    let run = |prefix: &str| {
        let name = format!("{prefix}-{}", rig.next_serial());
        wait_for("a pod to be made", || rig.api.create("pods", &pinned(manifest(rig, &name, SERVE), VICTIM)));
        wait_for(&format!("{name} to start"), || has_noted(rig, "started", &name));
    };
    etcdctl("snapshot save copy.db");
    let stopping = format!("pods/{}", name(&pod_of(rig, "stopping")));
    rig.release();
    rig.api.create("configmaps", &json!({"metadata": {"name": "counter"}})).unwrap();
    for count in 0..LOST_REVISIONS {
        rig.api.merge("configmaps/counter", &json!({"data": {"count": count.to_string()}})).unwrap();
    }
    run("forgotten");
    for app in ["launching", "pulling", "starting"] {
        wait_for(&format!("{app} to run"), || holds(&pod_of(rig, app), "Ready"));
    }
    wait_for("the exit", || has_ended(&pod_of(rig, "exiting")));
    wait_for("the deletion", || rig.api.get(&stopping).is_ok_and(|pod| pod.is_null()));

    CONTROL_PLANE.iter().for_each(|part| rig.cluster.stop(part));
    fs::rename(dir.join("etcd"), dir.join("etcd.lost")).unwrap();
    let peer = "https://127.0.0.1:2380";
    etcdctl(&format!(
        "snapshot restore copy.db --data-dir=etcd --name=local --initial-cluster=local={peer} \
         --initial-advertise-peer-urls={peer}"
    ));
    CONTROL_PLANE.iter().rev().for_each(|part| rig.cluster.start(part));
    wait_for("the restored state", || rig.api.get("configmaps/counter").is_ok_and(|it| it.is_null()));
    run("later");
    let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": LATER_PORT}]);
    let spec = json!({"type": "NodePort", "selector": {"app": "later"}, "ports": ports});
    rig.api.create("services", &json!({"metadata": {"name": "later"}, "spec": spec})).unwrap();
    for agent in AGENTS {
        let address = format!("{}:{LATER_PORT}", rig.host(agent).address);
        wait_for(&format!("the new Service to answer on {agent}"), || witness::fetch(&address));
    }
}
