//! The core's behaviour towards Mesos, call by call, and what other tests need to drive it.

mod pending;
mod takeover;
mod upkeep;

use std::time::{Duration, Instant};

use mesolet_contract::{ContainerState, ContainerSummary, ExecutorSpec, KubeletSettings, Program, Role};
use mesolet_pod::{Bundle, Companions, PodUid};
use mesolet_proto::resources::{Resources, parse_resources};
use mesolet_proto::v1::master::response::{get_agents, get_executors};
use mesolet_proto::v1::scheduler::{Call, Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, AgentInfo, Offer, OfferId, TaskInfo, TaskState, TaskStatus};
use serde_json::{Value, json};

use super::{Action, Core, Notice, Survey};
use crate::Policy;
use crate::policy::Launching;

pub(crate) fn resources(text: &str) -> Resources {
    parse_resources(text).unwrap().into()
}

pub(crate) fn launching(generation: u64) -> Launching {
    let program = Program::Installed("mesolet".to_owned());
    // Each scheduler of a framework describes its executors differently, as after an upgrade.
    let executor = ExecutorSpec { program, args: vec![format!("--{generation}")], shutdown_grace: Duration::ZERO };
    Launching {
        executor,
        settings: KubeletSettings { generation, ..<_>::default() },
        output_to_sandbox: false,
        rollout: None,
    }
}

pub(crate) fn bundle(name: &str, uid: &str, mut metadata: Value, spec: Value) -> Bundle {
    metadata["name"] = json!(name);
    let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    Bundle::new(PodUid::new(uid).unwrap(), pod, Companions::default())
}

pub(crate) fn running_container() -> ContainerSummary {
    let (name, state) = ("c".to_owned(), ContainerState::Running);
    ContainerSummary { name, role: Role::Main, id: None, restarts: 0, ready: true, state, last_exit: None }
}

pub(crate) mod events {
    use mesolet_proto::v1::{ExecutorId, FrameworkId};

    use super::*;

    pub(crate) fn of(kind: event::Type) -> Event {
        Event { r#type: Some(kind.into()), ..Event::default() }
    }

    pub(crate) fn subscribed(id: &str) -> Event {
        let subscribed = Some(event::Subscribed { framework_id: FrameworkId::new(id), ..<_>::default() });
        Event { subscribed, ..of(event::Type::Subscribed) }
    }

    pub(crate) fn offers(offers: Vec<Offer>) -> Event {
        Event { offers: Some(event::Offers { offers }), ..of(event::Type::Offers) }
    }

    pub(crate) fn update(status: TaskStatus) -> Event {
        Event { update: Some(event::Update { status }), ..of(event::Type::Update) }
    }

    pub(crate) fn failure(agent: &AgentId, executor_id: Option<ExecutorId>) -> Event {
        let failure = Some(event::Failure { agent_id: Some(agent.clone()), executor_id, status: None });
        Event { failure, ..of(event::Type::Failure) }
    }
}

/// A core that is subscribed to a master with two agents, `a` and `b`, of 2.1 cpus each.
struct Bench {
    core: Core,
    now: Instant,
    calls: Vec<Call>,
    notices: Vec<Notice>,
    launched: Vec<TaskInfo>,
    offers_made: u32,
    /// What a survey finds. Each agent is an ID and a host name.
    agents: Vec<(&'static str, &'static str)>,
    executors: Vec<get_executors::Executor>,
}

impl Bench {
    fn new() -> Self {
        let core = Core::new(Policy::example(), launching(1), None, None, 0);
        let mut bench = Self {
            core,
            now: Instant::now(),
            calls: vec![],
            notices: vec![],
            launched: vec![],
            offers_made: 0,
            agents: vec![("a", "a"), ("b", "b")],
            executors: vec![],
        };
        bench.hear(events::subscribed("f"));
        assert_eq!(bench.said(), ["SUPPRESS"]);
        bench
    }

