//! What a pod's life leaves in the metrics.

use super::harness::{ONE, TestNode, advance, pod};
use crate::eviction::Eviction;

fn syncs(node: &TestNode, operation: &str) -> String {
    let series = format!("kubelet_pod_worker_duration_seconds_count{{operation_type=\"{operation}\"}} ");
    node.samples(&series).concat().replace(&series, "")
}

#[tokio::test(start_paused = true)]
async fn a_node_with_no_pod_has_the_series_of_workers_and_relists() {
    let node = TestNode::started().await;
    advance(1).await;
    assert_eq!(syncs(&node, "create"), "0");
    assert_eq!(node.samples("kubelet_pleg").len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_pods_start_is_one_sync_and_is_recorded_once_though_its_probes_go_on() {
    let spec = "containers: [{name: main, image: 'i:1', readinessProbe: {exec: {command: [x]}, periodSeconds: 1}}]";
    let node = TestNode::running(spec).await;
    assert_eq!(syncs(&node, "create"), "1");
    node.exit("main", 1).await;
    advance(30).await;
    assert_eq!(
        node.samples("kubelet_started_containers"),
        [r#"kubelet_started_containers_total{container_type="container"} 2"#]
    );
    assert_eq!(node.samples("kubelet_started_pods_total"), ["kubelet_started_pods_total 1"]);
    let starts =
        ["duration", "sli_duration", "total_duration"].map(|it| format!("kubelet_pod_start_{it}_seconds_count 1"));
    assert_eq!(node.samples("kubelet_pod_start"), starts);
    assert_eq!((syncs(&node, "create"), node.samples("prober").is_empty()), ("1".to_owned(), false));
    node.remove("p").await;
    assert_eq!((syncs(&node, "terminated"), node.samples("prober").is_empty()), ("1".to_owned(), true));
}

#[tokio::test(start_paused = true)]
async fn an_adopted_pod_is_not_counted_as_started() {
    let mut node = TestNode::running(ONE).await;
    node.restart(vec![pod("p", ONE)]).await;
    let samples = [node.samples("kubelet_started"), node.samples("kubelet_pod_start")].concat();
    assert!(samples.len() > 3 && samples.iter().all(|sample| sample.ends_with(" 0")), "{samples:?}");
}

#[tokio::test(start_paused = true)]
async fn failures_are_counted_by_their_reason() {
    let node = TestNode::running("containers: [{name: main, image: 'absent:1', imagePullPolicy: Never}]").await;
    node.apply(pod("big", "containers: [{name: main, image: 'i:1', resources: {requests: {cpu: 9}}}]")).await;
    let error = r#"kubelet_started_containers_errors_total{code="ErrImageNeverPull",container_type="container"} 1"#;
    assert_eq!(node.samples("kubelet_started_containers_errors"), [error]);
    assert_eq!(node.samples("kubelet_admission"), [r#"kubelet_admission_rejections_total{reason="OutOfcpu"} 1"#]);
}

#[tokio::test(start_paused = true)]
async fn a_preemption_is_counted() {
    let node = TestNode::running(ONE).await;
    node.evict(Eviction::preemption(&pod("p", ONE))).await;
    assert_eq!(node.samples("kubelet_preemptions"), [r#"kubelet_preemptions{preemption_signal=""} 1"#]);
}

#[tokio::test(start_paused = true)]
async fn a_volume_that_cannot_be_mounted_is_desired_but_not_actual() {
    let node = TestNode::started().await;
    let spec = "volumes: [{name: a, emptyDir: {}}, {name: b, hostPath: {path: /nonexistent, type: Directory}}], \
        containers: [{name: main, image: 'i:1', volumeMounts: [{name: a, mountPath: /a}, {name: b, mountPath: /b}]}]";
    node.apply(pod("p", spec)).await;
    let expected = [
        r#"volume_manager_total_volumes{plugin_name="kubernetes.io/empty-dir",state="actual_state_of_world"} 1"#,
        r#"volume_manager_total_volumes{plugin_name="kubernetes.io/empty-dir",state="desired_state_of_world"} 1"#,
        r#"volume_manager_total_volumes{plugin_name="kubernetes.io/host-path",state="actual_state_of_world"} 0"#,
        r#"volume_manager_total_volumes{plugin_name="kubernetes.io/host-path",state="desired_state_of_world"} 1"#,
    ];
    assert_eq!(node.samples("volume_manager"), expected);
    node.remove("p").await;
    assert!(node.samples("volume_manager").is_empty());
    let expected = [
        ("mount", "fail-unknown", "host-path"),
        ("mount", "success", "empty-dir"),
        ("unmount", "success", "empty-dir"),
    ];
    let expected = expected.map(|(operation, status, plugin)| {
        let labels =
            format!(r#"operation_name="volume_{operation}",status="{status}",volume_plugin="kubernetes.io/{plugin}""#);
        format!(r#"storage_operation_duration_seconds_count{{migrated="false",{labels}}} 1"#)
    });
    assert_eq!(node.samples("storage"), expected);
}
