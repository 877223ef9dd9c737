//! Placement through the core. The filters are also compared with the real kube-scheduler, in the end-to-end tests.

use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use mesolet_placement::{Scoring, Strategy, VolumeBinding};
use mesolet_pod::PodUid;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::core::{Notice, PlacementHarness};
use crate::policy::Policy;

const AGENT: &str = "cpus:4;mem:4096;disk:1000";
const HOST: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn typed<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

/// A node's zone is the first letter of its name.
fn set_node(cluster: &mut PlacementHarness, name: &str, mut node: Value, total: &str) {
    node["metadata"] = json!({"name": name, "labels": {HOST: name, "zone": name[..1]}});
    cluster.set_node(&typed(node), total.parse().unwrap());
}

fn cluster_with(strategy: Strategy, names: &[&str]) -> PlacementHarness {
    let policy = Policy { scoring: Scoring { strategy, ..Scoring::default() }, ..Policy::example() };
    let mut cluster = PlacementHarness::new(policy, Instant::now());
    names.iter().for_each(|name| set_node(&mut cluster, name, json!({}), AGENT));
    cluster
}

fn cluster(names: &[&str]) -> PlacementHarness {
    cluster_with(Strategy::Spread, names)
}

fn pod(app: &str, mut spec: Value) -> Pod {
    spec.as_object_mut().unwrap().entry("containers").or_insert(json!([{"name": "c", "image": "big"}]));
    typed(json!({"metadata": {"name": app, "namespace": "n", "labels": {"app": app}}, "spec": spec}))
}

fn requesting(requests: Value) -> Pod {
    pod("p", json!({"containers": [{"name": "c", "resources": {"requests": requests}}]}))
}

fn term(app: &str, key: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key})
}

/// Places copies of the pod, and gives their nodes, with `-` for none.
fn place(cluster: &mut PlacementHarness, pod: &Pod, copies: usize) -> String {
    let nodes = cluster.place(vec![pod.clone(); copies]);
    nodes.iter().map(|node| node.as_deref().unwrap_or("-")).collect::<Vec<_>>().join(" ")
}

fn nth_uid(number: u128) -> PodUid {
    PodUid::from_bytes(number.to_be_bytes())
}

fn explanation(cluster: &mut PlacementHarness, number: u128) -> String {
    let mut planner = cluster.core.planner();
    planner.explain(planner.state.pods.get(&nth_uid(number)).unwrap()).unwrap().message
}

#[test]
fn spread_takes_the_emptiest_agent_and_pack_the_fullest() {
    let one_core = requesting(json!({"cpu": "1", "memory": "1Gi"}));
    assert_eq!(place(&mut cluster(&["a", "b", "c"]), &one_core, 4), "a b c a");
    assert_eq!(place(&mut cluster_with(Strategy::Pack, &["a", "b", "c"]), &one_core, 4), "a a a b");
}

#[test]
fn each_preference_outweighs_a_slightly_emptier_agent() {
    let near_db = json!({"podAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": term("db", HOST)}]}});
    let preference = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]});
    let in_b = json!({"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": preference}]}});
    let tainted = json!({"spec": {"taints": [{"key": "k", "effect": "PreferNoSchedule"}]}});
    let has_image =
        json!({"status": {"images": [{"names": ["docker.io/library/big:latest"], "sizeBytes": 900 << 20}]}});
    let none = || json!({});
    for (a, b, b_total, affinity, expected) in [
        (none(), none(), AGENT, none(), "a"),
        (none(), none(), AGENT, near_db, "b"),
        (none(), none(), AGENT, in_b, "b"),
        (tainted, none(), AGENT, none(), "b"),
        (none(), has_image, AGENT, none(), "b"),
        (none(), none(), "cpus(web):4;mem(web):4096", none(), "b"),
    ] {
        let mut cluster = cluster(&[]);
        set_node(&mut cluster, "a", a, AGENT);
        set_node(&mut cluster, "b", b, b_total);
        place(&mut cluster, &pod("db", json!({"nodeName": "b"})), 1);
        assert_eq!(place(&mut cluster, &pod("p", json!({"affinity": affinity})), 1), expected, "{affinity} {b_total}");
    }
}

#[test]
fn replicas_of_one_controller_and_soft_constraints_spread_against_packing() {
    let mut replica = pod("p", json!({}));
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "u", "controller": true});
    replica.metadata.owner_references = Some(vec![typed(owner)]);
    let mut soft = term("p", "zone");
    (soft["maxSkew"], soft["whenUnsatisfiable"]) = (json!(1), json!("ScheduleAnyway"));
    for (pod, expected) in [
        (pod("p", json!({})), "b b"),
        (replica, "b a"),
        (pod("p", json!({"topologySpreadConstraints": [soft]})), "b a"),
    ] {
        let mut cluster = cluster(&["a"]);
        set_node(&mut cluster, "b", json!({}), "cpus:64;mem:65536");
        assert_eq!(place(&mut cluster, &pod, 2), expected);
    }
}

