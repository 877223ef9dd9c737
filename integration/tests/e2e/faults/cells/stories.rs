//! Faults that take several steps.

use std::fs::{self, File};
use std::io;

use mesolet_integration::{Signal, wait_for};
use serde_json::{Value, json};

use super::links::{CONTROL_API, Link, NODE_API, PARTITION};
use super::processes::replace;
use super::{Cell, Harm, LONG, SHORT, Scope};
use crate::faults::invariants::{holds, name, uid};
use crate::faults::rig::{AGENTS, DISK, Rig};
use crate::faults::signs::log_files;
use crate::faults::workload::{SERVE, STANDING, has_noted, manifest, pinned};

const VICTIM: &str = AGENTS[0];
const AGENT: &str = "agent-1/agent";
const STATEFUL_SET: &str = "/apis/apps/v1/namespaces/default/statefulsets/running";

pub(super) fn cells() -> Vec<Cell> {
    use {Harm::*, Scope::*};
    vec![
        Cell::new("scheduler-dies-before-bind", None, Staged, scheduler_dies_before_bind),
        Cell::new("launch-races-idle-exit", PodsEnd, Unstaged, launch_races_idle_exit),
        Cell::new("registry-stalls", None, Staged, registry_stalls),
        Cell::new("node-watch-expires", AllUnready, Staged, |rig| watch_expires(rig, NODE_API)),
        Cell::new("scheduler-watch-expires", AllUnready, Staged, |rig| watch_expires(rig, CONTROL_API)),
        Cell::new("child-dies-with-api-away", AllUnready, Restarts, |rig| child_dies_without(rig, "kube-apiserver")),
        Cell::new("child-dies-with-agent-away", None, Restarts, |rig| child_dies_without(rig, AGENT)),
        Cell::new("agent-outstays-recovery", PodsEnd, Restarts, agent_outstays_recovery),
        Cell::new("agent-returns-after-eviction", PodsEnd, Staged, agent_returns_after_eviction),
        Cell::new("agent-returns-with-new-id", PodsEnd, Restarts, agent_returns_with_new_id),
        Cell::new("agent-returns-after-marked-gone", PodsEnd, Staged, agent_returns_after_marked_gone),
        Cell::new("full-disk-short", PodsEnd, Staged, |rig| with_full_disk(rig, || rig.release_and_wait(SHORT))),
        Cell::new("full-disk-long", PodsEnd, Staged, |rig| with_full_disk(rig, || await_disk_pressure(rig))),
        Cell::new("full-disk-and-child-dies", PodsEnd, Staged, |rig| {
            with_full_disk(rig, || {
                replace(rig, "child", Signal::SIGKILL);
                await_disk_pressure(rig);
            });
            let logs = log_files(&rig.cluster.dir().join("hosts")).into_iter().filter(|log| log.ends_with("stderr"));
            let logs = String::from_iter(logs.map(|log| fs::read_to_string(log).unwrap()));
            assert!(!logs.contains("certificates are of no use"), "the new child lost its API server");
        }),
        Cell::new("torn-checkpoint", None, Staged, |rig| tear_checkpoint(rig, &["node", "identity", "tasks", "pods"])),
        Cell::new("torn-checkpoint-and-spare", PodsEnd, Staged, |rig| tear_checkpoint(rig, &["pods", "spare/pods"])),
        Cell::new("power-cut", PodsEnd, Last, power_cut),
    ]
}

pub(super) fn pod_of(rig: &Rig, app: &str) -> Value {
    wait_for(app, || rig.api.list(&format!("pods?labelSelector=app%3D{app}")).ok()?.pop())
}

/// The states of the master's tasks in one of its lists, for the pods whose names begin so.
fn states(rig: &Rig, list: &str, prefix: &str) -> Vec<Value> {
    let listed = rig.ask("GET_TASKS").unwrap_or_default();
    let tasks = listed[list].as_array().into_iter().flatten();
    let named = tasks.filter(|task| task["name"].as_str().is_some_and(|name| name.starts_with(prefix)));
    named.map(|task| task["state"].clone()).collect()
}

