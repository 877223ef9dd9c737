use mesolet_contract::service::{self, ServicePorts};

use super::*;
use crate::core::{PortRequest, PortState};

const TOTAL: &str = "cpus:2;mem:400;ports:[31000-31009]";

fn request(name: &str, ports: &[(u16, &str)]) -> PortRequest {
    let ports =
        Value::from_iter(ports.iter().map(|(number, protocol)| json!({"number": number, "protocol": protocol})));
    let ports =
        json!({"service": {"namespace": "n", "name": name}, "uid": name, "address": "10.0.0.1", "ports": ports});
    PortRequest { ports: serde_json::from_value(ports).unwrap(), is_listed: false }
}

impl Fixture {
    /// A new scheduler, whose agent `a` has an executor and declares some ports.
    fn for_services(requests: &[PortRequest]) -> Self {
        let mut fixture = Self::taking_over(&["a"], 0);
        let agent_info = AgentInfo { id: Some("a".into()), hostname: "a".to_owned(), ..<_>::default() };
        let total_resources = resources(TOTAL).to_vec();
        let agent = get_agents::Agent { agent_info, total_resources, active: true, ..<_>::default() };
        fixture.core.update_agent(fixture.now, &agent);
        fixture.request(requests);
        fixture
    }

    fn request(&mut self, requests: &[PortRequest]) {
        self.core.request_service_ports([("a".into(), requests.to_vec())].into());
        self.step();
    }

    fn report(&mut self, id: &str, state: TaskState, message: &str) {
        let (agent_id, message) = (Some("a".into()), Some(message.to_owned()));
        let status = TaskStatus { task_id: id.into(), agent_id, state: state.into(), message, ..<_>::default() };
        self.handle_event(events::update(status));
    }

    fn end_task_list(&mut self) {
        self.report(crate::core::service_ports::PROBE_TASK, TaskState::TaskUnknown, "");
    }

    /// Returns the tasks that are launched.
    fn offer_ports(&mut self, free: &str) -> Vec<TaskInfo> {
        let executor_ids = vec![self.executors[0].executor_info.executor_id.clone()];
        let offer = Offer { resources: resources(free).to_vec(), executor_ids, ..self.offer_of("a", 0.0) };
        self.handle_event(events::offers(vec![offer]));
        std::mem::take(&mut self.launched)
    }

    /// Returns the ID of the one task that is launched, once it runs.
    fn serve(&mut self) -> String {
        self.end_task_list();
        let [task] = &self.offer_ports(TOTAL)[..] else { panic!("not one launch") };
        self.report(task.task_id.as_str(), TaskState::TaskRunning, "");
        task.task_id.to_string()
    }

    fn port_state(&self, uid: &str) -> String {
        match self.core.service_port_state(&"a".into(), uid).unwrap() {
            PortState::Refused(cause) => cause.to_string(),
            other => format!("{other:?}"),
        }
    }

    fn take_kills(&mut self) -> Vec<String> {
        self.calls.drain(..).filter_map(|call| Some(call.kill?.task_id.to_string())).collect()
    }
}

#[test]
fn a_service_is_served_once_its_task_holds_the_declared_ports_and_runs() {
    let wanted = request("web", &[(80, "TCP"), (31001, "TCP"), (31001, "UDP")]);
    let mut fixture = Fixture::for_services(std::slice::from_ref(&wanted));
    assert!(fixture.offer_ports(TOTAL).is_empty(), "an earlier scheduler's task may hold them");
    fixture.end_task_list();
    let task = fixture.offer_ports(TOTAL).remove(0);
    assert_eq!(Resources::from(task.resources.clone()), resources("mem:1;ports:[31001-31001]"));
    assert_eq!(ServicePorts::decode(task.data()).unwrap(), wanted.ports);
    assert_eq!(fixture.port_state("web"), "Undecided");
    fixture.report(task.task_id.as_str(), TaskState::TaskRunning, "");
    assert_eq!(fixture.port_state("web"), "Served");
    fixture.request(&[]);
    fixture.wait(4);
    assert_eq!(fixture.take_kills(), [task.task_id.as_str(); 2], "a kill may be lost");
}

