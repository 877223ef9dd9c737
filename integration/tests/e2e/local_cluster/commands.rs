//! The commands `mesolet local up`, `down`, `load`, `status` and `exec`.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mesolet_integration::{Cluster, IMAGE, Machine, NODE_IP, Runtime, Signal, wait_for};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::{FOREVER, kubectl, pod, spec, workload};

pub(super) fn signal_host(cluster: &Cluster, name: &str, signal: Signal) {
    let status: Value = serde_json::from_str(&cluster.local("status", &["-o", "json"]).stdout).unwrap();
    let host = status["hosts"].as_array().unwrap().iter().find(|host| host["name"] == name).unwrap();
    nix::sys::signal::kill(Pid::from_raw(host["pid"].as_i64().unwrap().try_into().unwrap()), signal).unwrap();
}

/// The machine's addresses, routes and firewall.
fn network(machine: &Machine) -> String {
    let script = "ip -4 -brief addr; ip -brief link | cut -d' ' -f1; ip route; iptables -S; iptables -t nat -S";
    machine.output(machine.command("sh").args(["-ec", script])).success().stdout
}

#[track_caller]
fn assert_nothing_left(machine: &Machine, cluster: &Cluster, network_before: &str) {
    // A host's processes see the cluster's directory, from a PID namespace that is not the test's.
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let dir = cluster.dir();
    let on_a_host = |process: &PathBuf| {
        identity(&process.join("root").join(dir.strip_prefix("/").unwrap())) == identity(&dir)
            && identity(&process.join("ns/pid")) != identity(Path::new("/proc/self/ns/pid"))
    };
    assert!(dir.exists());
    let processes = Vec::from_iter(fs::read_dir("/proc").unwrap().flatten().map(|it| it.path()).filter(on_a_host));
    assert!(processes.is_empty(), "still running on its hosts: {processes:?}");
    assert_eq!(machine.cgroups(), [] as [PathBuf; 0]);
    assert_eq!(network(machine), network_before);
}

#[test]
fn a_cluster_survives_down_and_up() {
    let machine = Machine::start(Runtime::Docker);
    let (cluster, before) = (machine.cluster(), network(&machine));
    machine.step("up starts an offline cluster, which runs a Deployment");
    let up = cluster.local("up", &["--runtime=cri", "--offline"]).success();
    assert!(up.stdout.ends_with("--kubeconfig /var/lib/cluster/kubeconfig get nodes\n"), "{up}");
    assert!(!network(&machine).contains("mesolet-local"), "an offline cluster changed the firewall");
    cluster.local("load", &[IMAGE]).success();
    assert!(cluster.local("load", &["localhost:1/absent"]).expect_code(1).stderr.contains("localhost:1/absent"));
    cluster.apply(workload("Deployment", "kept", spec(FOREVER, json!({})), json!({})));
    cluster.wait_for_field("deployment/kept", "/status/readyReplicas", 1);
    let first = cluster.list("pods").remove(0);

    machine.check("status shows a stopped part, and up starts it again", || {
        cluster.stop("coredns");
        let status = cluster.local("status", &[]).expect_code(1).stdout;
        assert!(
            status.lines().any(|line| line.starts_with("control/coredns") && line.ends_with("stopped")),
            "{status}"
        );
        cluster.local("up", &[]).success();
        cluster.local("status", &[]).success();
    });
    machine.check("up refuses to change the runtime", || {
        assert!(cluster.local("up", &["--runtime=docker"]).expect_code(1).stderr.contains("local down"));
    });
    machine.check("up undoes a flag that a part refuses", || {
        for part in ["scheduler", "kube-controller-manager"] {
            let stderr = cluster.local("up", &[&format!("--arg={part}=--no-such-flag")]).expect_code(1).stderr;
            assert!(stderr.contains("--no-such-flag"), "{stderr}");
            cluster.local("status", &[]).success();
        }
    });
    machine.check("a repeated up does not disturb pods", || {
        let mut up = cluster.local_command("up", &[]);
        up.env("PATH", format!("{}:/nonexistent", std::env::var("PATH").unwrap()));
        let up = machine.output(up).success();
        assert!(!up.to_string().contains("restart"), "{up}");
        assert_eq!(cluster.list("pods")[0]["status"], first["status"], "a second `up` disturbed the pod");
    });

    machine.step("down cleans up after a crash");
    signal_host(&cluster, "control", Signal::SIGKILL);
    crate::pods::nest(&cluster.dir().join("hosts/agent-1/var"), 60_000);
    cluster.local("down", &[]).success();
    assert!(!cluster.dir().join("hosts/agent-1/var").exists());
    assert_nothing_left(&machine, &cluster, &before);
    assert!(cluster.local("status", &[]).expect_code(1).stdout.contains("is down"));

    machine.step("up brings the objects and images back");
    // The cluster is no longer offline, though its route out reaches only the test's machine.
    cluster.local("up", &["--offline=false"]).success();
    wait_for("a new pod, from the image that was loaded before", || {
        cluster
            .list("pods")
            .iter()
            .any(|it| it["status"]["phase"] == "Running" && it["metadata"]["uid"] != first["metadata"]["uid"])
    });
    cluster.assert_tasks_match_pods();
    machine.check("a pod reaches an address outside the cluster", || {
        let outside = TcpListener::bind((NODE_IP, 7000)).unwrap();
        outside.set_nonblocking(true).unwrap();
        cluster.apply(pod("caller", spec(&format!("nc {NODE_IP} 7000"), json!({"restartPolicy": "Never"}))));
        wait_for("the pod to call", || outside.accept()).0.write_all(b"from outside\n").unwrap();
        cluster.wait_for_field("pod/caller", "/status/phase", "Succeeded");
        assert_eq!(kubectl(&cluster, "logs caller"), "from outside\n");
    });

    machine.step("down --purge removes only the cluster's own files");
    fs::write(cluster.dir().join("notes"), "mine").unwrap();
    cluster.local("down", &["--purge"]).success();
    assert_nothing_left(&machine, &cluster, &before);
    assert_eq!(Vec::from_iter(fs::read_dir(cluster.dir()).unwrap().map(|entry| entry.unwrap().file_name())), ["notes"]);
}

