//! `mesolet local up`, and everyday use of Kubernetes on that cluster.

mod commands;
mod controllers;
mod verbs;

use std::thread;

use mesolet_integration::{Cluster, IMAGE, Machine, Runtime};
use serde_json::{Value, json};

const FOREVER: &str = "trap exit TERM; sleep 3600 & wait";
const QUICK_CONTROLLERS: [&str; 3] = [
    "--arg=agent=--resources=cpus:8;mem:8192",
    "--arg=kube-controller-manager=--pvclaimbinder-sync-period=2s",
    "--arg=kube-controller-manager=--node-monitor-grace-period=40s",
];

/// A pod's spec with one container, `main`, and `more` laid over it.
fn spec(script: &str, more: Value) -> Value {
    let main = json!({"name": "main", "image": IMAGE, "command": ["sh", "-c", script]});
    let mut spec = json!({"terminationGracePeriodSeconds": 5, "containers": [main]});
    for (key, value) in more.as_object().unwrap() {
        let place = if key == "volumeMounts" { &mut spec["containers"][0] } else { &mut spec };
        place[key] = value.clone();
    }
    spec
}

fn pod(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec})
}

/// An object of `apps/v1`, with `more` as the rest of its spec.
fn workload(kind: &str, name: &str, pod: Value, mut more: Value) -> Value {
    more["selector"] = json!({"matchLabels": {"app": name}});
    more["template"] = json!({"metadata": {"labels": {"app": name}}, "spec": pod});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": more})
}

/// Runs a line of `kubectl` whose arguments hold no space.
#[track_caller]
fn kubectl(cluster: &Cluster, line: &str) -> String {
    cluster.kubectl(&Vec::from_iter(line.split(' ')))
}

/// The checks share one cluster, and run side by side as far as they can.
fn kubernetes_works(runtime: Runtime) {
    let machine = &Machine::without_runtime();
    let cluster = &machine.start_cluster(runtime, 2, &QUICK_CONTROLLERS);
    machine.check("every agent has an executor, and gets a DaemonSet's pod", || controllers::daemon_set(cluster));
    thread::scope(|scope| {
        scope.spawn(|| machine.check("kubectl's streaming commands reach a pod", || verbs::streams(machine, cluster)));
        scope.spawn(|| {
            machine.check("a Deployment serves, rolls out and scales", || verbs::deployment(cluster));
            machine.check("a pod calls the API server as its service account", || verbs::service_account(cluster));
        });
        scope.spawn(|| {
            machine.check("a StatefulSet keeps its claim until it is deleted", || controllers::stateful_set(cluster));
            machine.check("a quota limits a ReplicationController", || controllers::quota(cluster));
        });
        scope.spawn(|| {
            machine.check("a CronJob makes Jobs that complete", || controllers::cron_job(cluster));
            if runtime == Runtime::Docker {
                machine.check("a pod builds an image that the next pod runs", || verbs::image_build(cluster));
            }
        });
    });
    machine.check("Mesos's tasks match the pods", || cluster.assert_tasks_match_pods());
    machine.check("a drain moves pods, and a forced deletion ends the task", || {
        verbs::drain_and_force_delete(cluster);
        cluster.assert_tasks_match_pods();
    });
    machine.check("node restart replaces the executor, and leaves an operator's cordon", || {
        kubectl(cluster, "cordon agent-2");
        let executor =
            || cluster.get("node/agent-2")["metadata"]["annotations"]["k8s.mesosphere.io/executor-id"].take();
        let (before, mut restart) = (executor(), machine.mesolet(&["node", "restart", "agent-2", "--force"]));
        machine.output(restart.arg("--kubeconfig").arg(cluster.kubeconfig())).success();
        assert!(executor().is_string() && executor() != before);
        assert_eq!(cluster.get("node/agent-2")["spec"]["unschedulable"], true);
    });
}

#[test]
fn kubernetes_works_on_docker() {
    kubernetes_works(Runtime::Docker);
}

#[test]
#[ignore = "make test-long"]
fn kubernetes_works_on_cri() {
    kubernetes_works(Runtime::Cri);
}
