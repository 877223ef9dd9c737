use std::time::Duration;

use mesolet_contract::{Exit, StatusSummary};
use mesolet_placement::Explanation;
use serde_json::json;

use super::*;
use crate::Policy;
use crate::core::LaunchDetails;
use crate::core::tests::{bundle, launch_config, running_container};

struct Fixture {
    core: Core,
    history: History,
    began: Instant,
}

impl Fixture {
    fn new() -> Self {
        let core = Core::new(Policy::example(), launch_config(1), None, None, 0);
        Self { core, history: History::default(), began: Instant::now() }
    }

    fn add(&mut self, uid: &str) -> TaskId {
        let bundle = bundle("p", uid, json!({"namespace": "n"}), json!({"containers": [{"name": "c"}]}));
        let task = TaskId::new(bundle.uid().clone(), &bundle.pod().full_name(), 0);
        self.core.upsert_from_manifest(self.began, bundle, None);
        task
    }

    fn notify(&mut self, second: u32, notice: Notice) -> Option<f64> {
        let now = (self.began + Duration::from_secs(second.into()), Timestamp::from_second(second.into()).unwrap());
        self.history.handle_notice(now, &self.core, &notice)
    }

    fn launch(&mut self, second: u32, task: &TaskId) {
        let launch =
            Launch { task: task.clone(), agent: "a".into(), executor: "e".into(), ports: vec![], started: false };
        let details =
            LaunchDetails { node: "a".into(), agent_url: None, offered: String::new(), taken: "1 cpus".into() };
        self.notify(second, Notice::Launched(launch, Box::new(details)));
    }

    fn end(&mut self, task: &TaskId) {
        self.core.remove_pod(self.began, task.uid(), None);
        let termination = Termination {
            task: Some(task.clone()),
            state: TaskState::TaskKilled,
            message: String::new(),
            summary: None,
        };
        self.notify(0, Notice::Ended(task.uid().clone(), Box::new(termination)));
    }

    fn lines(&self, task: &TaskId) -> Vec<String> {
        let timeline = self.history.timeline(task.name(), Some(task.uid()));
        timeline.iter().map(|it| format!("{}x {} {}", it.count, it.reason, it.message).trim_end().to_owned()).collect()
    }
}

fn running(task: &TaskId, healthy: bool, container: ContainerSummary) -> Notice {
    let summary = Some(StatusSummary { containers: vec![container], ..StatusSummary::default() });
    let progress = StatusUpdate { healthy: Some(healthy), summary, ..StatusUpdate::new(TaskState::TaskRunning, "") };
    Notice::StatusUpdate(task.clone(), Box::new(progress))
}

#[test]
fn a_start_is_timed_by_stage_with_failed_launches_as_waiting() {
    let mut fixture = Fixture::new();
    let task = fixture.add("u");
    fixture.launch(1, &task);
    let (message, executor_at_fault, executor_died) = ("no luck".to_owned(), true, true);
    fixture.notify(2, Notice::LaunchFailed { task: task.clone(), message, executor_at_fault, executor_died });
    fixture.launch(3, &task);
    assert_eq!(
        fixture.history.get(task.uid()).unwrap().failed_launches,
        Some(FailedLaunches { node: "a".into(), message: "no luck".into(), count: 1 })
    );
    fixture.notify(5, Notice::StatusUpdate(task.clone(), Box::new(StatusUpdate::new(TaskState::TaskStarting, ""))));
    assert_eq!(fixture.notify(9, running(&task, false, running_container())), Some(9.0));
    assert_eq!(fixture.notify(10, running(&task, true, running_container())), None);

    let history = fixture.history.get(task.uid()).unwrap();
    assert_eq!(Vec::from_iter(history.start.stages().map(|(_, seconds)| seconds)), [3.0, 2.0, 4.0, 1.0]);
    assert_eq!(history.failed_launches, None);
    let expected =
        ["1x DidNotStart no luck", "2x Launched on a, with 1 cpus", "1x TASK_STARTING", "1x TASK_RUNNING", "1x Ready"];
    assert_eq!(fixture.lines(&task), expected);
}

#[test]
fn each_exit_counts_once_whichever_statuses_show_it() {
    let mut fixture = Fixture::new();
    let task = fixture.add("u");
    fixture.launch(0, &task);
    let exited = ContainerState::Exited { code: 3, reason: "Error".into(), message: String::new() };
    let waiting = ContainerState::Waiting { reason: "CrashLoopBackOff".into(), message: String::new() };
    let last_exit = Some(Exit { code: 3, reason: "Error".into() });
    for (restarts, state) in [(0, exited.clone()), (1, ContainerState::Running), (1, exited), (1, waiting)] {
        let container = ContainerSummary { restarts, state, last_exit: last_exit.clone(), ..running_container() };
        fixture.notify(1, running(&task, false, container));
    }
    assert_eq!(fixture.lines(&task)[2..], ["2x Exited code 3 (Error)", "1x Waiting CrashLoopBackOff"]);
}

#[test]
fn a_timeline_is_bounded_and_keeps_its_first_and_latest_entries() {
    let mut fixture = Fixture::new();
    let task = fixture.add("u");
    for round in 0..100 {
        let explanation = Explanation::waiting(format!("{round} {}", "é".repeat(MAX_MESSAGE_BYTES)));
        fixture.notify(round, Notice::Pending(task.uid().clone(), task.name().clone(), explanation));
    }
    let lines = fixture.lines(&task);
    assert!(lines.len() == MAX_ENTRIES && lines.iter().all(|line| line.len() < MAX_MESSAGE_BYTES + 20));
    assert!(lines[0].starts_with("1x Pending 0 ") && lines[MAX_ENTRIES - 1].starts_with("1x Pending 99 "));
}

#[test]
fn only_ended_pods_are_evicted_and_unknown_tasks_are_not_tracked() {
    let mut fixture = Fixture::new();
    let live = fixture.add("live");
    fixture.launch(0, &live);
    for round in 0..MAX_ENDED + 10 {
        let task = fixture.add(&format!("u{round}"));
        fixture.launch(0, &task);
        fixture.end(&task);
    }
    let unknown = TaskId::new(PodUid::new("unknown").unwrap(), live.name(), 0);
    fixture.notify(0, running(&unknown, true, running_container()));

    assert_eq!(fixture.history.pods.len(), MAX_ENDED + 1);
    assert!(fixture.history.get(live.uid()).is_some());
}

#[test]
fn only_the_latest_deleted_pods_are_kept_and_all_that_still_exist() {
    let mut fixture = Fixture::new();
    let tasks = Vec::from_iter((0..MAX_DELETED + 3).map(|number| fixture.add(&format!("u{number}"))));
    for task in &tasks {
        fixture.launch(0, task);
        fixture.end(task);
    }
    fixture.history.forget_deleted(|uid| uid == tasks[0].uid());
    let forgotten = tasks.iter().filter(|task| fixture.history.get(task.uid()).is_none());
    assert!(forgotten.eq(&tasks[1..3]));
    assert_eq!(fixture.history.ended.len(), MAX_DELETED + 1);
}