#[test]
fn a_failed_command_names_its_cause_and_leaves_nothing() {
    let machine = Machine::without_runtime();
    let (cluster, before) = (machine.cluster(), network(&machine));
    let refused = |verb, args: &[&str], text: &str| {
        let output = cluster.local(verb, args);
        assert!(output.code != 0 && output.stderr.contains(text), "expected {text:?} in {output}");
    };
    machine.check("bad arguments are refused before anything is made", || {
        refused("status", &[], "no cluster in /var/lib/cluster");
        refused("up", &["--agents=0"], "--agents");
        refused("up", &["--master=127.0.0.1:1"], "is 127.0.0.1:1 a running Mesos master");
        refused("up", &["--arg=sheduler=--x"], "control/scheduler");
        cluster.local("down", &[]).success();
        assert!(!cluster.dir().exists());
    });

    machine.check("up refuses a directory that is not empty", || {
        fs::create_dir_all(cluster.dir().join("images")).unwrap();
        refused("up", &[], "choose an empty directory");
        fs::remove_dir(cluster.dir().join("images")).unwrap();
    });

    machine.step("a part that fails to start is named, and nothing is left");
    refused("up", &["--runtime=cri", "--arg=etcd=--no-such-flag"], "control/etcd failed");
    assert_nothing_left(&machine, &cluster, &before);
    machine.check("load refuses a file that is not an image archive", || {
        refused("load", &["--archive", machine.write("junk", "junk").to_str().unwrap()], "docker save");
    });
    machine.check("exec refuses a host that is unknown or down", || {
        refused("exec", &["agent-2", "true"], "it has control, agent-1");
        refused("exec", &["agent-1", "true"], "agent-1 is down");
    });

    machine.check("an interrupted up leaves nothing", || {
        let up = machine.spawn(cluster.local_command("up", &[]));
        up.wait_for_stderr("agent-1");
        up.press_ctrl_c();
        assert_ne!(up.wait().code, 0);
        assert_nothing_left(&machine, &cluster, &before);
    });
}

#[test]
#[ignore = "make test-long"]
fn with_another_mesos_down_ends_the_framework_and_up_starts_a_new_one() {
    let machine = Machine::start(Runtime::Docker);
    // The cluster's scheduler has its own PID namespace, so the local Mesos takes it for a container.
    let trust = ["--listen-trust=127.0.0.1"];
    let (mesos, cluster) = (machine.start_mesos_with(&trust, &trust), machine.cluster());
    let running = || mesos.tasks().iter().filter(|task| task["state"] == "TASK_RUNNING").count();
    cluster.local("up", &["--master", mesos.master()]).success();
    assert!(cluster.local("load", &[IMAGE]).expect_code(1).stderr.contains("registry"));
    let script = "until nslookup kubernetes.default.svc.cluster.local; do sleep 1; done; ".to_owned() + FOREVER;
    cluster.apply(workload("Deployment", "kept", spec(&script, json!({})), json!({})));
    wait_for("DNS to answer", || cluster.try_kubectl(&["logs", "deployment/kept"]).stdout.contains("10.96.0.1\n"));
    cluster.local("down", &[]).success();
    wait_for("the pod to end", || running() == 0 && machine.containers().is_empty());
    cluster.local("up", &[]).success();
    wait_for("a new pod", || running() == 1);
}
