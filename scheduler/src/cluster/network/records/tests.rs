use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::ResourceExt;
use mesolet_network::policy::PodRecord;
use serde_json::{Value, json};

use super::*;
use crate::cluster::nodes::object::CONFIG_MAP;

/// An API server's pods, Nodes and records. Node `N` has the range `10.0.N.0/24`, and `a` owns Node 1.
struct Api {
    pods: BTreeMap<String, Pod>,
    nodes: BTreeMap<u8, Node>,
    records: BTreeMap<IpAddr, ConfigMap>,
    controllers: Vec<RecordController>,
    version: u64,
    writes: usize,
    now: Instant,
}

fn ip(text: &str) -> IpAddr {
    format!("10.0.{text}").parse().unwrap()
}

/// Its name is also its label `app`.
fn pod(name: &str, node: u8, address: &str, started: u8) -> Pod {
    let metadata = json!({"name": name, "namespace": "n", "uid": name, "labels": {"app": name}});
    let status = json!({"podIP": ip(address), "startTime": format!("2026-01-01T00:00:{started:02}Z")});
    let spec = json!({"nodeName": node.to_string(), "containers": []});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}

fn with(pod: Pod, [part, field]: [&str; 2], value: Value) -> Pod {
    let mut pod = json!(pod);
    pod[part][field] = value;
    serde_json::from_value(pod).unwrap()
}

impl Api {
    fn new() -> Self {
        let (pods, nodes, records, controllers) = Default::default();
        let mut api = Self { pods, nodes, records, controllers, version: 0, writes: 0, now: Instant::now() };
        api.set_node(1, Some("a"));
        api.start("a", true);
        api
    }

    /// Replaces the owner's earlier controller.
    fn start(&mut self, owner: &str, is_enforced: bool) {
        let mut controller = RecordController::new(owner.to_owned(), is_enforced);
        controller.handle_records(Watched::Listed(self.records.values().map(Published::of).collect()));
        controller.handle_nodes(&Watched::Listed(self.nodes.values().map(ObservedNode::of).collect()));
        assert_eq!(controller.poll_write(self.now), None);
        controller.handle_pods(&Watched::Listed(self.pods.values().cloned().collect()));
        self.controllers.retain(|earlier| earlier.owner != owner);
        self.controllers.push(controller);
    }

    fn set_node(&mut self, number: u8, owner: Option<&str>) {
        let metadata = json!({"name": number.to_string(), "annotations": owner.map(|it| json!({CONFIG_MAP: it}))});
        let node = json!({"metadata": metadata, "spec": {"podCIDR": format!("10.0.{number}.0/24")}});
        let node = serde_json::from_value(node).unwrap();
        self.controllers.iter_mut().for_each(|it| _ = it.handle_nodes(&Watched::Applied(ObservedNode::of(&node))));
        self.nodes.insert(number, node);
    }

    fn delete_node(&mut self, number: u8) {
        let event = Watched::Deleted(ObservedNode::of(&self.nodes.remove(&number).unwrap()));
        self.controllers.iter_mut().for_each(|it| _ = it.handle_nodes(&event));
    }

    fn set_pod(&mut self, pod: Pod) {
        self.controllers.iter_mut().for_each(|it| it.handle_pods(&Watched::Applied(pod.clone())));
        self.pods.insert(pod.name_any(), pod);
    }

    fn delete_pod(&mut self, name: &str) {
        let event = Watched::Deleted(self.pods.remove(name).unwrap());
        self.controllers.iter_mut().for_each(|it| it.handle_pods(&event));
    }

    fn set_record(&mut self, address: IpAddr, record: Option<ConfigMap>) -> WriteOutcome {
        self.version += 1;
        let (exists, former) = (record.is_some(), self.records.remove(&address));
        let mut object = record.or(former).unwrap();
        object.metadata.resource_version = Some(self.version.to_string());
        let published = Published::of(&object);
        let event = if exists { Watched::Applied(published.clone()) } else { Watched::Deleted(published.clone()) };
        self.controllers.iter_mut().for_each(|it| it.handle_records(event.clone()));
        self.records.extend(exists.then_some((address, object)));
        published.filter(|_| exists).map_or(WriteOutcome::Deleted, WriteOutcome::Stored)
    }

