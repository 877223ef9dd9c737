//! `kubectl`'s commands on a local cluster.

use std::fs::{self, File};
use std::io::Write;

use mesolet_integration::{Cluster, IMAGE, Machine, http, wait_for};
use serde_json::json;

use super::{FOREVER, kubectl, pod, spec, workload};

const SERVE: &str = "trap exit TERM; echo \"${WORD:-old}\" >/tmp/index.html; httpd -f -p 80 -h /tmp & wait";

pub(super) fn streams(machine: &Machine, cluster: &Cluster) {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let script =
        "until [ -e /tmp/go ]; do echo waiting; sleep 0.2; done; read -r word; tty; echo \"got $word\"; exit 3";
    let image = format!("--image={IMAGE}");
    let run = ["run", "shell", "-it", "--restart=Never", "--pod-running-timeout=5m", &image, "--", "sh", "-c", script];
    let run = machine.spawn(cluster.command(&run).stdin(terminal.slave));
    run.wait_for_stdout("waiting");
    let follow = machine.spawn(cluster.command(&["logs", "-f", "shell"]));
    let attach = machine.spawn(cluster.command(&["attach", "shell"]));
    follow.wait_for_stdout("waiting");
    attach.wait_for_stdout("waiting");

    let page = machine.write("page", "copied in");
    cluster.kubectl(&["cp", page.to_str().unwrap(), "shell:/tmp/index.html"]);
    kubectl(cluster, "exec shell -- httpd -p 127.0.0.1:80 -h /tmp");
    let forward = machine.spawn(cluster.command(&["port-forward", "shell", "8080:80"]));
    forward.wait_for_stdout("Forwarding from");
    assert_eq!(http::get("127.0.0.1:8080", "/").unwrap().text(), "copied in");
    kubectl(cluster, "cp shell:/etc/hostname copied-out");
    assert_eq!(fs::read_to_string(machine.dir().join("copied-out")).unwrap().trim(), "shell");
    assert_eq!(cluster.try_kubectl(&["exec", "shell", "--", "sh", "-c", "exit 9"]).code, 9);

    kubectl(cluster, &format!("debug shell {image} --target=shell --container=look --profile=baseline -- ps"));
    wait_for("the debugger to see its target", || {
        cluster.try_kubectl(&["logs", "shell", "-c", "look"]).stdout.contains("httpd")
    });
    wait_for("the events", || {
        let text = kubectl(cluster, "describe pod shell");
        if text.contains("Successfully assigned") && text.contains("Started") { Ok(()) } else { Err(text) }
    });

    kubectl(cluster, "exec shell -c shell -- touch /tmp/go");
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"this\n").unwrap();
    let output = run.wait().expect_code(3);
    assert!(output.stdout.contains("/dev/pts/") && output.stdout.contains("got this"), "{output}");
    assert!(follow.wait().success().stdout.contains("got this"));
}

pub(super) fn deployment(cluster: &Cluster) {
    let on = |node| json!({"nodeSelector": {"kubernetes.io/hostname": node}});
    cluster.apply(workload("Deployment", "web", spec(SERVE, on("agent-1")), json!({})));
    cluster.apply(pod("client", spec(FOREVER, on("agent-2"))));
    kubectl(cluster, "expose deployment web --port=80");
    let served = |word: &str| {
        wait_for(&format!("the Service to say {word}"), || {
            let reply = cluster.try_kubectl(&["exec", "client", "--", "timeout", "3", "wget", "-qO-", "http://web"]);
            if reply.stdout.trim() == word { Ok(()) } else { Err(reply) }
        });
    };
    served("old");
    kubectl(cluster, "set env deployment/web WORD=new");
    kubectl(cluster, "rollout status deployment/web");
    served("new");
    kubectl(cluster, "scale deployment/web --replicas=2");
    wait_for("two endpoints", || {
        cluster.get("endpoints/web")["subsets"][0]["addresses"].as_array().is_some_and(|it| it.len() == 2)
    });
    kubectl(cluster, "delete deployment/web pod/client --wait=false");
}

pub(super) fn service_account(cluster: &Cluster) {
    // busybox has no TLS that the API server accepts, so the pod mounts this machine's kubectl.
    let file = std::env::split_paths(&cluster.command(&[]).get_envs().find(|it| it.0 == "PATH").unwrap().1.unwrap())
        .find_map(|dir| dir.join("kubectl").canonicalize().ok());
    let mut extra = host_paths(&["/lib", "/lib64"]);
    extra["volumes"].as_array_mut().unwrap().push(json!({"name": "kubectl", "hostPath": {"path": file.unwrap()}}));
    extra["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "kubectl", "mountPath": "/bin/kubectl", "readOnly": true}));
    extra["restartPolicy"] = "OnFailure".into();
    cluster.apply(pod("caller", spec("kubectl auth whoami", extra)));
    cluster.wait_for_field("pod/caller", "/status/phase", "Succeeded");
    assert!(kubectl(cluster, "logs caller").contains("system:serviceaccount:default:default"));
}

/// Read-only `hostPath` volumes and their mounts, for those of the paths that exist.
fn host_paths(paths: &[&str]) -> serde_json::Value {
    let paths = paths.iter().enumerate().filter(|(_, path)| path.ends_with(".sock") || fs::exists(path).unwrap());
    let (volumes, mounts): (Vec<_>, Vec<_>) = paths
        .map(|(place, path)| {
            let name = format!("host-{place}");
            (
                json!({"name": name, "hostPath": {"path": path}}),
                json!({"name": name, "mountPath": path, "readOnly": true}),
            )
        })
        .unzip();
    json!({"volumes": volumes, "volumeMounts": mounts})
}

pub(super) fn image_build(cluster: &Cluster) {
    let script = format!(
        "printf 'FROM {IMAGE}\\nCMD [\"echo\", \"built here\"]\\n' | DOCKER_BUILDKIT=0 docker build -t localhost/built:1 -"
    );
    let mut builder = host_paths(&["/var/run/docker.sock", "/usr", "/lib", "/lib64"]);
    builder["restartPolicy"] = "Never".into();
    cluster.apply(pod("builder", spec(&script, builder)));
    let node = cluster.wait_for_field("pod/builder", "/status/phase", "Succeeded")["spec"]["nodeName"].take();
    let next = json!({"name": "main", "image": "localhost/built:1", "imagePullPolicy": "Never"});
    cluster.apply(pod("built", json!({"nodeName": node, "restartPolicy": "Never", "containers": [next]})));
    cluster.wait_for_field("pod/built", "/status/phase", "Succeeded");
    assert_eq!(kubectl(cluster, "logs built"), "built here\n");
}

pub(super) fn drain_and_force_delete(cluster: &Cluster) {
    let running_on = |node: &str| {
        wait_for(&format!("a pod to run on {node}"), || {
            let pods = cluster.list("pods -l app=mover");
            let mut running = pods.iter().filter(|pod| pod["status"]["phase"] == "Running");
            running
                .find(|pod| pod["spec"]["nodeName"] == node)
                .map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned())
        })
    };
    kubectl(cluster, "cordon agent-1");
    cluster.apply(workload("Deployment", "mover", spec(FOREVER, json!({})), json!({})));
    running_on("agent-2");
    kubectl(cluster, "uncordon agent-1");
    kubectl(cluster, "drain agent-2 --ignore-daemonsets --force");
    let first = running_on("agent-1");
    kubectl(cluster, &format!("delete pod {first} --force"));
    assert_ne!(running_on("agent-1"), first);
}
