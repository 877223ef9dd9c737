//! `mesolet run`: what it shows, how it exits, and that it leaves nothing.

mod bad_input;
mod endings;
mod remote;

use std::path::PathBuf;

use mesolet_integration::*;
use serde_json::{Value, json};

/// A pod that runs once.
fn job(name: &str, mut spec: Value) -> String {
    spec["restartPolicy"] = json!("Never");
    pod(name, spec).to_string()
}

fn script(name: &str, sh: &str) -> String {
    job(name, json!({"containers": [{"sh": sh}]}))
}

/// A pod that prints `up`, and runs until it is stopped. Its memory-backed volume is a mount that could leak.
fn long_running(on_term: &str, grace: u32) -> String {
    let sh = format!("trap '{on_term}' TERM; echo up; while true; do sleep 3600 & wait; done");
    let container = json!({"sh": sh, "volumeMounts": [{"name": "fast", "mountPath": "/fast"}]});
    let volumes = json!([{"name": "fast", "emptyDir": {"medium": "Memory"}}]);
    pod("long-running", json!({"terminationGracePeriodSeconds": grace, "containers": [container], "volumes": volumes}))
        .to_string()
}

fn node_directories(machine: &Machine) -> Vec<PathBuf> {
    let shown = machine.output(machine.command("find").args(["/var/lib", "-maxdepth", "1", "-name", "mesolet-run-*"]));
    shown.success().stdout.lines().map(PathBuf::from).collect()
}

/// This does not wait: `run` returns only when all is gone.
#[track_caller]
fn assert_nothing_is_left(machine: &Machine) {
    assert_eq!(machine.leaks(), [""; 0]);
    // An external Mesos shares the host's /var/lib with other tests.
    if std::env::var_os("MESOLET_TEST_MASTER").is_none() {
        assert_eq!(node_directories(machine), Vec::<PathBuf>::new());
    }
}

/// Asserts that the parts appear in the text in this order.
#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| match rest.split_once(part) {
        Some((_, rest)) => rest,
        None => panic!("{part:?} is missing or out of order in:\n{text}"),
    });
}

on_any_mesos!(run_reports_the_pods_output_and_exit_code);
on_both_runtimes!(containers_share_a_volume_localhost_and_a_host_port, a_container_past_its_memory_limit_is_oom_killed);

fn run_reports_the_pods_output_and_exit_code(machine: &Machine) {
    machine.check("the output goes to stdout, and the steps to stderr", || {
        // The output takes several reads of the sandbox, but has few lines: a busy containerd drops what it has not
        // logged soon after the exit, and it logs line by line.
        let output = machine.run(&script("hello", "seq -s ' ' 30000; printf 'no newline'")).success();
        let numbers = (1..=30000).map(|number| number.to_string()).collect::<Vec<_>>().join(" ");
        assert!(output.stdout == numbers + "\nno newline", "{} bytes", output.stdout.len());
        let steps = [
            "offer",
            "launch a task with 0.01 cpus, 64 MiB",
            "start container main",
            "exited with code 0",
            "succeeded",
        ];
        assert_in_order(&output.stderr, &steps);
        assert_nothing_is_left(machine);
    });

    machine.check("the exit code is the container's", || {
        let output = machine.run(&script("seven", "echo oops >&2; exit 7")).expect_code(7);
        assert_eq!(output.stdout, "oops\n");
        assert_in_order(&output.stderr, &["container main exited with code 7", "pod seven failed"]);
        assert_nothing_is_left(machine);
    });
}

fn containers_share_a_volume_localhost_and_a_host_port(machine: &Machine) {
    let mounts = json!([{"name": "site", "mountPath": "/site"}]);
    let until_done = "until [ -e /site/done ]; do sleep 0.1; done";
    let run = machine.spawn_run(
        &job("web", json!({
            "volumes": [{"name": "site", "emptyDir": {}}],
            "initContainers": [{"name": "fill", "sh": "echo written by init >/site/index.html", "volumeMounts": mounts}],
            "containers": [
                {"name": "server", "sh": format!("httpd -p 80 -h /site; {until_done}"), "volumeMounts": mounts,
                 "ports": [{"containerPort": 80, "hostPort": 8080}]},
                {"name": "client", "sh": "until timeout 5 wget -qO- localhost 2>/dev/null; do sleep 0.1; done"},
            ],
        })),
        &[],
    );
    run.wait_for_stdout("[client] written by init\n");
    let host_port = format!("{NODE_IP}:8080");
    assert_eq!(wait_for("the host port", || http::get(&host_port, "/")).text(), "written by init\n");
    machine.exec(&machine.wait_for_container("web", "server"), "touch /site/done");
    let output = run.wait().success();
    assert_in_order(&output.stderr, &["start container fill", "start container server", "succeeded"]);
    assert_nothing_is_left(machine);
}

