//! Faults that take several steps.

use std::fs::{self, File};
use std::io;

use mesolet_integration::{Signal, wait_for};
use serde_json::{Value, json};

use super::links::{CONTROL_API, Link, NODE_API, PARTITION};
use super::processes::replace;
use super::{Cell, Impact, LONG, SHORT, Timing};
use crate::faults::invariants::{has_condition, name, uid};
use crate::faults::symptoms::log_files;
use crate::faults::testbed::{AGENTS, DISK, Testbed};
use crate::faults::workload::{SERVE, SERVICE_PODS, has_recorded, manifest, pinned};

const VICTIM: &str = AGENTS[0];
const AGENT: &str = "agent-1/agent";
const STATEFUL_SET: &str = "/apis/apps/v1/namespaces/default/statefulsets/running";

pub(super) fn cells() -> Vec<Cell> {
    use {Impact::*, Timing::*};
    vec![
        Cell::new("scheduler-dies-before-bind", None, HeldPods, scheduler_dies_before_bind),
        Cell::new("launch-races-exit", PodsEnd, OwnSetup, launch_races_exit),
        Cell::new("registry-stalls", None, HeldPods, registry_stalls),
        Cell::new("node-watch-expires", AllUnready, HeldPods, |testbed| watch_expires(testbed, NODE_API)),
        Cell::new("scheduler-watch-expires", AllUnready, HeldPods, |testbed| watch_expires(testbed, CONTROL_API)),
        Cell::new("child-dies-with-api-away", AllUnready, AnyTimeWithRestart, |testbed| {
            child_dies_without(testbed, "kube-apiserver")
        }),
        Cell::new("child-dies-with-agent-away", None, AnyTimeWithRestart, |testbed| child_dies_without(testbed, AGENT)),
        Cell::new("agent-outstays-recovery", PodsEnd, AnyTimeWithRestart, agent_misses_recovery_timeout),
        Cell::new("agent-returns-after-eviction", PodsEnd, HeldPods, agent_returns_after_eviction),
        Cell::new("agent-returns-after-shutdown", PodsEnd, AnyTimeWithRestart, agent_returns_after_shutdown),
        Cell::new("agent-returns-with-new-id", PodsEnd, AnyTimeWithRestart, agent_returns_with_new_id),
        Cell::new("agent-returns-after-marked-gone", PodsEnd, HeldPods, agent_returns_after_marked_gone),
        Cell::new("full-disk-short", PodsEnd, HeldPods, |testbed| {
            with_full_disk(testbed, || testbed.release_and_wait(SHORT))
        }),
        Cell::new("full-disk-long", PodsEnd, HeldPods, |testbed| {
            with_full_disk(testbed, || wait_for_disk_pressure(testbed))
        }),
        Cell::new("full-disk-and-child-dies", PodsEnd, HeldPods, |testbed| {
            with_full_disk(testbed, || {
                replace(testbed, "child", Signal::SIGKILL);
                wait_for_disk_pressure(testbed);
            });
            let logs =
                log_files(&testbed.cluster.dir().join("hosts")).into_iter().filter(|log| log.ends_with("stderr"));
            let logs = String::from_iter(logs.map(|log| fs::read_to_string(log).unwrap()));
            assert!(!logs.contains("certificates are of no use"), "the new child lost its API server");
        }),
        Cell::new("torn-checkpoint", None, HeldPods, |testbed| {
            truncate_checkpoint(testbed, &["node", "identity", "tasks", "pods"])
        }),
        Cell::new("torn-checkpoint-and-spare", PodsEnd, HeldPods, |testbed| {
            truncate_checkpoint(testbed, &["pods", "spare/pods"])
        }),
        Cell::new("power-cut", PodsEnd, Last, power_cut),
    ]
}

pub(super) fn pod_of(testbed: &Testbed, app: &str) -> Value {
    wait_for(app, || testbed.api.list(&format!("pods?labelSelector=app%3D{app}")).ok()?.pop())
}

/// The states of the master's tasks in one of its lists, for the pods whose names start with `prefix`.
fn states(testbed: &Testbed, list: &str, prefix: &str) -> Vec<Value> {
    let listed = testbed.query("GET_TASKS").unwrap_or_default();
    let tasks = listed[list].as_array().into_iter().flatten();
    let named = tasks.filter(|task| task["name"].as_str().is_some_and(|name| name.starts_with(prefix)));
    named.map(|task| task["state"].clone()).collect()
}