fn scheduler_dies_before_bind(rig: &Rig) {
    rig.cluster.stop("scheduler");
    rig.release();
    wait_for("the executor to take the task", || states(rig, "tasks", "launching") == ["TASK_STARTING"]);
    let pod = pod_of(rig, "launching");
    assert!(pod["spec"]["nodeName"].is_null() && !has_noted(rig, "started", name(&pod)), "{pod}");
    rig.cluster.start("scheduler");
}

/// The task reaches the agent while the executor is there, and would reach the executor only after it has gone.
fn launch_races_idle_exit(rig: &Rig) {
    let scale =
        |replicas| wait_for("scaling", || rig.api.merge(STATEFUL_SET, &json!({"spec": {"replicas": replicas}})));
    let (supervisor, child) = (rig.process(VICTIM, "supervisor", None), rig.process(VICTIM, "child", None));
    scale(0);
    wait_for("the last task to end", || !states(rig, "tasks", "running").iter().any(|state| state == "TASK_RUNNING"));
    wait_for("the last pod to go", || rig.witness.occupants(0).is_empty());
    // However slow this machine is, the executor does not leave before the launch.
    [&supervisor, &child].iter().for_each(|process| process.signal(Signal::SIGSTOP));
    let racer = format!("racer-{}", rig.next_serial());
    rig.hold_launch(&pinned(manifest(rig, &racer, SERVE), VICTIM));
    [&child, &supervisor].iter().for_each(|process| process.signal(Signal::SIGCONT));
    wait_for("the idle exit", || !rig.processes(VICTIM, "supervisor").contains(&supervisor));
    rig.release();
    wait_for("the pod to start all the same", || has_noted(rig, "started", &racer));
    scale(1);
}

/// The other pods go on meanwhile, and one that waits for the same registry can be deleted.
fn registry_stalls(rig: &Rig) {
    let (launching, second) = (pod_of(rig, "launching"), format!("impatient-{}", rig.next_serial()));
    rig.release_all_but_the_pull();
    let mut pod = pinned(manifest(rig, &second, SERVE), VICTIM);
    pod["spec"]["containers"][0]["image"] = rig.registry.push(&format!("{second}:1")).into();
    rig.api.create("pods", &pod).unwrap();
    let events = format!("events?fieldSelector=involvedObject.name%3D{second},reason%3DPulling");
    wait_for("a second pull", || rig.api.list(&events).is_ok_and(|events| !events.is_empty()));
    rig.api.delete(&format!("pods/{second}"), None).unwrap();
    wait_for("its pod to go", || rig.api.get(&format!("pods/{second}")).is_ok_and(|pod| pod.is_null()));
    wait_for("a pod with no pull to start", || has_noted(rig, "started", name(&launching)));
    assert_eq!(pod_of(rig, "pulling")["status"]["phase"], "Pending");
    rig.release();
}

/// A restarted API server has forgotten the changes before its start, and a watcher that was cut off meanwhile is not
/// even told that its connection has ended. One pod vanishes in the gap, and only a new list can show that.
fn watch_expires(rig: &Rig, link: Link) {
    let vanishing = format!("vanishing-{}", rig.next_serial());
    rig.release();
    rig.api.create("pods", &pinned(manifest(rig, &vanishing, SERVE), VICTIM)).unwrap();
    wait_for("the pod to start", || has_noted(rig, "started", &vanishing));
    link.cut(rig, true, true);
    rig.api.delete(&format!("pods/{vanishing}"), Some(0)).unwrap();
    // A kernel goes on trying to close a dead program's connections for minutes. This one gives up within the cut.
    let retry = |times| {
        let script = format!("cd /proc/sys/net/ipv4; echo {times} >tcp_orphan_retries");
        rig.cluster.on("control", &["sh", "-ec", &script]).success();
    };
    retry(1);
    rig.cluster.stop("kube-apiserver");
    rig.cluster.start("kube-apiserver");
    rig.release_and_wait(LONG / 3);
    retry(0);
    link.mend(rig);
}

fn child_dies_without(rig: &Rig, part: &str) {
    rig.cluster.stop(part);
    replace(rig, "child", Signal::SIGKILL);
    rig.release_and_wait(SHORT);
    rig.cluster.start(part);
}

