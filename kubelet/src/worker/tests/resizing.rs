//! Pods whose resources change while they run.

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::requests::{MEMORY, pod_limit};
use mesolet_pod::{Bytes, Millicpus, PodBundle};
use mesolet_podsource::{Source, Update};
use mesolet_runtime::fake::Method;
use serde_json::{Value, json};

use super::harness::{TestNode, advance, pod, run_until_idle, uid};
use crate::Capacity;
use crate::pods::Mode;
use crate::sync::lock;

const MI: u64 = 1 << 20;
const RESTART_FOR_MEMORY: &str = "resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]";

/// A bound pod with one container, whose requests are its limits.
fn sized(name: &str, cpu: u64, mebibytes: u64, more: &str) -> PodBundle {
    let resources = format!("resources: {{limits: {{cpu: {cpu}m, memory: {mebibytes}Mi}}}}");
    pod(name, &format!("nodeName: node1, containers: [{{name: {name}, image: 'i:1', {resources}, {more}}}]"))
}

impl TestNode {
    async fn with_api_pod(pod: PodBundle) -> Self {
        let mut node = Self::new();
        node.start_with_api_pod(pod).await;
        node
    }

    async fn start_with_api_pod(&mut self, pod: PodBundle) {
        self.start_with_sources(vec![Source::ApiServer]).await;
        self.send(Source::ApiServer, Update::Snapshot(vec![pod])).await;
    }

    async fn resize(&self, pod: PodBundle) {
        self.send(Source::ApiServer, Update::Upsert(pod)).await;
    }

    async fn grant(&self, cpus: u64) {
        self.grants.send_replace([(uid("p"), Capacity { cpus: Millicpus(cpus), memory: Bytes(512 * MI) })].into());
        run_until_idle().await;
    }

    /// The memory limits of the container `p` and of its pod, in MiB.
    fn memory_limits(&self) -> [u64; 2] {
        let of_pod = pod_limit(&lock(&self.cgroups.limited_by), MEMORY).unwrap().bytes();
        [self.container("p").spec.resources.memory_limit.unwrap().0 / MI, of_pod.0 / MI]
    }

    /// As in `PodResizePending Deferred`.
    fn resize_conditions(&self) -> Vec<String> {
        let all = self.report("p").unwrap().status.conditions.clone().unwrap();
        let resizes = all.into_iter().filter(|it| it.type_.starts_with("PodResize"));
        resizes.map(|it| format!("{} {}", it.type_, it.reason.unwrap_or_default()).trim().to_owned()).collect()
    }

    /// The allocated and the actuated request for one resource.
    fn shown(&self, resource: &str) -> Value {
        let status = self.status_of("p");
        json!([status["allocatedResources"][resource], status["resources"]["requests"][resource]])
    }
}

