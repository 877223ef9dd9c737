//! No container runs a second time because its kubelet died, or because someone pruned the runtime.

use std::fs;
use std::path::Path;

use mesolet_integration::{Machine, Runtime, Signal, on_both_runtimes, wait_for};
use mesolet_runtime::{ContainerState, Kind, Labels, Options};
use serde_json::{Value, json};

use super::site::{Site, until};

on_both_runtimes!(
    a_start_outlives_a_killed_kubelet,
    #[ignore = "make test-long"]
    a_start_outlives_a_stopped_service,
    #[ignore = "make test-long"]
    a_start_that_the_runtimes_death_cuts_short_is_made_again,
    what_has_ended_is_remembered_though_it_is_pruned,
);

/// Holds up a container with `HOLD=create` before runc makes it, and one with `HOLD=start` once its process has begun,
/// until the file `hold` is removed; likewise the sandbox of the pod `sandbox`. The runtime's call is under way meanwhile.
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
fn hold_starts<'m>(machine: &'m Machine, places: &[&str]) -> Site<'m> {
    let wrapper = machine.write("runc", RUNC.replace("DIR", machine.dir().to_str().unwrap()));
    let script = r#"runc=$(command -v runc); cp "$runc" /run/real-runc; chmod +x "$0"; mount --bind "$0" "$runc""#;
    machine.output(machine.command("sh").args(["-ec", script]).arg(wrapper)).success();
    machine.write("hold", "");
    let site = Site::start(machine, &[]);
    for place in places {
        let hook = json!({"postStart": {"exec": {"command": ["sh", "-c", "echo ran >>/t/hooks"]}}});
        let script = format!("echo ran >>/t/runs; {}", until("go"));
        let main = json!({"sh": script, "env": [{"name": "HOLD", "value": place}], "lifecycle": hook});
        site.run(place, json!({"restartPolicy": "Never", "containers": [main]}));
    }
    let held = || fs::read_to_string(machine.dir().join("held")).unwrap_or_default();
    wait_for("the starts to be held", || held().lines().count() == places.len());
    site
}

fn release(machine: &Machine) {
    fs::remove_file(machine.dir().join("hold")).unwrap();
}

#[track_caller]
fn assert_each_runs_once(site: &Site, pods: &[&str]) {
    for pod in pods {
        site.expect(pod, json!({"phase": "Running"}));
        site.touch(pod, "go");
        site.expect(pod, json!({"phase": "Succeeded", "containerStatuses": [{"restartCount": 0}]}));
        assert_eq!([site.read(pod, "runs"), site.read(pod, "hooks")], ["ran", "ran"], "{pod}");
    }
}

fn a_start_outlives_a_killed_kubelet(machine: &Machine) {
    let pods = ["create", "start", "sandbox"];
    hold_starts(machine, &pods).crash();
    let site = Site::start(machine, &[]);
    site.run("beside", json!({"containers": [{}]}));
    site.expect("beside", json!({"phase": "Running"}));
    release(machine);
    assert_each_runs_once(&site, &pods);
    wait_for("no starter to be left", || !machine.processes().iter().any(|it| it.has_arg("mesolet-starter")));
}

/// A service manager sends SIGTERM to every process of a service.
fn a_start_outlives_a_stopped_service(machine: &Machine) {
    let pods = ["create", "start"];
    let site = hold_starts(machine, &pods);
    let children = machine.processes().into_iter().filter(|it| it.parent == site.process().pid());
    children.for_each(|child| child.signal(Signal::SIGTERM));
    site.process().signal(Signal::SIGTERM);
    site.process().wait().success();
    release(machine);
    assert_each_runs_once(&Site::start(machine, &[]), &pods);
}

fn a_start_that_the_runtimes_death_cuts_short_is_made_again(machine: &Machine) {
    let site = hold_starts(machine, &["create"]);
    machine.kill_daemon();
    release(machine);
    machine.start_daemon();
    assert_each_runs_once(&site, &["create"]);
}