fn scheduler_dies_before_bind(testbed: &Testbed) {
    testbed.cluster.stop("scheduler");
    testbed.release();
    wait_for("the executor to take the task", || states(testbed, "tasks", "launching") == ["TASK_STARTING"]);
    let pod = pod_of(testbed, "launching");
    assert!(pod["spec"]["nodeName"].is_null() && !has_recorded(testbed, "started", name(&pod)), "{pod}");
    testbed.cluster.start("scheduler");
}

/// The task reaches the agent while the executor is there, and would reach the executor only after it has gone.
fn launch_races_exit(testbed: &Testbed) {
    let scale =
        |replicas| wait_for("scaling", || testbed.api.merge(STATEFUL_SET, &json!({"spec": {"replicas": replicas}})));
    let supervisor = testbed.process(VICTIM, "supervisor", None);
    scale(0);
    wait_for("the last task to end", || {
        !states(testbed, "tasks", "running").iter().any(|state| state == "TASK_RUNNING")
    });
    wait_for("the last pod to go", || testbed.monitor.pod_cgroups(0).is_empty());
    let racer = format!("racer-{}", testbed.next_serial());
    testbed.hold_launch(&pinned(manifest(testbed, &racer, SERVE), VICTIM));
    supervisor.signal(Signal::SIGTERM);
    wait_for("the executor's exit", || !testbed.processes(VICTIM, "supervisor").contains(&supervisor));
    testbed.release();
    wait_for("the pod to start all the same", || has_recorded(testbed, "started", &racer));
    scale(1);
}

/// The other pods go on meanwhile, and one that waits for the same registry can be deleted.
fn registry_stalls(testbed: &Testbed) {
    let (launching, second) = (pod_of(testbed, "launching"), format!("impatient-{}", testbed.next_serial()));
    testbed.release_all_but_the_pull();
    let mut pod = pinned(manifest(testbed, &second, SERVE), VICTIM);
    pod["spec"]["containers"][0]["image"] = testbed.registry.push(&format!("{second}:1")).into();
    testbed.api.create("pods", &pod).unwrap();
    let events = format!("events?fieldSelector=involvedObject.name%3D{second},reason%3DPulling");
    wait_for("a second pull", || testbed.api.list(&events).is_ok_and(|events| !events.is_empty()));
    testbed.api.delete(&format!("pods/{second}"), None).unwrap();
    wait_for("its pod to go", || testbed.api.get(&format!("pods/{second}")).is_ok_and(|pod| pod.is_null()));
    wait_for("a pod with no pull to start", || has_recorded(testbed, "started", name(&launching)));
    assert_eq!(pod_of(testbed, "pulling")["status"]["phase"], "Pending");
    testbed.release();
}

/// A restarted API server has forgotten the changes before its start, and a watcher that was cut off meanwhile is not
/// even told that its connection has ended. One pod vanishes in the gap, and only a new list can show that.
fn watch_expires(testbed: &Testbed, link: Link) {
    let vanishing = format!("vanishing-{}", testbed.next_serial());
    testbed.release();
    testbed.api.create("pods", &pinned(manifest(testbed, &vanishing, SERVE), VICTIM)).unwrap();
    wait_for("the pod to start", || has_recorded(testbed, "started", &vanishing));
    link.cut(testbed, true, true);
    testbed.api.delete(&format!("pods/{vanishing}"), Some(0)).unwrap();
    // A kernel goes on trying to close a dead program's connections for minutes. This one gives up within the cut.
    let retry = |times| {
        let script = format!("cd /proc/sys/net/ipv4; echo {times} >tcp_orphan_retries");
        testbed.cluster.on("control", &["sh", "-ec", &script]).success();
    };
    retry(1);
    testbed.cluster.stop("kube-apiserver");
    testbed.cluster.start("kube-apiserver");
    testbed.release_and_wait(LONG / 3);
    retry(0);
    link.restore(testbed);
}

fn child_dies_without(testbed: &Testbed, part: &str) {
    testbed.cluster.stop(part);
    replace(testbed, "child", Signal::SIGKILL);
    testbed.release_and_wait(SHORT);
    testbed.cluster.start(part);
}

fn agent_misses_recovery_timeout(testbed: &Testbed) {
    testbed.cluster.stop(AGENT);
    testbed.release();
    wait_for("the executor to give up", || testbed.processes(VICTIM, "supervisor").is_empty());
    assert!(testbed.monitor.pod_cgroups(0).is_empty(), "pods have outlived their executor");
    testbed.cluster.start(AGENT);
}

