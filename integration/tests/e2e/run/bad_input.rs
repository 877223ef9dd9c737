//! Input that `run` cannot run. Each case gets one message and exit code 125, and leaves nothing.

use std::net::TcpListener;

use mesolet_integration::*;
use serde_json::json;

use super::{assert_nothing_is_left, job, script};

#[track_caller]
fn assert_refused(machine: &Machine, output: Output, parts: &[&str]) -> Output {
    let output = output.expect_code(125);
    let messages = output.stderr.lines().map(str::trim_start);
    let messages: Vec<_> = messages.filter(|line| line.starts_with("error") || line.starts_with("warning")).collect();
    assert!(messages.len() == 1 && parts.iter().all(|part| messages[0].contains(part)), "{parts:?} in {output}");
    assert_eq!(output.stdout, "");
    assert_nothing_is_left(machine);
    output
}

on_both_runtimes!(a_missing_image_key_or_volume_is_named);

fn a_missing_image_key_or_volume_is_named(machine: &Machine) {
    let run = |spec| machine.run(&job("needy", spec));
    machine.check("an image that cannot be pulled is named", || {
        let absent = json!({"containers": [{"image": "localhost:1/absent"}]});
        assert_refused(machine, run(absent), &["pod needy", "cannot pull localhost:1/absent"]);
    });

    machine.check("a missing ConfigMap key is named", || {
        let env = json!([{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "words", "key": "absent"}}}]);
        let words = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "words"}, "data": {"a": "b"}});
        let manifest = format!("{}\n---\n{words}", job("needy", json!({"containers": [{"env": env}]})));
        assert_refused(machine, machine.run(&manifest), &["absent", "words"]);
    });

    machine.check("a missing hostPath is named, with its control characters escaped", || {
        let volumes = json!([{"name": "data", "hostPath": {"path": "/no/such\u{1b}[2Jplace", "type": "Directory"}}]);
        let container = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let output =
            assert_refused(machine, run(json!({"containers": [container], "volumes": volumes})), &["data", "/no/such"]);
        assert!(!output.stderr.contains('\u{1b}'), "{output}");
    });
}

#[test]
fn a_taken_port_is_named() {
    let machine = Machine::start(Runtime::Docker);
    let on_port = |name| pod(name, json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": 8080}]}]}));
    machine.check("a port that another pod has is named", || {
        let two_pods = format!("{}\n---\n{}", on_port("one"), on_port("two"));
        assert_refused(&machine, machine.run(&two_pods), &["pod two", "host port 8080, which is taken"]);
    });

    machine.check("a port that another program has is named", || {
        let _holder = TcpListener::bind("0.0.0.0:8080").unwrap();
        assert_refused(&machine, machine.run(&on_port("one").to_string()), &["pod one", "host port 8080/tcp is taken"]);
    });
}

#[test]
fn a_pod_that_the_node_forbids_says_which_flag_allows_it() {
    let machine = Machine::start(Runtime::Docker);
    let manifest = job("root", json!({"containers": [{"sh": "true", "securityContext": {"privileged": true}}]}));
    assert_refused(&machine, machine.run(&manifest), &["pod root", "--allow-privileged"]);
}

#[test]
fn a_pod_that_fits_no_agent_says_what_is_lacking() {
    let machine = Machine::without_runtime();
    let run = |spec| machine.run_with(&job("picky", spec), &["--resources=cpus:2;mem:1000"]);
    let requesting = |requests| json!({"containers": [{"resources": {"requests": requests}}]});
    for (spec, expected) in [
        (requesting(json!({"cpu": "64"})), "needs 64 cpus; the largest agent has 2"),
        (requesting(json!({"cpu": "2"})), "needs 2 cpus and 0.1 for the executor; the largest agent has 2"),
        (requesting(json!({"memory": "1Gi"})), "needs 1024 MiB of memory; the largest agent has 1000"),
        (json!({"nodeSelector": {"disk": "ssd"}, "containers": [{}]}), "needs the label disk=ssd"),
    ] {
        assert_refused(&machine, run(spec), &["pod picky", expected]);
    }
}

#[test]
fn a_broken_or_unsupported_manifest_is_refused_before_anything_starts() {
    let machine = Machine::without_runtime();
    machine.check("a bad field is named with its line", || {
        let head =
            "apiVersion: v1\nkind: Pod\nmetadata: {name: bad}\nspec:\n  containers:\n  - name: main\n    image: x\n";
        let good = script("good", "true");
        for (tail, parts) in [
            ("    resources: {limits: {memory: 1gb}}\n", &[".yaml:8", "resources.limits.memory", "1gb"][..]),
            ("    comand: [sh]\n", &[".yaml:8", "comand", "command"]),
            ("  volumes:\n  - {name: v, gcePersistentDisk: {pdName: d}}\n", &[".yaml:9", "gcePersistentDisk"]),
        ] {
            let output = assert_refused(&machine, machine.run(&format!("{head}{tail}---\n{good}")), parts);
            assert_eq!(output.stderr.lines().count(), 1, "{output}");
        }
    });
    machine.check("a manifest with no pod is refused", || {
        assert_refused(
            &machine,
            machine.run("{apiVersion: v1, kind: Namespace, metadata: {name: idle}}"),
            &["nothing to run"],
        );
    });
}

#[test]
fn a_missing_runtime_or_master_or_privilege_is_named() {
    let machine = Machine::without_runtime();
    let manifest = script("hello", "true");
    let path = machine.write("hello.yaml", &manifest);
    machine.check("a missing runtime is named", || {
        assert_refused(&machine, machine.run(&manifest), &["no container runtime answers", "start Docker"]);
    });
    machine.check("a DOCKER_HOST that does not answer is named", || {
        let elsewhere = format!("unix://{}/absent.sock", machine.dir().display());
        let output = machine.output(machine.mesolet(&["run"]).arg(&path).env("DOCKER_HOST", &elsewhere));
        assert_refused(&machine, output, &[&elsewhere]);
    });

    machine.check("an unreachable master is named", || {
        let output = machine.run_with(&manifest, &["--master", "127.0.0.1:1", "--executor-path", "/bin/mesolet"]);
        assert_refused(&machine, output, &["cannot reach Mesos at http://127.0.0.1:1", "--master"]);
    });

    machine.check("a user other than root is told to use sudo", || {
        // In a user namespace with no mapping the process is nobody, yet it can still reach the test's files.
        let output =
            machine.output(machine.command("unshare").arg("--user").arg(machine.binary()).arg("run").arg(&path));
        assert_refused(&machine, output, &["needs root", "sudo"]);
    });
}
