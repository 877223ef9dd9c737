//! The placer by itself. The scheduler's tests cover it together with offers, and an end-to-end test compares the
//! filters with the real kube-scheduler.

use std::collections::BTreeMap;
use std::sync::Arc;

use mesolet_pod::{NamespacedName, PodUid};
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use crate::{DryRun, Fit, Node, Placer, PodInfo, Scoring, UnschedulableReason, Utilization};

const HOST: &str = "kubernetes.io/hostname";

fn typed<T: DeserializeOwned>(value: Value) -> T {
    from_value(value).unwrap()
}

/// A placer with the one node `a`, which has this spec.
fn placer(node_spec: Value) -> Placer<&'static str> {
    let mut placer = Placer::new(Scoring::default(), 110);
    let node = json!({"metadata": {"name": "a", "labels": {HOST: "a"}}, "spec": node_spec});
    placer.set_agent(&"a", Some(Node::from_api(&typed(node)).into()));
    placer
}

fn pod(mut spec: Value) -> Arc<PodInfo> {
    spec["containers"] = json!([]);
    let metadata = json!({"name": "p", "namespace": "n", "labels": {"app": "p"}});
    PodInfo::new(&typed(json!({"metadata": metadata, "spec": spec}))).into()
}

fn one_per_host() -> Arc<PodInfo> {
    let term = json!({"labelSelector": {"matchLabels": {"app": "p"}}, "topologyKey": HOST});
    pod(json!({"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}))
}

fn rejection(dry_run: &mut DryRun<&'static str>, pod: &PodInfo) -> Option<UnschedulableReason> {
    dry_run.filters(pod).check(&"a").err()
}

fn always_fits(_: &&str, (): &()) -> Option<Fit> {
    Some(Fit { utilization: Utilization::default(), failed_launches: 0 })
}

#[test]
fn each_filter_gives_its_reason() {
    let tainted = json!({"taints": [{"key": "k", "effect": "NoSchedule"}]});
    let rated = json!({"taints": [{"key": "k", "value": "5", "effect": "NoSchedule"}]});
    let comparing = |operator| json!({"tolerations": [{"key": "k", "operator": operator, "value": "4"}]});
    for (node_spec, pod_spec, expected) in [
        (rated.clone(), comparing("Gt"), None),
        (rated, comparing("Lt"), Some(UnschedulableReason::Taint("k=5:NoSchedule".into()))),
        (json!({}), json!({}), None),
        (json!({}), json!({"nodeName": "b"}), Some(UnschedulableReason::NodeName("b".into()))),
        (json!({}), json!({"nodeSelector": {"k": "v"}}), Some(UnschedulableReason::NodeSelector("k=v".into()))),
        (json!({"unschedulable": true}), json!({}), Some(UnschedulableReason::Cordoned)),
        (tainted.clone(), json!({}), Some(UnschedulableReason::Taint("k:NoSchedule".into()))),
        (tainted.clone(), json!({"tolerations": [{"key": "k"}]}), None),
        (tainted, json!({"nodeName": "a"}), None),
    ] {
        let mut placer = placer(node_spec);
        assert_eq!(rejection(&mut DryRun::new(&mut placer), &pod(pod_spec.clone())), expected, "{pod_spec}");
    }
}

#[test]
fn an_assumed_pod_counts_until_its_dry_run_ends() {
    let (mut placer, uid) = (placer(json!({})), PodUid::new("first").unwrap());
    let mut dry_run = DryRun::new(&mut placer);
    dry_run.assume(&uid, one_per_host(), &"a", &[]);
    assert_eq!(rejection(&mut dry_run, &one_per_host()), Some(UnschedulableReason::PodAntiAffinity));
    drop(dry_run);
    assert_eq!(rejection(&mut DryRun::new(&mut placer), &one_per_host()), None);
}

#[test]
fn a_removed_pod_returns_when_its_dry_run_ends() {
    let (mut placer, uid) = (placer(json!({})), PodUid::new("first").unwrap());
    placer.set_pod(&uid, &"a", one_per_host());
    let mut dry_run = DryRun::new(&mut placer);
    assert_eq!(rejection(&mut dry_run.without([&uid]), &one_per_host()), None);
    assert_eq!(rejection(&mut dry_run, &one_per_host()), Some(UnschedulableReason::PodAntiAffinity));
}

#[test]
fn an_assumed_volume_binding_is_undone_when_its_dry_run_ends() {
    let (mut placer, offers) = (placer(json!({})), BTreeMap::from([("a", ())]));
    let class = json!({"metadata": {"name": "s"}, "provisioner": "x", "volumeBindingMode": "WaitForFirstConsumer"});
    placer.set_class("s", Some(typed(class)));
    let claim = json!({"metadata": {"name": "c", "namespace": "n"}, "spec": {"storageClassName": "s"}});
    placer.set_claim(&NamespacedName { namespace: "n".into(), name: "c".into() }, Some(typed(claim)));
    let pod = pod(json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}));

    let mut dry_run = DryRun::new(&mut placer);
    let (agent, bindings) = dry_run.find_node(&pod, None, &offers, always_fits).unwrap();
    dry_run.assume(&PodUid::new("first").unwrap(), pod.clone(), &agent, &bindings);
    assert!(matches!(rejection(&mut dry_run, &pod), Some(UnschedulableReason::Claim { .. })));
    drop(dry_run);
    assert_eq!(DryRun::new(&mut placer).find_node(&pod, None, &offers, always_fits), Some((agent, bindings)));
}

#[test]
fn a_node_that_never_has_enough_huge_pages_is_too_small_and_not_just_full() {
    let container = json!({"name": "c", "resources": {"requests": {"hugepages-2Mi": "4Mi"}}});
    let pod = Arc::new(PodInfo::new(&typed(json!({"metadata": {"name": "p"}, "spec": {"containers": [container]}}))));
    for (allocatable, expected) in
        [("2Mi", "the largest Node has 2Mi"), ("6Mi", "the most that a Node has left is 2Mi")]
    {
        let mut placer = placer(json!({}));
        let node = json!({"metadata": {"name": "a"}, "status": {"allocatable": {"hugepages-2Mi": allocatable}}});
        placer.set_agent(&"a", Some(Node::from_api(&typed(node)).into()));
        placer.set_pod(&PodUid::new("first").unwrap(), &"a", pod.clone());
        let reason = rejection(&mut DryRun::new(&mut placer), &pod).unwrap();
        assert_eq!(reason.sentence(), format!("needs 4Mi of hugepages-2Mi; {expected}"));
    }
}
