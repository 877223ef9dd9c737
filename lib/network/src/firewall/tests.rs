use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use serde_json::json;

use super::enforcer::Refusal;
use super::view::{PolicySnapshot, StoredPolicy};
use super::*;
use crate::policy::ruleset::Size;
use crate::policy::{PodRecord, Policy};
use crate::test_bridge::{in_namespace, sh};

const ADDRESS: &str = "10.1.0.2";

fn pod(namespace: &str, uid: &str, address: &str) -> LocalPod {
    let pod = serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": "web", "uid": uid}})).unwrap();
    let policies_synced = PoliciesSynced(Arc::new(true.into()));
    LocalPod { pod: Arc::new(pod), addresses: vec![address.parse().unwrap()], has_containers: false, policies_synced }
}

fn gate_with(pods: &[&LocalPod]) -> PodGate {
    let gate = PodGate::new(None);
    for &local in pods {
        gate.set_pod(
            &mesolet_pod::PodUid::new(local.pod.metadata.uid.as_deref().unwrap()).unwrap(),
            Some(local.clone()),
        );
    }
    gate
}

/// Each namespace has one policy, with that many rules.
fn snapshot(namespaces: &[(&str, u16)], published: &[&LocalPod]) -> PolicySnapshot {
    let policies = namespaces.iter().map(|&(namespace, rules)| {
        let ingress = Vec::from_iter((1..=rules).map(|port| json!({"ports": [{"port": port}]})));
        let object = json!({"metadata": {"namespace": namespace, "name": "p"}, "spec": {"ingress": ingress}});
        let policy = Policy::new(&serde_json::from_value(object).unwrap());
        ((namespace.into(), "p".into()), StoredPolicy { policy, uid: "u".into(), version: "1".into(), created: None })
    });
    let records = BTreeMap::from_iter(published.iter().map(|it| (it.addresses[0], PodRecord::of(&it.pod))));
    let (pod_cidr, namespaces) = ("10.1.0.0/24".parse().unwrap(), <_>::default());
    PolicySnapshot { pod_cidr, policies: Arc::new(policies.collect()), namespaces, records: records.into() }
}

fn covers(snapshot: &PolicySnapshot, gate: &PodGate, covered: &[u64]) -> bool {
    let pods = snapshot.pods_to_cover(&gate.pods.borrow(), &covered.iter().copied().collect(), true);
    pods.contains_key(&ADDRESS.parse::<IpAddr>().unwrap())
}

#[test]
fn a_new_pod_is_covered_by_its_own_record_and_not_by_that_of_its_addresss_previous_owner() {
    let (old, new) = (pod("a", "old", ADDRESS), pod("a", "new", ADDRESS));
    let gate = gate_with(&[&old, &new]);
    assert!(!covers(&snapshot(&[], &[]), &gate, &[1]));
    assert!(!covers(&snapshot(&[], &[&old]), &gate, &[1]));
    assert!(covers(&snapshot(&[], &[&new]), &gate, &[1]));
}

#[test]
fn a_new_pod_is_not_covered_until_the_policies_that_are_older_than_it_are_known() {
    let new = LocalPod { policies_synced: <_>::default(), ..pod("a", "uid", ADDRESS) };
    assert!(!covers(&snapshot(&[], &[&new]), &gate_with(&[&new]), &[]));
}

#[test]
fn a_pod_that_is_covered_or_running_needs_no_record() {
    let waiting = pod("a", "uid", ADDRESS);
    assert!(covers(&snapshot(&[], &[]), &gate_with(&[&waiting]), &[1]));
    assert!(covers(&snapshot(&[], &[]), &gate_with(&[&LocalPod { has_containers: true, ..waiting }]), &[]));
}

#[test]
fn the_firewall_is_woken_when_a_pod_turns_out_to_have_a_container() {
    let waiting = pod("a", "uid", ADDRESS);
    let gate = gate_with(&[&waiting]);
    let (pods, uid) = (gate.pods.subscribe(), mesolet_pod::PodUid::new("uid").unwrap());
    gate.set_pod(&uid, Some(waiting.clone()));
    assert!(!pods.has_changed().unwrap());
    gate.set_pod(&uid, Some(LocalPod { has_containers: true, ..waiting }));
    assert!(pods.has_changed().unwrap());
}

#[test]
fn after_a_refusal_only_the_large_namespace_loses_its_rules_and_gets_an_event() {
    let gate = gate_with(&[&pod("small", "1", ADDRESS), &pod("large", "2", "10.1.0.3")]);
    let snapshot = snapshot(&[("small", 2), ("large", 20)], &[]);
    let pods = snapshot.pods_to_cover(&gate.pods.borrow(), &BTreeSet::new(), false);
    let refusal = Refusal { cause: "out of memory".into(), limits: Size { rules: 10, elements: 10 } };
    let (table, events) = snapshot.table(&pods, <_>::default(), Some(&refusal));
    // Each chain ends with a drop.
    assert_eq!(["ingress-small", "ingress-large"].map(|chain| table.chains[chain].rules.len()), [3, 1]);
    assert_eq!(Vec::from_iter(events.iter().map(|event| event.message.ends_with(": out of memory"))), [true]);
}

#[test]
fn as_root_the_check_of_support_leaves_no_table() {
    in_namespace(async {
        check_firewall_support(true).await.unwrap();
        assert_eq!(sh("nft list tables"), "");
    });
}
