use mesolet_contract::{CpuAndMemory, StatusSummary};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use TaskState::{TaskDropped, TaskFailed, TaskFinished, TaskKilled, TaskRunning, TaskStarting};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

const TIMEOUTS: Timeouts = Timeouts { disconnect: seconds(60), idle: Some(seconds(600)), shutdown: seconds(10) };
const CAPABILITIES: FrameworkCapabilities = FrameworkCapabilities { partition_aware: true };

fn uid(pod: u8) -> PodUid {
    PodUid::new(format!("pod-{pod}")).unwrap()
}

fn task_pod(pod: u8, bind_deadline: Option<Duration>) -> TaskPod {
    TaskPod {
        uid: uid(pod),
        resources: CpuAndMemory::default(),
        grace: seconds(30),
        from_api: bind_deadline.is_some(),
        bind_deadline,
    }
}

fn launch(task: &str, pod: u8) -> Event {
    Event::Launch(task.into(), task_pod(pod, None))
}

/// The table with a simulated agent, kubelet and checkpoint. It checks the invariants at every action.
struct World {
    table: TaskTable,
    now: Now,
    seeds: u128,
    checkpoint: BTreeMap<TaskId, String>,
    statuses: BTreeMap<TaskId, Vec<TaskStatus>>,
    /// The kubelet's pods, with the grace of their removal.
    pods: BTreeMap<PodUid, (Stage, TaskState, Option<Duration>)>,
    /// The pod of each started task whose output is not complete.
    writing: BTreeMap<TaskId, PodUid>,
    closing: BTreeSet<TaskId>,
    from_api: BTreeSet<TaskId>,
    shutdown_cause: Option<ShutdownCause>,
    cleaning_up: bool,
    exit: Option<bool>,
}

impl World {
    fn new(timeouts: Timeouts) -> Self {
        let mut world = Self {
            table: TaskTable::new(timeouts, 0, Now::default(), None, BTreeMap::new()),
            now: Now::default(),
            seeds: 0,
            checkpoint: BTreeMap::new(),
            statuses: BTreeMap::new(),
            pods: BTreeMap::new(),
            writing: BTreeMap::new(),
            closing: BTreeSet::new(),
            from_api: BTreeSet::new(),
            shutdown_cause: None,
            cleaning_up: false,
            exit: None,
        };
        world.apply(Event::Subscribed(CAPABILITIES));
        world
    }

    fn apply(&mut self, event: Event) {
        for action in self.table.handle_event(self.now, event) {
            match action {
                Action::Save(id) => match self.table.tasks().get(&id) {
                    Some(task) => _ = self.checkpoint.insert(id, serde_json::to_string(task).unwrap()),
                    None => _ = self.checkpoint.remove(&id),
                },
                Action::Send(status) => self.receive(*status),
                Action::PreparePodSandbox(id) => assert!(matches!(self.table.tasks()[&id].phase, TaskPhase::Queued(_))),
                Action::StartPod(id) => {
                    let TaskPod { uid, from_api, bind_deadline: None, .. } =
                        self.table.tasks()[&id].pod().unwrap().clone()
                    else {
                        panic!("started before the bind")
                    };
                    assert!(self.pods.insert(uid.clone(), (Stage::Running, TaskStarting, None)).is_none(), "twice");
                    assert_eq!(self.shutdown_cause, None, "started while leaving");
                    self.from_api.extend(from_api.then(|| id.clone()));
                    self.writing.insert(id, uid);
                }
                Action::RemovePod(uid, removal) => self.pods.get_mut(&uid).unwrap().2 = removal.grace,
                Action::CloseOutput(id) => {
                    assert!(self.pods.get(&self.writing[&id]).is_none_or(|pod| pod.0 >= Stage::Released));
                    assert!(self.closing.insert(id));
                }
                Action::ForgetPod(_) | Action::RequestGrowth(_) | Action::Relist => {}
                Action::BeginShutdown(cause) => assert_eq!(self.shutdown_cause.replace(cause), None),
                Action::CleanUpNode => {
                    assert!(self.writing.is_empty());
                    self.cleaning_up = true;
                }
                Action::Exit { cleaned_up } => assert_eq!(self.exit.replace(cleaned_up), None),
            }
        }
        assert!(self.table.deadline().is_none_or(|deadline| deadline > self.now.since_boot), "it would spin");
        assert!(self.table.tasks().values().all(|task| task.unacknowledged.len() <= 4));
    }

