//! Runs one cell of the matrix: holds a pod in each stage of its life, injects the fault, and verifies the outcome.

use std::fs;
use std::time::Instant;

use mesolet_integration::wait_for;
use serde_json::Value;

use super::cells::{Cell, Impact, Timing};
use super::invariants::{has_condition, has_ended, name, uid, wait_until_stable};
use super::monitor;
use super::symptoms::Symptoms;
use super::testbed::{AGENTS, Testbed};
use super::workload::{
    self, EXIT_ON_RELEASE, NEW_POD_PORT, SERVE, SERVICE_PODS, STOP_SLOWLY, has_recorded, manifest, pinned,
};

/// The name of the pod that is held in each stage. `exiting` is running, and ends during the fault.
struct Stages {
    launching: String,
    pulling: String,
    starting: String,
    exiting: String,
    stopping: String,
}

pub(super) fn run(testbed: &Testbed, cell: &Cell) {
    forget_unanswered_connections_soon(testbed);
    let before = wait_for("the pods", || testbed.api.list("pods"));
    let stages = (cell.timing != Timing::OwnSetup).then(|| Stages::hold(testbed));
    workload::cordon(testbed, AGENTS[1], false);
    let (symptoms, began) = (Symptoms::from_now(testbed), Instant::now());
    testbed.monitor.take_requests();

    (cell.fault)(testbed);
    let healed = Instant::now();
    if let Some(Stages { exiting, .. }) = &stages {
        wait_for("the exiting pod to end", || testbed.api.get(&format!("pods/{exiting}")).is_ok_and(|it| is_over(&it)));
    }
    let after = wait_until_stable(testbed);
    let recovery = healed.elapsed();
    stages.iter().for_each(|stages| stages.verify(testbed, &after, cell.impact));
    let uid_of = |pods: &[Value], wanted| pods.iter().find(|pod| name(pod) == wanted).map(|pod| uid(pod).to_owned());
    for spared in if cell.impact == Impact::PodsEnd { &SERVICE_PODS[1..] } else { &SERVICE_PODS[..] } {
        assert_eq!(uid_of(&after, *spared), uid_of(&before, *spared), "{spared} was replaced");
    }

    for pod in after.iter().map(name).filter(|name| !SERVICE_PODS.contains(name)) {
        wait_for("a deletion", || testbed.api.delete(&format!("pods/{pod}"), None));
    }
    workload::restore_service_pods(testbed);
    if cell.impact != Impact::None {
        workload::wait_for_kube_proxies(testbed);
    }
    wait_until_stable(testbed);
    let [on_victim, spared] = testbed.monitor.take_requests();
    let endings = Vec::from_iter(after.iter().filter(|pod| has_ended(pod)).map(describe_ending));
    println!(
        "{}: lasted {:.0?}, stable {recovery:.0?} later; requests failed: {} of {} on agent-1, {} of {} on agent-2{}{}",
        cell.name,
        healed - began,
        on_victim.failed,
        on_victim.failed + on_victim.served,
        spared.failed,
        spared.failed + spared.served,
        endings.concat(),
        symptoms.since(testbed),
    );
    for (requests, may_fail) in [(on_victim, cell.impact != Impact::None), (spared, cell.impact == Impact::AllUnready)]
    {
        assert!(may_fail || (requests.failed == 0 && requests.served > 0), "{}: {requests:?}", cell.name);
    }
}

/// Linux keeps a connection to a pod that is gone for two minutes, and sends a new one from the same port there too.
/// A request that failed in one cell would then fail one of the next.
fn forget_unanswered_connections_soon(testbed: &Testbed) {
    for agent in AGENTS {
        let shorten = || fs::write("/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_syn_sent", "1");
        testbed.host(agent).in_network(shorten).unwrap();
    }
}

/// The pods of a Node that is deleted are deleted too.
fn is_over(pod: &Value) -> bool {
    pod.is_null() || has_ended(pod)
}

fn describe_ending(pod: &Value) -> String {
    let status = &pod["status"];
    let code = &status["containerStatuses"][0]["state"]["terminated"]["exitCode"];
    format!("\n    pod {}: {} {code} {} {}", name(pod), status["phase"], status["reason"], status["message"])
}

impl Stages {
    fn hold(testbed: &Testbed) -> Self {
        let serial = testbed.next_serial();
        let [launching, pulling, starting, exiting, stopping] =
            ["launching", "pulling", "starting", "exiting", "stopping"].map(|stage| format!("{stage}-{serial}"));
        let [mut to_pull, mut to_start, mut to_exit, to_stop] =
            [(&pulling, SERVE), (&starting, SERVE), (&exiting, EXIT_ON_RELEASE), (&stopping, STOP_SLOWLY)]
                .map(|(name, script)| pinned(manifest(testbed, name, script), AGENTS[0]));
        to_pull["spec"]["containers"][0]["image"] = testbed.registry.push(&format!("pulled:{serial}")).into();
        to_start["spec"]["restartPolicy"] = "Never".into();
        to_exit["spec"]["restartPolicy"] = "Never".into();

        workload::hold(testbed);
        testbed.registry_proxy.pause();
        for pod in [to_pull, to_start, to_exit, to_stop] {
            wait_for("a pod to be made", || testbed.api.create("pods", &pod));
        }
        for pod in [&exiting, &stopping] {
            let is_ready = || testbed.api.get(&format!("pods/{pod}")).is_ok_and(|pod| has_condition(&pod, "Ready"));
            wait_for(&format!("{pod} to run"), || has_recorded(testbed, "started", pod) && is_ready());
        }
        wait_for("a deletion", || testbed.api.delete(&format!("pods/{stopping}"), None));
        wait_for("the pod to get SIGTERM", || has_recorded(testbed, "stopping", &stopping));
        wait_for("the pull to stall", || testbed.registry_proxy.has_stalled_a_download());
        wait_for("the start to stall", || has_recorded(testbed, "starting", &starting));
        // This pod is not pinned, so that a launch that is lost may be repeated on the other agent.
        testbed.hold_launch(&manifest(testbed, &launching, SERVE));
        Self { launching, pulling, starting, exiting, stopping }
    }

    fn verify(&self, testbed: &Testbed, pods: &[Value], impact: Impact) {
        let find = |wanted: &str| pods.iter().find(|pod| name(pod) == wanted).unwrap_or(&Value::Null);
        assert_eq!(find(&self.stopping), &Value::Null);
        let launched = find(&self.launching);
        if launched["status"]["phase"] == "Running" {
            let agent = testbed.host(launched["spec"]["nodeName"].as_str().unwrap());
            wait_for("the new pod's Service", || monitor::fetch(&format!("{}:{NEW_POD_PORT}", agent.address)));
        } else if impact != Impact::PodsEnd {
            // The pod was bound, but its node did not see the bind in time.
            let timed_out = launched["status"]["message"].as_str().is_some_and(|it| it.contains("--bind-timeout"));
            assert!(impact != Impact::None, "{launched}");
            assert!(timed_out && !has_recorded(testbed, "started", &self.launching), "{launched}");
        }
        if impact != Impact::PodsEnd {
            for pod in [find(&self.pulling), find(&self.starting)] {
                assert!(has_condition(pod, "Ready"), "{}: {}", name(pod), pod["status"]);
            }
            let exited = &find(&self.exiting)["status"];
            assert_eq!(exited["containerStatuses"][0]["state"]["terminated"]["exitCode"], 7, "{exited}");
            assert!(
                !has_condition(find(&self.exiting), "DisruptionTarget"),
                "the pod's own failure is blamed on Mesos: {exited}"
            );
        }
    }
}
