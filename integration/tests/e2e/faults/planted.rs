//! The checks can fail: each breach is brought about behind mesolet's back, and must be named.

use mesolet_integration::{Signal, wait_for};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::json;

use super::invariants::{history, unrest};
use super::rig::{AGENTS, Rig};
use super::workload::{self, SERVE, STANDING, manifest, pinned};

/// It leaves the cluster broken.
pub(super) fn breaches_are_seen(rig: &Rig) {
    let bystander = rig.witness.occupants(1).into_iter().flat_map(|pod| pod.pids);
    let is_shell = |pid: &String| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"sh"));
    bystander.filter(is_shell).for_each(|pid| kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap());
    wait_for("the restart to be seen", || history(rig).concat().contains("started again: bystander-0"));

    // Nothing on agent-1 can stop a pod now, and a forced deletion frees the pod's name all the same.
    ["supervisor", "child"].iter().for_each(|role| rig.process(AGENTS[0], role, None).signal(Signal::SIGSTOP));
    workload::cordon(rig, AGENTS[0], true);
    workload::cordon(rig, AGENTS[1], false);
    let mut held = pinned(manifest(rig, "held", SERVE), "no-such-agent");
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    rig.api.create("pods", &held).unwrap();
    rig.api.delete("pods/held", None).unwrap();
    rig.api.create("pods", &pinned(manifest(rig, "homeless", SERVE), "no-such-agent")).unwrap();
    rig.api.delete(&format!("pods/{}", STANDING[0]), Some(0)).unwrap();

    let expected = [
        "ran twice at once: running-0",
        "stuck Pending: homeless",
        "stuck Terminating: held",
        "task with no pod: \"default.running-0.",
        "orphan processes",
        "orphan container",
        "orphan directory",
        "orphan address",
    ];
    wait_for("every breach to be seen", || {
        let seen = [history(rig), unrest(rig).unwrap().1].concat();
        let unseen = Vec::from_iter(expected.iter().filter(|it| !seen.iter().any(|seen| seen.starts_with(*it))));
        if unseen.is_empty() { Ok(()) } else { Err((unseen, seen)) }
    });
}