    fn receive(&mut self, status: TaskStatus) {
        let id = status.task_id.clone();
        let saved: Task = serde_json::from_str(&self.checkpoint[&id]).unwrap();
        assert!(saved.unacknowledged.iter().any(|saved| saved.uuid == status.uuid), "sent before it was saved");
        assert!(self.statuses.values().flatten().all(|earlier| earlier.uuid != status.uuid));
        assert!(!status.state().is_terminal() || !self.writing.contains_key(&id), "ended with its output open");
        let rank = |state| [TaskStarting, TaskRunning].iter().position(|it| *it == state).unwrap_or(3);
        if let Some(last) = self.states(id.as_str()).pop() {
            assert!(!last.is_terminal() && rank(last) <= rank(status.state()), "{status:?} after {last:?}");
        }
        self.statuses.entry(id).or_default().push(status);
    }

    fn states(&self, task: &str) -> Vec<TaskState> {
        self.statuses.get(&task.into()).into_iter().flatten().map(TaskStatus::state).collect()
    }

    /// Ignores a report that a real kubelet would not send.
    fn report(&mut self, pod: u8, stage: Stage, state: TaskState, message: &str) {
        let Some(known) = self.pods.get_mut(&uid(pod)) else { return };
        if stage < known.0 || (stage == Stage::Gone && known.2.is_none()) {
            return;
        }
        known.0 = stage;
        if !known.1.is_terminal() {
            known.1 = if stage >= Stage::Stopped && !state.is_terminal() { TaskFailed } else { state };
        }
        let update = StatusUpdate { summary: Some(StatusSummary::default()), ..StatusUpdate::new(known.1, message) };
        if stage == Stage::Gone {
            self.pods.remove(&uid(pod));
        }
        self.apply(Event::Report(uid(pod), stage, update));
    }

    fn close_outputs(&mut self) {
        while let Some(id) = self.closing.pop_first() {
            self.writing.remove(&id);
            self.apply(Event::OutputClosed(id));
        }
    }

    fn acknowledge(&mut self, most: usize) {
        let statuses: Vec<_> = self.table.tasks().values().flat_map(|task| task.unacknowledged.clone()).collect();
        for status in statuses.into_iter().take(most) {
            self.apply(Event::Acknowledged(status.task_id, status.uuid.unwrap()));
        }
    }

    fn advance_by(&mut self, time: u64) {
        self.now.since_boot += seconds(time);
        self.apply(Event::Tick);
    }

    fn crash(&mut self) {
        let tasks = self.checkpoint.iter().map(|(id, text)| (id.clone(), serde_json::from_str(text).unwrap()));
        self.seeds += 1 << 32;
        let mut table = TaskTable::new(self.table.timeouts, self.seeds, self.now, None, tasks.collect());
        // Only a repeat from the agent needs these, and an agent repeats nothing over a new connection.
        table.completed = mem::take(&mut self.table.completed);
        self.table = table;
        // The first snapshot holds the pods of started tasks, and no other.
        self.pods.retain(|uid, _| self.writing.values().any(|started| started == uid));
        for uid in self.writing.values() {
            self.pods.entry(uid.clone()).or_insert((Stage::Running, TaskStarting, None)).2 = None;
        }
        self.closing.clear();
        self.cleaning_up = false;
        let first =
            if self.shutdown_cause.take().is_some() { Event::ShutDown(ShutdownCause::Signal) } else { Event::Tick };
        self.apply(first);
    }

    fn fatal_error(&mut self) {
        self.pods.clear();
        self.apply(Event::FatalError("no runtime".into()));
    }
}

