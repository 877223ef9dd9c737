//! Pods that name their node, and host ports that the node finds taken.

use mesolet_contract::{StatusSummary, StatusUpdate};
use mesolet_placement::Node;
use mesolet_pod::admission::CRITICAL_PRIORITY;

use super::*;

fn cpu(amount: &str) -> Value {
    json!({"containers": [{"name": "c", "resources": {"requests": {"cpu": amount}}}]})
}

fn on_port(port: u16) -> Value {
    json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": port}]}]})
}

fn with(mut spec: Value, field: &str, value: Value) -> Value {
    spec[field] = value;
    spec
}

impl Fixture {
    /// The agents have Nodes, and ports for their kubelets.
    fn with_nodes() -> Self {
        let mut fixture = Self::new();
        fixture.core.use_api_server(Some(10250));
        fixture.core.request_agent_list(fixture.now);
        fixture.wait(2);
        ["a", "b"].into_iter().for_each(|name| fixture.set_node(name, json!({})));
        fixture
    }

    fn set_node(&mut self, name: &str, spec: Value) {
        let status = json!({"allocatable": {"cpu": "2", "pods": "9", "example.com/dongle": "1"}});
        let node = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec, "status": status})).unwrap();
        self.core.set_node_object(self.now, &name.into(), &Node::from_api(&node).into());
        self.step();
    }

    fn add_on_a(&mut self, name: &str, metadata: Value, spec: Value) {
        let pod = bundle(name, name, metadata, with(spec, "nodeName", json!("a")));
        self.core.upsert_from_api(self.now, pod, Some("a".into()));
        self.step();
    }

    fn run_on_a(&mut self, name: &str, spec: Value) {
        self.add_on_a(name, json!({}), spec);
        self.offer(&[("a", 2.1)]);
        self.status(name, TaskState::TaskRunning, Source::Executor);
    }

    fn has_launched(&self, name: &str) -> bool {
        self.launched.iter().any(|task| task.name == format!("{name}.default"))
    }

    fn rejections(&self) -> Vec<String> {
        let rejections = self.notices.iter().filter_map(|notice| match notice {
            Notice::Rejected(uid, rejection) => Some(format!("{uid} {}", rejection.reason)),
            _ => None,
        });
        rejections.collect()
    }
}

#[test]
fn a_pod_that_its_kubelet_would_reject_is_rejected_and_never_launched() {
    let dongles = json!({"containers": [{"name": "c", "resources": {"requests": {"example.com/dongle": "2"}}}]});
    for (spec, reason) in [
        (cpu("2001m"), "OutOfcpu"),
        (dongles, "OutOfexample.com/dongle"),
        (on_port(80), "NodePorts"),
        (on_port(5051), "NodePorts"),
        (with(cpu("1"), "nodeSelector", json!({"disk": "ssd"})), "NodeAffinity"),
        (with(cpu("1"), "os", json!({"name": "windows"})), "PodOSNotSupported"),
    ] {
        let mut fixture = Fixture::with_nodes();
        fixture.run_on_a("first", on_port(80));
        fixture.add_on_a("p", json!({}), spec);
        fixture.offer(&[("a", 2.1)]);
        fixture.wait(1);
        assert_eq!((fixture.rejections(), fixture.has_launched("p")), (vec![format!("p {reason}")], false));
    }
}

#[test]
fn a_pod_that_lacks_only_an_offer_waits_until_its_node_gets_a_no_execute_taint() {
    let mut fixture = Fixture::with_nodes();
    fixture.add_on_a("p", json!({}), cpu("2"));
    fixture.offer(&[("a", 0.5)]);
    fixture.set_node("a", json!({"unschedulable": true, "taints": [{"key": "k", "effect": "NoSchedule"}]}));
    fixture.wait(60);
    assert_eq!(fixture.rejections(), [""; 0]);
    fixture.set_node("a", json!({"taints": [{"key": "k", "effect": "NoExecute"}]}));
    fixture.wait(1);
    assert_eq!(fixture.rejections(), ["p TaintToleration"]);
}

