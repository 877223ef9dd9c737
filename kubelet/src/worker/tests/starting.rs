//! The order in which a pod starts, and how it restarts and ends.

use std::fs;

use mesolet_podsource::{Removal, Source, Update};
use mesolet_runtime::fake::{Method, Process};

use super::harness::{JOB, ONE, TestNode, advance, pod, pod_with, run_until_idle, uid};
use crate::Stage;

const WITH_INIT: &str = "initContainers: [{name: init, image: 'i:1'}, \
    {name: side, image: 'i:1', restartPolicy: Always, startupProbe: {exec: {command: [up]}, periodSeconds: 1, failureThreshold: 99}}], \
    containers: [{name: zebra, image: 'i:1'}, {name: ant, image: 'i:1'}]";

/// The pod of [`WITH_INIT`], with every container started.
async fn initialized() -> TestNode {
    let node = TestNode::running(WITH_INIT).await;
    node.exit("init", 0).await;
    advance(2).await;
    node
}

#[tokio::test(start_paused = true)]
async fn a_pod_is_pending_while_its_init_container_runs() {
    let node = TestNode::running(WITH_INIT).await;
    assert_eq!((node.starts(), &node.status("p")["phase"]), (vec!["init".to_owned()], &"Pending".into()));
    assert!(node.status_of("init")["state"]["running"].is_object() && node.status_of("init")["ready"] == false);
    node.assert_waiting("side", "PodInitializing", "");
    node.assert_waiting("ant", "PodInitializing", "");
    let condition = node.condition("Initialized");
    assert_eq!(
        [&condition["status"], &condition["reason"], &condition["message"]],
        ["False", "ContainersNotInitialized", "containers with incomplete status: [init side]"]
    );
}

#[tokio::test(start_paused = true)]
async fn containers_start_in_the_order_of_the_spec_once_the_sidecar_has_passed_its_startup_probe() {
    let node = TestNode::running(WITH_INIT).await;
    node.set_failing(&["up"]);
    node.exit("init", 0).await;
    advance(5).await;
    assert_eq!(node.starts(), ["init", "side"]);
    node.set_failing(&[]);
    advance(1).await;
    assert_eq!(node.starts(), ["init", "side", "zebra", "ant"]);
}

#[tokio::test(start_paused = true)]
async fn a_started_pod_reports_its_addresses_conditions_and_containers() {
    let node = initialized().await;
    let (status, ip) = (node.status("p"), node.runtime.sandboxes()[0].status.ips[0].to_string());
    let fields = ["phase", "hostIP", "podIP", "qosClass"].map(|field| &status[field]);
    assert_eq!(fields, ["Running", "10.200.0.1", &ip, "BestEffort"]);
    for condition in ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"] {
        assert_eq!(node.condition(condition)["status"], "True", "{condition}");
    }
    let init = node.status_of("init");
    assert!(init["ready"] == true && init["state"]["terminated"]["reason"] == "Completed");
    assert_eq!([&status["containerStatuses"][0]["name"], &status["containerStatuses"][0]["image"]], ["ant", "i:1"]);
}

