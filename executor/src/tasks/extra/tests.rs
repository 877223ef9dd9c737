use mesolet_contract::CpuAndMemory;
use mesolet_kubelet::Stage;
use mesolet_pod::{Bytes, Millicpus, PodUid};

use super::*;
use crate::tasks::{Event, FrameworkCapabilities, Now, TaskPod, Timeouts};

const PARENT: &str = "default.p.u.00000001.v1";
const TIMEOUTS: Timeouts = Timeouts { disconnect: Duration::MAX, idle: None, shutdown: Duration::from_secs(10) };

/// A table with one pod, whose own task has 100 millicpus.
struct Fixture {
    table: TaskTable,
    now: Now,
    launches: u32,
    /// The millicpus of the last request.
    asked: u64,
}

fn uid() -> PodUid {
    PodUid::new("u").unwrap()
}

fn cpus(cpus: u64) -> CpuAndMemory {
    CpuAndMemory { cpus: Millicpus(cpus), memory: Bytes(0) }
}

impl Fixture {
    fn new() -> Self {
        let table = TaskTable::new(TIMEOUTS, 0, Now::default(), None, BTreeMap::new());
        let mut fixture = Self { table, now: Now::default(), launches: 0, asked: 0 };
        let pod =
            TaskPod { uid: uid(), resources: cpus(100), grace: Duration::ZERO, from_api: true, bind_deadline: None };
        fixture.apply(Event::Subscribed(FrameworkCapabilities::default()));
        fixture.apply(Event::Launch(PARENT.into(), pod));
        fixture
    }

    /// Returns the requests and the ends of extra tasks, as in `ask 200` and `TaskFinished extra-1`.
    fn apply(&mut self, event: Event) -> Vec<String> {
        self.now.since_boot += Duration::from_millis(1);
        let mut outcome = Vec::new();
        for action in self.table.handle_event(self.now, event) {
            match action {
                Action::RequestGrowth(request) => {
                    self.asked = request.cpus.0;
                    outcome.push(format!("ask {}", self.asked));
                }
                Action::Send(status) if status.state().is_terminal() && status.task_id.as_str() != PARENT => {
                    outcome.push(format!("{:?} {}", status.state(), status.task_id));
                }
                _ => {}
            }
        }
        outcome
    }

    fn report(&mut self, in_use: u64, deferred: Option<u64>) -> Vec<String> {
        let requests = PodRequests { in_use: capacity(cpus(in_use)), deferred: deferred.map(cpus).map(capacity) };
        self.apply(Event::Requests(PARENT.into(), Some(requests)))
    }

    fn launch(&mut self, amount: u64) -> Vec<String> {
        self.launches += 1;
        let (parent, launched) = (PARENT.into(), self.now.since_boot);
        let extra = ExtraTask { parent, resources: cpus(amount), has_ports: false, launched, killed: false };
        self.apply(Event::LaunchExtra(TaskId::new(format!("extra-{}", self.launches)), extra))
    }

    fn grown_to(total: u64) -> Self {
        let mut fixture = Self::new();
        fixture.report(100, Some(total));
        fixture.launch(total - 100);
        fixture.report(total, None);
        fixture
    }

    fn grant(&self) -> u64 {
        self.table.grants()[&uid()].cpus.0
    }

    /// As a new child does.
    fn restart(&mut self) {
        let saved = serde_json::to_string(&Vec::from_iter(self.table.tasks())).unwrap();
        let tasks: Vec<(TaskId, Task)> = serde_json::from_str(&saved).unwrap();
        self.table = TaskTable::new(TIMEOUTS, 1 << 64, self.now, None, tasks.into_iter().collect());
    }
}

#[test]
fn a_deferred_resize_asks_for_the_difference_until_it_comes() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.report(100, Some(300)), ["ask 200"]);
    fixture.now.since_boot = fixture.table.deadline().unwrap();
    assert_eq!(fixture.apply(Event::Tick), ["ask 200"]);
    assert_eq!((fixture.launch(200), fixture.grant()), (vec!["ask 0".to_owned()], 300));
    assert!(fixture.report(300, None).is_empty());
}

#[test]
fn a_task_that_was_launched_twice_ends_at_once() {
    let mut fixture = Fixture::grown_to(300);
    assert_eq!((fixture.launch(200), fixture.grant()), (vec!["TaskFinished extra-1".to_owned()], 300));
}

#[test]
fn a_task_that_has_become_too_large_ends_only_when_its_replacement_has_come() {
    let mut fixture = Fixture::grown_to(500);
    assert_eq!((fixture.report(200, None), fixture.grant()), (vec!["ask 100".to_owned()], 500));
    assert_eq!(fixture.launch(100), ["TaskFinished extra-1", "ask 0"]);
    assert_eq!((fixture.report(50, None), fixture.grant()), (vec!["TaskFinished extra-2".to_owned()], 100));
}

#[test]
fn a_killed_task_lasts_while_the_pod_uses_it() {
    let mut fixture = Fixture::grown_to(300);
    assert_eq!(fixture.apply(Event::Kill("extra-1".into(), None)), ["ask 200"]);
    assert_eq!(fixture.launch(200), ["TaskKilled extra-1", "ask 0"]);
}

#[test]
fn extra_tasks_end_with_the_pods_own_and_not_while_it_stops() {
    let mut fixture = Fixture::grown_to(300);
    assert!(fixture.apply(Event::Kill(PARENT.into(), None)).is_empty());
    assert!(fixture.apply(Event::Report(uid(), Stage::Gone, StatusUpdate::new(TaskState::TaskFailed, ""))).is_empty());
    assert_eq!(fixture.apply(Event::OutputClosed(PARENT.into())), ["TaskFinished extra-1"]);
    assert_eq!(fixture.launch(1), ["TaskFinished extra-2"]);
}

#[test]
fn no_task_ends_until_the_kubelet_has_reported_on_the_latest_spec() {
    let mut fixture = Fixture::grown_to(500);
    fixture.report(200, None);
    fixture.apply(Event::Requests(PARENT.into(), None));
    fixture.launch(100);
    fixture.restart();
    assert!(fixture.apply(Event::Tick).is_empty() && fixture.grant() == 600);
    assert_eq!(fixture.report(500, None), ["TaskFinished extra-2"]);
}

#[test]
fn the_tasks_always_cover_the_pod_and_end_up_holding_just_what_it_needs() {
    for seed in 0..200 {
        let (mut fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(seed));
        let (mut in_use, mut desired) = (100, 100);
        for step in 0..60 {
            match if step < 50 { random.u8(..6) } else { 0 } {
                0 | 1 if fixture.asked > 0 => _ = fixture.launch(fixture.asked),
                2 => _ = fixture.launch(random.u64(1..500)),
                3 => {
                    let live = Vec::from_iter(fixture.table.extra_tasks().map(|(id, _)| id.clone()));
                    random.choice(live).into_iter().for_each(|id| _ = fixture.apply(Event::Kill(id, None)));
                }
                4 => fixture.restart(),
                5 => desired = random.u64(1..1000),
                _ => {}
            }
            if desired <= in_use.max(fixture.grant()) {
                in_use = desired;
            }
            fixture.report(in_use, Some(desired).filter(|desired| *desired != in_use));
            let held: u64 = fixture.table.tasks().values().filter_map(Task::resources).map(|it| it.cpus.0).sum();
            assert!(held >= in_use, "seed {seed}");
        }
        assert_eq!((in_use, fixture.grant()), (desired, desired.max(100)), "seed {seed}");
        assert!(fixture.table.extra_tasks().count() <= MAX_EXTRA_TASKS, "seed {seed}");
    }
}