/// Removes every dead container and sandbox, and returns how many are left.
fn prune(machine: &Machine) -> usize {
    if machine.runtime() == Runtime::Docker {
        machine.output(machine.command("docker").args(["system", "prune", "--all", "--force"])).success();
        return machine.containers().len();
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let runtime =
            mesolet_runtime::connect(&Options { runtime: Some(Kind::Cri), ..Options::default() }).await.unwrap();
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

fn what_has_ended_is_remembered_though_it_is_pruned(machine: &Machine) {
    let flags = ["--pod-cidr=10.77.0.0/24"];
    let site = Site::start(machine, &flags);
    let noting = |name: &str, rest: &str| json!({"name": name, "sh": format!("echo ran >>/t/{name}; {rest}")});
    let never = |containers: Value| json!({"restartPolicy": "Never", "containers": containers});
    let failing = noting("failed", "echo why >/dev/termination-log; exit 3");
    let mut spec = never(json!([failing, noting("unseen", &until("go")), noting("last", &until("end"))]));
    spec["initContainers"] = json!([noting("init", "")]);
    site.run("mixed", spec.clone());
    site.run("unrecorded", spec);
    site.run("done", never(json!([noting("main", "")])));
    site.run("killed", never(json!([noting("main", "exec sleep 3600")])));
    site.run("crashed", json!({"containers": [noting("main", "[ $(wc -l </t/main) = 1 ] || exec sleep 3600")]}));

    for pod in ["mixed", "unrecorded"] {
        site.expect_of(pod, "failed", json!({"state": {"terminated": {"message": "why\n"}}}));
        site.expect(pod, json!({"phase": "Running"}));
    }
    let mixed = site.expect("mixed", json!({}));
    let done = site.expect("done", json!({"phase": "Succeeded"}));
    let killed = site.expect("killed", json!({"phase": "Running"}));
    site.wait_for_file("killed", "main", "ran");
    let crashed = site.expect("crashed", json!({"containerStatuses": [{"restartCount": 1, "ready": true}]}));
    wait_for("the finished pod's sandbox to stop", || site.containers("done").iter().all(|it| !it.running));
    let (doomed, unrecorded) = (site.containers("killed"), site.uid("unrecorded"));
    let go = ["mixed", "unrecorded"].map(|pod| site.folder(pod).join("go"));
    let is_allocated = |ip: &Value| {
        let mut networks =
            ["/var/lib/cni/networks", "/run/cni/networks"].into_iter().flat_map(fs::read_dir).flatten().flatten();
        networks.any(|network| network.path().join(ip.as_str().unwrap()).exists())
    };
    assert!(is_allocated(&killed["podIP"]));
    site.crash();

    // mesolet 0.1.0 kept no checkpoint.
    _ = fs::remove_file(Path::new("/var/lib/kubelet/pods").join(unrecorded).join("checkpoint.json"));
    go.iter().for_each(|file| fs::write(file, "").unwrap());
    doomed.iter().for_each(|container| machine.kill(container));
    wait_for("only three pods' sandboxes and one container of each to be left", || prune(machine) == 6);

    let site = Site::start(machine, &flags);
    let lost =
        json!({"restartCount": 0, "state": {"terminated": {"reason": "ContainerStatusUnknown", "exitCode": 137}}});
    let ended = json!([mixed["containerStatuses"][0]]);
    site.expect("mixed", json!({"initContainerStatuses": mixed["initContainerStatuses"], "containerStatuses": ended}));
    site.expect_of("unrecorded", "init", json!({"ready": true, "state": {"terminated": {"reason": "Completed"}}}));
    site.expect_of("unrecorded", "failed", lost.clone());
    for pod in ["mixed", "unrecorded"] {
        site.expect_of(pod, "unseen", lost.clone());
        site.touch(pod, "end");
        site.expect(pod, json!({"phase": "Failed"}));
        assert_eq!(["init", "failed", "unseen", "last"].map(|name| site.read(pod, name)), ["ran"; 4], "{pod}");
    }
    let same = ["phase", "startTime", "podIP", "containerStatuses"];
    for (pod, before) in [("done", done), ("crashed", crashed)] {
        site.expect(pod, same.into_iter().map(|field| (field, before[field].clone())).collect());
    }
    site.expect("killed", json!({"phase": "Failed", "containerStatuses": [lost]}));
    wait_for("the pruned sandbox's address to be released", || !is_allocated(&killed["podIP"]));
    assert_eq!(["done", "killed", "crashed"].map(|pod| site.read(pod, "main")), ["ran", "ran", "ran ran"]);
}

#[test]
fn no_container_starts_while_its_pods_checkpoint_cannot_be_written() {
    let machine = Machine::start(Runtime::Cri);
    let site = Site::start(&machine, &[]);
    site.run("p", json!({"containers": [{"sh": "echo ran >>/t/runs; exec sleep 3600"}]}));
    site.expect("p", json!({"phase": "Running"}));
    site.wait_for_file("p", "runs", "ran");
    let checkpoint = Path::new("/var/lib/kubelet/pods").join(site.uid("p")).join("checkpoint.json");
    fs::remove_file(&checkpoint).unwrap();
    fs::create_dir(&checkpoint).unwrap();
    machine.kill(&machine.wait_for_container("p-node1", "main"));
    site.expect_waiting("p", "main", "RunContainerError", "checkpoint.json");
    assert_eq!(site.read("p", "runs"), "ran");
    fs::remove_dir(&checkpoint).unwrap();
    site.wait_for_file("p", "runs", "ran ran");
}