    fn step(&mut self) {
        self.core.advance(self.now);
        self.notices.extend(std::iter::from_fn(|| self.core.next_notice()));
        for action in self.core.take_actions() {
            let Action::Call(call) = action else {
                let agent = |&(id, host): &(&str, &str)| get_agents::Agent {
                    agent_info: AgentInfo { id: Some(id.into()), hostname: host.to_owned(), ..<_>::default() },
                    total_resources: resources("cpus:2.1;mem:1000").to_vec(),
                    ..<_>::default()
                };
                let (agents, executors) = (self.agents.iter().map(agent).collect(), self.executors.clone());
                self.core.surveyed(self.now, Some(Survey { agents, executors, ..<_>::default() }));
                self.step();
                continue;
            };
            let operations = call.accept.iter().flat_map(|accept| &accept.operations);
            self.launched.extend(operations.flat_map(|it| it.launch.clone().unwrap().task_infos));
            self.calls.push(*call);
        }
    }

    fn hear(&mut self, event: Event) {
        self.core.hear(self.now, event);
        self.step();
    }

    fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.core.deadline().filter(|deadline| *deadline <= end) {
            self.now = self.now.max(deadline);
            self.step();
        }
        self.now = end;
    }

    /// The calls since the last look: an `ACCEPT` with its pods, and a `DECLINE` with its seconds.
    fn said(&mut self) -> Vec<String> {
        let brief = |call: Call| match (&call.accept, &call.decline) {
            (Some(accept), _) => {
                let tasks = &accept.operations[0].launch.as_ref().unwrap().task_infos;
                let names: Vec<_> = tasks.iter().map(|task| task.name.replace(".default", "")).collect();
                format!("ACCEPT {} {}", tasks[0].agent_id, names.join(","))
            }
            (_, Some(decline)) => format!("DECLINE {}", decline.filters.unwrap().refuse_seconds()),
            _ => call.r#type().as_str_name().to_owned(),
        };
        self.calls.drain(..).map(brief).collect()
    }

    fn add_with(&mut self, name: &str, cpu: &str, metadata: Value, mut spec: Value) {
        spec["containers"] = json!([{"name": "c", "resources": {"requests": {"cpu": cpu}}}]);
        self.core.upsert_from_api(self.now, bundle(name, name, metadata, spec), None);
        self.step();
    }

    fn add(&mut self, name: &str, cpu: &str) {
        self.add_with(name, cpu, json!({}), json!({}));
    }

    fn offer_of(&mut self, agent: &str, cpus: f64) -> Offer {
        self.offers_made += 1;
        let executor =
            self.launched.iter().rfind(|task| task.agent_id.as_str() == agent).and_then(|it| it.executor.clone());
        Offer {
            id: OfferId::new(self.offers_made.to_string()),
            agent_id: agent.into(),
            hostname: agent.to_owned(),
            resources: resources(&format!("cpus:{cpus};mem:400")).to_vec(),
            executor_ids: executor.into_iter().map(|info| info.executor_id).collect(),
            ..Offer::default()
        }
    }

    fn offer(&mut self, offers: &[(&str, f64)]) {
        let offers = offers.iter().map(|(agent, cpus)| self.offer_of(agent, *cpus)).collect();
        self.hear(events::offers(offers));
    }

    fn status(&mut self, name: &str, state: TaskState, source: Source) {
        let task = self.launched.iter().rfind(|task| task.name == format!("{name}.default")).unwrap();
        let (task_id, agent_id) = (task.task_id.clone(), Some(task.agent_id.clone()));
        let uuid = (source != Source::Master).then(|| vec![state as u8]);
        self.hear(events::update(TaskStatus {
            task_id,
            agent_id,
            uuid,
            state: state.into(),
            source: Some(source.into()),
            ..<_>::default()
        }));
    }

    fn reason(&self, name: &str) -> &str {
        let about = self.notices.iter().rev().find_map(|notice| match notice {
            Notice::Pending(uid, _, explanation) if uid.as_str() == name => Some(explanation.message.as_str()),
            _ => None,
        });
        about.unwrap_or_default()
    }