#[test]
fn the_terminal_status_waits_for_the_pod_to_be_released_and_for_its_output() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.report(0, Stage::Running, TaskRunning, "");
    world.report(0, Stage::Stopped, TaskFinished, "");
    assert!(world.closing.is_empty());
    world.report(0, Stage::Released, TaskFinished, "");
    assert_eq!(world.states("a"), [TaskStarting, TaskRunning]);
    world.close_outputs();
    assert_eq!(world.states("a"), [TaskStarting, TaskRunning, TaskFinished]);
    assert_eq!(world.pods[&uid(0)].2, Some(Duration::ZERO));
}

#[test]
fn changes_within_one_state_wait_for_the_acknowledgement_and_only_the_last_is_sent() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    ["one", "two", "three"].into_iter().for_each(|message| world.report(0, Stage::Running, TaskRunning, message));
    world.acknowledge(9);
    world.acknowledge(9);
    assert_eq!(world.statuses[&"a".into()].iter().map(TaskStatus::message).collect::<Vec<_>>(), ["", "one", "three"]);
}

#[test]
fn a_kill_policy_replaces_the_pods_grace_and_a_second_kill_can_only_shorten_it() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    for (policy, grace) in [(Some(100), 100), (None, 30), (Some(50), 30), (Some(0), 0)] {
        world.apply(Event::Kill("a".into(), policy.map(seconds)));
        assert_eq!(world.pods[&uid(0)].2, Some(seconds(grace)));
    }
    world.report(0, Stage::Gone, TaskFinished, "");
    world.close_outputs();
    assert_eq!(world.states("a"), [TaskStarting, TaskKilled]);
}

#[test]
fn a_running_task_that_is_stopping_stays_running_and_becomes_unhealthy() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.report(0, Stage::Running, TaskRunning, "");
    world.apply(Event::Kill("a".into(), None));
    let last = world.statuses[&"a".into()].last().unwrap();
    assert_eq!((last.state(), last.healthy, last.message()), (TaskRunning, Some(false), "stopping: killed on request"));
}

#[test]
fn a_restarted_child_gives_a_killed_pod_what_is_left_of_its_grace() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.apply(Event::Kill("a".into(), None));
    world.advance_by(12);
    world.crash();
    assert_eq!(world.pods[&uid(0)].2, Some(seconds(18)));
}

#[test]
fn a_pod_that_finished_before_the_kill_keeps_its_result() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.report(0, Stage::Stopped, TaskFinished, "");
    world.apply(Event::Kill("a".into(), None));
    world.report(0, Stage::Gone, TaskFinished, "");
    world.close_outputs();
    assert_eq!(world.states("a"), [TaskStarting, TaskFinished]);
}

#[test]
fn a_repeated_launch_changes_nothing_and_an_unknown_kill_is_answered_once() {
    let mut world = World::new(TIMEOUTS);
    for _ in 0..2 {
        world.apply(launch("a", 0));
        world.apply(Event::Kill("unknown".into(), None));
        world.acknowledge(9);
    }
    assert_eq!((world.states("a"), world.states("unknown")), (vec![TaskStarting], vec![TaskKilled]));
}

#[test]
fn a_second_task_for_a_pod_fails_while_the_pod_runs_and_waits_while_it_is_removed() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.apply(launch("b", 0));
    assert_eq!(world.states("b"), [TaskFailed]);
    world.report(0, Stage::Released, TaskFailed, "");
    world.close_outputs();
    world.apply(launch("c", 0));
    assert!(world.writing.is_empty());
    world.report(0, Stage::Gone, TaskFailed, "");
    assert_eq!(world.writing.keys().collect::<Vec<_>>(), [&"c".into()]);
}

#[test]
fn the_idle_timer_waits_for_an_absent_agent_but_not_for_an_acknowledgement_and_a_late_task_is_dropped() {
    let mut world = World::new(TIMEOUTS);
    world.advance_by(599);
    world.apply(Event::Rejected("a".into(), "no pod".into()));
    world.apply(Event::Disconnected);
    world.advance_by(59);
    world.apply(Event::Subscribed(CAPABILITIES));
    world.advance_by(599);
    assert_eq!(world.shutdown_cause, None);
    world.advance_by(1);
    assert_eq!(world.shutdown_cause, Some(ShutdownCause::Idle));
    world.apply(launch("b", 0));
    world.apply(Event::NodeCleanedUp);
    assert_eq!((world.states("b"), world.exit), (vec![TaskDropped], None));
    world.acknowledge(2);
    assert_eq!(world.exit, Some(true));
    assert_eq!(World::new(Timeouts { idle: None, ..TIMEOUTS }).table.deadline(), None);
}

