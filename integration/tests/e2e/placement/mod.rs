//! The nodes that mesolet finds feasible, against those that the real kube-scheduler does.

mod generate;
mod upstream;

use std::ops::Range;
use std::time::Instant;

use mesolet_integration::{Machine, wait_for};
use mesolet_pod::Quantity;
use mesolet_proto::resources::Resources;
use mesolet_scheduler::{PlacementHarness, Policy};
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::generate::{Generator, NAMESPACES};
use self::upstream::{Upstream, pods_of};

const PODS_PER_CLUSTER: usize = 6;
/// A part of kube-scheduler's message for each way in which a node can fail.
const REASONS: [&str; 21] = [
    "were unschedulable",
    "untolerated taint",
    "node affinity/selector",
    "free ports",
    "Insufficient cpu",
    "Insufficient memory",
    "Insufficient ephemeral-storage",
    "Insufficient example.com/dongle",
    "Insufficient example.com/licence",
    "Insufficient hugepages-2Mi",
    "Too many pods",
    "match pod affinity",
    "match pod anti-affinity",
    "existing pods anti-affinity",
    "topology spread constraints",
    "missing required label",
    "unbound immediate",
    "ReadWriteOncePod",
    "PersistentVolume's node affinity",
    "volume zone",
    "persistent volumes to bind",
];
const VOLUMES: &str = "/api/v1/persistentvolumes";
const CLAIMS: &str = "/api/v1/namespaces/red/persistentvolumeclaims";

#[test]
fn a_sample_of_clusters_has_the_feasible_nodes_of_kube_scheduler() {
    compare(0..12);
}

#[test]
#[ignore = "make test-placement"]
fn five_hundred_clusters_have_the_feasible_nodes_of_kube_scheduler() {
    let first = std::env::var("SEED").map_or(0, |seed| seed.parse().expect("SEED is a number"));
    let seen: Vec<_> = REASONS.into_iter().zip(compare(first..first + 500)).collect();
    println!("{seen:?}");
    assert!(seen.iter().all(|(_, pods)| *pods > 0), "a filter was never exercised");
}

fn typed<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

/// Gives how many pods met each of the reasons.
fn compare(seeds: Range<u64>) -> [usize; REASONS.len()] {
    let machine = Machine::without_runtime();
    let upstream = Upstream::start(&machine);
    let namespace =
        |name| json!({"metadata": {"name": name, "labels": {"warm": if name == "red" { "yes" } else { "no" }}}});
    let namespaces = NAMESPACES.map(|name| upstream.create("/api/v1/namespaces", &namespace(name)));
    let classes = generate::classes().map(|class| upstream.create("/apis/storage.k8s.io/v1/storageclasses", &class));
    let (mut pods, mut selective, mut seen) = (0, 0, [0; REASONS.len()]);
    for seed in seeds {
        let (mut generator, mut ours) =
            (Generator::new(seed), PlacementHarness::new(Policy::default(), Instant::now()));
        namespaces.iter().for_each(|namespace| ours.set_namespace(typed(namespace)));
        classes.iter().for_each(|class| ours.set_class(typed(class)));
        let objects =
            [add_storage, add_nodes_and_bound_pods].map(|add| add(&mut generator, &upstream, &mut ours)).concat();
        for number in 0..PODS_PER_CLUSTER {
            let pod = generator.pod(None);
            let mut agreement = || {
                let (stored, theirs, reasons) = upstream.filter(&pod);
                match ours.feasible(typed(&stored)) {
                    own if own == theirs => Ok((own.len(), reasons)),
                    own => {
                        Err(format!("ours {own:?}, theirs {theirs:?} ({reasons}) for {pod} among {}", json!(objects)))
                    }
                }
            };
            // kube-scheduler watches each kind of object separately, so its first answers may miss some objects.
            if number == 0 {
                wait_for(&format!("first agreement on seed {seed}"), &mut agreement);
            }
            let (nodes, reasons) = wait_for(&format!("agreement on seed {seed}"), agreement);
            for (reason, count) in REASONS.iter().zip(&mut seen) {
                *count += usize::from(reasons.contains(reason));
            }
            pods += 1;
            selective += usize::from(nodes > 0 && nodes < generator.nodes.len());
        }
        let all_pods = NAMESPACES.map(|name| format!("/api/v1/namespaces/{name}/pods"));
        for path in all_pods.iter().map(String::as_str).chain([CLAIMS, VOLUMES, "/api/v1/nodes"]) {
            upstream.call(Method::DELETE, path, Some(&json!({"gracePeriodSeconds": 0})));
        }
    }
    println!("{pods} pods agree; {selective} of them fit some nodes and not others");
    assert!(selective * 3 > pods, "too few of the generated pods tell nodes apart");
    seen
}