fn agent_outstays_recovery(rig: &Rig) {
    rig.cluster.stop(AGENT);
    rig.release();
    wait_for("the executor to give up", || rig.processes(VICTIM, "supervisor").is_empty());
    assert!(rig.witness.occupants(0).is_empty(), "pods have outlived their executor");
    rig.cluster.start(AGENT);
}

/// Cuts the agent off, and deletes its pod as Kubernetes would in time. Returns the pod, which must stay.
fn evict_unreachable(rig: &Rig) -> Value {
    let path = format!("pods/{}", STANDING[0]);
    PARTITION.cut(rig, true, true);
    rig.release();
    wait_for("the agent to be unreachable", || !states(rig, "unreachable_tasks", "running").is_empty());
    let evicted = rig.api.delete(&path, Some(1)).unwrap();
    rig.release_and_wait(2 * SHORT);
    assert_eq!(uid(&rig.api.get(&path).unwrap()), uid(&evicted), "silence was taken for death");
    evicted
}

fn agent_returns_after_eviction(rig: &Rig) {
    evict_unreachable(rig);
    PARTITION.mend(rig);
}

fn agent_returns_with_new_id(rig: &Rig) {
    let old = wait_for("the agent", || rig.agent_id(VICTIM));
    rig.process(VICTIM, "agent", None).signal(Signal::SIGUSR1);
    rig.release();
    wait_for("a new agent", || rig.agent_id(VICTIM).is_some_and(|new| new != old));
}

/// The operator marks an agent gone only once its pods cannot run, so they are stopped first.
fn agent_returns_after_marked_gone(rig: &Rig) {
    let old = wait_for("the agent", || rig.agent_id(VICTIM));
    let evicted = evict_unreachable(rig);
    rig.process(VICTIM, "supervisor", None).signal(Signal::SIGKILL);
    wait_for("the pods to die", || rig.witness.occupants(0).is_empty());
    rig.mesos(json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": old}})).unwrap();
    wait_for("the pod to be replaced", || {
        rig.api
            .get(&format!("pods/{}", STANDING[0]))
            .is_ok_and(|pod| uid(&pod) != uid(&evicted) && holds(&pod, "Ready"))
    });
    wait_for("the Node to go", || rig.api.get(&format!("/api/v1/nodes/{VICTIM}")).is_ok_and(|node| node.is_null()));
    PARTITION.mend(rig);
    wait_for("a new agent", || rig.agent_id(VICTIM).is_some_and(|new| new != old));
}

fn with_full_disk(rig: &Rig, meanwhile: impl FnOnce()) {
    let filler = rig.host(VICTIM).path(&format!("{DISK}/filler"));
    let error = io::copy(&mut io::repeat(0), &mut File::create(&filler).unwrap()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    meanwhile();
    fs::remove_file(filler).unwrap();
}

fn await_disk_pressure(rig: &Rig) {
    rig.release();
    let node = format!("/api/v1/nodes/{VICTIM}");
    wait_for("disk pressure", || rig.api.get(&node).is_ok_and(|node| holds(&node, "DiskPressure")));
    rig.release_and_wait(SHORT);
}

/// Halves these files of the checkpoint, or of a folder the standing pod's, and has a new child find them so.
fn tear_checkpoint(rig: &Rig, parts: &[&str]) {
    let (child, pod) = (rig.process(VICTIM, "child", None), pod_of(rig, "running"));
    child.signal(Signal::SIGSTOP);
    for part in parts {
        let mut file = rig.host(VICTIM).path(&format!("/var/lib/kubelet/executor/{part}"));
        if file.is_dir() {
            file.push(pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"].as_str().unwrap());
        }
        File::options().write(true).open(&file).unwrap().set_len(file.metadata().unwrap().len() / 2).unwrap();
    }
    child.signal(Signal::SIGKILL);
    rig.release_and_wait(SHORT);
}

/// The machine comes back with Mesos's records, and nothing else.
fn power_cut(rig: &Rig) {
    rig.host(VICTIM).init().signal(Signal::SIGKILL);
    rig.release();
    wait_for("the agent to be unreachable", || !states(rig, "unreachable_tasks", "running").is_empty());
    rig.boot(VICTIM);
}
