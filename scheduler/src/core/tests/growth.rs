//! Extra tasks for pods that were resized.

use mesolet_contract::extra::{self, GrowthRequest};
use mesolet_pod::{Mebibytes, Millicpus};

use super::*;

impl Fixture {
    /// The pod `p` runs on the agent `a`.
    fn with_running_pod() -> Self {
        let mut fixture = Self::new();
        fixture.run_pods(&[("a", "p", 0)]);
        fixture
    }

    fn ask_for_growth(&mut self, from: &str, cpus: u64) {
        let parent = self.launched[0].task_id.as_str().parse().unwrap();
        let data = GrowthRequest { parent, cpus: Millicpus(cpus), mem: Mebibytes(0) }.encode();
        let message = Some(event::Message { agent_id: from.into(), executor_id: "e".into(), data });
        self.handle_event(Event { message, ..events::of(event::Type::Message) });
    }
}

#[test]
fn growth_takes_the_first_offer_of_its_agent_that_fits_ahead_of_waiting_pods() {
    let mut fixture = Fixture::with_running_pod();
    fixture.ask_for_growth("a", 500);
    fixture.offer(&[("a", 0.4), ("b", 2.1)]);
    fixture.ask_for_growth("a", 500);
    assert_eq!(fixture.take_calls(), ["REVIVE", "DECLINE 120"]);
    fixture.add("waiting", "800m");
    fixture.offer(&[("a", 1.0)]);
    assert_eq!(fixture.take_calls(), ["ACCEPT a mesolet-extra"]);
    let [pod, task] = &fixture.launched[..] else { panic!() };
    assert_eq!(Resources::from(task.resources.clone()), resources("cpus:0.5"));
    assert_eq!((extra::parent_of(task).as_ref(), &task.executor), (Some(&pod.task_id), &pod.executor));
}

#[test]
fn a_request_that_is_withdrawn_forgotten_or_from_another_agent_launches_nothing() {
    let endings: [fn(&mut Fixture); 2] = [|it| it.ask_for_growth("a", 0), |it| it.wait(20)];
    for end in endings {
        let mut fixture = Fixture::with_running_pod();
        fixture.ask_for_growth("a", 500);
        end(&mut fixture);
        fixture.ask_for_growth("b", 500);
        fixture.offer(&[("a", 1.0)]);
        assert_eq!(fixture.launched.len(), 1);
    }
}

#[test]
fn a_lost_launch_frees_its_offer_and_is_repeated_on_request() {
    let mut fixture = Fixture::with_running_pod();
    fixture.ask_for_growth("a", 500);
    fixture.offer(&[("a", 1.0)]);
    fixture.take_calls();
    fixture.ask_for_growth("a", 500);
    fixture.wait(10);
    assert_eq!(fixture.take_calls(), ["DECLINE 0"]);
    fixture.ask_for_growth("a", 500);
    fixture.offer(&[("a", 1.0)]);
    assert_eq!(fixture.launched.len(), 3);
}

#[test]
fn an_earlier_schedulers_extra_task_is_counted_and_not_killed() {
    let mut fixture = Fixture::with_running_pod();
    for (state, cpus) in [(TaskState::TaskRunning, 250), (TaskState::TaskFinished, 0)] {
        let (task_id, agent_id) = ("mesolet-extra-250-01-v1".into(), Some("a".into()));
        fixture.handle_event(events::update(TaskStatus { task_id, agent_id, state: state.into(), ..<_>::default() }));
        assert_eq!((fixture.take_calls(), fixture.core.growth.cpus_on(&"a".into()).milli()), (vec![], cpus));
    }
}
