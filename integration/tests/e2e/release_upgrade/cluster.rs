//! A local cluster is upgraded under its pods, and its directory then comes up again with the new version alone.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, io, thread};

use mesolet_integration::{Cluster, Machine, Runtime, Signal, http, pod, wait_for};
use serde_json::{Value, json};

use super::{Fixtures, assert_each_ran_once, half_finished, install_new, released, wait_for_rollout};

const SCHEDULER: &str = "10.201.0.1:10251";
const AGENTS: [&str; 2] = ["agent-1", "agent-2"];
const NODE_PORTS: [&str; 2] = ["10.201.0.2:30080", "10.201.0.3:30080"];

#[test]
#[ignore = "make test-upgrade"]
fn docker() {
    upgrade(Runtime::Docker);
}

#[test]
#[ignore = "make test-upgrade"]
fn cri() {
    upgrade(Runtime::Cri);
}

fn upgrade(runtime: Runtime) {
    let machine = Machine::without_runtime();
    machine.install(&released());
    let static_pod = machine.write("static/shipper.yaml", pod("shipper", json!({"containers": [{}]})).to_string());
    let static_pods = format!("--arg=scheduler=--static-pods={}", static_pod.parent().unwrap().display());
    let cluster = machine.start_cluster(runtime, 2, &["--arg=scheduler=--role=mesolet", &static_pods]);
    start_workloads(&cluster);
    record(&cluster, &Fixtures::new(runtime));
    let (pods, executors) = (containers(&cluster), cluster.mesos("GET_EXECUTORS"));

    machine.step("the cluster is upgraded, and drops no request");
    while_serving(|| {
        let sha256 = install_new(&machine);
        cluster.local("up", &[]).success();
        wait_for_rollout(SCHEDULER, AGENTS.len(), &sha256);
        // Restart each new child, so that it also reads the checkpoint that it has written.
        for agent in AGENTS {
            let host = cluster.host(agent);
            let child = || host.processes().into_iter().find(|it| it.has_arg("--role=child"));
            let first = child().unwrap();
            first.signal(Signal::SIGKILL);
            wait_for("the next child", || child().is_some_and(|it| it.pid != first.pid));
        }
        for agent in AGENTS {
            let spec = json!({"nodeSelector": {"kubernetes.io/hostname": agent}, "containers": [{}]});
            cluster.apply(pod(&format!("later-{agent}"), spec));
            cluster.wait_for_condition(&format!("pod/later-{agent}"), "Ready");
            cluster.kubectl(&["delete", "pod", &format!("later-{agent}")]);
        }
    });
    machine.check("no container or executor restarts", || {
        assert_eq!(containers(&cluster), pods);
        assert_eq!(sorted_ids(&cluster.mesos("GET_EXECUTORS")), sorted_ids(&executors));
        assert_each_ran_once(&cluster.kubectl(&["exec", "half", "-c", "main", "--", "cat", "/scratch/runs"]));
    });
    machine.check("logs and data are kept", || {
        assert_eq!(cluster.kubectl(&["logs", "job"]), "done\n");
        wait_for_data(&cluster, "run\n");
    });

    machine.step("volumes and Services follow their objects");
    // The volumes that the released version set up follow their objects, and kube-proxy follows the Service.
    cluster.kubectl(&["patch", "configmap/page", "--type=merge", r#"--patch={"data":{"index.html":"second"}}"#]);
    cluster.kubectl(&["patch", "service/web", "--type=json", MOVE_NODE_PORT]);
    for address in NODE_PORTS.map(|it| it.replace("30080", "30081")) {
        wait_for("the new page on the new port", || fetch(&address).is_ok_and(|page| page == "second"));
    }

    machine.step("the released version's pods are removed with their files");
    cluster.kubectl(&["delete", "pod", "db-0", "half", "job"]);
    wait_for_data(&cluster, "run\nrun\n");
    for (uid, _) in pods.iter().filter(|(_, pod)| ["db-0", "half", "job"].iter().any(|name| pod["name"] == *name)) {
        wait_for("the files of a deleted pod to go", || files_of(&cluster, uid).map_or(Ok(()), Err));
    }

    machine.step("the cluster comes up again with the new version, and releases the claim");
    cluster.local("down", &[]).success();
    cluster.local("up", &[]).success();
    wait_for_data(&cluster, "run\nrun\nrun\n");
    cluster.kubectl(&["delete", "statefulset/db", "pvc/data-db-0"]);
    wait_for("the volume to go", || cluster.list("persistentvolumes").is_empty());
    assert!(!cluster.mesos("GET_AGENTS").to_string().contains("k8s.mesosphere.io/volume"), "a reservation is left");
    cluster.local("down", &["--purge"]).success();
    assert!(!cluster.dir().exists());
}

const MOVE_NODE_PORT: &str = r#"--patch=[{"op":"replace","path":"/spec/ports/0/nodePort","value":30081}]"#;

fn start_workloads(cluster: &Cluster) {
    let controller = |kind: &str, name: &str, pod_spec: Value, mut spec: Value| {
        spec["selector"] = json!({"matchLabels": {"app": name}});
        spec["template"] = json!({"metadata": {"labels": {"app": name}}, "spec": pod(name, pod_spec)["spec"]});
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    };
    let web = json!({
        "volumes": [{"name": "page", "configMap": {"name": "page"}}],
        "containers": [{
            "sh": "exec httpd -f -p 8080 -h /www",
            "volumeMounts": [{"name": "page", "mountPath": "/www"}],
            "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 2, "timeoutSeconds": 10},
        }],
    });
    let db = json!({
        "securityContext": {"fsGroup": 2000},
        "containers": [{
            "sh": "echo run >>/data/runs; exec sleep 3600",
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }],
    });
    let claim = json!({
        "metadata": {"name": "data"},
        "spec": {"storageClassName": "mesos", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "50Mi"}}},
    });
    let restarted = json!({
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "containers": [{
            "sh": "mkdir /scratch/once && exit 1; exec sleep 3600",
            "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
        }],
    });
    let service = json!({"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 8080, "nodePort": 30080}]});
    cluster.apply(include_str!("../../../../deploy/storage-class.yaml"));
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "page"}, "data": {"index.html": "first"}},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": service},
        controller("DaemonSet", "web", web, json!({})),
        controller("StatefulSet", "db", db, json!({"volumeClaimTemplates": [claim]})),
        pod("half", half_finished()),
        pod("job", json!({"restartPolicy": "Never", "containers": [{"sh": "echo done"}]})),
        pod("restarted", restarted),
    ]}));

    cluster.wait_for_field("daemonset/web", "/status/numberReady", AGENTS.len());
    cluster.wait_for_field("pod/half", "/status/containerStatuses/0/state/terminated/exitCode", 3);
    cluster.wait_for_field("pod/half", "/status/containerStatuses/1/ready", true);
    cluster.wait_for_field("pod/job", "/status/phase", "Succeeded");
    cluster.wait_for_field("pod/restarted", "/status/containerStatuses/0/restartCount", 1);
    for name in ["restarted", "db-0", "shipper-agent-1", "shipper-agent-2"] {
        cluster.wait_for_condition(&format!("pod/{name}"), "Ready");
    }
    wait_for_data(cluster, "run\n");
    for address in NODE_PORTS {
        wait_for("both pods to serve", || (0..20).all(|_| fetch(address).is_ok()));
    }
}

