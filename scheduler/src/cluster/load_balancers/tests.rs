use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::outcome::Outcome;
use super::*;
use crate::Policy;
use crate::cluster::nodes::ServingNode;
use crate::core::tests::launch_config;
use crate::core::{PortState, PortStatus};

const CONDITION: &str = "mesolet.k8s.mesosphere.io/LoadBalancer";

/// The Node `nNUMBER`, at 10.0.0.NUMBER.
fn node(number: u8, labels: Value, cordoned: bool) -> ServingNode {
    let name = format!("n{number}");
    let object = json!({"metadata": {"name": name, "labels": labels}, "spec": {"unschedulable": cordoned}});
    let node = Arc::new(mesolet_placement::Node::from_api(&serde_json::from_value(object).unwrap()));
    ServingNode { agent: name.as_str().into(), node, address: [10, 0, 0, number].into(), is_ready: true }
}

/// A LoadBalancer Service on port 80, with the fields of `changes`.
fn service(name: &str, changes: Value) -> Box<ObservedService> {
    let mut service = json!({
        "metadata": {"namespace": "n", "name": name, "uid": name},
        "spec": {"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": 80}]},
    });
    for (part, fields) in changes.as_object().unwrap() {
        fields.as_object().unwrap().iter().for_each(|(key, value)| service[part][key] = value.clone());
    }
    ObservedService::of(&serde_json::from_value(service).unwrap())
}

/// A status with the controller's condition.
fn served(ingress: Value) -> Value {
    let time = "2026-01-01T00:00:00Z";
    let condition =
        json!({"type": CONDITION, "status": "True", "reason": "Served", "message": "", "lastTransitionTime": time});
    json!({"loadBalancer": {"ingress": ingress}, "conditions": [condition]})
}

fn port_80() -> Vec<mesolet_contract::service::Port> {
    serde_json::from_value(json!([{"number": 80, "protocol": "TCP"}])).unwrap()
}

fn own_ingress() -> Value {
    json!([{"ip": "10.0.0.1", "ipMode": "Proxy", "ports": [{"port": 80, "protocol": "TCP"}]}])
}

/// A controller with the Nodes `n1` and `n2` in racks `a` and `b`, and two that serve nothing.
struct Fixture {
    controller: LoadBalancerController,
    core: Core,
    now: Instant,
}

impl Fixture {
    fn new(services: impl IntoIterator<Item = Box<ObservedService>>) -> Self {
        let selector = "x.io/rack".parse().unwrap();
        let options = LoadBalancerOptions { selector, is_default: true, api_server_port: Some(6443) };
        let controller = LoadBalancerController::new(options, condition_type("mesolet"));
        let core = Core::new(Policy::example(), launch_config(1), None, None, 0);
        let mut fixture = Self { controller, core, now: Instant::now() };
        fixture.handle(Watched::Listed(Vec::from_iter(services)));
        fixture
    }

    fn handle(&mut self, event: Watched<Box<ObservedService>>) {
        self.controller.handle_service(self.now, event);
        self.wait(1);
    }

    fn wait(&mut self, seconds: u64) {
        let excluded = json!({"x.io/rack": "a", "node.kubernetes.io/exclude-from-external-load-balancers": ""});
        let labels = [json!({"x.io/rack": "a"}), json!({"x.io/rack": "b"}), excluded, json!({})];
        self.now += Duration::from_secs(seconds);
        let nodes = labels.into_iter().zip(1..).map(|(labels, number)| node(number, labels, false));
        self.controller.handle_timeout(self.now, &mut self.core, nodes);
    }

    /// The Nodes on which the ports of `web` are requested.
    fn requested(&self) -> Vec<&str> {
        let is_requested = |name: &&str| self.core.service_port_status(&(*name).into(), "web").is_some();
        ["n1", "n2", "n3", "n4"].into_iter().filter(is_requested).collect()
    }

    fn written_status(&mut self) -> Option<Value> {
        self.controller.poll_write(self.now).map(|(_, mut patch)| patch["status"].take())
    }
}

