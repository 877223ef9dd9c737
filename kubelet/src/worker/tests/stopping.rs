//! What happens between a pod's removal or eviction and its end.

use std::time::Duration;

use mesolet_runtime::Error;
use mesolet_runtime::fake::{Fault, Method, Process};

use super::harness::{ONE, TestNode, advance, pod, run_until_idle, uid};
use crate::Stage;
use crate::eviction::Eviction;
use crate::pods::Mode;

const WITH_HOOK: &str = "containers: [{name: main, image: 'i:1', lifecycle: {preStop: {exec: {command: [hook]}}}}]";

async fn ignoring_the_stop_signal(spec: &str) -> TestNode {
    let node = TestNode::started().await;
    node.runtime.set_process("main", Process::IgnoresStopSignal);
    node.apply(pod("p", spec)).await;
    node
}

#[tokio::test(start_paused = true)]
async fn a_removed_pod_leaves_nothing() {
    let node = TestNode::running(ONE).await;
    node.remove("p").await;
    node.assert_event("Normal Killing: Stopping container main");
    assert_eq!(node.stage("p"), None);
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn sidecars_stop_after_the_main_container_in_reverse_order() {
    let sidecar = |name| format!("{{name: {name}, image: 'i:1', restartPolicy: Always}}");
    let node =
        ignoring_the_stop_signal(&format!("initContainers: [{}, {}], {ONE}", sidecar("first"), sidecar("second")))
            .await;
    node.remove("p").await;
    assert_eq!(node.runtime.calls_of(Method::StopContainer), ["main"]);
    node.exit("main", 0).await;
    assert_eq!(node.runtime.calls_of(Method::StopContainer), ["main", "second", "first"]);
}

#[tokio::test(start_paused = true)]
async fn the_stop_signal_follows_the_pre_stop_hook_even_if_the_hook_fails() {
    let node = TestNode::running(WITH_HOOK).await;
    node.set_failing(&["hook"]);
    let hook = node.runtime.block(Method::Exec);
    node.remove("p").await;
    assert!(node.runtime.calls_of(Method::StopContainer).is_empty());
    drop(hook);
    run_until_idle().await;
    node.assert_event("Warning FailedPreStopHook: ");
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn a_sleep_hook_delays_the_stop_signal() {
    let node =
        TestNode::running("containers: [{name: main, image: 'i:1', lifecycle: {preStop: {sleep: {seconds: 3}}}}]")
            .await;
    node.remove("p").await;
    advance(2).await;
    assert!(node.runtime.calls_of(Method::StopContainer).is_empty());
    advance(1).await;
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_hangs_is_cancelled_when_the_grace_period_ends() {
    let node = TestNode::running(WITH_HOOK).await;
    let _hook = node.runtime.block(Method::Exec);
    node.remove("p").await;
    advance(20).await;
    assert_eq!(node.stage("p"), Some(Stage::Stopping));
    advance(10).await;
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn a_container_that_ignores_the_stop_signal_is_killed_when_the_grace_period_ends() {
    let node = ignoring_the_stop_signal(ONE).await;
    node.remove("p").await;
    advance(20).await;
    assert_eq!(node.running_containers(), ["main"]);
    advance(10).await;
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_waits_for_an_image_or_a_volume_is_removed_at_once() {
    let node = TestNode::started().await;
    let _pull = node.runtime.block(Method::PullImage);
    node.apply(pod("pulling", "containers: [{name: main, image: 'slow:1'}]")).await;
    let main = "{name: main, image: 'i:1', volumeMounts: [{name: v, mountPath: /v}]}";
    node.apply(pod("mounting", &format!("volumes: [{{name: v, configMap: {{name: absent}}}}], containers: [{main}]")))
        .await;
    node.remove("pulling").await;
    node.remove("mounting").await;
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn each_step_of_a_removal_is_retried() {
    let node = TestNode::running(ONE).await;
    for method in [Method::StopContainer, Method::StopSandbox, Method::RemoveSandbox] {
        node.runtime.inject(method, Fault::Fail(Error::Unavailable("busy".into())));
    }
    node.remove("p").await;
    node.assert_event("Warning FailedKillPod: error killing pod: ");
    advance(2).await;
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn an_evicted_pod_fails_with_the_disruption_condition() {
    let node = TestNode::running(ONE).await;
    let message = "no disk".to_owned();
    node.evict(Eviction {
        uid: uid("p"),
        reason: crate::pod_error::Reason::Evicted,
        message,
        grace: Duration::from_secs(1),
        disruption: true,
        signal: "memory.available",
    })
    .await;
    assert_eq!(["phase", "reason", "message"].map(|it| node.status("p")[it].clone()), ["Failed", "Evicted", "no disk"]);
    assert_eq!(
        (&node.condition("DisruptionTarget")["status"], node.stage("p")),
        (&"True".into(), Some(Stage::Released))
    );
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_removes_every_pod_within_its_own_grace_period() {
    let mut node = ignoring_the_stop_signal(&format!("terminationGracePeriodSeconds: 600, {ONE}")).await;
    let start = tokio::time::Instant::now();
    node.end(Mode::ShutDown(Duration::from_secs(5))).await;
    assert!(start.elapsed() < Duration::from_secs(6));
    node.assert_empty();
}
