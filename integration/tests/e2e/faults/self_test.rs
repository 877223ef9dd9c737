//! Tests the invariant checks themselves: causes each violation on purpose, and expects it to be reported.

use mesolet_integration::{Signal, wait_for};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::json;

use super::invariants::{permanent_violations, transient_violations};
use super::testbed::{AGENTS, Testbed};
use super::workload::{self, SERVE, SERVICE_PODS, manifest, pinned};

/// This leaves the cluster broken.
pub(super) fn violations_are_detected(testbed: &Testbed) {
    let bystander = testbed.monitor.pod_cgroups(1).into_iter().flat_map(|pod| pod.pids);
    let is_shell = |pid: &String| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.starts_with(b"sh"));
    bystander.filter(is_shell).for_each(|pid| kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap());
    wait_for("the restart to be seen", || {
        permanent_violations(testbed).concat().contains("started again: bystander-0")
    });

    // Nothing on agent-1 can stop a pod now, and a forced deletion frees the pod's name all the same.
    ["supervisor", "child"].iter().for_each(|role| testbed.process(AGENTS[0], role, None).signal(Signal::SIGSTOP));
    workload::cordon(testbed, AGENTS[0], true);
    workload::cordon(testbed, AGENTS[1], false);
    let mut held = pinned(manifest(testbed, "held", SERVE), "no-such-agent");
    held["metadata"]["finalizers"] = json!(["example.com/hold"]);
    testbed.api.create("pods", &held).unwrap();
    testbed.api.delete("pods/held", None).unwrap();
    testbed.api.create("pods", &pinned(manifest(testbed, "unplaceable", SERVE), "no-such-agent")).unwrap();
    testbed.api.delete(&format!("pods/{}", SERVICE_PODS[0]), Some(0)).unwrap();

    let expected = [
        "ran twice at once: running-0",
        "stuck Pending: unplaceable",
        "stuck Terminating: held",
        "task with no pod: \"default.running-0.",
        "orphan processes",
        "orphan container",
        "orphan directory",
        "orphan address",
    ];
    wait_for("every violation to be seen", || {
        let seen = [permanent_violations(testbed), transient_violations(testbed).unwrap().1].concat();
        let unseen = Vec::from_iter(expected.iter().filter(|it| !seen.iter().any(|seen| seen.starts_with(*it))));
        if unseen.is_empty() { Ok(()) } else { Err((unseen, seen)) }
    });
}