#[test]
fn counts_follow_pods_and_nodes_that_come_go_and_change() {
    let apart = pod("p", json!({"affinity": {"podAntiAffinity": {REQUIRED: [term("p", "zone")]}}}));
    let mut cluster = cluster(&["a1", "a2", "b1"]);
    assert_eq!(place(&mut cluster, &apart, 3), "a1 b1 -");
    assert_eq!(explanation(&mut cluster, 3), "every agent is near a pod that its anti-affinity forbids");
    assert!(!cluster.core.placer().take_needs_retry());

    let moved = json!({"metadata": {"name": "a1", "labels": {"zone": "c"}}});
    cluster.set_node(&typed(moved), AGENT.parse().unwrap());
    assert_eq!(cluster.feasible(apart.clone()), ["a2"]);
    assert_eq!(cluster.feasible(pod("p", json!({}))), ["a2"], "the anti-affinity of existing pods applies too");
    set_node(&mut cluster, "a1", json!({}), AGENT);
    assert!(cluster.core.placer().take_needs_retry());

    cluster.core.placer().remove_pod(&nth_uid(2));
    assert!(cluster.core.placer().take_needs_retry(), "a pod that waits on others must get new offers");
    assert_eq!(cluster.feasible(apart), ["b1"]);
}

#[test]
fn a_spread_counts_a_new_zone_and_ignores_terminating_pods() {
    let mut even = term("p", "zone");
    (even["maxSkew"], even["whenUnsatisfiable"]) = (json!(1), json!("DoNotSchedule"));
    let even = pod("p", json!({"topologySpreadConstraints": [even]}));
    let mut cluster = cluster(&["a1", "a2", "b1"]);
    assert_eq!(place(&mut cluster, &even, 4), "a1 b1 a2 b1");
    set_node(&mut cluster, "c1", json!({}), AGENT);
    assert_eq!(cluster.feasible(even.clone()), ["c1"]);
    for number in [2, 4] {
        cluster.core.remove_pod(Instant::now(), &nth_uid(number), None);
    }
    assert_eq!(cluster.feasible(even), ["b1", "c1"]);
}

#[test]
fn each_agents_reason_is_counted() {
    let mut cluster = cluster(&["plain"]);
    set_node(&mut cluster, "cordoned", json!({"spec": {"unschedulable": true}}), AGENT);
    set_node(
        &mut cluster,
        "tainted",
        json!({"spec": {"taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]}}),
        AGENT,
    );
    set_node(&mut cluster, "full", json!({"status": {"allocatable": {"pods": "0"}}}), "cpus:4;mem:4096;disk:9999");
    assert_eq!(place(&mut cluster, &requesting(json!({"ephemeral-storage": "1Gi"})), 1), "-");
    assert_eq!(
        explanation(&mut cluster, 1),
        "0/4 agents fit: 1 cordoned, 1 at the limit of 0 pods, 1 tainted k=v:NoSchedule, which it does not tolerate, \
         1 too small (needs 1024 MiB of disk; the largest has 1000)"
    );
}

#[test]
fn a_pod_that_names_its_node_ignores_taints() {
    let mut cluster = cluster(&["plain"]);
    set_node(&mut cluster, "tainted", json!({"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}}), AGENT);
    assert_eq!(place(&mut cluster, &pod("p", json!({"nodeName": "tainted"})), 1), "tainted");
}

#[test]
fn extended_resources_are_scalars_of_the_same_name() {
    let mut cluster = cluster(&["a"]);
    set_node(&mut cluster, "b", json!({}), "cpus:4;mem:4096;example.com/dongle:3");
    assert_eq!(place(&mut cluster, &requesting(json!({"example.com/dongle": "2"})), 2), "b -");
}

#[test]
fn extended_resources_and_huge_pages_of_a_node_are_counted_without_mesos() {
    for (resource, has, wanted) in [("example.com/dongle", "5", "2"), ("hugepages-2Mi", "10Mi", "4Mi")] {
        let mut cluster = cluster(&[]);
        set_node(&mut cluster, "a", json!({"status": {"nodeInfo": {"kubeletVersion": "v1"}}}), AGENT);
        set_node(&mut cluster, "b", json!({"status": {"allocatable": {"cpu": "4", resource: has}}}), AGENT);
        assert_eq!(place(&mut cluster, &requesting(json!({resource: wanted})), 3), "b b -");
    }
}

#[test]
fn a_pod_that_names_its_node_needs_no_extended_resource_that_the_node_lacks() {
    let container = json!({"name": "c", "resources": {"requests": {"example.com/dongle": "1"}}});
    assert_eq!(place(&mut cluster(&["a"]), &pod("p", json!({"nodeName": "a", "containers": [container]})), 1), "a");
}

#[test]
fn a_daemon_goes_before_older_pods_and_has_a_new_node_to_itself() {
    let named = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]});
    let daemon = pod("d", json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [named]}}}}));
    let mut cluster = cluster(&["a"]);
    cluster.core.placer().reserve_for_daemon_sets("a", true);
    assert_eq!((cluster.feasible(pod("p", json!({}))).len(), cluster.feasible(daemon.clone()).len()), (0, 1));
    cluster.core.placer().reserve_for_daemon_sets("a", false);
    assert_eq!(cluster.place([requesting(json!({"cpu": "3900m"})), daemon]), [None, Some("a".to_owned())]);
}