    fn apply(&mut self, owner: &str, address: IpAddr, write: RecordWrite) -> WriteOutcome {
        let (version, record) = match write {
            RecordWrite::Put { content, version } => (version, Some(content.to_config_map(address, owner, None))),
            RecordWrite::Delete { version, .. } => (Some(version), None),
        };
        let current = self.records.get(&address).and_then(ResourceExt::resource_version);
        if version.as_deref() == current.as_deref() { self.set_record(address, record) } else { WriteOutcome::Failed }
    }

    /// Runs the controllers until they rest. Returns each record as `ADDRESS APP OWNER`.
    fn settle(&mut self) -> Vec<String> {
        self.writes = 0;
        while let Some((index, (address, write))) =
            self.controllers.iter_mut().enumerate().find_map(|(index, it)| Some((index, it.poll_write(self.now)?)))
        {
            self.writes += 1;
            assert!(self.writes < 1000, "the writes do not end");
            let outcome = self.apply(&self.controllers[index].owner.clone(), address, write);
            self.controllers[index].handle_written(self.now, address, outcome);
        }
        let show = |(address, record): (&IpAddr, &ConfigMap)| {
            let app = &PodRecord::from_config_map(record).unwrap().labels.unwrap()["app"];
            format!("{} {app} {}", &address.to_string()[5..], record.annotations()[CONFIG_MAP])
        };
        self.records.iter().map(show).collect()
    }
}

fn relabelled(pod: Pod) -> Pod {
    with(pod, ["metadata", "labels"], json!({"app": "relabelled"}))
}

#[test]
fn only_a_live_pod_with_an_address_in_its_nodes_range_has_a_record() {
    let mut api = Api::new();
    api.set_node(2, Some("a"));
    api.set_pod(pod("web", 1, "1.2", 0));
    api.set_pod(with(
        pod("terminating", 1, "1.3", 0),
        ["metadata", "deletionTimestamp"],
        json!("2026-01-01T00:01:00Z"),
    ));
    api.set_pod(with(pod("host", 1, "1.4", 0), ["spec", "hostNetwork"], json!(true)));
    api.set_pod(with(pod("done", 1, "1.5", 0), ["status", "phase"], json!("Succeeded")));
    api.set_pod(pod("liar", 2, "1.2", 9));
    api.set_pod(pod("early", 3, "3.2", 0));
    assert_eq!(api.settle(), ["1.2 web a", "1.3 terminating a"]);
    api.set_node(3, Some("a"));
    api.set_pod(relabelled(pod("web", 1, "1.9", 0)));
    api.delete_pod("terminating");
    assert_eq!(api.settle(), ["1.9 relabelled a", "3.2 early a"]);
}

#[test]
fn the_pod_with_the_later_sandbox_has_a_reused_address() {
    let mut api = Api::new();
    let ready =
        json!([{"type": "PodReadyToStartContainers", "status": "True", "lastTransitionTime": "2026-01-01T00:00:30Z"}]);
    api.set_pod(with(pod("restarted", 1, "1.2", 0), ["status", "conditions"], ready));
    api.set_pod(pod("stale", 1, "1.2", 10));
    api.set_pod(pod("first", 1, "1.3", 5));
    api.set_pod(pod("second", 1, "1.3", 5));
    api.set_pod(relabelled(pod("first", 1, "1.3", 5)));
    assert_eq!(api.settle(), ["1.2 restarted a", "1.3 second a"]);
    api.delete_pod("stale");
    api.start("a", true);
    assert_eq!((api.settle().len(), api.writes), (2, 0));
}

#[test]
fn a_new_leader_writes_only_the_differences_and_a_new_pod_first() {
    let mut api = Api::new();
    (2..6).for_each(|host| api.set_pod(pod(&format!("p{host}"), 1, &format!("1.{host}"), 0)));
    api.settle();
    api.controllers.clear();
    api.delete_pod("p2");
    api.set_pod(relabelled(pod("p3", 1, "1.3", 0)));
    api.start("a", true);
    api.set_pod(pod("new", 1, "1.9", 0));
    assert_eq!(api.controllers[0].poll_write(api.now).unwrap().0, ip("1.9"));
    assert_eq!((api.settle(), api.writes), (["1.3 relabelled a", "1.4 p4 a", "1.5 p5 a"].map(String::from).into(), 2));
}