fn add_storage(generator: &mut Generator, upstream: &Upstream, ours: &mut PlacementHarness) -> Vec<Value> {
    let mut volumes: Vec<_> = (0..5).map(|number| generator.volume(number)).collect();
    let mut objects = Vec::new();
    for (name, volume) in generator.claims.clone().iter().zip(&mut volumes) {
        let is_bound = generator.chance(45);
        let claim = upstream.create(CLAIMS, &generator.claim(name, is_bound.then_some(volume)));
        if is_bound {
            volume["spec"]["claimRef"] =
                json!({"namespace": NAMESPACES[0], "name": name, "uid": claim["metadata"]["uid"]});
        }
        ours.set_claim(typed(&claim));
        objects.push(claim);
    }
    for volume in volumes {
        let mut volume = upstream.create(VOLUMES, &volume);
        volume["status"]["phase"] = json!(if volume["spec"]["claimRef"].is_null() { "Available" } else { "Bound" });
        let path = format!("{VOLUMES}/{}/status", volume["metadata"]["name"].as_str().unwrap());
        ours.set_volume(typed(&upstream.call(Method::PUT, &path, Some(&volume))));
        objects.push(volume);
    }
    objects.iter_mut().for_each(|object| object["metadata"]["managedFields"] = Value::Null);
    objects
}

fn add_nodes_and_bound_pods(generator: &mut Generator, upstream: &Upstream, ours: &mut PlacementHarness) -> Vec<Value> {
    let mut objects: Vec<_> = generator.nodes.clone().iter().map(|name| generator.node(name)).collect();
    for node in &objects {
        ours.set_node(&typed(&upstream.create("/api/v1/nodes", node)), agent_for(&node["status"]["allocatable"]));
    }
    for _ in 0..generator.nodes.len() * 2 {
        let node = generator.node_name();
        let pod = generator.pod(Some(node));
        // Mesos would not launch a pod for which its node has no room. A dry run fills in the requests from the limits.
        if ours.feasible(typed(&upstream.create(&format!("{}?dryRun=All", pods_of(&pod)), &pod))).is_empty() {
            continue;
        }
        let mut stored = upstream.create(&pods_of(&pod), &pod);
        if generator.chance(10) {
            let path = format!("{}/{}", pods_of(&pod), stored["metadata"]["name"].as_str().unwrap());
            stored = upstream.call(Method::DELETE, &path, None);
        }
        assert!(ours.place([typed(&stored)])[0].is_some());
        objects.push(json!([pod, stored["metadata"]["deletionTimestamp"]]));
    }
    objects
}

/// An agent has what its Node can allocate, and the executor's share.
fn agent_for(allocatable: &Value) -> Resources {
    let amount = |name: &str| allocatable[name].as_str().unwrap_or("0").parse::<Quantity>().unwrap();
    let Policy { executor_cpus, executor_mem, .. } = Policy::default();
    let cpus = (amount("cpu").milli() + executor_cpus.0) as f64 / 1000.0;
    let [memory, disk] = ["memory", "ephemeral-storage"].map(|name| amount(name).bytes().round_up().0);
    let (memory, dongles) = (memory + executor_mem.0, amount("example.com/dongle"));
    format!("cpus:{cpus};mem:{memory};disk:{disk};example.com/dongle:{dongles};ports:[31000-32000]").parse().unwrap()
}