#[tokio::test(start_paused = true)]
async fn each_container_gets_one_event_for_each_step_of_its_start() {
    let node = initialized().await;
    assert_eq!(["Normal Pulled: ", "Normal Created: ", "Normal Started: "].map(|it| node.count_events(it)), [4; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_that_crashes_is_restarted_alone() {
    let node = initialized().await;
    let before = node.status("p");
    node.exit("side", 4).await;
    advance(2).await;
    let side = node.status_of("side");
    assert!(side["restartCount"] == 1 && side["ready"] == true && side["lastState"]["terminated"]["exitCode"] == 4);
    for field in ["podIP", "containerStatuses"] {
        assert_eq!(node.status("p")[field], before[field]);
    }
    assert_eq!(node.starts(), ["init", "side", "zebra", "ant", "side"]);
}

#[tokio::test(start_paused = true)]
async fn the_next_container_waits_for_the_post_start_hook() {
    let node = TestNode::started().await;
    let hook = node.runtime.block(Method::Exec);
    let first = "{name: a, image: 'i:1', lifecycle: {postStart: {exec: {command: [hook]}}}}";
    node.apply(pod("p", &format!("containers: [{first}, {{name: b, image: 'i:1'}}]"))).await;
    node.assert_waiting("a", "ContainerCreating", "");
    assert!(node.starts() == ["a"] && node.status_of("a")["started"] == false);
    drop(hook);
    run_until_idle().await;
    assert_eq!(node.starts(), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_crashing_container_is_restarted_at_once_and_then_after_a_backoff() {
    let node = TestNode::started().await;
    let start = tokio::time::Instant::now();
    node.runtime.set_process("main", Process::Exits(7));
    node.apply(pod("p", ONE)).await;
    node.assert_waiting("main", "CrashLoopBackOff", "back-off 10s restarting failed container=main");
    node.assert_event("Warning BackOff: Back-off restarting failed container main");
    let status = node.status_of("main");
    assert!(status["restartCount"] == 1 && status["lastState"]["terminated"]["exitCode"] == 7);
    node.runtime.wait_for_calls(Method::StartContainer, 3).await;
    assert!(start.elapsed().as_secs() >= 10);
    run_until_idle().await;
    node.assert_waiting("main", "CrashLoopBackOff", "back-off 20s");
}

#[tokio::test(start_paused = true)]
async fn a_restarted_container_keeps_the_termination_message_of_its_last_run() {
    let node = TestNode::running(ONE).await;
    fs::write(node.node.termination_log(&uid("p"), "main", 0), "why").unwrap();
    node.exit("main", 7).await;
    assert_eq!(node.status_of("main")["lastState"]["terminated"]["message"], "why");
}

#[tokio::test(start_paused = true)]
async fn a_job_is_retried_until_it_succeeds_and_then_its_sidecar_is_stopped() {
    let sidecar = "initContainers: [{name: side, image: 'i:1', restartPolicy: Always}]";
    let node = TestNode::started().await;
    node.runtime.set_process("side", Process::IgnoresStopSignal);
    node.apply(pod("p", &format!("restartPolicy: OnFailure, {sidecar}, {ONE}"))).await;
    node.exit("main", 1).await;
    node.exit("main", 0).await;
    advance(30).await;
    let main = node.status_of("main");
    assert!(node.status("p")["phase"] == "Succeeded" && main["restartCount"] == 1);
    assert_eq!(
        [&main["state"]["terminated"]["reason"], &main["lastState"]["terminated"]["reason"]],
        ["Completed", "Error"]
    );
    assert_eq!([&main["state"]["terminated"]["exitCode"], &main["lastState"]["terminated"]["exitCode"]], [0, 1]);
    assert_eq!(node.status_of("side")["state"]["terminated"]["exitCode"], 137);
    assert_eq!([&node.condition("Ready")["status"], &node.condition("Ready")["reason"]], ["False", "PodCompleted"]);
    assert_eq!(node.condition("PodReadyToStartContainers")["status"], "False");
}

#[tokio::test(start_paused = true)]
async fn a_finished_pod_releases_its_sandbox_and_cgroup_but_keeps_its_logs() {
    let node = TestNode::running(JOB).await;
    node.exit("main", 0).await;
    assert_eq!(node.stage("p"), Some(Stage::Released));
    assert!(!node.runtime.sandboxes()[0].status.ready && node.cgroups.pods.lock().unwrap().is_empty());
    assert!(node.container("main").log.exists());
}

#[tokio::test(start_paused = true)]
async fn a_failed_init_container_fails_a_pod_that_never_restarts() {
    let node = TestNode::running(&format!("initContainers: [{{name: init, image: 'i:1'}}], {JOB}")).await;
    node.exit("init", 9).await;
    assert_eq!(node.status("p")["phase"], "Failed");
    assert_eq!(node.status_of("init")["state"]["terminated"]["exitCode"], 9);
    node.assert_waiting("main", "PodInitializing", "");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_is_added_later_fails_the_pod() {
    let node = TestNode::started().await;
    node.runtime.set_process("main", Process::IgnoresStopSignal);
    node.apply(pod("p", ONE)).await;
    node.apply(pod("p", &format!("activeDeadlineSeconds: 60, {ONE}"))).await;
    assert_eq!(node.status("p")["phase"], "Running");
    advance(60 + 30).await;
    assert_eq!([&node.status("p")["phase"], &node.status("p")["reason"]], ["Failed", "DeadlineExceeded"]);
    let main = node.status_of("main");
    assert!(main["restartCount"] == 0 && main["state"]["terminated"]["exitCode"] == 137);
    node.assert_event("Normal DeadlineExceeded: ");
}

#[tokio::test(start_paused = true)]
async fn the_termination_message_is_the_end_of_its_file() {
    let node = TestNode::running(JOB).await;
    fs::write(node.node.termination_log(&uid("p"), "main", 0), format!("START{}END", "0".repeat(6000))).unwrap();
    node.exit("main", 3).await;
    assert_eq!(node.status_of("main")["state"]["terminated"]["message"], "0".repeat(4093) + "END");
}

#[tokio::test(start_paused = true)]
async fn the_termination_message_can_fall_back_to_the_last_lines_of_the_log() {
    let main = "{name: main, image: 'i:1', terminationMessagePolicy: FallbackToLogsOnError}";
    let node = TestNode::running(&format!("restartPolicy: Never, containers: [{main}]")).await;
    let log: String = (1..=100).map(|line| format!("2026-01-01T00:00:00Z stdout F {line}\n")).collect();
    fs::write(node.container("main").log, log).unwrap();
    node.exit("main", 1).await;
    let last_lines: String = (21..=100).map(|line| format!("{line}\n")).collect();
    assert_eq!(node.status_of("main")["state"]["terminated"]["message"], last_lines);
}

#[tokio::test(start_paused = true)]
async fn a_new_image_restarts_only_its_container() {
    let spec =
        |image| format!("restartPolicy: Never, containers: [{{name: a, image: '{image}'}}, {{name: b, image: 'i:1'}}]");
    let node = TestNode::running(&spec("i:1")).await;
    let before = (node.status("p")["podIP"].clone(), node.status_of("b"));
    node.runtime.add_image("i:2");
    node.apply(pod("p", &spec("i:2"))).await;
    let status = node.status_of("a");
    assert!(status["restartCount"] == 1 && status["ready"] == true && status["lastState"]["terminated"].is_object());
    assert_eq!(node.container("a").spec.image, "i:2");
    assert_eq!((node.status("p")["podIP"].clone(), node.status_of("b")), before);
    node.assert_event("Normal Pulled: Container image \"i:2\"");
    node.assert_event("Normal Killing: Container a definition changed, will be restarted");
}

#[tokio::test(start_paused = true)]
async fn no_sandbox_starts_until_the_volumes_are_set_up() {
    let spec = "volumes: [{name: v, configMap: {name: c}}], \
        containers: [{name: main, image: 'i:1', volumeMounts: [{name: v, mountPath: /v}]}]";
    let node = TestNode::running(spec).await;
    node.assert_event("Warning FailedMount: MountVolume.SetUp failed for volume \"v\" : configmap \"c\" not found");
    assert!(node.runtime.sandboxes().is_empty());
    node.apply(pod_with("p", spec, "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {k: text}}"))
        .await;
    let volume = node.container("main").spec.mounts.into_iter().find(|mount| mount.container_path == "/v").unwrap();
    assert_eq!(fs::read_to_string(volume.host_path.join("k")).unwrap(), "text");
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_that_starts_before_the_binding_is_the_one_that_the_pod_uses() {
    let node = TestNode::started().await;
    node.send(Source::ApiServer, Update::Upsert(pod("p", ONE))).await;
    assert_eq!((node.runtime.sandboxes().len(), node.runtime.containers().len(), node.stage("p")), (1, 0, None));
    node.send(Source::ApiServer, Update::Upsert(pod("p", &format!("nodeName: node1, {ONE}")))).await;
    assert!(node.runtime.calls_of(Method::RunSandbox) == ["p"] && node.running_containers() == ["main"]);
}

#[tokio::test(start_paused = true)]
async fn an_early_sandbox_is_replaced_if_it_died_before_the_binding() {
    let node = TestNode::started().await;
    node.send(Source::ApiServer, Update::Upsert(pod("p", ONE))).await;
    node.runtime.kill_sandbox(&node.runtime.sandboxes()[0].status.id);
    node.send(Source::ApiServer, Update::Upsert(pod("p", &format!("nodeName: node1, {ONE}")))).await;
    advance(2).await;
    assert!(node.runtime.calls_of(Method::RunSandbox) == ["p", "p"] && node.running_containers() == ["main"]);
}

#[tokio::test(start_paused = true)]
async fn an_early_sandbox_is_removed_if_the_pod_is_never_bound() {
    let node = TestNode::started().await;
    node.send(Source::ApiServer, Update::Upsert(pod("p", ONE))).await;
    node.send(Source::ApiServer, Update::Remove(uid("p"), Removal::default())).await;
    assert_eq!(node.runtime.calls_of(Method::RunSandbox), ["p"]);
    node.assert_empty();
}
