//! Calls to the runtime that fail or get no answer, and other reasons why a container cannot start.

use std::fs;

use mesolet_runtime::Error;
use mesolet_runtime::fake::{Fault, Method, Process};

use super::harness::{JOB, ONE, TestNode, advance, pod, pod_with, run_until_idle};

async fn with_fault(spec: &str, method: Method, fault: Fault) -> TestNode {
    let node = TestNode::started().await;
    node.runtime.inject(method, fault);
    node.apply(pod("p", spec)).await;
    node
}

fn refusal() -> Fault {
    Fault::Fail(Error::Failed("no such luck".into()))
}

#[tokio::test(start_paused = true)]
async fn a_failed_cgroup_is_reported_and_retried() {
    let node = TestNode::started().await;
    *node.cgroups.fails_to_create.lock().unwrap() = true;
    node.apply(pod("p", ONE)).await;
    node.assert_event("Warning FailedCreatePodContainer: making the pod's cgroup: ");
    *node.cgroups.fails_to_create.lock().unwrap() = false;
    advance(1).await;
    assert_eq!(node.runtime.sandboxes()[0].spec.cgroup_parent, "/podp");
}

#[tokio::test(start_paused = true)]
async fn a_failed_sandbox_is_reported_and_retried() {
    let node = with_fault(ONE, Method::RunSandbox, refusal()).await;
    node.assert_event("Warning FailedCreatePodSandBox: Failed to create pod sandbox: no such luck");
    advance(1).await;
    assert_eq!(node.running_containers(), ["main"]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_create_is_reported_and_retried_without_counting_as_a_restart() {
    let node = with_fault(JOB, Method::CreateContainer, refusal()).await;
    node.assert_waiting("main", "CreateContainerError", "no such luck");
    advance(1).await;
    assert!(node.running_containers() == ["main"] && node.status_of("main")["restartCount"] == 0);
}

#[tokio::test(start_paused = true)]
async fn a_refused_start_fails_a_pod_that_never_restarts() {
    let node = with_fault(JOB, Method::StartContainer, refusal()).await;
    let exit = &node.status_of("main")["state"]["terminated"];
    assert_eq!(
        [&node.status("p")["phase"], &exit["reason"], &exit["message"]],
        ["Failed", "StartError", "no such luck"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_refused_start_is_retried_in_a_new_container_if_the_pod_restarts() {
    let node = with_fault(ONE, Method::StartContainer, refusal()).await;
    node.assert_waiting("main", "RunContainerError", "no such luck");
    advance(1).await;
    assert!(node.running_containers() == ["main"] && node.status_of("main")["restartCount"] == 1);
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_answer_is_lost_is_not_repeated() {
    let methods = [Method::RunSandbox, Method::CreateContainer, Method::StartContainer];
    for method in methods {
        let node = with_fault(JOB, method, Fault::LoseResponse).await;
        advance(5).await;
        assert_eq!(node.status("p")["phase"], "Running", "{method:?}");
        assert_eq!(methods.map(|it| node.runtime.calls_of(it).len()), [1; 3], "{method:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_start_gets_a_new_container_only_if_it_left_no_process() {
    for (has_process, creates) in [(false, 2), (true, 1)] {
        let node = TestNode::started().await;
        *node.cgroups.containers_have_processes.lock().unwrap() = has_process;
        node.runtime.inject(Method::StartContainer, Fault::Fail(Error::StartInterrupted("cut short".into())));
        node.apply(pod("p", JOB)).await;
        assert_eq!(node.runtime.calls_of(Method::CreateContainer).len(), creates);
    }
}

#[tokio::test(start_paused = true)]
async fn an_exit_while_the_runtime_is_down_is_noticed_when_it_is_back() {
    let node = TestNode::running(JOB).await;
    node.runtime.stop_daemon();
    node.exit("main", 0).await;
    advance(100).await;
    assert_eq!(node.status("p")["phase"], "Running");
    node.runtime.start_daemon();
    run_until_idle().await;
    assert_eq!(node.status("p")["phase"], "Succeeded");
}

#[tokio::test(start_paused = true)]
async fn a_failed_pull_backs_off_and_is_retried() {
    let node = TestNode::running("containers: [{name: main, image: 'late:1'}]").await;
    node.assert_waiting("main", "ErrImagePull", "not found");
    node.assert_event("Warning Failed: Error: ErrImagePull");
    node.runtime.publish_image("late:1", None);
    advance(3).await;
    node.assert_waiting("main", "ImagePullBackOff", "late:1");
    node.assert_event("Normal BackOff: Back-off pulling image");
    assert_eq!(node.status("p")["phase"], "Pending");
    advance(7).await;
    assert_eq!(node.running_containers(), ["main"]);
}

#[tokio::test(start_paused = true)]
async fn an_absent_image_is_not_pulled_if_the_policy_is_never() {
    let node = TestNode::running("containers: [{name: main, image: 'absent:1', imagePullPolicy: Never}]").await;
    node.assert_waiting("main", "ErrImageNeverPull", "");
    assert!(node.runtime.calls_of(Method::PullImage).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_malformed_image_name_does_not_hold_up_the_next_container() {
    let node =
        TestNode::running("containers: [{name: a, image: 'localhost:1/UPPER::case'}, {name: b, image: 'i:1'}]").await;
    node.assert_waiting("a", "InvalidImageName", "");
    assert!(node.running_containers() == ["b"] && node.status("p")["phase"] == "Pending");
}

#[tokio::test(start_paused = true)]
async fn a_container_waits_for_a_missing_config_map_key() {
    let spec = "containers: [{name: main, image: 'i:1', env: [{name: A, valueFrom: {configMapKeyRef: {name: c, key: late}}}]}]";
    let with_data = |data| {
        pod_with("p", spec, &format!("---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: c}}, data: {data}}}"))
    };
    let node = TestNode::started().await;
    node.apply(with_data("{}")).await;
    node.assert_waiting("main", "CreateContainerConfigError", "couldn't find key late in ConfigMap default/c");
    node.apply(with_data("{late: arrived}")).await;
    assert!(node.container("main").spec.env.contains(&("A".to_owned(), "arrived".to_owned())));
    assert_eq!(node.status_of("main")["restartCount"], 0);
}

#[tokio::test(start_paused = true)]
async fn a_failed_post_start_hook_stops_its_container() {
    let node = TestNode::started().await;
    node.set_failing(&["hook"]);
    node.runtime.set_process("main", Process::IgnoresStopSignal);
    let main = "{name: main, image: 'i:1', lifecycle: {postStart: {exec: {command: [hook]}}}}";
    node.apply(pod("p", &format!("restartPolicy: Never, containers: [{main}]"))).await;
    node.assert_event("Warning FailedPostStartHook: ");
    advance(30).await;
    assert!(node.status("p")["phase"] == "Failed" && node.status_of("main")["state"]["terminated"]["exitCode"] == 137);
}

#[tokio::test(start_paused = true)]
async fn no_container_starts_while_its_pods_checkpoint_cannot_be_written() {
    let node = TestNode::running(ONE).await;
    let checkpoint = node.pod_dir("p").join("checkpoint.json");
    fs::remove_file(&checkpoint).unwrap();
    fs::create_dir(&checkpoint).unwrap();
    node.exit("main", 1).await;
    node.assert_waiting("main", "RunContainerError", "checkpoint.json");
    assert_eq!(node.starts(), ["main"]);
    fs::remove_dir(&checkpoint).unwrap();
    advance(10).await;
    assert!(node.starts() == ["main", "main"] && node.running_containers() == ["main"]);
}
