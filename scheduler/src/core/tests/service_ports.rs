use mesolet_contract::service::{self, ServicePorts};
use mesolet_contract::{ExecutorResponse, UpgradeState, UpgradeStatus};

use super::*;
use crate::core::{PortRequest, PortState};

const TOTAL: &str = "cpus:2;mem:400;ports:[31000-31009]";

fn request(name: &str, ports: &[(u16, &str)]) -> PortRequest {
    let ports =
        Value::from_iter(ports.iter().map(|(number, protocol)| json!({"number": number, "protocol": protocol})));
    let ports =
        json!({"service": {"namespace": "n", "name": name}, "uid": name, "address": "10.0.0.1", "ports": ports});
    PortRequest { ports: serde_json::from_value(ports).unwrap(), published: Vec::new() }
}

impl Fixture {
    /// A new scheduler, whose agent `a` has an executor and declares some ports.
    fn for_services(requests: &[PortRequest]) -> Self {
        let mut fixture = Self::taking_over(&["a"], 0);
        let agent_info = AgentInfo { id: Some("a".into()), hostname: "a".to_owned(), ..<_>::default() };
        let total_resources = resources(TOTAL).to_vec();
        let agent = get_agents::Agent { agent_info, total_resources, active: true, ..<_>::default() };
        fixture.core.update_agent(fixture.now, &agent);
        fixture.report_program(UpgradeState::Current, true);
        fixture.request(requests);
        fixture
    }

    fn report_program(&mut self, state: UpgradeState, serves_load_balancers: bool) {
        let (version, sha256, detail) = Default::default();
        let status = UpgradeStatus { generation: 2, version, sha256, state, detail, serves_load_balancers };
        let (executor_id, data) =
            (self.executors[0].executor_info.executor_id.clone(), ExecutorResponse::UpgradeStatus(status).encode());
        let message = Some(event::Message { agent_id: "a".into(), executor_id, data });
        self.handle_event(Event { message, ..events::of(event::Type::Message) });
    }

    fn request(&mut self, requests: &[PortRequest]) {
        self.core.request_service_ports([("a".into(), requests.to_vec())].into());
        self.step();
    }

    fn report_task(&mut self, id: &str, state: TaskState, message: &str) {
        self.report_from(Source::Executor, id, state, message);
    }

    fn report_from(&mut self, source: Source, id: &str, state: TaskState, message: &str) {
        let (agent_id, message) = (Some("a".into()), Some(message.to_owned()));
        let status = TaskStatus { task_id: id.into(), agent_id, state: state.into(), message, ..<_>::default() };
        self.handle_event(events::update(TaskStatus { source: Some(source.into()), ..status }));
    }

    fn end_task_list(&mut self) {
        self.report_task(crate::core::service_ports::PROBE_TASK, TaskState::TaskUnknown, "");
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
        self.report_task(task.task_id.as_str(), TaskState::TaskRunning, "");
        task.task_id.to_string()
    }

    fn port_state(&self, uid: &str) -> String {
        match &self.core.service_port_status(&"a".into(), uid).unwrap().state {
            PortState::Refused(cause) => cause.to_string(),
            other => format!("{other:?}"),
        }
    }