#[test]
fn the_disconnect_timer_counts_from_the_break_and_not_from_each_failed_attempt() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.apply(Event::Disconnected);
    world.advance_by(59);
    world.apply(Event::Subscribed(CAPABILITIES));
    for _ in 0..60 {
        assert_eq!(world.shutdown_cause, None);
        world.apply(Event::Disconnected);
        world.advance_by(1);
    }
    assert_eq!((world.shutdown_cause, world.pods[&uid(0)].2), (Some(ShutdownCause::Disconnected), Some(seconds(30))));

    let mut world = World::new(Timeouts { disconnect: Duration::ZERO, ..TIMEOUTS });
    world.apply(Event::Disconnected);
    assert_eq!(world.shutdown_cause, Some(ShutdownCause::Disconnected));
}

#[test]
fn shutdown_fits_the_grace_into_mesos_period_and_leaves_a_stuck_pod_to_the_warden() {
    let mut world = World::new(TIMEOUTS);
    world.apply(launch("a", 0));
    world.apply(Event::ShutDown(ShutdownCause::Mesos));
    assert_eq!(world.pods[&uid(0)].2, Some(seconds(7)));
    world.advance_by(37);
    assert_eq!((world.states("a"), world.exit), (vec![TaskStarting], Some(false)));
}

#[test]
fn a_fatal_error_fails_every_task_and_then_the_executor_exits() {
    let mut world = World::new(TIMEOUTS);
    world.fatal_error();
    assert_eq!(world.shutdown_cause, None);
    for task in ["a", "b"] {
        world.apply(launch(task, 0));
        assert_eq!((world.states(task), world.statuses[&task.into()][0].message()), (vec![TaskFailed], "no runtime"));
    }
    assert_eq!(world.shutdown_cause, Some(ShutdownCause::FatalError));
}

#[test]
fn a_pod_from_an_api_server_starts_only_once_bound_and_stays_after_its_task() {
    let mut world = World::new(TIMEOUTS);
    for (task, pod) in [("bound", 0), ("unbound", 1), ("deleted", 2)] {
        world.apply(Event::Launch(task.into(), task_pod(pod, Some(seconds(300)))));
    }
    world.apply(Event::PodDeleted("deleted".into(), Removal::default()));
    assert_eq!((world.pods.len(), world.table.deadline()), (0, Some(RELIST_INTERVAL)));
    world.apply(Event::Bound("bound".into()));
    world.apply(Event::BindBlocked(Some("no signer".into())));
    world.advance_by(300);
    assert!(world.statuses[&"unbound".into()][1].message().ends_with("--bind-timeout: no signer"));
    world.report(0, Stage::Released, TaskFinished, "");
    world.close_outputs();
    assert_eq!(
        ["bound", "unbound", "deleted"].map(|task| world.states(task)[1]),
        [TaskFinished, TaskFailed, TaskKilled]
    );
    assert_eq!(world.pods, [(uid(0), (Stage::Released, TaskFinished, None))].into());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn whatever_happens_every_task_gets_one_terminal_status_and_the_executor_can_exit(
        steps in prop::collection::vec((0..100_u8, 0..8_u8, 0..20_u8), 0..80),
    ) {
        const STAGES: [Stage; 5] = [Stage::Running, Stage::Stopping, Stage::Stopped, Stage::Released, Stage::Gone];
        let mut world = World::new(TIMEOUTS);
        let mut named = BTreeSet::new();
        for (kind, task, variety) in steps {
            let (id, pod) = (format!("task-{task}"), task % 3);
            if kind < 30 {
                named.insert(id.clone());
            }
            match kind {
                0..14 => world.apply(launch(&id, pod)),
                14..20 => world.apply(Event::Launch(id.into(), task_pod(pod, Some(world.now.since_boot + seconds(15))))),
                20..22 => world.apply(Event::Rejected(id.into(), "no pod".into())),
                22..30 => world.apply(Event::Kill(id.into(), (variety < 10).then(|| seconds(variety.into())))),
                30..45 => world.report(pod, Stage::Running, [TaskStarting, TaskRunning][usize::from(variety % 2)], &variety.to_string()),
                45..62 => world.report(pod, STAGES[usize::from(variety % 5)], [TaskRunning, TaskFinished][usize::from(variety % 2)], ""),
                62..72 => world.close_outputs(),
                72..82 => world.acknowledge(variety.into()),
                82..84 => world.apply(Event::Disconnected),
                84..86 => world.apply(Event::Subscribed(CAPABILITIES)),
                86..90 => world.apply(Event::Bound(id.into())),
                90..94 => world.advance_by(variety.into()),
                94..98 => world.crash(),
                98 => world.apply(Event::ShutDown(ShutdownCause::Mesos)),
                _ => world.fatal_error(),
            }
            // The warden has taken over, and Mesos ends the tasks.
            if world.exit == Some(false) {
                return Ok(());
            }
        }
        world.apply(Event::ShutDown(ShutdownCause::Signal));
        for _ in 0..2 {
            (0..3).for_each(|pod| world.report(pod, Stage::Gone, TaskFailed, ""));
            (0..3).for_each(|pod| world.report(pod, Stage::Released, TaskFailed, ""));
            world.close_outputs();
        }
        prop_assert!(world.cleaning_up);
        world.pods.retain(|uid, _| !world.table.task_of(uid).is_some_and(|id| world.from_api.contains(id)));
        world.apply(Event::NodeCleanedUp);
        world.acknowledge(usize::MAX);
        prop_assert_eq!((world.exit, world.checkpoint.len(), world.pods.len()), (Some(true), 0, 0));
        for task in named {
            prop_assert_eq!(world.states(&task).iter().filter(|state| state.is_terminal()).count(), 1);
        }
    }
}

