//! Pods that lose their sandbox or their kubelet.

use std::fs;

use mesolet_podsource::{Source, Update};
use mesolet_runtime::fake::{Method, Process};
use serde_json::json;

use super::harness::{JOB, ONE, TestNode, advance, pod, run_until_idle};
use crate::pods::Mode;

const WITH_INIT: &str = "initContainers: [{name: init, image: 'i:1'}], containers: [{name: main, image: 'i:1'}]";

async fn kill_sandbox(node: &TestNode) {
    node.runtime.kill_sandbox(&node.runtime.sandboxes()[0].status.id);
    run_until_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_dead_sandbox_is_replaced_and_the_init_containers_run_again() {
    let node = TestNode::running(WITH_INIT).await;
    node.exit("init", 0).await;
    kill_sandbox(&node).await;
    node.exit("init", 0).await;
    assert_eq!(node.starts(), ["init", "main", "init", "main"]);
    assert_eq!(["init", "main"].map(|name| node.status_of(name)["restartCount"].clone()), [1, 1]);
    node.assert_event("Normal SandboxChanged: ");
    let [sandbox] = &node.runtime.sandboxes()[..] else { panic!("the dead sandbox is still there") };
    assert_eq!(node.status("p")["podIP"], sandbox.status.ips[0].to_string());
}

#[tokio::test(start_paused = true)]
async fn a_dead_sandbox_ends_a_pod_that_never_restarts() {
    let node = TestNode::started().await;
    node.runtime.set_process("main", Process::IgnoresStopSignal);
    node.apply(pod("p", JOB)).await;
    kill_sandbox(&node).await;
    advance(30).await;
    assert!(node.status("p")["phase"] == "Failed" && node.starts() == ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_restarted_kubelet_adopts_a_pod_without_changing_it() {
    let mut node = TestNode::running(WITH_INIT).await;
    node.exit("init", 0).await;
    node.exit("main", 5).await;
    let (before, starts) = (node.status("p"), node.starts());
    node.restart(vec![pod("p", WITH_INIT)]).await;
    for field in ["phase", "startTime", "podIP", "containerStatuses", "initContainerStatuses"] {
        assert_eq!(node.status("p")[field], before[field], "{field}");
    }
    assert_eq!((node.starts(), node.count_events("Started")), (starts, 0));
}

#[tokio::test(start_paused = true)]
async fn the_restart_backoff_survives_a_restart_of_the_kubelet() {
    let mut node = TestNode::running(ONE).await;
    node.exit("main", 7).await;
    node.restart(vec![pod("p", ONE)]).await;
    node.exit("main", 7).await;
    node.assert_waiting("main", "CrashLoopBackOff", "back-off 10s");
}

#[tokio::test(start_paused = true)]
async fn an_exit_while_no_kubelet_runs_is_reported_afterwards() {
    let mut node = TestNode::running(JOB).await;
    node.end(Mode::Detach).await;
    node.exit("main", 0).await;
    node.start(vec![pod("p", JOB)]).await;
    assert!(node.status("p")["phase"] == "Succeeded" && node.starts() == ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_container_that_was_created_but_not_started_is_started_by_the_next_kubelet() {
    let mut node = TestNode::started().await;
    let start = node.runtime.block(Method::StartContainer);
    node.apply(pod("p", JOB)).await;
    node.end(Mode::Detach).await;
    drop(start);
    node.start(vec![pod("p", JOB)]).await;
    assert!(node.running_containers() == ["main"] && node.runtime.calls_of(Method::CreateContainer) == ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_finished_pod_keeps_its_result_although_its_containers_were_pruned() {
    let mut node = TestNode::running(JOB).await;
    node.exit("main", 3).await;
    let before = node.status("p");
    node.runtime.prune();
    node.restart(vec![pod("p", JOB)]).await;
    for field in ["phase", "startTime", "podIP", "containerStatuses"] {
        assert_eq!(node.status("p")[field], before[field], "{field}");
    }
    assert_eq!(node.starts(), ["main"]);
}

#[tokio::test(start_paused = true)]
async fn without_a_checkpoint_the_log_shows_that_a_pruned_container_has_run() {
    let mut node = TestNode::running(JOB).await;
    node.end(Mode::Detach).await;
    node.exit("main", 0).await;
    node.runtime.prune();
    fs::remove_file(node.pod_dir("p").join("checkpoint.json")).unwrap();
    node.start(vec![pod("p", JOB)]).await;
    assert_eq!(node.status_of("main")["state"]["terminated"]["reason"], "ContainerStatusUnknown");
    assert!(node.status("p")["phase"] == "Failed" && node.starts() == ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_no_source_names_is_removed_only_once_every_source_has_sent_its_pods() {
    let mut node = TestNode::running(ONE).await;
    node.end(Mode::Detach).await;
    node.start_with_sources(vec![Source::File, Source::Url]).await;
    node.send(Source::File, Update::Snapshot(Vec::new())).await;
    advance(600).await;
    assert_eq!(node.running_containers(), ["main"]);
    node.send(Source::Url, Update::Snapshot(Vec::new())).await;
    node.assert_empty();
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_has_crashed_the_kubelet_twice_is_removed_and_reported_as_failed() {
    let mut node = TestNode::running(ONE).await;
    let history = json!({"times": vec![jiff::Timestamp::now(); 2], "cause": "SIGSEGV"});
    fs::write(node.node.root_dir().join("crashes.json"), json!({"version": 1, "pods": {"p": history}}).to_string())
        .unwrap();
    node.restart(vec![pod("p", ONE)]).await;
    assert_eq!([&node.status("p")["phase"], &node.status("p")["reason"]], ["Failed", "KubeletCrashed"]);
    node.assert_empty();
    node.remove("p").await;
    assert_eq!(node.stage("p"), None);
}