    fn victims(&self) -> Vec<&str> {
        let victims = self.notices.iter().filter_map(|notice| match notice {
            Notice::Preempted { victim, .. } => Some(victim.as_str()),
            _ => None,
        });
        victims.collect()
    }

    /// Runs pods of one cpu each, given as agent, name and priority.
    fn fill(&mut self, pods: &[(&str, &str, i32)]) {
        for (index, (agent, name, priority)) in pods.iter().enumerate() {
            self.add_with(name, "1", json!({"labels": {"app": name}}), json!({"priority": priority}));
            let first = pods[..index].iter().all(|(other, ..)| other != agent);
            self.offer(&[(agent, if first { 2.1 } else { 1.0 })]);
            self.status(name, TaskState::TaskRunning, Source::Executor);
        }
        self.pass(1);
        self.said();
    }
}

#[test]
fn offers_are_asked_for_once_merged_shared_and_then_suppressed() {
    let mut bench = Bench::new();
    ["one", "two", "three"].into_iter().for_each(|name| bench.add(name, "600m"));
    assert_eq!(bench.said(), ["REVIVE"]);
    bench.offer(&[("a", 1.0), ("a", 0.9)]);
    assert_eq!(bench.said(), ["ACCEPT a one,two,three", "SUPPRESS"]);
    assert!(bench.launched.iter().all(|task| task.executor == bench.launched[0].executor));
}

#[test]
fn a_stream_of_pods_revives_at_gaps_that_double_and_a_pause_ends_that() {
    let (mut bench, mut revived_at) = (Bench::new(), Vec::new());
    for millis in (0..2000).chain(4000..4100).step_by(10) {
        bench.now += Duration::from_millis(if millis == 4000 { 2010 } else { 10 });
        bench.add(&format!("p{millis}"), "1");
        revived_at.extend(bench.said().contains(&"REVIVE".to_owned()).then_some(millis));
    }
    assert_eq!(revived_at, [0, 50, 150, 350, 750, 1250, 1750, 4000, 4050]);
}

#[test]
fn a_pod_that_fits_nowhere_has_offers_declined_for_long_and_blocks_no_other() {
    let mut bench = Bench::new();
    bench.add("huge", "64");
    bench.offer(&[("a", 2.1), ("b", 2.1)]);
    bench.pass(100);
    assert_eq!(bench.said(), ["REVIVE", "DECLINE 120"]);
    assert_eq!(bench.reason("huge"), "needs 64 cpus; the largest agent has 2.1");
    bench.add("small", "1");
    bench.offer(&[("a", 2.1)]);
    assert_eq!(bench.said(), ["REVIVE", "ACCEPT a small"]);
}

#[test]
fn no_offers_are_told_from_offers_that_do_not_fit_and_only_after_a_while() {
    let mut bench = Bench::new();
    bench.add("web", "1");
    bench.pass(1);
    assert_eq!(bench.reason("web"), "");
    bench.pass(2);
    assert!(bench.reason("web").starts_with("no offers are coming"), "{}", bench.reason("web"));
    bench.offer(&[("a", 0.5), ("b", 0.7)]);
    bench.pass(1);
    assert_eq!(bench.reason("web"), "needs 1 cpus; the most on offer is 0.7");
}

#[test]
fn a_rescinded_offer_is_not_answered() {
    let mut bench = Bench::new();
    bench.add("web", "1");
    let offer = bench.offer_of("a", 2.1);
    bench.core.hear(bench.now, events::offers(vec![offer.clone()]));
    bench.hear(Event { rescind: Some(event::Rescind { offer_id: offer.id }), ..events::of(event::Type::Rescind) });
    assert_eq!(bench.said(), ["REVIVE"]);
}

