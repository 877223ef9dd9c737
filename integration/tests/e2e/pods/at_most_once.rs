//! No container runs a second time because its kubelet died, or because someone pruned the runtime.

use std::fs;
use std::path::Path;

use mesolet_integration::{Machine, Runtime, Signal, on_both_runtimes, wait_for};
use mesolet_runtime::{ContainerState, Labels, RuntimeKind, RuntimeOptions};
use serde_json::{Value, json};

use super::fixture::{KubeletFixture, wait_script};

on_both_runtimes!(
    a_start_outlives_a_killed_kubelet,
    #[ignore = "make test-long"]
    a_start_outlives_a_stopped_service,
    #[ignore = "make test-long"]
    a_start_that_a_runtime_crash_interrupts_is_retried,
    pruned_containers_are_not_run_again,
);

/// Holds up a container with `HOLD=create` before runc makes it, and one with `HOLD=start` once its process has begun,
/// until the file `hold` is removed; likewise the sandbox of the pod `sandbox`. The runtime's call is under way
/// meanwhile.
const RUNC: &str = r#"#!/bin/sh
hold() {
  grep -qs "$1" "${log%/*}/config.json" || return 0
  echo held >>DIR/held
  while [ -e DIR/hold ]; do sleep 0.1; done
}
for word; do
  [ "$previous" = --log ] && log=$word
  case $word in create | start) verb=$word ;; esac
  previous=$word
done
[ "$verb" = create ] && hold HOLD=create
[ "$verb" = create ] && hold '"hostname":"sandbox-node1"'
[ "$verb" = start ] || exec /run/real-runc "$@"
/run/real-runc "$@" || exit
hold HOLD=start
"#;

/// Starts a pod for each of `places` (`create`, `start` or `sandbox`), named after it, and returns when all are held.
fn hold_starts<'m>(machine: &'m Machine, places: &[&str]) -> KubeletFixture<'m> {
    let wrapper = machine.write("runc", RUNC.replace("DIR", machine.dir().to_str().unwrap()));
    let script = r#"runc=$(command -v runc); cp "$runc" /run/real-runc; chmod +x "$0"; mount --bind "$0" "$runc""#;
    machine.output(machine.command("sh").args(["-ec", script]).arg(wrapper)).success();
    machine.write("hold", "");
    let kubelet = KubeletFixture::start(machine, &[]);
    for place in places {
        let hook = json!({"postStart": {"exec": {"command": ["sh", "-c", "echo ran >>/t/hooks"]}}});
        let script = format!("echo ran >>/t/runs; {}", wait_script("go"));
        let main = json!({"sh": script, "env": [{"name": "HOLD", "value": place}], "lifecycle": hook});
        kubelet.run(place, json!({"restartPolicy": "Never", "containers": [main]}));
    }
    let held = || fs::read_to_string(machine.dir().join("held")).unwrap_or_default();
    wait_for("the starts to be held", || held().lines().count() == places.len());
    kubelet
}

fn release(machine: &Machine) {
    fs::remove_file(machine.dir().join("hold")).unwrap();
}

#[track_caller]
fn assert_each_runs_once(kubelet: &KubeletFixture, pods: &[&str]) {
    for pod in pods {
        kubelet.expect(pod, json!({"phase": "Running"}));
        kubelet.touch(pod, "go");
        kubelet.expect(pod, json!({"phase": "Succeeded", "containerStatuses": [{"restartCount": 0}]}));
        assert_eq!([kubelet.read(pod, "runs"), kubelet.read(pod, "hooks")], ["ran", "ran"], "{pod}");
    }
}

fn a_start_outlives_a_killed_kubelet(machine: &Machine) {
    let pods = ["create", "start", "sandbox"];
    hold_starts(machine, &pods).crash();
    let kubelet = KubeletFixture::start(machine, &[]);
    kubelet.run("beside", json!({"containers": [{}]}));
    kubelet.expect("beside", json!({"phase": "Running"}));
    release(machine);
    assert_each_runs_once(&kubelet, &pods);
    wait_for("no starter to be left", || !machine.processes().iter().any(|it| it.has_arg("mesolet-starter")));
}

/// A service manager sends SIGTERM to every process of a service.
fn a_start_outlives_a_stopped_service(machine: &Machine) {
    let pods = ["create", "start"];
    let kubelet = hold_starts(machine, &pods);
    let children = machine.processes().into_iter().filter(|it| it.parent == kubelet.process().pid());
    children.for_each(|child| child.signal(Signal::SIGTERM));
    kubelet.process().signal(Signal::SIGTERM);
    kubelet.process().wait().success();
    release(machine);
    assert_each_runs_once(&KubeletFixture::start(machine, &[]), &pods);
}

fn a_start_that_a_runtime_crash_interrupts_is_retried(machine: &Machine) {
    let kubelet = hold_starts(machine, &["create"]);
    machine.kill_daemon();
    release(machine);
    machine.start_daemon();
    assert_each_runs_once(&kubelet, &["create"]);
}

