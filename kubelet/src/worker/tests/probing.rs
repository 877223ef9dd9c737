//! What the results of probes do to a pod.

use std::sync::atomic::{AtomicU32, Ordering};

use mesolet_runtime::ExecOutput;
use mesolet_runtime::fake::{Method, Process};

use super::harness::{TestNode, advance, pod};

/// A probe that runs `command` every second.
fn probe(command: &str, fields: &str) -> String {
    format!("{{exec: {{command: [{command}]}}, periodSeconds: 1, {fields}}}")
}

async fn failing(command: &str, pod_fields: &str, probes: &str) -> TestNode {
    let node = TestNode::started().await;
    node.set_failing(&[command]);
    node.runtime.set_process("main", Process::IgnoresStopSignal);
    node.apply(pod("p", &format!("containers: [{{name: main, image: 'i:1', {probes}}}], {pod_fields}"))).await;
    node
}

#[tokio::test(start_paused = true)]
async fn no_other_probe_runs_until_the_startup_probe_has_passed() {
    let probes =
        format!("startupProbe: {}, readinessProbe: {}", probe("up", "failureThreshold: 99"), probe("ready", ""));
    let node = failing("up", "", &probes).await;
    advance(5).await;
    assert_eq!(node.count_events("Startup probe failed"), node.runtime.calls_of(Method::Exec).len());
    assert_eq!([&node.status_of("main")["started"], &node.status_of("main")["ready"]], [false; 2]);
    node.set_failing(&[]);
    advance(3).await;
    assert_eq!([&node.status_of("main")["started"], &node.status_of("main")["ready"]], [true; 2]);
}

#[tokio::test(start_paused = true)]
async fn the_ready_condition_follows_the_readiness_probe() {
    let node = failing("ready", "", &format!("readinessProbe: {}", probe("ready", ""))).await;
    for (failing, status) in [(&["ready"][..], "False"), (&[], "True"), (&["ready"], "False")] {
        node.set_failing(failing);
        advance(5).await;
        assert_eq!(node.condition("Ready")["status"], status);
    }
    assert_eq!(node.starts(), ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_liveness_probe_restarts_the_container_even_after_a_clean_exit() {
    let node = failing("live", "restartPolicy: OnFailure", &format!("livenessProbe: {}", probe("live", ""))).await;
    advance(5).await;
    node.assert_event("Normal Killing: Container main failed liveness probe, will be restarted");
    assert_eq!(node.count_events("Liveness probe failed"), 3);
    node.exit("main", 0).await;
    assert_eq!(node.status_of("main")["lastState"]["terminated"]["exitCode"], 0);
    assert!(node.running_containers() == ["main"] && node.status_of("main")["restartCount"] == 1);
}

#[tokio::test(start_paused = true)]
async fn only_consecutive_liveness_failures_count() {
    let node = failing("live", "", &format!("livenessProbe: {}", probe("live", ""))).await;
    let calls = AtomicU32::new(0);
    // Only the third probe passes.
    node.runtime.on_exec(move |_, _| {
        Ok(ExecOutput { code: (calls.fetch_add(1, Ordering::Relaxed) != 2).into(), ..ExecOutput::default() })
    });
    node.runtime.wait_for_calls(Method::StopContainer, 1).await;
    assert_eq!(node.runtime.calls_of(Method::Exec).len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_liveness_probe_waits_for_its_initial_delay() {
    let node = failing("live", "", &format!("livenessProbe: {}", probe("live", "initialDelaySeconds: 600"))).await;
    advance(500).await;
    assert_eq!(node.count_events("Liveness"), 0);
    advance(110).await;
    node.assert_event("Liveness probe failed");
}

#[tokio::test(start_paused = true)]
async fn a_failed_startup_probe_kills_the_container_after_the_probes_own_grace_period() {
    let probes = format!("startupProbe: {}", probe("up", "failureThreshold: 1, terminationGracePeriodSeconds: 3"));
    let node = failing("up", "restartPolicy: Never, terminationGracePeriodSeconds: 600", &probes).await;
    advance(6).await;
    node.assert_event("Normal Killing: Container main failed startup probe");
    assert_eq!(node.status("p")["phase"], "Failed");
}

#[tokio::test(start_paused = true)]
async fn liveness_is_not_probed_once_the_pod_is_stopping() {
    let node = failing("live", "", &format!("livenessProbe: {}", probe("live", ""))).await;
    node.remove("p").await;
    advance(20).await;
    assert!(node.running_containers() == ["main"] && node.runtime.calls_of(Method::Exec).is_empty());
}
