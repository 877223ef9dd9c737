use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, from_value, json};

use super::*;

fn pod(container: Value) -> Pod {
    from_value(json!({"spec": {"containers": [container]}})).unwrap()
}

fn requesting(requests: Value) -> Pod {
    pod(json!({"resources": {"requests": requests}}))
}

fn critical(mut pod: Pod) -> Pod {
    pod.spec.as_mut().unwrap().priority = Some(CRITICAL_PRIORITY);
    pod
}

fn node(status: Value) -> Node {
    from_value(json!({"status": status})).unwrap()
}

fn decide_with(pod: &Pod, others: &[&Pod], matches_affinity: bool, tolerates_taints: bool) -> Decision<usize> {
    let has = json!({"pods": "4", "cpu": "2", "memory": "1Gi", "ephemeral-storage": "1Gi", "example.com/dongle": "2"});
    let allocatable = &Allocatable::of(&node(json!({"allocatable": has, "nodeInfo": {"kubeletVersion": "v1"}})));
    let others = Vec::from_iter(others.iter().enumerate().map(|(index, other)| (Some(index), *other)));
    decide(pod, NodeFit { allocatable, matches_affinity, tolerates_taints }, &others)
}

fn summary(decision: Decision<usize>) -> String {
    match decision {
        Decision::Reject(rejection) => rejection.reason.to_string(),
        other => format!("{other:?}"),
    }
}

fn outcome(pod: &Pod, others: &[&Pod]) -> String {
    summary(decide_with(pod, others, true, true))
}

#[test]
fn each_request_must_fit_beside_the_others_exactly() {
    let half =
        requesting(json!({"cpu": "1", "memory": "512Mi", "ephemeral-storage": "512Mi", "example.com/dongle": "1"}));
    assert_eq!(outcome(&half, &[&half]), "Admit");
    for (resource, amount) in
        [("cpu", "1001m"), ("memory", "513Mi"), ("ephemeral-storage", "513Mi"), ("example.com/dongle", "2")]
    {
        assert_eq!(outcome(&requesting(json!({resource: amount})), &[&half]), format!("OutOf{resource}"));
    }
}

#[test]
fn the_message_gives_the_amounts() {
    let (wanted, other) = (requesting(json!({"cpu": "1500m"})), requesting(json!({"cpu": "1"})));
    let Decision::Reject(rejection) = decide_with(&wanted, &[&other], true, true) else { panic!() };
    let expected =
        "Pod was rejected: Node didn't have enough resource: cpu, requested: 1500, used: 1000, capacity: 2000";
    assert_eq!(rejection.status_message(), expected);
}

#[test]
fn an_extended_resource_that_the_node_lacks_is_ignored_but_huge_pages_are_not() {
    assert_eq!(outcome(&requesting(json!({"example.com/other": "1"})), &[]), "Admit");
    assert_eq!(outcome(&requesting(json!({"hugepages-2Mi": "2Mi"})), &[]), "OutOfhugepages-2Mi");
}

#[test]
fn what_a_node_has_not_reported_limits_nothing() {
    let allocatable = &Allocatable::of(&node(json!({"allocatable": {"cpu": "1"}, "nodeInfo": {}})));
    let node = NodeFit { allocatable, matches_affinity: true, tolerates_taints: true };
    assert_eq!(decide::<()>(&requesting(json!({"memory": "1Pi", "hugepages-2Mi": "2Mi"})), node, &[]), Decision::Admit);
}

#[test]
fn the_first_failure_in_upstreams_order_is_the_reason() {
    let on_port = pod(json!({"ports": [{"containerPort": 1, "hostPort": 80}]}));
    let reason = |others: &[&Pod], matches_affinity| summary(decide_with(&on_port, others, matches_affinity, false));
    assert_eq!(reason(&[&on_port; 4], false), "OutOfpods");
    assert_eq!(reason(&[&on_port], false), "NodeAffinity");
    assert_eq!(reason(&[&on_port], true), "NodePorts");
    assert_eq!(reason(&[], true), "TaintToleration");
}

#[test]
fn a_pod_for_another_system_is_rejected_by_its_label_or_its_field() {
    let reason = |pod: Value| check_os(&from_value(pod).unwrap()).err().map(|rejection| rejection.reason);
    let spec = |os| json!({"containers": [], "os": {"name": os}});
    let labelled = json!({"metadata": {"labels": {"kubernetes.io/os": "windows"}}, "spec": spec("linux")});
    assert_eq!(reason(labelled), Some(RejectionReason::PodOSSelectorNodeLabelDoesNotMatch));
    assert_eq!(reason(json!({"spec": spec("windows")})), Some(RejectionReason::PodOSNotSupported));
    assert_eq!(reason(json!({"spec": spec("linux")})), None);
}

#[test]
fn a_critical_pod_takes_the_fewest_and_smallest_pods_of_the_lowest_class() {
    let exact = json!({"cpu": "600m", "memory": "1Mi"});
    let guaranteed = pod(json!({"resources": {"requests": exact, "limits": exact}}));
    let [small, large] = ["400m", "1"].map(|cpu| requesting(json!({"cpu": cpu})));
    let wanting = |cpu| outcome(&critical(requesting(json!({"cpu": cpu}))), &[&guaranteed, &large, &small]);
    assert_eq!(wanting("300m"), "Preempt([2])");
    assert_eq!(wanting("500m"), "Preempt([1])");
    assert_eq!(wanting("1400m"), "Preempt([1, 2])");
    assert_eq!(wanting("1500m"), "Preempt([0, 1])");
}

#[test]
fn a_critical_pod_takes_the_place_of_a_best_effort_pod_on_a_full_node() {
    let (burstable, idle) = (requesting(json!({"cpu": "1m"})), pod(json!({})));
    assert_eq!(outcome(&critical(idle.clone()), &[&burstable, &burstable, &idle, &burstable]), "Preempt([2])");
}

#[test]
fn a_critical_pod_preempts_nothing_if_that_would_not_be_enough() {
    let (large, on_port) = (requesting(json!({"cpu": "2"})), json!([{"containerPort": 1, "hostPort": 80}]));
    assert_eq!(outcome(&critical(large.clone()), &[&critical(large.clone())]), "UnexpectedAdmissionError");
    let holder = pod(json!({"ports": on_port, "resources": {"requests": {"cpu": "2"}}}));
    assert_eq!(outcome(&critical(holder.clone()), &[&holder]), "NodePorts");
}

#[test]
fn the_annotation_preempts_only_the_pod_that_it_names() {
    let annotated =
        |uid| from_value(json!({"metadata": {"uid": uid, "annotations": {PREEMPT_ANNOTATION: "a"}}})).unwrap();
    assert_eq!([annotated("a"), annotated("b"), Pod::default()].map(|pod| is_preempted(&pod)), [true, false, false]);
}

#[test]
fn extended_resources_follow_from_capacity_to_allocatable() {
    let capacity = json!({"cpu": "2", "a.io/new": "1", "a.io/more": "3", "a.io/same": "1"});
    let allocatable = json!({"cpu": "1", "a.io/gone": "1", "a.io/more": "2", "a.io/same": "1"});
    let patch = allocatable_patch(&node(json!({"capacity": capacity, "allocatable": allocatable})));
    assert_eq!(json!(patch), json!({"a.io/new": "1", "a.io/more": "3", "a.io/gone": null}));
}
