//! Killing and freezing each process.

use mesolet_integration::{Signal, wait_for};

use super::{Cell, Impact, LONG, SHORT, Timing};
use crate::faults::testbed::{AGENTS, Testbed};
use crate::faults::workload::cordon;

/// The supervised programs. For each: its name in cells, its host, its name in the cluster, the seconds of a short
/// and of a long outage, and the impact of the long one.
const PARTS: [(&str, &str, &str, u64, u64, Impact); 6] = [
    // Unreachable after 24 s, and given up by its executor after 40 s.
    ("agent", AGENTS[0], "agent", SHORT, 30, Impact::None),
    // A silent master is given up after three heartbeats of 15 s. Apache Mesos's loses its ZooKeeper session after
    // 10 s: a frozen one then exits when it is thawed, and a new one leads only once that session has expired.
    ("master", "control", "master", SHORT, 50, Impact::None),
    // The Lease lasts 12 s, and the next scheduler waits that long too. By then the executor has given up on the bind.
    ("scheduler", "control", "scheduler", SHORT, 35, Impact::None),
    ("api-server", "control", "kube-apiserver", SHORT, LONG, Impact::AllUnready),
    ("etcd", "control", "etcd", SHORT, LONG, Impact::AllUnready),
    // The node's status is worked out every 10 s, so that even the short absence is noticed.
    ("runtime", AGENTS[0], "runtime", 12, LONG, Impact::Unready),
];
/// A call to the runtime is given up after two minutes.
const FROZEN_RUNTIME: u64 = 130;

pub(super) fn cells() -> Vec<Cell> {
    let mut cells = vec![
        Cell::new("kill-child", Impact::None, Timing::AnyTimeWithRestart, |testbed| {
            replace(testbed, "child", Signal::SIGKILL)
        }),
        Cell::new("kill-warden", Impact::None, Timing::AnyTime, |testbed| replace(testbed, "warden", Signal::SIGKILL)),
        Cell::new("kill-kube-proxy", Impact::None, Timing::AnyTime, |testbed| {
            replace(testbed, "kube-proxy", Signal::SIGKILL)
        }),
        Cell::new("kill-supervisor", Impact::PodsEnd, Timing::AnyTimeWithRestart, |testbed| {
            end_executor(testbed, &["supervisor"])
        }),
        Cell::new("kill-executor", Impact::PodsEnd, Timing::HeldPods, |testbed| {
            without_new_pods(testbed, || end_executor(testbed, &["supervisor", "child", "warden"]));
        }),
        // The other agent has room for the StatefulSet's next pod, which must wait for the sweep.
        Cell::new("kill-executor-beside-a-free-agent", Impact::PodsEnd, Timing::HeldPods, |testbed| {
            cordon(testbed, AGENTS[0], true);
            end_executor(testbed, &["supervisor", "child", "warden"]);
            wait_for("the pods to be removed", || testbed.monitor.pod_cgroups(0).is_empty());
            cordon(testbed, AGENTS[0], false);
        }),
        Cell::new("freeze-child-long", Impact::None, Timing::AnyTimeWithRestart, |testbed| {
            replace(testbed, "child", Signal::SIGSTOP)
        }),
        Cell::new("freeze-warden-long", Impact::None, Timing::AnyTime, |testbed| {
            replace(testbed, "warden", Signal::SIGSTOP)
        }),
        Cell::new("freeze-warden-and-kill-supervisor", Impact::PodsEnd, Timing::HeldPods, |testbed| {
            let warden = testbed.process(AGENTS[0], "warden", None);
            warden.signal(Signal::SIGSTOP);
            without_new_pods(testbed, || end_executor(testbed, &["supervisor"]));
            wait_for("the warden's end", || !testbed.processes(AGENTS[0], "warden").contains(&warden));
        }),
        Cell::new("freeze-kube-proxy-long", Impact::None, Timing::HeldPods, |testbed| {
            replace(testbed, "kube-proxy", Signal::SIGSTOP);
        }),
        Cell::new("freeze-supervisor-long", Impact::None, Timing::AnyTime, |testbed| {
            freeze(testbed, AGENTS[0], "supervisor", 20)
        }),
    ];
    for name in ["child", "supervisor", "warden", "kube-proxy"] {
        let fault = move |testbed: &Testbed| freeze(testbed, AGENTS[0], name, SHORT);
        cells.push(Cell::new(format!("freeze-{name}-short"), Impact::None, Timing::AnyTime, fault));
    }
    for (name, host, part, short, long, impact) in PARTS {
        for (length, seconds, impact) in [("short", short, Impact::None), ("long", long, impact)] {
            let timing = if part == "scheduler" { Timing::AnyTimeWithRestart } else { Timing::AnyTime };
            // The controllers can take longer than a Node's grace period to find a new API server.
            let impact_of_kill = if matches!(part, "kube-apiserver" | "etcd") { Impact::AllUnready } else { impact };
            cells.push(Cell::new(format!("kill-{name}-{length}"), impact_of_kill, timing, move |testbed| {
                let part = format!("{host}/{}", own_name(testbed, part));
                testbed.cluster.stop(&part);
                testbed.release_and_wait(seconds);
                testbed.cluster.start(&part);
            }));
            let seconds = if (part, length) == ("runtime", "long") { FROZEN_RUNTIME } else { seconds };
            cells.push(Cell::new(format!("freeze-{name}-{length}"), impact, Timing::AnyTime, move |testbed| {
                freeze(testbed, host, own_name(testbed, part), seconds);
            }));
        }
    }
    cells
}

fn own_name(testbed: &Testbed, part: &'static str) -> &'static str {
    if part == "runtime" { testbed.daemon() } else { part }
}

fn freeze(testbed: &Testbed, host: &str, name: &str, seconds: u64) {
    let process = testbed.process(host, name, None);
    process.signal(Signal::SIGSTOP);
    testbed.release_and_wait(seconds);
    process.signal(Signal::SIGCONT);
}

/// Signals a process, and waits until mesolet has replaced it.
pub(super) fn replace(testbed: &Testbed, name: &str, signal: Signal) {
    let process = testbed.process(AGENTS[0], name, None);
    process.signal(signal);
    testbed.release();
    testbed.process(AGENTS[0], name, Some(&process));
}

/// Kills these processes. All are frozen first, so that none sees another die.
fn end_executor(testbed: &Testbed, roles: &[&str]) {
    let processes = Vec::from_iter(roles.iter().map(|role| testbed.process(AGENTS[0], role, None)));
    processes.iter().for_each(|process| process.signal(Signal::SIGSTOP));
    processes.iter().rev().for_each(|process| process.signal(Signal::SIGKILL));
    testbed.release();
    wait_for("the supervisor's end", || !testbed.processes(AGENTS[0], "supervisor").contains(&processes[0]));
}

/// For a fault after which containers outlive their tasks. No pod may be placed until they are gone, so no new pod's
/// executor can be what removes them.
fn without_new_pods(testbed: &Testbed, fault: impl FnOnce()) {
    AGENTS.iter().for_each(|agent| cordon(testbed, agent, true));
    fault();
    wait_for("the pods to be removed", || testbed.monitor.pod_cgroups(0).is_empty());
    AGENTS.iter().for_each(|agent| cordon(testbed, agent, false));
}