#[test]
fn a_pod_is_not_rejected_for_a_node_that_was_only_out_of_date() {
    let mut fixture = Fixture::with_nodes();
    fixture.set_node("a", json!({"taints": [{"key": "k", "effect": "NoExecute"}]}));
    fixture.add_on_a("p", json!({}), cpu("1"));
    fixture.set_node("a", json!({}));
    fixture.wait(1);
    fixture.offer(&[("a", 2.1)]);
    assert_eq!((fixture.rejections().len(), fixture.has_launched("p")), (0, true));
}

#[test]
fn of_two_waiting_pods_that_do_not_fit_together_the_later_is_rejected() {
    let mut fixture = Fixture::with_nodes();
    ["early", "late"].into_iter().for_each(|name| fixture.add_on_a(name, json!({}), cpu("1500m")));
    fixture.offer(&[("a", 2.1)]);
    fixture.wait(1);
    assert_eq!((fixture.rejections(), fixture.has_launched("early")), (vec!["late OutOfcpu".to_owned()], true));
}

#[test]
fn a_pod_waits_for_the_port_of_one_that_is_being_deleted() {
    let mut fixture = Fixture::with_nodes();
    fixture.run_on_a("old", on_port(80));
    fixture.add_on_a("old", json!({"deletionTimestamp": "2026-01-02T03:04:05Z"}), on_port(80));
    fixture.add_on_a("new", json!({}), on_port(80));
    fixture.offer(&[("a", 1.0)]);
    fixture.wait(30);
    assert_eq!((fixture.rejections().len(), fixture.has_launched("new")), (0, false));
    fixture.status("old", TaskState::TaskKilled, Source::Executor);
    fixture.offer(&[("a", 1.0)]);
    assert!(fixture.has_launched("new"));
}

#[test]
fn a_critical_pod_preempts_once_and_gets_the_room() {
    let mut fixture = Fixture::with_nodes();
    fixture.run_on_a("low", cpu("2"));
    fixture.add_on_a("urgent", json!({}), with(cpu("1"), "priority", json!(CRITICAL_PRIORITY - 1)));
    fixture.add_on_a("critical", json!({}), with(cpu("1"), "priority", json!(CRITICAL_PRIORITY)));
    fixture.wait(20);
    let preempted = fixture.notices.iter().filter_map(|notice| match notice {
        Notice::PreemptedForCritical { victim, by } => Some([victim.as_str(), by.as_str()]),
        _ => None,
    });
    assert_eq!(Vec::from_iter(preempted), [["low", "critical"]]);
    assert_eq!((fixture.rejections(), fixture.victims()), (vec!["urgent OutOfcpu".to_owned()], vec![]));
    fixture.status("low", TaskState::TaskFailed, Source::Executor);
    fixture.offer(&[("a", 2.0)]);
    assert!(fixture.has_launched("critical"));
}

#[test]
fn a_pod_preempts_for_an_extended_resource_of_the_node() {
    let mut fixture = Fixture::with_nodes();
    let dongle = json!({"containers": [{"name": "c", "resources": {"requests": {"example.com/dongle": "1"}}}]});
    for (name, agent, priority) in [("mid", "a", 5), ("low", "b", 1), ("top", "a", 9)] {
        let pod = bundle(name, name, json!({}), with(dongle.clone(), "priority", json!(priority)));
        fixture.core.upsert_from_api(fixture.now, pod, None);
        fixture.offer(&[(agent, 2.1)]);
    }
    fixture.wait(10);
    assert_eq!((fixture.victims(), fixture.has_launched("top")), (vec!["low"], false));
}

#[test]
fn a_port_that_a_node_has_found_taken_is_tried_there_again_only_after_a_while() {
    let mut fixture = Fixture::with_nodes();
    fixture.run_on_a("first", on_port(80));
    let message = "host port 80/tcp is taken by another program on this machine";
    let summary = Some(StatusSummary { reason: Some("NodePorts".to_owned()), ..StatusSummary::default() });
    let failed = StatusUpdate { summary, ..StatusUpdate::new(TaskState::TaskFailed, message) };
    fixture.handle_event(events::update(failed.to_status(fixture.launched.last().unwrap().task_id.clone())));
    for (name, port) in [("same", 80), ("other", 81)] {
        fixture.core.upsert_from_api(fixture.now, bundle(name, name, json!({}), on_port(port)), None);
    }
    fixture.offer(&[("a", 2.0)]);
    assert_eq!(["same", "other"].map(|name| fixture.has_launched(name)), [false, true]);
    fixture.wait(3);
    assert!(fixture.reason("same").contains("a program on the host was listening"), "{}", fixture.reason("same"));
    fixture.wait(8);
    fixture.offer(&[("a", 1.0)]);
    assert!(fixture.has_launched("same"));
}