/// Cuts the agent off, and deletes its pod as Kubernetes would in time. Returns the pod, which must stay.
fn evict_unreachable(testbed: &Testbed) -> Value {
    let path = format!("pods/{}", SERVICE_PODS[0]);
    PARTITION.cut(testbed, true, true);
    testbed.release();
    wait_for("the agent to be unreachable", || !states(testbed, "unreachable_tasks", "running").is_empty());
    let evicted = testbed.api.delete(&path, Some(1)).unwrap();
    testbed.release_and_wait(2 * SHORT);
    assert_eq!(uid(&testbed.api.get(&path).unwrap()), uid(&evicted), "the pod of an unreachable agent was replaced");
    evicted
}

fn agent_returns_after_eviction(testbed: &Testbed) {
    evict_unreachable(testbed);
    PARTITION.restore(testbed);
}

/// The master removes the agent and ends its tasks. Apache Mesos's agent then returns under the ID that was removed.
fn agent_returns_after_shutdown(testbed: &Testbed) {
    let agent = testbed.process(VICTIM, "agent", None);
    agent.signal(Signal::SIGUSR1);
    testbed.release();
    testbed.process(VICTIM, "agent", Some(&agent));
    wait_for("the agent to return", || testbed.agent_id(VICTIM));
}

fn agent_returns_with_new_id(testbed: &Testbed) {
    let old = wait_for("the agent", || testbed.agent_id(VICTIM));
    testbed.forget_agent_id(VICTIM);
    testbed.process(VICTIM, "agent", None).signal(Signal::SIGUSR1);
    testbed.release();
    wait_for("a new agent", || testbed.agent_id(VICTIM).is_some_and(|new| new != old));
}

/// The operator marks an agent gone only once its pods cannot run, so they are stopped first.
fn agent_returns_after_marked_gone(testbed: &Testbed) {
    let old = wait_for("the agent", || testbed.agent_id(VICTIM));
    let evicted = evict_unreachable(testbed);
    testbed.process(VICTIM, "supervisor", None).signal(Signal::SIGKILL);
    wait_for("the pods to die", || testbed.monitor.pod_cgroups(0).is_empty());
    testbed.mesos(json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": old}})).unwrap();
    wait_for("the pod to be replaced", || {
        testbed
            .api
            .get(&format!("pods/{}", SERVICE_PODS[0]))
            .is_ok_and(|pod| uid(&pod) != uid(&evicted) && has_condition(&pod, "Ready"))
    });
    wait_for("the Node to go", || testbed.api.get(&format!("/api/v1/nodes/{VICTIM}")).is_ok_and(|node| node.is_null()));
    testbed.forget_agent_id(VICTIM);
    PARTITION.restore(testbed);
    wait_for("a new agent", || testbed.agent_id(VICTIM).is_some_and(|new| new != old));
}

fn with_full_disk(testbed: &Testbed, meanwhile: impl FnOnce()) {
    let filler = testbed.host(VICTIM).path(&format!("{DISK}/filler"));
    let error = io::copy(&mut io::repeat(0), &mut File::create(&filler).unwrap()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    meanwhile();
    fs::remove_file(filler).unwrap();
}

fn wait_for_disk_pressure(testbed: &Testbed) {
    testbed.release();
    let node = format!("/api/v1/nodes/{VICTIM}");
    wait_for("disk pressure", || testbed.api.get(&node).is_ok_and(|node| has_condition(&node, "DiskPressure")));
    testbed.release_and_wait(SHORT);
}

/// Truncates these checkpoint files to half their length, and restarts the child. For a folder, it takes the file of
/// the service pod.
fn truncate_checkpoint(testbed: &Testbed, parts: &[&str]) {
    let (child, pod) = (testbed.process(VICTIM, "child", None), pod_of(testbed, "running"));
    child.signal(Signal::SIGSTOP);
    for part in parts {
        let mut file = testbed.host(VICTIM).path(&format!("/var/lib/kubelet/executor/{part}"));
        if file.is_dir() {
            file.push(pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"].as_str().unwrap());
        }
        File::options().write(true).open(&file).unwrap().set_len(file.metadata().unwrap().len() / 2).unwrap();
    }
    child.signal(Signal::SIGKILL);
    testbed.release_and_wait(SHORT);
}

/// The machine comes back with Mesos's records, and nothing else.
fn power_cut(testbed: &Testbed) {
    testbed.host(VICTIM).init().signal(Signal::SIGKILL);
    testbed.release();
    wait_for("the agent to be unreachable", || !states(testbed, "unreachable_tasks", "running").is_empty());
    testbed.boot(VICTIM);
}