#[test]
fn records_follow_a_list_that_is_older_as_after_a_restore() {
    let mut api = Api::new();
    api.set_pod(pod("web", 1, "1.2", 0));
    api.settle();
    let backup = api.records.clone();
    api.set_pod(relabelled(pod("web", 1, "1.2", 0)));
    api.set_pod(pod("later", 1, "1.3", 0));
    api.settle();
    api.records = backup;
    api.controllers[0].handle_pods(&Watched::Listed(vec![pod("web", 1, "1.2", 0)]));
    api.controllers[0].handle_records(Watched::Listed(api.records.values().map(Published::of).collect()));
    assert_eq!((api.settle(), api.writes), (vec!["1.2 web a".to_owned()], 0));
}

#[test]
fn a_record_that_is_deleted_before_its_write_is_answered_is_written_again() {
    let mut api = Api::new();
    api.set_pod(pod("web", 1, "1.2", 0));
    let (address, write) = api.controllers[0].poll_write(api.now).unwrap();
    let outcome = api.apply("a", address, write);
    api.set_record(address, None);
    api.controllers[0].handle_written(api.now, address, outcome);
    assert_eq!(api.settle(), ["1.2 web a"]);
}

#[test]
fn a_record_that_cannot_be_updated_is_deleted_and_stalls_no_other() {
    let mut api = Api::new();
    api.set_pod(pod("web", 1, "1.2", 0));
    api.settle();
    api.set_pod(relabelled(pod("web", 1, "1.2", 0)));
    let (address, _) = api.controllers[0].poll_write(api.now).unwrap();
    api.controllers[0].handle_written(api.now, address, WriteOutcome::Refused);
    api.set_pod(pod("other", 1, "1.3", 0));
    assert_eq!(api.settle(), ["1.2 web a", "1.3 other a"]);
    assert_eq!(api.controllers[0].counts(), RecordCounts { published: 2, pending: 1 });
    let retry = api.controllers[0].poll_write(api.now + Duration::from_secs(1));
    assert!(matches!(retry, Some((_, RecordWrite::Delete { .. }))), "{retry:?}");
}

#[test]
fn the_pods_of_a_deleted_node_keep_their_records_while_those_are_true() {
    let mut api = Api::new();
    api.set_pod(pod("web", 1, "1.2", 0));
    api.set_pod(pod("db", 1, "1.3", 0));
    api.settle();
    api.delete_node(1);
    api.start("a", true);
    api.set_pod(relabelled(pod("db", 1, "1.3", 0)));
    assert_eq!(api.settle(), ["1.2 web a"]);
}

#[test]
fn two_frameworks_leave_each_others_records_alone() {
    let mut api = Api::new();
    api.set_node(2, Some("b"));
    api.set_node(3, None);
    api.start("b", true);
    (1..4).for_each(|node| api.set_pod(pod(&format!("p{node}"), node, &format!("{node}.2"), 0)));
    assert_eq!((api.settle(), api.writes), (["1.2 p1 a", "2.2 p2 b", "3.2 p3 a"].map(String::from).into(), 3));
    api.start("a", false);
    api.controllers.iter_mut().for_each(|it| it.wind_down(|| true));
    assert_eq!(api.settle(), ["2.2 p2 b", "3.2 p3 b"]);

    // The second framework goes with no teardown.
    api.start("a", true);
    api.controllers.retain(|it| it.owner == "a");
    api.delete_pod("p2");
    assert_eq!(api.settle(), ["1.2 p1 a", "2.2 p2 b", "3.2 p3 b"]);
    api.delete_node(2);
    assert_eq!(api.settle(), ["1.2 p1 a", "3.2 p3 a"]);
}

#[test]
fn with_policies_turned_off_it_publishes_until_no_executor_enforces_them() {
    let mut api = Api::new();
    api.set_pod(pod("web", 1, "1.2", 0));
    api.settle();
    api.start("a", false);
    api.controllers[0].wind_down(|| false);
    api.set_pod(pod("db", 1, "1.3", 0));
    assert_eq!(api.settle(), ["1.2 web a", "1.3 db a"]);
    api.controllers[0].wind_down(|| true);
    assert_eq!(api.settle(), [""; 0]);

    api.start("a", false);
    assert_eq!((api.settle().len(), api.writes), (0, 0));
}