fn a_container_past_its_memory_limit_is_oom_killed(machine: &Machine) {
    let container = json!({"sh": "exec tail /dev/zero", "resources": {"limits": {"memory": "24Mi"}}});
    let output = machine.run(&job("greedy", json!({"containers": [container]}))).expect_code(137);
    assert!(output.stderr.contains("exited with code 137 (OOMKilled)"), "{output}");
    assert_nothing_is_left(machine);
}

#[test]
fn a_workload_runs_as_one_pod_with_its_config_and_its_restarts_are_shown() {
    let machine = Machine::start(Runtime::Docker);
    let container = json!({
        "sh": "[ -e /tries/one ] || { touch /tries/one; exit 3; }; echo $GREETING $PASSWORD",
        "envFrom": [{"configMapRef": {"name": "words"}}, {"secretRef": {"name": "keys"}}],
        "volumeMounts": [{"name": "tries", "mountPath": "/tries"}],
    });
    let spec = json!({"restartPolicy": "OnFailure", "containers": [container], "volumes": [{"name": "tries", "emptyDir": {}}]});
    let template = json!({"spec": pod("", spec)["spec"]});
    let documents = [
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "retry"}, "spec": {"template": template}}),
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": {"GREETING": "hello"}}),
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"PASSWORD": "sesame"}}),
    ];
    let output = machine.run(&documents.map(|document| document.to_string()).join("\n---\n")).success();
    assert_eq!(output.stdout, "hello sesame\n");
    assert_in_order(&output.stderr, &["note", "OnFailure", "offer", "exited with code 3", "exited with code 0"]);
    assert!(output.stderr.contains("container main (restart 1)"), "{output}");
}

#[test]
fn pods_take_turns_on_a_small_agent_whose_size_the_kubelet_reports() {
    let machine = Machine::start(Runtime::Docker);
    let field = |resource, divisor| json!({"resourceFieldRef": {"resource": resource, "divisor": divisor}});
    let env = json!([
        {"name": "CPU", "valueFrom": field("limits.cpu", "1m")},
        {"name": "MEM", "valueFrom": field("limits.memory", "1Mi")},
    ]);
    let one = |name, code| {
        let sh = format!("echo $CPU $MEM; exit {code}");
        job(name, json!({"containers": [{"sh": sh, "env": env, "resources": {"requests": {"cpu": "1"}}}]}))
    };
    let manifest = [one("first", 5), one("second", 6)].join("\n---\n");
    let output = machine.run_with(&manifest, &["--resources=cpus:1.5;mem:700"]).expect_code(5);
    // A container with no limit sees what is allocatable: the agent less the executor's 0.1 cpus and 128 MiB.
    assert_eq!(output.stdout, "[first/main] 1400 572\n[second/main] 1400 572\n");
    assert!(output.stderr.contains("second: needs 1 cpus; the most on offer is 0.4"), "{output}");
}

#[test]
fn a_pull_is_shown_and_uses_the_callers_docker_login() {
    let machine = Machine::start(Runtime::Docker);
    let registry = machine.start_registry();
    let image = registry.push("team/app:v1");
    machine.write("home/.docker/config.json", registry.docker_config());
    let manifest =
        machine.write("pod.yaml", job("pulled", json!({"containers": [{"sh": "cat /image", "image": image}]})));
    // `script` gives it a terminal.
    let line = format!("stty cols 100; {} run {}", machine.binary().display(), manifest.display());
    let screen =
        machine.output(machine.command("script").env("TERM", "xterm").args(["-qec", &line, "/dev/null"])).success();
    assert_in_order(&screen.stdout, &["pull\x1b[0m", &image, "] ", "B/", "pulled\x1b[0m", "team/app:v1", "succeeded"]);
}