fn selecting(rules: &str) -> Value {
    json!({"metadata": {"annotations": {object::SELECTOR: rules}}})
}

#[test]
fn a_service_can_only_narrow_the_nodes_that_the_operator_selects() {
    for (changes, expected) in [
        (json!({}), &["n1", "n2"][..]),
        (json!({"spec": {"loadBalancerClass": "k8s.mesosphere.io/mesolet"}}), &["n1", "n2"]),
        (selecting("x.io/rack!=b"), &["n1"]),
        (json!({"spec": {"loadBalancerIP": "10.0.0.2"}}), &["n2"]),
    ] {
        assert_eq!(Fixture::new([service("web", changes)]).requested(), expected);
    }
}

#[test]
fn each_refusal_has_one_event_that_names_its_cause() {
    let ports = |numbers: std::ops::RangeInclusive<u16>| json!({"spec": {"ports": Value::from_iter(numbers.map(|port| json!({"port": port})))}});
    let other = json!({"spec": {"type": "NodePort", "externalIPs": ["10.0.0.1", "10.0.0.2"], "ports": [{"port": 81, "nodePort": 30080}]}});
    for (changes, cause) in [
        (selecting("rack in (a)"), "\"rack in (a)\" is not a rule"),
        (selecting("!x.io/rack"), "no Node matches \"!x.io/rack\", of its annotation"),
        (json!({"metadata": {"annotations": {"k8s.mesosphere.io/loadbalancer-selector": "a"}}}), "did you mean"),
        (json!({"spec": {"loadBalancerIP": "10.0.0.3"}}), "its loadBalancerIP, \"10.0.0.3\", is not"),
        (json!({"spec": {"ipFamilies": ["IPv6"]}}), "ipFamilies"),
        (ports(100..=200), "more than 100 ports"),
        (ports(6443..=6443), "reserved for the API server"),
        (ports(30080..=30080), "port 30080/TCP is a node port of the Service n/other"),
        (ports(81..=81), "among the externalIPs of the Service n/other"),
    ] {
        let mut fixture = Fixture::new([service("web", changes.clone()), service("other", other.clone())]);
        fixture.handle(Watched::Applied(service("web", changes)));
        let events = fixture.controller.poll_events();
        assert!(matches!(&events[..], [event] if event.message.contains(cause)), "{events:?}");
        assert_eq!(fixture.written_status().unwrap()["conditions"][0]["reason"], "Refused");
        assert!(fixture.requested().is_empty());
    }
}

#[test]
fn another_controllers_service_is_left_alone() {
    let foreign = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
    for changes in [json!({"spec": {"loadBalancerClass": "x.io/other"}}), json!({"status": foreign})] {
        let mut fixture = Fixture::new([service("web", changes)]);
        assert!(fixture.written_status().is_none() && fixture.requested().is_empty());
    }
}

#[test]
fn a_service_that_changes_type_or_is_taken_over_is_released() {
    let foreign = json!([{"ip": "192.0.2.1", "ipMode": "VIP"}]);
    for (spec, ingress) in [(json!({"type": "ClusterIP"}), json!([])), (json!({}), foreign)] {
        let mut fixture = Fixture::new([service("web", json!({"status": served(own_ingress())}))]);
        assert_eq!(fixture.written_status(), None, "a new scheduler keeps the status until it knows the tasks");
        fixture.handle(Watched::Applied(service("web", json!({"spec": spec, "status": served(ingress.clone())}))));
        assert_eq!(fixture.written_status(), Some(json!({"loadBalancer": {"ingress": ingress}, "conditions": []})));
        assert!(fixture.requested().is_empty());
    }
}

#[test]
fn a_status_that_another_controller_clears_is_not_written_again_at_once() {
    let mut fixture = Fixture::new([service("web", json!({"status": served(own_ingress())}))]);
    let cleared = json!({"spec": {"ipFamilies": ["IPv6"]}, "status": served(json!([]))});
    fixture.handle(Watched::Applied(service("web", cleared)));
    assert_eq!(fixture.written_status(), None);
    fixture.wait(60);
    assert!(fixture.written_status().is_some());
}