/// Removes every dead container and sandbox, and returns how many are left.
fn prune(machine: &Machine) -> usize {
    if machine.runtime() == Runtime::Docker {
        machine.output(machine.command("docker").args(["system", "prune", "--all", "--force"])).success();
        return machine.containers().len();
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let runtime =
            mesolet_runtime::connect(&RuntimeOptions { runtime: Some(RuntimeKind::Cri), ..RuntimeOptions::default() })
                .await
                .unwrap();
        let listing = runtime.list(&Labels::new()).await.unwrap();
        for listed in listing.containers {
            if matches!(runtime.container(&listed.id).await.unwrap().unwrap().state, ContainerState::Exited(_)) {
                runtime.remove_container(&listed.id).await.unwrap();
            }
        }
        for listed in listing.sandboxes.iter().filter(|it| !it.running) {
            runtime.remove_sandbox(&listed.id).await.unwrap();
        }
    });
    machine.containers().len()
}

fn pruned_containers_are_not_run_again(machine: &Machine) {
    let flags = ["--pod-cidr=10.77.0.0/24"];
    let kubelet = KubeletFixture::start(machine, &flags);
    let recording = |name: &str, rest: &str| json!({"name": name, "sh": format!("echo ran >>/t/{name}; {rest}")});
    let never = |containers: Value| json!({"restartPolicy": "Never", "containers": containers});
    let failing = recording("failed", "echo why >/dev/termination-log; exit 3");
    let mut spec =
        never(json!([failing, recording("unseen", &wait_script("go")), recording("last", &wait_script("end"))]));
    spec["initContainers"] = json!([recording("init", "")]);
    kubelet.run("mixed", spec.clone());
    kubelet.run("unrecorded", spec);
    kubelet.run("done", never(json!([recording("main", "")])));
    kubelet.run("killed", never(json!([recording("main", "exec sleep 3600")])));
    kubelet.run("crashed", json!({"containers": [recording("main", "[ $(wc -l </t/main) = 1 ] || exec sleep 3600")]}));

    for pod in ["mixed", "unrecorded"] {
        kubelet.expect_container(pod, "failed", json!({"state": {"terminated": {"message": "why\n"}}}));
        kubelet.expect(pod, json!({"phase": "Running"}));
    }
    let mixed = kubelet.expect("mixed", json!({}));
    let done = kubelet.expect("done", json!({"phase": "Succeeded"}));
    let killed = kubelet.expect("killed", json!({"phase": "Running"}));
    kubelet.wait_for_file("killed", "main", "ran");
    let crashed = kubelet.expect("crashed", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
    wait_for("the finished pod's sandbox to stop", || kubelet.containers("done").iter().all(|it| !it.running));
    let (to_kill, unrecorded) = (kubelet.containers("killed"), kubelet.uid("unrecorded"));
    let go = ["mixed", "unrecorded"].map(|pod| kubelet.folder(pod).join("go"));
    let is_allocated = |ip: &Value| {
        let mut networks =
            ["/var/lib/cni/networks", "/run/cni/networks"].into_iter().flat_map(fs::read_dir).flatten().flatten();
        networks.any(|network| network.path().join(ip.as_str().unwrap()).exists())
    };
    assert!(is_allocated(&killed["podIP"]));
    machine.step("the kubelet dies, and the ended containers are pruned");
    kubelet.crash();

    // mesolet 0.1.0 kept no checkpoint.
    _ = fs::remove_file(Path::new("/var/lib/kubelet/pods").join(unrecorded).join("checkpoint.json"));
    go.iter().for_each(|file| fs::write(file, "").unwrap());
    to_kill.iter().for_each(|container| machine.kill(container));
    wait_for("only three pods' sandboxes and one container of each to be left", || prune(machine) == 6);

    let kubelet = KubeletFixture::start(machine, &flags);
    let lost =
        json!({"restartCount": 0, "state": {"terminated": {"reason": "ContainerStatusUnknown", "exitCode": 137}}});
    machine.check("a pod keeps the recorded results of its pruned containers", || {
        let ended = json!([mixed["containerStatuses"][0]]);
        kubelet.expect(
            "mixed",
            json!({"initContainerStatuses": mixed["initContainerStatuses"], "containerStatuses": ended}),
        );
    });
    machine.check("with no checkpoint, a pruned container's status is unknown", || {
        kubelet.expect_container(
            "unrecorded",
            "init",
            json!({"ready": true, "state": {"terminated": {"reason": "Completed"}}}),
        );
        kubelet.expect_container("unrecorded", "failed", lost.clone());
    });
    machine.check("a container that ended unseen is not run again", || {
        for pod in ["mixed", "unrecorded"] {
            kubelet.expect_container(pod, "unseen", lost.clone());
            kubelet.touch(pod, "end");
            kubelet.expect(pod, json!({"phase": "Failed"}));
            assert_eq!(["init", "failed", "unseen", "last"].map(|name| kubelet.read(pod, name)), ["ran"; 4], "{pod}");
        }
    });
    machine.check("a finished pod and a restarted one keep their statuses", || {
        let same = ["phase", "startTime", "podIP", "containerStatuses"];
        for (pod, before) in [("done", done), ("crashed", crashed)] {
            kubelet.expect(pod, same.into_iter().map(|field| (field, before[field].clone())).collect());
        }
    });
    machine.check("a pod whose sandbox was pruned fails, and its address is released", || {
        kubelet.expect("killed", json!({"phase": "Failed", "containerStatuses": [lost]}));
        wait_for("the pruned sandbox's address to be released", || !is_allocated(&killed["podIP"]));
    });
    machine.check("no container runs a second time", || {
        assert_eq!(["done", "killed", "crashed"].map(|pod| kubelet.read(pod, "main")), ["ran", "ran", "ran ran"]);
    });
}
