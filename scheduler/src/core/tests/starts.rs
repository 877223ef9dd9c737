//! An executor on every Node.

use mesolet_contract::{Request, start, sweep};

use super::*;
use crate::core::NotReadyReason::{self, ExecutorFailed, ExecutorStarting, NoCertificate, NoRoomForExecutor};

impl Fixture {
    /// One agent, `a`, which has a Node. With `has_executor`, an earlier scheduler has started one there.
    fn keeping_executors(has_executor: bool) -> Self {
        let mut fixture = Self::taking_over(if has_executor { &["a"] } else { &[] }, 1);
        fixture.core.use_api_server(Some(10250));
        fixture.core.keep_executors();
        fixture.agents = vec![("a", "a")];
        fixture.core.request_agent_list(fixture.now);
        fixture.wait(5);
        let node = serde_json::from_value(json!({"metadata": {"name": "a"}})).unwrap();
        fixture.core.set_node_object(fixture.now, &"a".into(), &mesolet_placement::Node::from_api(&node).into());
        fixture.take_calls();
        fixture
    }

    /// As the Node controller does while the Node has no ready kubelet.
    fn request_kubelet_and_wait(&mut self, seconds: u64) {
        self.core.request_kubelet(self.now, &"a".into());
        self.wait(seconds);
    }

    fn end_task(&mut self, task: &TaskInfo, state: TaskState) {
        let (task_id, agent_id, message) = (task.task_id.clone(), Some("a".into()), Some("no runtime".to_owned()));
        self.handle_event(events::update(TaskStatus {
            task_id,
            agent_id,
            message,
            state: state.into(),
            ..<_>::default()
        }));
    }

    fn exit_of(&mut self, task: &TaskInfo) {
        self.handle_event(events::failure(&"a".into(), task.executor.clone().map(|it| it.executor_id)));
    }

    fn why_no_kubelet(&self) -> (NotReadyReason, String) {
        let not_ready = self.core.agent_description(&"a".into()).unwrap().not_ready.unwrap();
        (not_ready.reason, not_ready.message)
    }

    fn has_sent(&mut self, kind: &str) -> bool {
        self.take_calls().iter().any(|call| call == kind)
    }
}

#[test]
fn a_node_with_no_pod_gets_an_executor_with_the_settings_and_pods_join_it() {
    let mut fixture = Fixture::keeping_executors(false);
    fixture.request_kubelet_and_wait(1);
    let task = fixture.offer_vacant("a").unwrap();
    assert_eq!(fixture.take_calls(), ["REVIVE", "ACCEPT a mesolet-start", "SUPPRESS"]);
    assert_eq!(start::Data::decode(task.data()).unwrap().settings.generation, 2);
    fixture.add("web", "1");
    fixture.offer(&[("a", 1.9)]);
    assert_eq!(fixture.launched[1].executor, task.executor);
}

#[test]
fn executors_that_fail_are_retried_at_growing_intervals_and_the_node_says_why() {
    let mut fixture = Fixture::keeping_executors(false);
    let mut waits = Vec::new();
    for _ in 0..6 {
        let began = fixture.now;
        let task = loop {
            fixture.request_kubelet_and_wait(1);
            if let Some(task) = fixture.offer_vacant("a") {
                break task;
            }
        };
        waits.push((fixture.now - began).as_secs());
        assert!(start::is_task(&task.task_id));
        fixture.end_task(&task, TaskState::TaskFailed);
        fixture.exit_of(&task);
        let (reason, message) = fixture.why_no_kubelet();
        assert!(
            reason == if waits.len() < 3 { ExecutorStarting } else { ExecutorFailed } && message.contains("no runtime")
        );
    }
    assert_eq!(waits, [1, 1, 1, 2, 4, 8]);
}

#[test]
fn a_full_agent_says_so_and_gets_its_executor_once_there_is_room() {
    let mut fixture = Fixture::keeping_executors(false);
    fixture.request_kubelet_and_wait(11);
    let (reason, message) = fixture.why_no_kubelet();
    assert!(reason == NoRoomForExecutor && message.contains("offers none"), "{message}");
    fixture.offer(&[("a", 0.05)]);
    assert!(fixture.why_no_kubelet().1.ends_with("Mesos offers only 0.05 cpus, 400 MiB"));
    fixture.add("web", "1");
    fixture.wait(5);
    assert!(fixture.reason("web").contains("no room for the executor"), "{}", fixture.reason("web"));
    fixture.core.remove_pod(fixture.now, &PodUid::new("web").unwrap(), None);
    fixture.offer_vacant("a").unwrap();
    assert_eq!(fixture.why_no_kubelet().0, ExecutorStarting);
}

#[test]
fn a_lost_launch_is_found_out_and_repeated() {
    let mut fixture = Fixture::keeping_executors(false);
    fixture.request_kubelet_and_wait(1);
    let task = fixture.offer_vacant("a").unwrap();
    fixture.take_calls();
    fixture.wait(10);
    assert_eq!(fixture.take_calls(), ["DECLINE 0", "RECONCILE"]);
    fixture.end_task(&task, TaskState::TaskGone);
    fixture.wait(1);
    fixture.request_kubelet_and_wait(1);
    assert_ne!(fixture.offer_vacant("a").unwrap().executor, task.executor);
}

