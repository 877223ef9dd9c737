//! A scheduler beside an API server that follows one which died between a launch and its bind.

use mesolet_contract::TaskId;
use mesolet_pod::PodExt;
use mesolet_proto::v1::FrameworkId;

use super::*;
use crate::core::binding::PROBE;

/// The pod `web` waits, and an offer that fits it has come before any answer to the reconciliation.
fn offered_first() -> Bench {
    let mut core = Core::new(Policy::example(), launching(2), Some(FrameworkId::new("f")), None, 0);
    core.join_cluster(Some(10250));
    let mut bench = Bench { core, ..Bench::new() };
    bench.add("web", "1");
    bench.hear(events::subscribed("f"));
    let node = serde_json::from_value(serde_json::json!({"metadata": {"name": "a"}})).unwrap();
    bench.core.open_agent(bench.now, &"a".into(), &crate::place::Node::from_api(&node).into());
    bench.offer(&[("a", 2.1)]);
    bench.pass(2);
    assert_eq!(bench.launched.len(), 0);
    bench
}

fn answer(bench: &mut Bench, task_id: mesolet_proto::v1::TaskId, agent: Option<&str>, state: TaskState) {
    let (agent_id, reason) = (agent.map(AgentId::from), Some(Reason::Reconciliation.into()));
    bench.hear(events::update(TaskStatus { task_id, agent_id, state: state.into(), reason, ..<_>::default() }));
}

#[test]
fn a_pod_takes_the_task_that_it_has_though_an_offer_comes_first() {
    let mut bench = offered_first();
    let pod = bundle("web", "web", json!({}), json!({}));
    let task = TaskId::new(pod.uid().clone(), &pod.pod().full_name(), 7);
    answer(&mut bench, task.to_mesos(), Some("a"), TaskState::TaskStarting);
    answer(&mut bench, PROBE.into(), None, TaskState::TaskUnknown);
    bench.pass(10);
    assert!(bench.notices.iter().any(|notice| matches!(notice, Notice::Adopted(launch) if launch.task == task)));
    assert_eq!(bench.launched.len(), 0);
}

#[test]
fn a_pod_with_no_task_is_launched_when_the_list_ends_or_is_overdue() {
    let mut bench = offered_first();
    answer(&mut bench, PROBE.into(), None, TaskState::TaskUnknown);
    assert_eq!(bench.launched.len(), 1);

    let mut bench = offered_first();
    bench.pass(3);
    assert_eq!(bench.launched.len(), 1);
}