#[test]
fn a_node_is_listed_while_it_serves_is_ready_and_is_not_being_drained() {
    let [plain, cordoned, unknown, new] = [1, 2, 3, 4].map(|number| node(number, json!({}), number == 2));
    let nodes = [plain, cordoned, unknown, new, ServingNode { is_ready: false, ..node(5, json!({}), false) }];
    let (undecided, served) = (PortStatus::default(), PortStatus { state: PortState::Served, forwarded: port_80() });
    let listed = |endpoints: Option<&[&str]>| {
        let state = |node: &ServingNode| if ["n3", "n4"].contains(&&*node.node.name) { &undecided } else { &served };
        let states = nodes.iter().map(|node| (node, None, Some(state(node))));
        let endpoints = endpoints.map(|names| BTreeSet::from_iter(names.iter().copied()));
        let status = Outcome::of(states, &[(nodes[2].address, port_80())].into(), endpoints).status();
        format!("{} {:?}", status.reason, BTreeSet::from_iter(status.addresses.keys()))
    };
    assert_eq!(listed(None), "Served {10.0.0.1, 10.0.0.3}");
    assert_eq!(listed(Some(&["n1", "n2"])), "Served {10.0.0.1}");
    assert_eq!(listed(Some(&["n2", "n4", "n5"])), "Served {10.0.0.2}");
    assert_eq!(listed(Some(&["n5"])), "NoEndpoints {}");
}

#[test]
fn another_service_takes_no_port_from_one_that_is_served_or_older() {
    let created = |year: u16| json!({"creationTimestamp": format!("{year}-01-01T00:00:00Z")});
    let external = json!({"type": "ClusterIP", "externalIPs": ["10.0.0.1", "10.0.0.2"]});
    let node_port = json!({"type": "NodePort", "ports": [{"port": 1, "nodePort": 80}]});
    for (spec, year, expected) in
        [(&external, 2027, &["n1", "n2"][..]), (&external, 2025, &["n1"]), (&node_port, 2027, &["n1"])]
    {
        let web = service("web", json!({"metadata": created(2026), "status": served(own_ingress())}));
        let other = service("other", json!({"metadata": created(year), "spec": spec}));
        assert_eq!(Fixture::new([web, other]).requested(), expected);
    }
}

#[test]
fn a_refused_port_that_is_added_leaves_the_published_ones_requested() {
    let changes = json!({"spec": {"ports": [{"port": 80}, {"port": 6443}]}, "status": served(own_ingress())});
    let mut fixture = Fixture::new([service("web", changes)]);
    assert_eq!((fixture.written_status(), fixture.requested()), (None, vec!["n1"]));
    assert!(fixture.controller.poll_events()[0].message.contains("reserved for the API server"));
    // As while the Node is not ready, when its address leaves the status.
    fixture.handle(Watched::Applied(service("web", json!({"spec": {"ports": [{"port": 80}, {"port": 6443}]}}))));
    assert_eq!(fixture.requested(), ["n1"]);
}

#[test]
fn services_past_the_limits_are_refused_without_a_request() {
    for (earlier, cause) in [(250, "the agent has 250"), (1000, "the cluster has 1000")] {
        let names = (0..earlier).map(|number| format!("s{number}")).chain(["web".to_owned()]);
        let mut fixture = Fixture::new(names.map(|name| service(&name, json!({}))));
        assert!(fixture.requested().is_empty());
        assert!(fixture.controller.poll_events().last().unwrap().message.contains(cause));
    }
}

#[test]
fn the_ports_stay_requested_on_a_node_that_has_no_executor() {
    let mut fixture = Fixture::new([service("web", json!({}))]);
    let idle = json!({"x.io/rack": "a", "node.kubernetes.io/exclude-from-external-load-balancers": "mesolet-idle"});
    fixture.controller.handle_node_event(fixture.now);
    let nodes = [ServingNode { is_ready: false, ..node(1, idle, false) }];
    fixture.controller.handle_timeout(fixture.now + Duration::from_secs(1), &mut fixture.core, nodes.into_iter());
    assert_eq!(fixture.requested(), ["n1"]);
}
