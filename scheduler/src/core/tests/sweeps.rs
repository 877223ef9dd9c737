//! Sweeps after the death of an executor.

use mesolet_contract::{StatusSummary, StatusUpdate, sweep};

use super::*;
use crate::manifests::{Journal, ManifestController};

impl Fixture {
    /// Offers an agent that has no executor, and gives the task that is launched there.
    pub(super) fn offer_vacant(&mut self, agent: &str) -> Option<TaskInfo> {
        let (offer, before) = (Offer { executor_ids: vec![], ..self.offer_of(agent, 2.1) }, self.launched.len());
        self.handle_event(events::offers(vec![offer]));
        self.launched.get(before).cloned()
    }

    fn end(&mut self, task: &TaskInfo, state: TaskState) {
        let (task_id, agent_id) = (task.task_id.clone(), Some(task.agent_id.clone()));
        self.handle_event(events::update(TaskStatus { task_id, agent_id, state: state.into(), ..<_>::default() }));
    }
}

#[test]
fn only_an_unclean_exit_causes_a_sweep_and_no_pod_joins_the_sweeper() {
    let mut fixture = Fixture::taking_over(&["a", "b"], 1);
    fixture.exit("a", 9);
    fixture.exit("b", 0);
    fixture.take_calls();
    fixture.wait(3);
    assert_eq!((fixture.take_calls(), fixture.offer_vacant("b")), (vec!["REVIVE".to_owned()], None));
    let task = fixture.offer_vacant("a").unwrap();
    assert!(task.executor.clone().unwrap().command.unwrap().arguments.contains(&sweep::FLAG.to_owned()));
    assert_eq!(fixture.take_calls(), ["DECLINE 120", "ACCEPT a mesolet-sweep", "SUPPRESS"]);
    fixture.add("web", "1");
    fixture.offer(&[("a", 2.0)]);
    assert_eq!((fixture.offer_vacant("a"), fixture.launched.len()), (None, 1));
    fixture.end(&task, TaskState::TaskFinished);
    assert_eq!(fixture.offer_vacant("a").unwrap().name, "web.default");
}

#[test]
fn a_sweep_that_fails_or_is_lost_is_retried_a_limited_number_of_times() {
    let mut fixture = Fixture::taking_over(&["a"], 1);
    fixture.exit("a", 9);
    for attempt in 0..20 {
        fixture.wait(500);
        if let Some(task) = fixture.offer_vacant("a").filter(|_| attempt % 2 == 0) {
            fixture.end(&task, TaskState::TaskFailed);
        }
    }
    assert_eq!(fixture.launched.len(), 12);
    assert_eq!(fixture.take_calls().last().unwrap(), "SUPPRESS");
    assert!(fixture.core.needs_sweep(&"a".into(), "a"));
}

#[test]
fn a_pod_that_reaches_the_next_kubelet_makes_a_sweep_needless_though_it_never_runs() {
    let mut fixture = Fixture::taking_over(&["a"], 1);
    fixture.exit("a", 9);
    fixture.add("pulling", "1");
    let task = fixture.offer_vacant("a").unwrap();
    for (summary, needs_sweep) in [(None, true), (Some(StatusSummary::default()), false)] {
        let status =
            StatusUpdate { summary, ..StatusUpdate::new(TaskState::TaskStarting, "") }.to_status(task.task_id.clone());
        fixture.handle_event(events::update(TaskStatus { agent_id: Some("a".into()), uuid: Some(vec![1]), ..status }));
        assert_eq!(fixture.core.needs_sweep(&"a".into(), "a"), needs_sweep);
    }
}

#[test]
fn a_tasks_status_is_enough_to_ask_for_a_sweep_and_a_pod_that_runs_there_makes_it_needless() {
    for replaced in [false, true] {
        let mut fixture = Fixture::taking_over(&["a"], 1);
        fixture.exit("a", 0);
        fixture.run_pods(&[("a", "web", 0)]);
        fixture.status("web", TaskState::TaskFailed, Source::Agent);
        assert_eq!(fixture.offer_vacant("a"), None);
        if replaced {
            fixture.add("next", "1");
            fixture.offer_vacant("a").unwrap();
            fixture.status("next", TaskState::TaskRunning, Source::Executor);
            fixture.status("next", TaskState::TaskFinished, Source::Executor);
            fixture.offer_vacant("a");
        }
        fixture.wait(30);
        assert_eq!(fixture.offer_vacant("a").is_some(), !replaced);
    }
}

#[test]
fn a_machine_that_comes_back_under_another_id_is_swept() {
    for given_up_on in [false, true] {
        let mut fixture = Fixture::taking_over(&["a"], 1);
        if given_up_on {
            fixture.handle_event(events::failure(&"a".into(), None));
            fixture.agents.clear();
        }
        fixture.agents.push(("again", "a"));
        fixture.core.request_agent_list(fixture.now);
        fixture.wait(60);
        assert!(sweep::is_task(&fixture.offer_vacant("again").unwrap().task_id));
    }
}

#[test]
fn a_due_sweep_is_in_the_journal_until_it_is_done_and_the_next_scheduler_resumes_it() {
    let journal_of = |fixture: Fixture| {
        let mut controller = ManifestController::new(fixture.now, Fixture::new().core, Journal::default());
        controller.poll_journal();
        controller.core = fixture.core;
        Journal::decode(controller.poll_journal().expect("it has changed").encode().as_bytes()).unwrap()
    };
    for (leaves, returns_as) in [(false, "a"), (true, "again")] {
        let mut first = Fixture::taking_over(&["a"], 1);
        if leaves {
            first.handle_event(events::failure(&"a".into(), None));
        } else {
            first.exit("a", 9);
        }
        let mut next = Fixture::taking_over(&[], 1);
        next.core = ManifestController::new(next.now, next.core, journal_of(first)).core;
        next.agents.push((returns_as, "a"));
        next.core.request_agent_list(next.now);
        next.wait(60);
        let offer = Offer { hostname: "a".into(), ..next.offer_of(returns_as, 2.1) };
        next.handle_event(events::offers(vec![offer]));
        let task = next.launched[0].clone();
        assert!(sweep::is_task(&task.task_id));
        next.end(&task, TaskState::TaskFinished);
        assert!(!journal_of(next).encode().contains("sweeps"));
    }
}