#[test]
fn a_start_task_that_never_ends_is_killed_and_counts_as_a_failure() {
    let mut fixture = Fixture::keeping_executors(false);
    fixture.request_kubelet_and_wait(1);
    fixture.offer_vacant("a").unwrap();
    fixture.wait(290);
    assert!(!fixture.has_sent("KILL"));
    fixture.wait(20);
    assert!(fixture.has_sent("KILL") && fixture.why_no_kubelet().1.contains("did not start in time"));
    fixture.request_kubelet_and_wait(1);
    fixture.offer_vacant("a").unwrap();
}

#[test]
fn a_list_from_before_the_launch_does_not_hide_the_executor() {
    let mut fixture = Fixture::keeping_executors(false);
    fixture.request_kubelet_and_wait(5);
    fixture.core.request_agent_list(fixture.now);
    fixture.core.advance(fixture.now);
    assert!(matches!(fixture.core.poll_actions()[..], [Action::ListAgents]));
    let task = fixture.offer_vacant("a").unwrap();
    fixture.end_task(&task, TaskState::TaskFinished);
    let agent_info = AgentInfo { id: Some("a".into()), hostname: "a".into(), ..<_>::default() };
    let agents = vec![get_agents::Agent { agent_info, active: true, ..<_>::default() }];
    fixture.core.handle_agent_list(fixture.now, Some(AgentList { agents, ..<_>::default() }));
    assert!(fixture.core.has_executor_on(&"a".into()));
}

#[test]
fn the_next_kubelet_makes_a_sweep_needless_and_confirms_one_that_a_late_status_asks_for() {
    let mut fixture = Fixture::keeping_executors(true);
    fixture.exit("a", 9);
    fixture.request_kubelet_and_wait(1);
    let start = fixture.offer_vacant("a").unwrap();
    assert!(fixture.core.needs_sweep(&"a".into(), "a"));
    fixture.end_task(&start, TaskState::TaskFinished);
    assert!(!fixture.core.needs_sweep(&"a".into(), "a"));

    let (task_id, agent_id) = ("default.db.u.00000001.v1".into(), Some("a".into()));
    let (state, source) = (TaskState::TaskFailed.into(), Some(Source::Agent.into()));
    fixture.handle_event(events::update(TaskStatus { task_id, agent_id, state, source, ..<_>::default() }));
    fixture.wait(3);
    fixture.offer(&[("a", 2.0)]);
    let task = fixture.launched[1].clone();
    assert!(sweep::is_task(&task.task_id) && task.executor == start.executor);
    fixture.end_task(&task, TaskState::TaskFinished);
    assert!(!fixture.core.needs_sweep(&"a".into(), "a"));
}

#[test]
fn an_executor_whose_kubelet_has_not_reported_is_sent_its_settings_and_a_refusal_is_shown() {
    let mut fixture = Fixture::keeping_executors(true);
    fixture.core.request_kubelet(fixture.now, &"a".into());
    fixture.step();
    let sent = fixture.calls.iter().flat_map(|call| &call.message).map(|it| Request::decode(&it.data).unwrap());
    assert_eq!(sent.filter(|request| matches!(request, Request::Configure(_))).count(), 1);
    let executor = fixture.executors[0].executor_info.executor_id.clone();
    fixture.core.handle_certificate_reply(&"a".into(), &executor, Some("open that port"));
    assert_eq!(fixture.why_no_kubelet(), (NoCertificate, "the kubelet gets no certificate: open that port".into()));
}

#[test]
fn only_an_executor_whose_agent_is_no_node_is_shut_down_for_being_idle() {
    for is_node in [true, false] {
        let mut fixture = Fixture::keeping_executors(true);
        if !is_node {
            fixture.core.remove_node_object(&"a".into(), "a");
        }
        fixture.core.request_agent_list(fixture.now);
        fixture.wait(20);
        assert!(!fixture.has_sent("SHUTDOWN"));
        fixture.wait(60);
        assert_eq!(fixture.has_sent("SHUTDOWN"), !is_node);
    }
}

#[test]
fn only_the_named_executor_is_shut_down_and_no_pod_joins_it() {
    let mut fixture = Fixture::keeping_executors(true);
    let executor = fixture.executors[0].executor_info.executor_id.clone();
    for (named, is_shut_down) in [("earlier".into(), false), (executor.clone(), true)] {
        fixture.core.shut_down_executor(&"a".into(), &named);
        fixture.step();
        assert_eq!(fixture.has_sent("SHUTDOWN"), is_shut_down);
    }
    fixture.add("web", "1");
    let offer = Offer { executor_ids: vec![executor], ..fixture.offer_of("a", 2.0) };
    fixture.handle_event(events::offers(vec![offer]));
    assert_eq!(fixture.launched.len(), 0);
}
