//! `mesolet local up`, and Kubernetes as its users know it on top of it. Mesos is the local one.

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
    controllers::a_daemon_set_reaches_agents_with_no_executor(cluster);
    thread::scope(|scope| {
        scope.spawn(|| verbs::streams_reach_a_pod(machine, cluster));
        scope.spawn(|| verbs::a_deployment_rolls_scales_and_serves(cluster));
        scope.spawn(|| {
            controllers::a_stateful_set_keeps_its_claim_until_that_is_reclaimed(cluster);
            controllers::a_quota_holds_a_replication_controller_back_until_its_namespace_goes(cluster);
        });
        scope.spawn(|| {
            controllers::a_cron_job_makes_jobs_that_complete(cluster);
            if runtime == Runtime::Docker {
                verbs::a_pod_builds_an_image_for_the_next(cluster);
            }
        });
    });
    cluster.assert_tasks_match_pods();
    verbs::drain_moves_pods_and_a_forced_deletion_ends_the_task(cluster);
    cluster.assert_tasks_match_pods();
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
