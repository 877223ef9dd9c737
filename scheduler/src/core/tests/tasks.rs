//! Launching, reconciling and killing tasks.

use super::*;

#[test]
fn a_launch_that_races_the_executors_exit_goes_to_a_new_executor() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "first", 0)]);
    fixture.status("first", TaskState::TaskFinished, Source::Executor);
    fixture.add("second", "1");
    fixture.offer(&[("a", 2.0)]);
    fixture.status("second", TaskState::TaskDropped, Source::Agent);
    fixture.wait(1);
    let offer = Offer { executor_ids: vec![], ..fixture.offer_of("a", 2.1) };
    fixture.handle_event(events::offers(vec![offer]));
    let executors: Vec<_> = fixture.launched.iter().map(|task| task.executor.clone().unwrap().executor_id).collect();
    assert!(executors[0] == executors[1] && executors[1] != executors[2], "{executors:?}");
    assert_ne!(fixture.launched[1].task_id, fixture.launched[2].task_id);
}

#[test]
fn a_task_that_an_agent_refuses_is_not_quoted() {
    let mut fixture = Fixture::new();
    fixture.add("web", "1");
    fixture.offer(&[("a", 2.1)]);
    fixture.handle_event(events::update(TaskStatus {
        task_id: fixture.launched[0].task_id.clone(),
        agent_id: Some("a".into()),
        state: TaskState::TaskError.into(),
        source: Some(Source::Agent.into()),
        reason: Some(mesolet_proto::v1::task_status::Reason::TaskUnauthorized.into()),
        message: Some(r#"Framework f is not authorized to launch task name: "web" data: "a-password""#.into()),
        ..<_>::default()
    }));
    let notices = format!("{:?}", fixture.notices);
    assert!(notices.contains("to launch task; allow run_tasks") && !notices.contains("a-password"), "{notices}");
}

#[test]
fn reconciliation_is_explicit_with_backoff_until_answered_and_then_implicit() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "web", 0)]);
    fixture.core.handle_disconnect();
    fixture.handle_event(events::subscribed("f"));
    fixture.wait(8);
    let named = |calls: &[Call]| {
        calls.iter().filter_map(|it| it.reconcile.as_ref()).map(|it| it.tasks.len()).collect::<Vec<_>>()
    };
    assert_eq!(named(&fixture.calls), [1; 4], "at 0, 1, 3 and 7 s");
    fixture.status("web", TaskState::TaskRunning, Source::Master);
    fixture.wait(60);
    assert_eq!(named(&fixture.calls), [1, 1, 1, 1, 0]);
}

#[test]
fn a_task_that_ended_on_an_unreachable_agent_ends_by_its_own_status_and_not_the_masters() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "job", 0)]);
    fixture.status("job", TaskState::TaskUnreachable, Source::Master);
    fixture.handle_event(events::update(TaskStatus {
        task_id: fixture.launched[0].task_id.clone(),
        state: TaskState::TaskFailed.into(),
        reason: Some(Reason::AgentReregistered.into()),
        ..<_>::default()
    }));
    let endings =
        |fixture: &Fixture| fixture.notices.iter().filter(|notice| matches!(notice, Notice::Ended(..))).count();
    assert_eq!(endings(&fixture), 0);
    fixture.status("job", TaskState::TaskFailed, Source::Executor);
    assert_eq!(endings(&fixture), 1);
}

#[test]
fn a_kill_is_repeated_can_be_shortened_and_ends_with_the_task() {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "web", 0)]);
    let uid = PodUid::new("web").unwrap();
    for grace in [None, Some(Duration::ZERO), Some(Duration::from_secs(9))] {
        fixture.core.remove_pod(fixture.now, &uid, grace);
        fixture.wait(2);
    }
    fixture.status("web", TaskState::TaskKilled, Source::Executor);
    fixture.wait(60);
    let grace = |kill: &call::Kill| kill.kill_policy.map(|policy| policy.grace_period.unwrap().nanoseconds);
    let kills: Vec<_> = fixture.calls.iter().filter_map(|call| call.kill.as_ref()).map(grace).collect();
    assert_eq!(kills, [None, None, Some(0), Some(0)]);
}

#[test]
fn an_idle_executor_is_shut_down_only_on_a_drained_agent() {
    let mut fixture = Fixture::taking_over(&["a", "b"], 1);
    fixture.core.use_api_server(None);
    let agent = |id: &str| get_agents::Agent {
        agent_info: AgentInfo { id: Some(id.into()), hostname: id.to_owned(), ..<_>::default() },
        drain_info: (id == "b").then(Default::default),
        ..<_>::default()
    };
    let list =
        AgentList { agents: vec![agent("a"), agent("b")], executors: fixture.executors.clone(), ..<_>::default() };
    fixture.core.handle_agent_list(fixture.now, Some(list));
    fixture.step();
    let shut_down = fixture.calls.iter().filter_map(|call| Some(call.shutdown.as_ref()?.agent_id.as_str()));
    assert_eq!(Vec::from_iter(shut_down), ["b"]);
}