fn class(provisioner: &str) -> Value {
    json!({"metadata": {"name": "s"}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"})
}

/// The volumes and claims that the last round bound.
fn written(cluster: &PlacementHarness) -> Vec<Value> {
    let bindings = cluster
        .notices
        .iter()
        .filter_map(|notice| if let Notice::BindVolumes(all) = notice { Some(all) } else { None });
    let summarize = |binding: &VolumeBinding| match binding {
        VolumeBinding::Volume(volume) => json!([volume.metadata.name, json!(volume.spec)["claimRef"]["name"]]),
        VolumeBinding::Claim(claim) => json!([claim.metadata.name, claim.metadata.annotations]),
    };
    bindings.flatten().map(summarize).collect()
}

#[test]
fn a_claim_that_waits_is_bound_where_its_pod_fits_and_no_volume_is_bound_twice() {
    let mut cluster = cluster(&["a", "b"]);
    cluster.set_class(typed(class("kubernetes.io/no-provisioner")));
    for (name, size) in [("large", "9Gi"), ("snug", "2Gi"), ("tiny", "1Mi")] {
        let on_b =
            json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": HOST, "operator": "In", "values": ["b"]}]}]});
        let spec = json!({"storageClassName": "s", "capacity": {"storage": size}, "nodeAffinity": {"required": on_b}});
        cluster.set_volume(typed(json!({"metadata": {"name": name}, "spec": spec, "status": {"phase": "Available"}})));
    }
    let claim = |name: &str| {
        let spec = json!({"storageClassName": "s", "resources": {"requests": {"storage": "1Gi"}}});
        json!({"metadata": {"name": name, "namespace": "n"}, "spec": spec})
    };
    let users = ["one", "two", "three"].map(|name| {
        cluster.set_claim(typed(claim(name)));
        pod(name, json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": name}}]}))
    });
    assert_eq!(cluster.place(users), [None, None, None]);
    assert_eq!(written(&cluster), [json!(["snug", "one"]), json!(["large", "two"])]);
    assert_eq!(explanation(&mut cluster, 1), "its claim one is being bound");
    assert_eq!(explanation(&mut cluster, 3), "every agent is without a volume for the claim three");

    let mut bound = claim("one");
    bound["spec"]["volumeName"] = json!("snug");
    bound["metadata"]["annotations"] = json!({"pv.kubernetes.io/bind-completed": "yes"});
    cluster.set_claim(typed(bound));
    cluster.set_class(typed(class("example.com/disks")));
    cluster.place([]);
    assert!(
        cluster
            .notices
            .iter()
            .any(|notice| matches!(notice, Notice::Launched(launch, _) if launch.agent.as_str() == "b"))
    );
    assert_eq!(written(&cluster), [json!(["three", {"volume.kubernetes.io/selected-node": "a"}])]);
}

#[test]
fn a_pod_whose_volume_is_being_provisioned_is_assumed_on_its_agent() {
    let apart = json!({"affinity": {"podAntiAffinity": {REQUIRED: [term("db", HOST)]}}});
    let large = json!({"containers": [{"name": "c", "resources": {"requests": {"cpu": "3"}}}]});
    for spec in [apart, large] {
        let mut cluster = cluster(&["a", "b"]);
        cluster.set_class(typed(class("example.com/disks")));
        let claim =
            |name: &str| json!({"metadata": {"name": name, "namespace": "n"}, "spec": {"storageClassName": "s"}});
        let users = ["one", "two", "three"].map(|name| {
            cluster.set_claim(typed(claim(name)));
            let mut spec = spec.clone();
            spec["volumes"] = json!([{"name": "v", "persistentVolumeClaim": {"claimName": name}}]);
            pod("db", spec)
        });
        assert_eq!(cluster.place(users), [None, None, None]);
        let selected = |claim, node| json!([claim, {"volume.kubernetes.io/selected-node": node}]);
        assert_eq!(written(&cluster), [selected("one", "a"), selected("two", "b")], "{spec}");

        // An assumed pod does not block its own launch.
        let mut bound = claim("two");
        bound["spec"]["volumeName"] = json!("made");
        bound["metadata"]["annotations"] = json!({"pv.kubernetes.io/bind-completed": "yes"});
        cluster.set_claim(typed(bound));
        cluster.set_volume(typed(json!({"metadata": {"name": "made"}})));
        cluster.place([]);
        assert!(cluster.notices.iter().any(|it| matches!(it, Notice::Launched(at, _) if at.agent.as_str() == "b")));
    }
}

#[test]
fn the_search_of_a_large_cluster_moves_on_from_pod_to_pod_and_misses_no_agent() {
    let names: Vec<_> = (0..300).map(|number| format!("a{number:03}")).collect();
    let mut cluster = cluster(&names.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(place(&mut cluster, &pod("p", json!({})), 3), "a000 a099 a198");
    set_node(&mut cluster, "a150x", json!({}), "cpus:9;mem:4096");
    assert_eq!(place(&mut cluster, &requesting(json!({"cpu": "8"})), 1), "a150x");
}
