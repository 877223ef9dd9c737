//! Kubernetes's controllers on a local cluster.

use std::fs;

use mesolet_integration::{Cluster, Machine, Runtime, Signal, wait_for};
use serde_json::{Value, json};

use super::{FOREVER, kubectl, pod, spec, workload};

pub(super) fn daemon_set(cluster: &Cluster) {
    assert_eq!(cluster.mesos("GET_EXECUTORS")["executors"].as_array().unwrap().len(), 2);
    cluster.apply(workload("DaemonSet", "everywhere", spec(FOREVER, json!({})), json!({})));
    cluster.wait_for_field("daemonset/everywhere", "/status/numberReady", 2);
    assert_eq!(cluster.mesos("GET_EXECUTORS")["executors"].as_array().unwrap().len(), 2);
    cluster.assert_tasks_match_pods();
}

pub(super) fn stateful_set(cluster: &Cluster) {
    // Only agent-2 has this directory: each agent has a /var/lib of its own.
    cluster.on("agent-2", &["mkdir", "/var/lib/disk"]).success();
    let term =
        json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["agent-2"]}]});
    cluster.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": {
        "capacity": {"storage": "1Mi"}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/var/lib/disk"},
        "persistentVolumeReclaimPolicy": "Retain", "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }}));
    let mounts = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}});
    let more = json!({
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"},
    });
    cluster.apply(workload("StatefulSet", "db", spec(&format!("echo run >>/data/runs; {FOREVER}"), mounts), more));
    let runs = |expected: &str| {
        let file = cluster.dir().join("hosts/agent-2/var/lib/disk/runs");
        wait_for(&format!("{expected:?} in the volume"), || fs::read_to_string(&file).is_ok_and(|it| it == expected));
    };
    runs("run\n");
    cluster.wait_for_field("pv/disk", "/spec/claimRef/name", "data-db-0");
    kubectl(cluster, "delete pod db-0 --wait=false");
    runs("run\nrun\n");
    kubectl(cluster, "delete statefulset db --wait=false");
    cluster.wait_for_field("pv/disk", "/status/phase", "Released");
}

pub(super) fn quota(cluster: &Cluster) {
    kubectl(cluster, "create namespace small");
    kubectl(cluster, "-n small create quota one --hard=pods=1");
    cluster.wait_for_field("-n small quota/one", "/status/hard/pods", "1");
    cluster.apply(json!({
        "apiVersion": "v1", "kind": "ReplicationController", "metadata": {"namespace": "small", "name": "two"},
        "spec": {"replicas": 2, "template": {"metadata": {"labels": {"app": "two"}}, "spec": spec(FOREVER, json!({}))}},
    }));
    cluster.wait_for_field("-n small rc/two", "/status/readyReplicas", 1);
    cluster.wait_for_condition("-n small rc/two", "ReplicaFailure");
    kubectl(cluster, "delete namespace small --wait=false");
    cluster.wait_until_gone("namespace/small");
}

pub(super) fn cron_job(cluster: &Cluster) {
    let template = json!({"spec": spec("echo tick", json!({"restartPolicy": "Never"}))});
    cluster.apply(json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "clock"}, "spec": {
        "schedule": "@every 5s", "concurrencyPolicy": "Forbid", "jobTemplate": {"spec": {"template": template}},
    }}));
    let done =
        wait_for("a Job to complete", || cluster.list("jobs").into_iter().find(|job| job["status"]["succeeded"] == 1));
    assert_eq!(kubectl(cluster, &format!("logs job/{}", done["metadata"]["name"].as_str().unwrap())), "tick\n");
    kubectl(cluster, "delete cronjob clock --wait=false");
}

/// Both controllers work by timers of tens of seconds.
#[test]
#[ignore = "make test-long"]
fn controllers_remove_ended_pods_and_those_of_a_dead_node() {
    let machine = Machine::without_runtime();
    let flags = [
        "--arg=kube-controller-manager=--terminated-pod-gc-threshold=1",
        "--arg=kube-controller-manager=--node-monitor-grace-period=25s",
        "--arg=kube-apiserver=--default-unreachable-toleration-seconds=1",
        "--arg=kube-apiserver=--default-not-ready-toleration-seconds=1",
    ];
    let cluster = machine.start_cluster(Runtime::Cri, 2, &flags);
    for name in ["a", "b", "c"] {
        let mut once = pod(name, spec("true", json!({"restartPolicy": "Never"})));
        once["metadata"]["labels"]["app"] = "once".into();
        cluster.apply(once);
    }
    cluster.apply(workload("Deployment", "kept", spec(FOREVER, json!({})), json!({})));
    cluster.wait_for_field("deployment/kept", "/status/readyReplicas", 1);
    machine.check("ended pods are garbage collected", || {
        wait_for("all but one ended pod to go", || cluster.list("pods -l app=once").len() == 1);
    });

    machine.step("the pod of a dead node is replaced");
    let first = cluster.list("pods -l app=kept").remove(0);
    let node = first["spec"]["nodeName"].as_str().unwrap();
    super::commands::signal_host(&cluster, node, Signal::SIGKILL);
    let elsewhere = |pod: &Value| pod["spec"]["nodeName"] != node && pod["status"]["phase"] == "Running";
    wait_for("the pod to be replaced", || cluster.list("pods -l app=kept").iter().any(elsewhere));
    assert_eq!(cluster.local("status", &[]).code, 1);

    machine.step("the old pod goes when its agent returns");
    // The agent comes back without its executor, which settles what became of the first pod.
    cluster.local("up", &[]).success();
    cluster.wait_until_gone(&format!("pod/{}", first["metadata"]["name"].as_str().unwrap()));
    cluster.assert_tasks_match_pods();
}
