//! Agents that cannot run pods, or not with all of their cpus.

use mesolet_contract::agent_flags::AgentFlags;

use super::*;
use crate::core::NotReadyReason;

impl Fixture {
    fn list_agent(&mut self, total: &str, more: Value) {
        let mut info = json!({"id": {"value": "a"}, "hostname": "a"});
        info.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
        let (agent_info, total_resources) = (serde_json::from_value(info).unwrap(), resources(total).to_vec());
        let agents = vec![get_agents::Agent { agent_info, total_resources, ..<_>::default() }];
        self.core.handle_agent_list(self.now, Some(AgentList { agents, ..<_>::default() }));
    }

    fn set_flags(&mut self, flags: &[(&str, &str)]) {
        let flags = AgentFlags::from_iter(flags.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        self.core.handle_agent_flags(self.now, &"a".into(), Some(&flags));
        self.step();
    }

    fn not_ready(&self) -> Option<(NotReadyReason, String)> {
        self.core.agent_description(&"a".into()).unwrap().not_ready.map(|it| (it.reason, it.message))
    }

    fn end_last_task(&mut self, state: TaskState, source: Source) {
        let task = self.launched.last().unwrap().clone();
        let (task_id, agent_id, message) = (task.task_id, Some(task.agent_id.clone()), Some("no exec".to_owned()));
        let (state, source) = (state.into(), Some(source.into()));
        self.handle_event(events::update(TaskStatus { task_id, agent_id, state, source, message, ..<_>::default() }));
        self.handle_event(events::failure(&task.agent_id, task.executor.map(|it| it.executor_id)));
    }
}

#[test]
fn an_agent_that_mesos_keeps_from_the_framework_is_not_ready_until_it_is_offered() {
    let remote = json!({"domain": {"fault_domain": {"region": {"name": "far"}, "zone": {"name": "z"}}}});
    for (total, more, fix) in [
        ("cpus:2;mem:999;gpus:1", Value::Null, "--use-gpu-agents"),
        ("cpus:2;mem:999", remote, "--use-remote-agents"),
        ("cpus(db):2;mem:999", Value::Null, "--role"),
    ] {
        let mut fixture = Fixture::new();
        fixture.core.master_region = Some("near".to_owned());
        fixture.list_agent(total, more);
        let (reason, message) = fixture.not_ready().unwrap();
        assert!(reason == NotReadyReason::NotOffered && message.contains(fix), "{message}");
        fixture.offer(&[("a", 2.0)]);
        assert_eq!(fixture.not_ready(), None);
    }
}

#[test]
fn an_agent_gets_no_pod_until_its_flags_are_put_right() {
    let mut fixture = Fixture::new();
    fixture.agents.truncate(1);
    fixture.list_agent("cpus:2.1;mem:1000", Value::Null);
    fixture.set_flags(&[("containerizers", "docker")]);
    fixture.add("p", "1");
    fixture.offer(&[("a", 2.1)]);
    fixture.wait(5);
    assert!(fixture.launched.is_empty() && fixture.reason("p").contains("add mesos to its --containerizers"));
    assert_eq!(fixture.not_ready().unwrap().0, NotReadyReason::UnsupportedAgentFlags);

    fixture.take_calls();
    fixture.set_flags(&[("containerizers", "docker,mesos")]);
    fixture.offer(&[("a", 2.1)]);
    assert_eq!(fixture.take_calls()[..2], ["REVIVE", "ACCEPT a p"]);
}

#[test]
fn an_agent_on_which_three_executors_fail_is_not_ready_until_a_sweep_succeeds() {
    let mut fixture = Fixture::new();
    fixture.core.use_api_server(Some(10250));
    fixture.list_agent("cpus:2.1;mem:1000", Value::Null);
    let node = serde_json::from_value(json!({"metadata": {"name": "a"}})).unwrap();
    fixture.core.set_node_object(fixture.now, &"a".into(), &mesolet_placement::Node::from_api(&node).into());
    fixture.add("p", "1");
    for _ in 0..3 {
        assert_eq!(fixture.not_ready(), None);
        fixture.wait(10);
        fixture.offer_vacant("a");
        fixture.end_last_task(TaskState::TaskFailed, Source::Agent);
    }
    let (reason, message) = fixture.not_ready().unwrap();
    assert!(reason == NotReadyReason::ExecutorFailed && message.contains("no exec"), "{message}");

    fixture.core.remove_pod(fixture.now, &PodUid::new("p").unwrap(), None);
    for (outcome, is_ready) in [(TaskState::TaskFailed, false), (TaskState::TaskFinished, true)] {
        fixture.wait(10);
        fixture.offer_vacant("a");
        assert_eq!(fixture.launched.last().unwrap().name, mesolet_contract::sweep::TASK_NAME);
        fixture.end_last_task(outcome, Source::Executor);
        assert_eq!(fixture.not_ready().is_none(), is_ready);
    }
}

#[test]
fn an_executor_stays_within_100_cpus_unless_the_agents_flags_show_that_it_need_not() {
    let mut fixture = Fixture::new();
    fixture.list_agent("cpus:128;mem:1000", Value::Null);
    fixture.add("p", "60");
    fixture.offer(&[("a", 128.0)]);
    fixture.add("q", "40");
    fixture.add("r", "39900m");
    fixture.offer(&[("a", 67.9)]);
    let launched = |fixture: &Fixture| Vec::from_iter(fixture.launched.iter().map(|task| task.name.clone()));
    assert_eq!(launched(&fixture), ["p.default", "r.default"]);

    fixture.set_flags(&[("isolation", "posix/cpu,posix/mem")]);
    fixture.offer(&[("a", 40.0)]);
    assert_eq!(launched(&fixture).len(), 3);
}

#[test]
fn the_100_cpus_count_a_task_by_its_size_in_the_masters_list() {
    let mut fixture = Fixture::new();
    fixture.list_agent("cpus:128;mem:1000", Value::Null);
    fixture.add("shrunk", "1");
    fixture.offer(&[("a", 128.0)]);
    let task = fixture.launched[0].task_id.as_str().parse().unwrap();
    fixture.core.set_task_size(&task, crate::core::TaskSize::of(&resources("cpus:60")));
    fixture.add("q", "40");
    fixture.offer(&[("a", 67.9)]);
    assert_eq!(fixture.launched.len(), 1);
}