#[test]
fn an_earlier_schedulers_task_keeps_its_port_against_an_older_service() {
    let (older, newer) = (request("older", &[(80, "TCP")]), request("newer", &[(80, "TCP")]));
    let task = Fixture::for_services(std::slice::from_ref(&newer)).serve();
    let mut fixture = Fixture::for_services(&[older.clone(), newer]);
    fixture.report(&task, TaskState::TaskRunning, "");
    fixture.end_task_list();
    assert!(fixture.offer_ports(TOTAL).is_empty() && fixture.take_kills().is_empty());
    assert_eq!(fixture.port_state("newer"), "Served");
    assert_eq!(fixture.port_state("older"), "port 80/TCP is held by the Service n/newer");
    fixture.request(&[older]);
    assert!(fixture.offer_ports(TOTAL).is_empty(), "the killed task still forwards the port");
    fixture.report(&task, TaskState::TaskKilled, "");
    fixture.serve();
    assert_eq!(fixture.port_state("older"), "Served");
}

#[test]
fn only_an_undeclared_port_is_shared_between_protocols() {
    for (port, launches) in [(53, 2), (31001, 1)] {
        let mut fixture = Fixture::for_services(&[request("t", &[(port, "TCP")]), request("u", &[(port, "UDP")])]);
        fixture.end_task_list();
        assert_eq!(fixture.offer_ports(TOTAL).len(), launches);
    }
}

#[test]
fn a_port_that_is_not_offered_is_refused_until_it_is() {
    let mut fixture = Fixture::for_services(&[request("web", &[(31001, "TCP")])]);
    fixture.end_task_list();
    for expected in ["Undecided", "Mesos does not offer port 31001"] {
        assert!(fixture.offer_ports("mem:400;ports:[31002-31009]").is_empty());
        assert!(fixture.port_state("web").starts_with(expected), "{}", fixture.port_state("web"));
        fixture.wait(3);
    }
    fixture.serve();
    assert_eq!(fixture.port_state("web"), "Served");
}

#[test]
fn an_agent_that_is_never_offered_is_named_as_full() {
    let mut fixture = Fixture::for_services(&[request("web", &[(80, "TCP")])]);
    fixture.end_task_list();
    fixture.wait(16);
    assert!(fixture.port_state("web").starts_with("Mesos offers none of the agent's memory"));
}

#[test]
fn a_nodes_refusal_is_kept_while_the_port_is_tried_again() {
    let mut fixture = Fixture::for_services(&[request("ssh", &[(22, "TCP")])]);
    let task = fixture.serve();
    fixture.report(&task, TaskState::TaskFailed, "a program listens");
    assert!(fixture.offer_ports(TOTAL).is_empty());
    fixture.wait(3);
    assert_eq!((fixture.offer_ports(TOTAL).len(), fixture.port_state("ssh").as_str()), (1, "a program listens"));
}

#[test]
fn a_new_port_is_served_before_the_services_old_task_is_killed() {
    let mut fixture = Fixture::for_services(&[request("web", &[(80, "TCP")])]);
    let old = fixture.serve();
    fixture.request(&[request("web", &[(80, "TCP"), (443, "TCP")])]);
    assert!(fixture.take_kills().is_empty());
    fixture.serve();
    assert_eq!(fixture.take_kills(), [old]);
}

#[test]
fn a_pod_and_a_service_never_share_a_port() {
    let mut fixture = Fixture::for_services(&[request("web", &[(80, "TCP")])]);
    fixture.serve();
    for (name, port) in [("blocked", 80), ("holder", 81)] {
        let spec = json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": port}]}]});
        fixture.core.upsert_from_api(fixture.now, bundle(name, name, json!({}), spec), None);
    }
    let [pod] = &fixture.offer_ports(TOTAL)[..] else { panic!("not one launch") };
    assert!(!service::is_task(&pod.task_id));
    fixture.request(&[
        request("web", &[(80, "TCP")]),
        request("late", &[(81, "TCP")]),
        request("bad", &[(5051, "UDP")]),
    ]);
    fixture.wait(5);
    assert_eq!(fixture.reason("blocked"), "needs host port 80, which the Service n/web holds");
    assert_eq!(fixture.port_state("late"), "port 81/TCP is a host port of the pod default/holder");
    assert_eq!(fixture.port_state("bad"), "port 5051 is reserved for the Mesos agent");
}
