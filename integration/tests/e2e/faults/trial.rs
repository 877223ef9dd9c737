//! One cell of the matrix: a pod is held in each stage of its life, the fault strikes, and the outcome is judged.

use std::time::Instant;

use mesolet_integration::wait_for;
use serde_json::Value;

use super::cells::{Cell, Harm, Scope};
use super::invariants::{has_ended, holds, name, settle, uid};
use super::rig::{AGENTS, Rig};
use super::signs::Signs;
use super::witness;
use super::workload::{self, EXIT, LINGER, NEWCOMER_PORT, SERVE, STANDING, has_noted, manifest, pinned};

/// Each names a pod. Two run: the standing one, and `exiting`, which ends during the fault.
struct Stages {
    launching: String,
    pulling: String,
    starting: String,
    exiting: String,
    stopping: String,
}

pub(super) fn run(rig: &Rig, cell: &Cell) {
    let before = wait_for("the pods", || rig.api.list("pods"));
    let stages = (cell.scope != Scope::Unstaged).then(|| Stages::hold(rig));
    workload::cordon(rig, AGENTS[1], false);
    let (signs, began) = (Signs::from_now(rig), Instant::now());
    rig.witness.take_requests();

    (cell.fault)(rig);
    let healed = Instant::now();
    if let Some(Stages { exiting, .. }) = &stages {
        wait_for("the exiting pod to end", || rig.api.get(&format!("pods/{exiting}")).is_ok_and(|it| is_over(&it)));
    }
    let after = settle(rig);
    let recovery = healed.elapsed();
    stages.iter().for_each(|stages| stages.judge(rig, &after, cell.harm));
    let standing = |pods: &[Value], wanted| pods.iter().find(|pod| name(pod) == wanted).map(|pod| uid(pod).to_owned());
    for spared in if cell.harm == Harm::PodsEnd { &STANDING[1..] } else { &STANDING[..] } {
        assert_eq!(standing(&after, *spared), standing(&before, *spared), "{spared} was replaced");
    }

    for pod in after.iter().map(name).filter(|name| !STANDING.contains(name)) {
        wait_for("a deletion", || rig.api.delete(&format!("pods/{pod}"), None));
    }
    workload::come_home(rig);
    if cell.harm != Harm::None {
        workload::wait_for_kube_proxies(rig);
    }
    settle(rig);
    let [struck, spared] = rig.witness.take_requests();
    let fates = Vec::from_iter(after.iter().filter(|pod| has_ended(pod)).map(fate));
    println!(
        "{}: lasted {:.0?}, at rest {recovery:.0?} later; requests failed: {} of {} on agent-1, {} of {} on agent-2{}{}",
        cell.name,
        healed - began,
        struck.failed,
        struck.failed + struck.served,
        spared.failed,
        spared.failed + spared.served,
        fates.concat(),
        signs.since(rig),
    );
    for (requests, may_fail) in [(struck, cell.harm != Harm::None), (spared, cell.harm == Harm::AllUnready)] {
        assert!(may_fail || (requests.failed == 0 && requests.served > 0), "{}: {requests:?}", cell.name);
    }
}

/// The pods of a Node that is deleted are deleted too.
fn is_over(pod: &Value) -> bool {
    pod.is_null() || has_ended(pod)
}

fn fate(pod: &Value) -> String {
    let status = &pod["status"];
    let code = &status["containerStatuses"][0]["state"]["terminated"]["exitCode"];
    format!("\n    pod {}: {} {code} {} {}", name(pod), status["phase"], status["reason"], status["message"])
}

impl Stages {
    fn hold(rig: &Rig) -> Self {
        let serial = rig.next_serial();
        let [launching, pulling, starting, exiting, stopping] =
            ["launching", "pulling", "starting", "exiting", "stopping"].map(|stage| format!("{stage}-{serial}"));
        let [mut to_pull, mut to_start, mut to_exit, to_stop] =
            [(&pulling, SERVE), (&starting, SERVE), (&exiting, EXIT), (&stopping, LINGER)]
                .map(|(name, script)| pinned(manifest(rig, name, script), AGENTS[0]));
        to_pull["spec"]["containers"][0]["image"] = rig.registry.push(&format!("pulled:{serial}")).into();
        to_start["spec"]["restartPolicy"] = "Never".into();
        to_exit["spec"]["restartPolicy"] = "Never".into();

        workload::hold(rig);
        rig.gate.shut();
        for pod in [to_pull, to_start, to_exit, to_stop] {
            wait_for("a pod to be made", || rig.api.create("pods", &pod));
        }
        for pod in [&exiting, &stopping] {
            let is_ready = || rig.api.get(&format!("pods/{pod}")).is_ok_and(|pod| holds(&pod, "Ready"));
            wait_for(&format!("{pod} to run"), || has_noted(rig, "started", pod) && is_ready());
        }
        wait_for("a deletion", || rig.api.delete(&format!("pods/{stopping}"), None));
        wait_for("the pod to get SIGTERM", || has_noted(rig, "stopping", &stopping));
        wait_for("the pull to stall", || rig.gate.has_stalled_a_download());
        wait_for("the start to stall", || has_noted(rig, "starting", &starting));
        // It is not pinned, so that a launch that is lost may be repeated on the other agent.
        rig.hold_launch(&manifest(rig, &launching, SERVE));
        Self { launching, pulling, starting, exiting, stopping }
    }

    fn judge(&self, rig: &Rig, pods: &[Value], harm: Harm) {
        let find = |wanted: &str| pods.iter().find(|pod| name(pod) == wanted).unwrap_or(&Value::Null);
        assert_eq!(find(&self.stopping), &Value::Null);
        let launched = find(&self.launching);
        if launched["status"]["phase"] == "Running" {
            let agent = rig.host(launched["spec"]["nodeName"].as_str().unwrap());
            wait_for("the new pod's Service", || witness::fetch(&format!("{}:{NEWCOMER_PORT}", agent.address)));
        } else if harm != Harm::PodsEnd {
            // It was bound, and its node could not see that in time.
            let timed_out = launched["status"]["message"].as_str().is_some_and(|it| it.contains("--bind-timeout"));
            assert!(harm != Harm::None, "{launched}");
            assert!(timed_out && !has_noted(rig, "started", &self.launching), "{launched}");
        }
        if harm != Harm::PodsEnd {
            for pod in [find(&self.pulling), find(&self.starting)] {
                assert!(holds(pod, "Ready"), "{}: {}", name(pod), pod["status"]);
            }
            let exited = &find(&self.exiting)["status"];
            assert_eq!(exited["containerStatuses"][0]["state"]["terminated"]["exitCode"], 7, "{exited}");
            assert!(!holds(find(&self.exiting), "DisruptionTarget"), "its own failure is put down to Mesos: {exited}");
        }
    }
}