#[test]
fn a_launch_that_races_the_executors_exit_goes_to_a_new_executor() {
    let mut bench = Bench::new();
    bench.fill(&[("a", "first", 0)]);
    bench.status("first", TaskState::TaskFinished, Source::Executor);
    bench.add("second", "1");
    bench.offer(&[("a", 2.0)]);
    bench.status("second", TaskState::TaskDropped, Source::Agent);
    bench.pass(1);
    let offer = Offer { executor_ids: vec![], ..bench.offer_of("a", 2.1) };
    bench.hear(events::offers(vec![offer]));
    let executors: Vec<_> = bench.launched.iter().map(|task| task.executor.clone().unwrap().executor_id).collect();
    assert!(executors[0] == executors[1] && executors[1] != executors[2], "{executors:?}");
    assert_ne!(bench.launched[1].task_id, bench.launched[2].task_id);
}

#[test]
fn reconciliation_is_explicit_with_backoff_until_answered_and_then_implicit() {
    let mut bench = Bench::new();
    bench.fill(&[("a", "web", 0)]);
    bench.core.disconnected();
    bench.hear(events::subscribed("f"));
    bench.pass(8);
    let named = |calls: &[Call]| {
        calls.iter().filter_map(|it| it.reconcile.as_ref()).map(|it| it.tasks.len()).collect::<Vec<_>>()
    };
    assert_eq!(named(&bench.calls), [1; 4], "at 0, 1, 3 and 7 s");
    bench.status("web", TaskState::TaskRunning, Source::Master);
    bench.pass(60);
    assert_eq!(named(&bench.calls), [1, 1, 1, 1, 0]);
}

#[test]
fn a_task_that_ended_on_an_unreachable_agent_ends_by_its_own_status_and_not_the_masters() {
    let mut bench = Bench::new();
    bench.fill(&[("a", "job", 0)]);
    bench.status("job", TaskState::TaskUnreachable, Source::Master);
    bench.hear(events::update(TaskStatus {
        task_id: bench.launched[0].task_id.clone(),
        state: TaskState::TaskFailed.into(),
        reason: Some(Reason::AgentReregistered.into()),
        ..<_>::default()
    }));
    let endings = |bench: &Bench| bench.notices.iter().filter(|notice| matches!(notice, Notice::Ended(..))).count();
    assert_eq!(endings(&bench), 0);
    bench.status("job", TaskState::TaskFailed, Source::Executor);
    assert_eq!(endings(&bench), 1);
}

#[test]
fn a_kill_is_repeated_can_be_shortened_and_ends_with_the_task() {
    let mut bench = Bench::new();
    bench.fill(&[("a", "web", 0)]);
    let uid = PodUid::new("web").unwrap();
    for grace in [None, Some(Duration::ZERO), Some(Duration::from_secs(9))] {
        bench.core.remove(bench.now, &uid, grace);
        bench.pass(2);
    }
    bench.status("web", TaskState::TaskKilled, Source::Executor);
    bench.pass(60);
    let grace = |kill: &call::Kill| kill.kill_policy.map(|policy| policy.grace_period.unwrap().nanoseconds);
    let kills: Vec<_> = bench.calls.iter().filter_map(|call| call.kill.as_ref()).map(grace).collect();
    assert_eq!(kills, [None, None, Some(0), Some(0)]);
}

fn member(bench: &mut Bench, name: &str) {
    let metadata = json!({
        "labels": {"scheduling.x-k8s.io/pod-group": "ring"},
        "annotations": {"k8s.mesosphere.io/pod-group-min-size": "2"},
    });
    bench.add_with(name, "1500m", metadata, json!({}));
}

#[test]
fn a_gang_launches_whole_from_offers_that_came_apart() {
    let mut bench = Bench::new();
    member(&mut bench, "one");
    bench.offer(&[("a", 2.1), ("b", 2.1)]);
    bench.pass(3);
    assert_eq!(bench.said(), ["REVIVE", "DECLINE 120"]);
    assert_eq!(bench.reason("one"), "its group ring needs 2 pods, and has 1");
    member(&mut bench, "two");
    bench.offer(&[("a", 2.1)]);
    bench.pass(1);
    assert_eq!(bench.said(), ["REVIVE"]);
    bench.offer(&[("b", 2.1)]);
    assert_eq!(bench.said(), ["ACCEPT a one", "ACCEPT b two", "SUPPRESS"]);
    assert_eq!(bench.notices.iter().filter(|notice| matches!(notice, Notice::Launched(..))).count(), 2);
}