#[tokio::test(start_paused = true)]
async fn a_container_grows_and_shrinks_without_a_restart() {
    let node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    for (cpu, memory) in [(300, 96), (50, 32)] {
        node.resize(sized("p", cpu, memory, "")).await;
        assert_eq!(node.memory_limits(), [memory; 2]);
        assert_eq!(node.container("p").spec.resources.cpu_quota.unwrap().quota_micros, cpu * 100);
        assert_eq!(node.shown("cpu"), json!([format!("{cpu}m"), format!("{cpu}m")]));
        assert!(node.resize_conditions().is_empty());
    }
    assert_eq!((node.starts().len(), node.count_events("Normal ResizeCompleted: Pod resize completed: {")), (1, 2));
    assert_eq!(
        node.samples("kubelet_pod_resize"),
        [r#"kubelet_pod_resize_duration_milliseconds_count{success="true"} 2"#]
    );
}

#[tokio::test(start_paused = true)]
async fn a_resize_policy_restarts_the_container_only_for_its_resource() {
    let node = TestNode::with_api_pod(sized("p", 100, 64, RESTART_FOR_MEMORY)).await;
    node.resize(sized("p", 200, 64, RESTART_FOR_MEMORY)).await;
    assert_eq!(node.starts().len(), 1);
    for (restarts, memory) in [(1, 96), (2, 32)] {
        node.resize(sized("p", 200, memory, RESTART_FOR_MEMORY)).await;
        assert_eq!((node.status_of("p")["restartCount"].clone(), node.memory_limits()), (json!(restarts), [memory; 2]));
        assert!(node.resize_conditions().is_empty());
    }
    node.assert_event("Killing: Container p resize requires restart");
}

#[tokio::test(start_paused = true)]
async fn new_resources_end_a_crash_loops_backoff() {
    let node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    node.exit("p", 137).await;
    node.exit("p", 137).await;
    node.assert_waiting("p", "CrashLoopBackOff", "");
    node.resize(sized("p", 100, 128, "")).await;
    assert_eq!((node.starts().len(), node.memory_limits()), (3, [128; 2]));
    assert!(node.runtime.calls_of(Method::UpdateContainer).is_empty() && node.resize_conditions().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_memory_limit_is_lowered_only_once_the_usage_is_below_it_even_after_a_restart_of_the_kubelet() {
    let mut node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    *lock(&node.cgroups.working_set) = Some(Bytes(40 * MI));
    node.resize(sized("p", 100, 32, "")).await;
    for _ in 0..2 {
        assert_eq!((node.memory_limits(), node.shown("memory")), ([64; 2], json!(["32Mi", "64Mi"])));
        assert_eq!(node.resize_conditions(), ["PodResizeInProgress Error"]);
        assert_eq!(node.report("p").unwrap().requests.in_use.memory, Bytes(64 * MI));
        node.assert_event(r#"attempting to set container "p" memory limit (33554432) below current usage (41943040)"#);
        node.end(Mode::Detach).await;
        node.start_with_api_pod(sized("p", 100, 32, "")).await;
    }
    *lock(&node.cgroups.working_set) = Some(Bytes(MI));
    advance(10).await;
    assert_eq!((node.memory_limits(), node.resize_conditions().len(), node.starts().len()), ([32; 2], 0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_resize_beyond_the_node_is_infeasible_until_it_is_taken_back() {
    let node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    node.resize(sized("p", 2001, 96, "")).await;
    assert_eq!((node.resize_conditions(), node.memory_limits()), (vec!["PodResizePending Infeasible".into()], [64; 2]));
    assert_eq!(node.report("p").unwrap().requests.deferred, None);
    node.assert_event("Warning ResizeInfeasible: ");
    node.resize(sized("p", 100, 64, "")).await;
    assert!(node.resize_conditions().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_deferred_resize_is_accepted_when_another_pod_shrinks() {
    let node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    node.resize(sized("other", 1800, 64, "")).await;
    node.resize(sized("p", 300, 64, "")).await;
    advance(2).await;
    node.assert_event(
        "ResizeDeferred: Pod resize Deferred: Node didn't have enough resource: cpu, requested: 300, used: 1800",
    );
    node.resize(sized("other", 1700, 64, "")).await;
    assert_eq!((node.shown("cpu"), node.resize_conditions().len()), (json!(["300m", "300m"]), 0));
}

#[tokio::test(start_paused = true)]
async fn growth_waits_for_its_grant_even_after_a_restart_of_the_kubelet() {
    let mut node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    node.grant(100).await;
    node.resize(sized("p", 300, 96, "")).await;
    for _ in 0..2 {
        assert_eq!(
            (node.resize_conditions(), node.memory_limits()),
            (vec!["PodResizePending Deferred".into()], [64; 2])
        );
        assert_eq!(node.report("p").unwrap().requests.deferred.unwrap().cpus, Millicpus(300));
        node.end(Mode::Detach).await;
        node.start_with_api_pod(sized("p", 300, 96, "")).await;
    }
    node.grant(300).await;
    assert_eq!((node.memory_limits(), node.resize_conditions().len(), node.starts().len()), ([96; 2], 0, 1));
    assert_eq!(node.count_events("ResizeDeferred"), 0);
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_has_outgrown_its_grant_before_it_starts_waits_for_a_larger_one() {
    let mut node = TestNode::new();
    node.grant(100).await;
    node.start_with_api_pod(sized("p", 300, 64, "")).await;
    assert_eq!((node.starts().len(), node.resize_conditions()), (0, vec!["PodResizePending Deferred".into()]));
    node.grant(300).await;
    assert_eq!((node.starts().len(), node.resize_conditions().len()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn with_no_checkpoint_the_status_tells_what_was_allocated() {
    let mut node = TestNode::with_api_pod(sized("p", 100, 64, "")).await;
    let status = Some(node.report("p").unwrap().status.clone());
    node.end(Mode::Detach).await;
    std::fs::remove_file(node.pod_dir("p").join("checkpoint.json")).unwrap();
    let resized = Pod { status, ..Pod::clone(sized("p", 100, 96, "").pod()) };
    node.start_with_api_pod(PodBundle::new(uid("p"), resized, <_>::default())).await;
    assert_eq!((node.memory_limits(), node.starts().len()), ([96; 2], 1));
}
