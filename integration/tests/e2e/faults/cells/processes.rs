//! Killing and freezing each process.

use mesolet_integration::{Signal, wait_for};

use super::{Cell, Harm, LONG, SHORT, Scope};
use crate::faults::rig::{AGENTS, Rig};
use crate::faults::workload::cordon;

/// What a host keeps running: its name in cells, its host, its own name, and a short and a long absence in seconds,
/// with the harm of the long one.
const PARTS: [(&str, &str, &str, u64, u64, Harm); 6] = [
    // Unreachable after 24 s, and given up by its executor after 40 s.
    ("agent", AGENTS[0], "agent", SHORT, 30, Harm::None),
    // A silent one is given up after three heartbeats of 15 s.
    ("master", "control", "master", SHORT, 50, Harm::None),
    // Its Lease lasts 12 s, and the next one waits as long, by when the executor has given up on the bind.
    ("scheduler", "control", "scheduler", SHORT, 35, Harm::None),
    ("api-server", "control", "kube-apiserver", SHORT, LONG, Harm::AllUnready),
    ("etcd", "control", "etcd", SHORT, LONG, Harm::AllUnready),
    // The node's status is worked out every 10 s, so that even the short absence is noticed.
    ("runtime", AGENTS[0], "runtime", 12, LONG, Harm::Unready),
];
/// A call to the runtime is given up after two minutes.
const FROZEN_RUNTIME: u64 = 130;

pub(super) fn cells() -> Vec<Cell> {
    let mut cells = vec![
        Cell::new("kill-child", Harm::None, Scope::Restarts, |rig| replace(rig, "child", Signal::SIGKILL)),
        Cell::new("kill-warden", Harm::None, Scope::Anywhere, |rig| replace(rig, "warden", Signal::SIGKILL)),
        Cell::new("kill-kube-proxy", Harm::None, Scope::Anywhere, |rig| replace(rig, "kube-proxy", Signal::SIGKILL)),
        Cell::new("kill-supervisor", Harm::PodsEnd, Scope::Restarts, |rig| end_executor(rig, &["supervisor"])),
        Cell::new("kill-executor", Harm::PodsEnd, Scope::Staged, |rig| {
            without_new_pods(rig, || end_executor(rig, &["supervisor", "child", "warden"]));
        }),
        // The other agent has room for the StatefulSet's next pod, which must wait for the sweep.
        Cell::new("kill-executor-beside-a-free-agent", Harm::PodsEnd, Scope::Staged, |rig| {
            cordon(rig, AGENTS[0], true);
            end_executor(rig, &["supervisor", "child", "warden"]);
            wait_for("the pods to be removed", || rig.witness.occupants(0).is_empty());
            cordon(rig, AGENTS[0], false);
        }),
        Cell::new("freeze-child-long", Harm::None, Scope::Restarts, |rig| replace(rig, "child", Signal::SIGSTOP)),
        Cell::new("freeze-warden-long", Harm::None, Scope::Anywhere, |rig| replace(rig, "warden", Signal::SIGSTOP)),
        Cell::new("freeze-warden-and-kill-supervisor", Harm::PodsEnd, Scope::Staged, |rig| {
            let warden = rig.process(AGENTS[0], "warden", None);
            warden.signal(Signal::SIGSTOP);
            without_new_pods(rig, || end_executor(rig, &["supervisor"]));
            wait_for("the warden's end", || !rig.processes(AGENTS[0], "warden").contains(&warden));
        }),
        Cell::new("freeze-kube-proxy-long", Harm::None, Scope::Staged, |rig| {
            replace(rig, "kube-proxy", Signal::SIGSTOP);
        }),
        Cell::new("freeze-supervisor-long", Harm::None, Scope::Anywhere, |rig| {
            freeze(rig, AGENTS[0], "supervisor", 20)
        }),
    ];
    for name in ["child", "supervisor", "warden", "kube-proxy"] {
        let fault = move |rig: &Rig| freeze(rig, AGENTS[0], name, SHORT);
        cells.push(Cell::new(format!("freeze-{name}-short"), Harm::None, Scope::Anywhere, fault));
    }
    for (name, host, part, short, long, harm) in PARTS {
        for (length, seconds, harm) in [("short", short, Harm::None), ("long", long, harm)] {
            let scope = if part == "scheduler" { Scope::Restarts } else { Scope::Anywhere };
            // The controllers can take longer than a Node's grace period to find a new API server.
            let harm_of_kill = if matches!(part, "kube-apiserver" | "etcd") { Harm::AllUnready } else { harm };
            cells.push(Cell::new(format!("kill-{name}-{length}"), harm_of_kill, scope, move |rig| {
                let part = format!("{host}/{}", own_name(rig, part));
                rig.cluster.stop(&part);
                rig.release_and_wait(seconds);
                rig.cluster.start(&part);
            }));
            let seconds = if (part, length) == ("runtime", "long") { FROZEN_RUNTIME } else { seconds };
            cells.push(Cell::new(format!("freeze-{name}-{length}"), harm, Scope::Anywhere, move |rig| {
                freeze(rig, host, own_name(rig, part), seconds);
            }));
        }
    }
    cells
}

fn own_name(rig: &Rig, part: &'static str) -> &'static str {
    if part == "runtime" { rig.daemon() } else { part }
}

fn freeze(rig: &Rig, host: &str, name: &str, seconds: u64) {
    let process = rig.process(host, name, None);
    process.signal(Signal::SIGSTOP);
    rig.release_and_wait(seconds);
    process.signal(Signal::SIGCONT);
}

/// It lasts until mesolet has started another.
pub(super) fn replace(rig: &Rig, name: &str, signal: Signal) {
    let process = rig.process(AGENTS[0], name, None);
    process.signal(signal);
    rig.release();
    rig.process(AGENTS[0], name, Some(&process));
}

/// All are frozen first, so that none sees another die.
fn end_executor(rig: &Rig, roles: &[&str]) {
    let processes = Vec::from_iter(roles.iter().map(|role| rig.process(AGENTS[0], role, None)));
    processes.iter().for_each(|process| process.signal(Signal::SIGSTOP));
    processes.iter().rev().for_each(|process| process.signal(Signal::SIGKILL));
    rig.release();
    wait_for("the supervisor's end", || !rig.processes(AGENTS[0], "supervisor").contains(&processes[0]));
}

/// For a fault after which containers outlive their tasks. No pod may be placed until they are gone, so no new pod's
/// executor can be what removes them.
fn without_new_pods(rig: &Rig, fault: impl FnOnce()) {
    AGENTS.iter().for_each(|agent| cordon(rig, agent, true));
    fault();
    wait_for("the pods to be removed", || rig.witness.occupants(0).is_empty());
    AGENTS.iter().for_each(|agent| cordon(rig, agent, false));
}