fn record(cluster: &Cluster, fixtures: &Fixtures) {
    let node = cluster.get("pod/db-0")["spec"]["nodeName"].as_str().unwrap().to_owned();
    let root = cluster.host(&node).path("/var/lib/kubelet");
    fixtures.copy("node", &root, &["node.json", "executor/node", "executor/identity"]);
    fixtures.copy("node", &root, &["executor/tasks", "executor/pods", "network/changes.json"]);
    fixtures.copy("cluster", &cluster.dir(), &["state/cluster.json"]);
    fixtures.copy("cluster/agent", &cluster.dir().join(format!("hosts/{node}/agent")), &["meta/agent.json"]);
    let volume = cluster.list("persistentvolumes").remove(0);
    let objects = [
        ("config-map", cluster.get("-n kube-system configmap/mesolet")),
        ("node", cluster.get(&format!("node/{node}"))),
        ("persistent-volume", volume),
    ];
    objects.iter().for_each(|(name, object)| fixtures.write(&format!("api/{name}.json"), format!("{object:#}\n")));
}

/// Each pod by its UID. A condition has the time of its last change, and so shows a moment of not being ready.
fn containers(cluster: &Cluster) -> Vec<(String, Value)> {
    let describe = |pod: Value| {
        let (metadata, status) = (&pod["metadata"], &pod["status"]);
        let brief = json!({
            "name": metadata["name"], "phase": status["phase"], "conditions": status["conditions"],
            "init": status["initContainerStatuses"], "containers": status["containerStatuses"],
        });
        (metadata["uid"].as_str().unwrap().to_owned(), brief)
    };
    cluster.list("pods").into_iter().map(describe).collect()
}

fn sorted_ids(executors: &Value) -> Vec<String> {
    let executors = executors["executors"].as_array().unwrap().iter();
    let mut ids = Vec::from_iter(executors.map(|it| it["executor_info"]["executor_id"].to_string()));
    ids.sort();
    ids
}

/// The first of the pod's directories that is still on an agent.
fn files_of(cluster: &Cluster, uid: &str) -> Option<fs::DirEntry> {
    let folders = AGENTS.iter().flat_map(|agent| {
        ["lib/kubelet/pods", "log/pods"].map(|folder| cluster.dir().join(format!("hosts/{agent}/var/{folder}")))
    });
    let mut entries = folders.flat_map(|folder| fs::read_dir(folder).unwrap()).flatten();
    entries.find(|entry| entry.file_name().to_string_lossy().ends_with(uid))
}

#[track_caller]
fn wait_for_data(cluster: &Cluster, expected: &str) {
    wait_for("the claim's data", || {
        let output = cluster.try_kubectl(&["exec", "db-0", "--", "cat", "/data/runs"]);
        if output.stdout == expected { Ok(()) } else { Err((output.stdout, output.stderr)) }
    });
}

fn fetch(address: &str) -> io::Result<String> {
    http::get(address, "/").and_then(http::Reply::ok).map(|reply| reply.text())
}

/// Sends requests to each agent's NodePort meanwhile, and fails if one is dropped.
fn while_serving(work: impl FnOnce() + Send) {
    let (done, served) = (AtomicBool::new(false), AtomicU64::new(0));
    let client = |address| {
        let mut dropped = Vec::new();
        while !done.load(Relaxed) {
            dropped.extend(fetch(address).inspect(|_| _ = served.fetch_add(1, Relaxed)).err());
            thread::sleep(Duration::from_millis(20));
        }
        dropped
    };
    thread::scope(|scope| {
        let clients = NODE_PORTS.map(|address| scope.spawn(move || client(address)));
        let outcome = scope.spawn(work).join();
        done.store(true, Relaxed);
        let dropped = Vec::from_iter(clients.into_iter().flat_map(|client| client.join().unwrap()));
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(dropped.is_empty() && served.load(Relaxed) > 0, "{dropped:?}");
    });
    println!("{} requests were served during the upgrade", served.into_inner());
}