#[test]
fn an_overdue_bind_has_the_node_list_again_until_it_is_seen() {
    let at = |second| Now { since_boot: seconds(second), ..Now::default() };
    let mut table = TaskTable::new(TIMEOUTS, 0, at(0), None, BTreeMap::new());
    table.handle_event(at(0), Event::Subscribed(CAPABILITIES));
    table.handle_event(at(0), Event::Launch("t".into(), task_pod(1, Some(seconds(300)))));
    for second in [10, 20] {
        assert_eq!(table.deadline(), Some(seconds(second)));
        assert_eq!(table.handle_event(at(second), Event::Tick), [Action::Relist]);
    }
    table.handle_event(at(21), Event::Bound("t".into()));
    assert_eq!(table.deadline(), None);
}

#[test]
fn the_idle_timer_begins_only_when_the_last_finished_pod_is_deleted() {
    let at = |second| Now { since_boot: seconds(second), ..Now::default() };
    let mut table = TaskTable::new(TIMEOUTS, 0, at(0), None, BTreeMap::new());
    table.handle_event(at(0), Event::Subscribed(CAPABILITIES));
    table.handle_event(at(0), Event::HasApiPods(true));
    assert_eq!((table.handle_event(at(9000), Event::Tick), table.deadline()), (vec![], None));
    table.handle_event(at(9000), Event::HasApiPods(false));
    assert_eq!(table.deadline(), Some(seconds(9600)));
}

#[test]
fn a_start_task_ends_once_the_kubelet_runs_or_cannot_run() {
    for (event, state, shutdown_cause) in [
        (Event::KubeletStarted, TaskFinished, None),
        (Event::FatalError("no runtime".into()), TaskFailed, Some(ShutdownCause::FatalError)),
        (Event::ShutDown(ShutdownCause::Drained), TaskDropped, Some(ShutdownCause::Drained)),
        (Event::Kill("start".into(), None), TaskKilled, None),
    ] {
        let mut world = World::new(TIMEOUTS);
        world.apply(Event::LaunchWithoutPod("start".into()));
        assert!(world.statuses.is_empty());
        world.apply(event);
        world.apply(Event::KubeletStarted);
        let states = Vec::from_iter(world.statuses.values().flatten().map(TaskStatus::state));
        assert_eq!((states, world.shutdown_cause), (vec![state], shutdown_cause));
    }
}
