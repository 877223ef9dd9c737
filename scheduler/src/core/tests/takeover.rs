//! With an API server: taking over from a scheduler that died between a launch and its bind.

use mesolet_contract::TaskId;
use mesolet_pod::PodExt;

use super::*;
use crate::core::reconciler::PROBE_TASK;

/// The pod `web` waits, and an offer that fits it has come before any answer to the reconciliation.
fn offered_first() -> Fixture {
    let mut core = Core::new(Policy::example(), launch_config(2), Some(FrameworkId::new("f")), None, 0);
    core.use_api_server(Some(10250));
    let mut fixture = Fixture { core, ..Fixture::new() };
    fixture.add("web", "1");
    fixture.handle_event(events::subscribed("f"));
    let node = serde_json::from_value(serde_json::json!({"metadata": {"name": "a"}})).unwrap();
    fixture.core.set_node_object(fixture.now, &"a".into(), &mesolet_placement::Node::from_api(&node).into());
    fixture.offer(&[("a", 2.1)]);
    fixture.wait(2);
    assert_eq!(fixture.launched.len(), 0);
    fixture
}

fn answer(fixture: &mut Fixture, task_id: mesolet_proto::v1::TaskId, agent: Option<&str>, state: TaskState) {
    let (agent_id, reason) = (agent.map(AgentId::from), Some(Reason::Reconciliation.into()));
    fixture.handle_event(events::update(TaskStatus {
        task_id,
        agent_id,
        state: state.into(),
        reason,
        ..<_>::default()
    }));
}

#[test]
fn a_pod_adopts_its_task_even_if_an_offer_comes_first() {
    let mut fixture = offered_first();
    let pod = bundle("web", "web", json!({}), json!({}));
    let task = TaskId::new(pod.uid().clone(), &pod.pod().full_name(), 7);
    answer(&mut fixture, task.to_mesos(), Some("a"), TaskState::TaskStarting);
    answer(&mut fixture, PROBE_TASK.into(), None, TaskState::TaskUnknown);
    fixture.wait(10);
    assert!(fixture.notices.iter().any(|notice| matches!(notice, Notice::Adopted(launch) if launch.task == task)));
    assert_eq!(fixture.launched.len(), 0);
}

#[test]
fn a_pod_with_no_task_is_launched_when_the_task_list_ends() {
    let mut fixture = offered_first();
    answer(&mut fixture, PROBE_TASK.into(), None, TaskState::TaskUnknown);
    assert_eq!(fixture.launched.len(), 1);
}

#[test]
fn a_pod_with_no_task_is_launched_when_the_task_list_is_overdue() {
    let mut fixture = offered_first();
    fixture.wait(3);
    assert_eq!(fixture.launched.len(), 1);
}