#[test]
fn a_gang_that_cannot_launch_gives_its_offers_back_and_lets_others_by() {
    let mut bench = Bench::new();
    ["one", "two"].into_iter().for_each(|name| member(&mut bench, name));
    bench.pass(1);
    bench.said();
    bench.offer(&[("a", 2.1), ("b", 1.0)]);
    assert_eq!(bench.said(), ["DECLINE 120"], "only b");
    bench.pass(5);
    assert_eq!(bench.said(), ["DECLINE 120"]);
    assert_eq!(bench.reason("two"), "its group ring needs room for 2 pods at once, and offers hold 1");
    bench.pass(15);
    bench.offer(&[("a", 2.1)]);
    assert_eq!(bench.said(), ["REVIVE"]);
    bench.add("small", "1");
    assert_eq!(bench.said(), ["ACCEPT a small"]);
}

#[test]
fn higher_priority_goes_first() {
    let mut bench = Bench::new();
    bench.add("early", "2");
    bench.add_with("urgent", "2", json!({}), json!({"priority": 5}));
    bench.offer(&[("a", 2.1)]);
    assert_eq!(bench.said(), ["REVIVE", "ACCEPT a urgent"]);
}

#[test]
fn preemption_takes_the_least_that_will_do_and_keeps_the_room_for_its_pod() {
    let mut bench = Bench::new();
    bench.fill(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
    bench.add_with("meek", "1", json!({}), json!({"priority": 8, "preemptionPolicy": "Never"}));
    bench.pass(10);
    assert_eq!(bench.victims(), [""; 0]);
    bench.add_with("urgent", "2", json!({}), json!({"priority": 9}));
    bench.pass(10);
    assert_eq!(bench.victims(), ["mid", "low"]);

    bench.said();
    bench.status("low", TaskState::TaskKilled, Source::Executor);
    bench.offer(&[("a", 1.0)]);
    bench.status("mid", TaskState::TaskKilled, Source::Executor);
    bench.offer(&[("a", 2.0)]);
    assert_eq!(bench.said()[..4], ["ACKNOWLEDGE", "DECLINE 120", "ACKNOWLEDGE", "ACCEPT a urgent"]);
}

#[test]
fn a_nomination_ends_when_its_agent_goes() {
    let mut bench = Bench::new();
    bench.fill(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
    bench.add_with("urgent", "2", json!({}), json!({"priority": 9}));
    bench.pass(10);
    assert_eq!(bench.victims(), ["mid", "low"]);

    bench.status("low", TaskState::TaskGoneByOperator, Source::Master);
    bench.status("mid", TaskState::TaskGoneByOperator, Source::Master);
    bench.agents.remove(0);
    bench.hear(events::failure(&"a".into(), None));
    bench.pass(5);
    assert!(bench.notices.iter().any(|notice| matches!(notice, Notice::Nominated(_, None))));
}

#[test]
fn preemption_prefers_a_more_important_victim_to_breaking_a_budget() {
    for (allowed, expected) in [(1, "low"), (0, "three")] {
        let mut bench = Bench::new();
        bench.fill(&[("a", "mid", 5), ("a", "low", 1), ("b", "peer", 9), ("b", "three", 3)]);
        let status =
            json!({"disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1});
        let budget = json!({"spec": {"selector": {"matchLabels": {"app": "low"}}}, "status": status});
        let name = mesolet_pod::PodName { namespace: "default".to_owned(), name: "low".to_owned() };
        bench.core.set_budget(&name, Some(&serde_json::from_value(budget).unwrap()));
        bench.add_with("urgent", "1", json!({}), json!({"priority": 9}));
        bench.pass(10);
        assert_eq!(bench.victims(), [expected]);
    }
}