#[test]
fn a_resize_that_the_kubelet_has_not_granted_takes_no_room() {
    let mut fixture = Fixture::with_nodes();
    fixture.run_on_a("resized", cpu("1"));
    let container = json!({"name": "c", "resources": {}, "allocatedResources": {"cpu": "1"}});
    let status =
        json!({"conditions": [{"type": "PodResizePending", "status": "True"}], "containerStatuses": [container]});
    let mut pod =
        serde_json::from_value(json!({"spec": with(cpu("900"), "nodeName", json!("a")), "status": status})).unwrap();
    crate::resize::use_allocated_requests(&mut pod);
    let resized = PodBundle::new(PodUid::new("resized").unwrap(), pod, ReferencedObjects::default());
    fixture.core.upsert_from_api(fixture.now, resized, Some("a".into()));
    fixture.add_on_a("fits", json!({}), cpu("1"));
    fixture.add_on_a("large", json!({}), cpu("1001m"));
    fixture.wait(1);
    assert_eq!(fixture.rejections(), ["large OutOfcpu"]);
}

#[test]
fn an_extra_task_takes_over_a_shared_port_when_the_task_that_held_it_ends() {
    let mut fixture = Fixture::with_nodes();
    let total_resources = resources("cpus:2.1;mem:1000;ports:[31000-31001]").to_vec();
    let agent_info = AgentInfo { id: Some("a".into()), hostname: "a".to_owned(), ..<_>::default() };
    let agent = get_agents::Agent { agent_info, total_resources, ..<_>::default() };
    let offer_ports = |fixture: &mut Fixture, ports: &str| {
        let mut offer = fixture.offer_of("a", 1.0);
        offer.resources.extend(resources(ports).to_vec());
        fixture.handle_event(events::offers(vec![offer]));
        Resources::from(fixture.launched.last().unwrap().resources.clone()).ranges("ports").to_string()
    };
    let mut udp = on_port(31000);
    udp["containers"][0]["ports"][0]["protocol"] = json!("UDP");
    fixture.core.update_agent(fixture.now, &agent);
    fixture.add_on_a("tcp", json!({}), on_port(31000));
    assert_eq!(offer_ports(&mut fixture, "ports:[31000-31001]"), "31000-31000");
    fixture.add_on_a("udp", json!({}), udp);
    assert_eq!(offer_ports(&mut fixture, "ports:[31001-31001]"), "");
    fixture.status("udp", TaskState::TaskRunning, Source::Executor);

    fixture.core.update_agent(fixture.now, &agent);
    fixture.status("tcp", TaskState::TaskFinished, Source::Executor);
    assert_eq!(offer_ports(&mut fixture, "ports:[31000-31001]"), "31000-31000");
    let [_, udp, extra] = &fixture.launched[..] else { panic!("{:?}", fixture.launched) };
    assert_eq!(mesolet_contract::extra::parent_of(extra).as_ref(), Some(&udp.task_id));

    // The extra task is lost, so the port is offered again. A second one is launched, but not at once.
    offer_ports(&mut fixture, "ports:[31000-31001]");
    assert_eq!(fixture.launched.len(), 3);
    fixture.wait(16);
    offer_ports(&mut fixture, "ports:[31000-31001]");
    assert_eq!(fixture.launched.len(), 4);
    fixture.wait(60);
    assert_eq!(fixture.take_calls().last().unwrap(), "SUPPRESS");

    // The search is repeated after a break in the subscription, in which a task may have ended.
    fixture.core.handle_disconnect();
    fixture.handle_event(events::subscribed("f"));
    offer_ports(&mut fixture, "ports:[31000-31001]");
    assert_eq!(fixture.launched.len(), 5);
}