    fn forwarded(&self, uid: &str) -> Vec<u16> {
        self.core.service_port_status(&"a".into(), uid).unwrap().forwarded.iter().map(|port| port.number).collect()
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
    fixture.report_task(task.task_id.as_str(), TaskState::TaskRunning, "");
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
    fixture.report_task(&task, TaskState::TaskRunning, "");
    fixture.end_task_list();
    assert!(fixture.offer_ports(TOTAL).is_empty() && fixture.take_kills().is_empty());
    assert_eq!(fixture.port_state("newer"), "Served");
    assert_eq!(fixture.port_state("older"), "port 80/TCP is held by the Service n/newer");
    fixture.request(&[older]);
    assert!(fixture.offer_ports(TOTAL).is_empty(), "the killed task still forwards the port");
    fixture.report_task(&task, TaskState::TaskKilled, "");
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
    fixture.report_task(&task, TaskState::TaskFailed, "a program listens");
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

#[test]
fn a_service_keeps_its_port_from_pods_and_services_while_its_executor_is_replaced() {
    for (source, state) in [(Source::Executor, TaskState::TaskKilled), (Source::Agent, TaskState::TaskFailed)] {
        let web = request("web", &[(80, "TCP")]);
        let mut fixture = Fixture::for_services(std::slice::from_ref(&web));
        let task = fixture.serve();
        fixture.request(&[request("older", &[(80, "TCP")]), web]);
        let spec = json!({"containers": [{"name": "c", "ports": [{"containerPort": 1, "hostPort": 80}]}]});
        fixture.core.upsert_from_api(fixture.now, bundle("pod", "pod", json!({}), spec), None);
        fixture.report_from(source, &task, state, "gone");
        assert!(fixture.offer_ports(TOTAL).is_empty());
        assert_eq!(fixture.port_state("web"), "Interrupted");
        fixture.wait(3);
        fixture.serve();
        assert_eq!(fixture.port_state("web"), "Served");
    }
}

#[test]
fn only_an_executor_that_can_serve_a_service_has_its_task() {
    let mut fixture = Fixture::for_services(&[request("web", &[(80, "TCP")])]);
    for (state, serves) in [(UpgradeState::Outdated, false), (UpgradeState::Upgrading, true)] {
        fixture.report_program(state, serves);
        fixture.end_task_list();
        assert!(fixture.offer_ports(TOTAL).is_empty() && fixture.port_state("web").ends_with("waits for its upgrade"));
    }
    fixture.report_program(UpgradeState::Current, true);
    let task = fixture.serve();
    fixture.report_program(UpgradeState::Upgrading, true);
    assert_eq!(fixture.port_state("web"), "Served");
    fixture.report_program(UpgradeState::RolledBack, false);
    assert!(fixture.port_state("web").ends_with("waits for its upgrade") && fixture.forwarded("web").is_empty());
    assert_eq!(fixture.take_kills(), [task]);
}

#[test]
fn a_task_that_waits_for_its_port_is_replaced_only_by_a_new_scheduler() {
    let requests = [request("ssh", &[(22, "TCP")])];
    let mut fixture = Fixture::for_services(&requests);
    fixture.end_task_list();
    let task = fixture.offer_ports(TOTAL).remove(0).task_id.to_string();
    fixture.report_task(&task, TaskState::TaskStarting, "a program listens");
    fixture.wait(600);
    fixture.report_from(Source::Master, &task, TaskState::TaskStarting, "Reconciliation");
    assert!(fixture.offer_ports(TOTAL).is_empty() && fixture.take_kills().is_empty());
    assert_eq!(fixture.port_state("ssh"), "a program listens");
    let mut next = Fixture::for_services(&requests);
    next.report_from(Source::Master, &task, TaskState::TaskStarting, "Reconciliation");
    assert_eq!(next.take_kills(), [task]);
}

#[test]
fn a_refused_port_that_is_added_leaves_the_earlier_task_running() {
    let first = request("web", &[(31001, "TCP")]);
    for added in [5051, 31002] {
        let mut fixture = Fixture::for_services(std::slice::from_ref(&first));
        let task = fixture.serve();
        let wider = request("web", &[(added.min(31001), "TCP"), (added.max(31001), "TCP")]);
        let wider = [PortRequest { published: first.ports.ports.clone(), ..wider }];
        let mut next = Fixture::for_services(&wider);
        next.report_task(&task, TaskState::TaskRunning, "");
        next.end_task_list();
        fixture.request(&wider);
        for mut fixture in [fixture, next] {
            fixture.wait(4);
            assert!(fixture.offer_ports("mem:400").is_empty() && fixture.take_kills().is_empty());
            assert!(
                fixture.port_state("web").contains(&format!("port {added}")) && fixture.forwarded("web") == [31001]
            );
        }
    }
}

#[test]
fn an_earlier_task_gives_up_a_declared_port_once_the_added_ones_are_offered() {
    let mut fixture = Fixture::for_services(&[request("web", &[(31001, "TCP")])]);
    let task = fixture.serve();
    fixture.request(&[request("web", &[(31001, "TCP"), (31002, "TCP")])]);
    assert!(fixture.offer_ports("mem:400;ports:[31002-31002]").is_empty());
    assert_eq!(fixture.take_kills(), [task.as_str()]);
    fixture.report_task(&task, TaskState::TaskKilled, "");
    fixture.serve();
    assert_eq!(fixture.forwarded("web"), [31001, 31002]);
}

#[test]
fn agents_that_got_their_requests_at_different_times_are_probed_together() {
    let mut fixture = Fixture::taking_over(&["a", "b", "c"], 0);
    fixture.wait(60);
    let mut requests = std::collections::BTreeMap::new();
    for agent in ["a", "b", "c"] {
        requests.insert(agent.into(), vec![request("web", &[(80, "TCP")])]);
        fixture.core.request_service_ports(requests.clone());
        fixture.step();
        fixture.now += Duration::from_millis(300);
    }
    fixture.wait(5);
    assert_eq!(fixture.calls.iter().rev().find_map(|call| call.reconcile.as_ref()).unwrap().tasks.len(), 3);
}
