//! The executor of a drained agent.

use super::*;

/// Two pods on `a`, and a drain that has killed the first.
fn draining() -> Fixture {
    let mut fixture = Fixture::new();
    fixture.run_pods(&[("a", "p", 0), ("a", "q", 0)]);
    kill(&mut fixture, 0);
    assert_eq!(fixture.take_calls(), ["ACKNOWLEDGE"]);
    fixture
}

fn kill(fixture: &mut Fixture, task: usize) {
    let TaskInfo { task_id, agent_id, .. } = fixture.launched[task].clone();
    let (state, reason) = (TaskState::TaskKilled.into(), Some(Reason::AgentDraining.into()));
    let (agent_id, uuid) = (Some(agent_id), Some(vec![1]));
    fixture.handle_event(events::update(TaskStatus { task_id, agent_id, uuid, state, reason, ..<_>::default() }));
}

#[test]
fn the_last_end_is_acknowledged_only_after_the_executor_has_exited() {
    let mut fixture = draining();
    kill(&mut fixture, 1);
    assert_eq!(fixture.take_calls(), ["SHUTDOWN"]);
    let executor = fixture.launched[0].executor.clone().unwrap().executor_id;
    fixture.handle_event(events::failure(&"a".into(), Some(executor)));
    assert_eq!(fixture.take_calls(), ["ACKNOWLEDGE"]);
}

#[test]
fn an_exit_that_is_never_reported_does_not_hold_the_drain_up() {
    let mut fixture = draining();
    kill(&mut fixture, 1);
    fixture.wait(30);
    assert_eq!(fixture.take_calls(), ["SHUTDOWN", "ACKNOWLEDGE"]);
}

#[test]
fn a_task_carries_its_pods_grace_period_as_its_kill_policy() {
    let mut fixture = Fixture::new();
    fixture.add_with("p", "1", json!({}), json!({"terminationGracePeriodSeconds": 7}));
    fixture.offer(&[("a", 2.1)]);
    assert_eq!(fixture.launched[0].kill_policy.unwrap().grace_period.unwrap().to_duration(), Duration::from_secs(7));
}
