//! Connects the scheduler to the models of Mesos and the API server, through unreliable links.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fastrand::Rng;
use mesolet_kubeapi::Watched;
use mesolet_pod::{PodBundle, PodUid};
use mesolet_podsource::Update;
use mesolet_proto::v1::FrameworkId;
use mesolet_proto::v1::scheduler::{call, event};
use serde_json::json;

use super::api::FakeApiServer;
use super::mesos::{AgentState, FakeMesos};
use crate::cluster::nodes::object::{NodeOwner, ObservedNode};
use crate::cluster::nodes::saved::SavedNode;
use crate::cluster::nodes::{NodeController, NodeWrite};
use crate::cluster::pods::{PodController, PodWrite};
use crate::cluster::work_queue::WriteFailed;
use crate::core::tests::launch_config;
use crate::core::{Action, AgentList, Core, Notice};
use crate::manifests::{Journal, ManifestController, ManifestKind};
use crate::{AgentSelector, Policy};

/// A deliberate fault in the scheduler, which the checks must detect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum InjectedBug {
    None,
    TreatUnreachableAsDead,
    AcknowledgeBeforeStoring,
    ForgetLaunches,
    ForgetPastTasks,
}

/// The state that is lost when the scheduler restarts.
struct Scheduler {
    manifests: ManifestController,
    cluster: Option<(PodController, NodeController)>,
    agent_list: Option<AgentList>,
}

enum PendingWrite {
    Pod(PodUid, PodWrite),
    Node(String, NodeWrite),
}

pub(super) struct Simulation {
    pub(super) now: Instant,
    pub(super) mesos: FakeMesos,
    pub(super) api: FakeApiServer,
    pub(super) manifests: BTreeMap<(ManifestKind, String), PodBundle>,
    pub(super) journal: Journal,
    saved_nodes: Vec<SavedNode>,
    /// The manifests whose pods have run, and those pods.
    pub(super) has_run: BTreeMap<PodUid, BTreeSet<PodUid>>,
    /// The pods that were bound with no answer to the scheduler, which learns of it only when its watch catches up.
    pub(super) unanswered_binds: BTreeSet<PodUid>,
    pub(super) with_api: bool,
    pub(super) keeps_executors: bool,
    scheduler: Scheduler,
    /// The writes in flight, each with whether the scheduler that sent it is still running.
    writes: Vec<(PendingWrite, bool)>,
    pub(super) random: Rng,
    pub(super) serial: u32,
    faulty: bool,
    bug: InjectedBug,
    trace: bool,
}

fn idle_scheduler(now: Instant) -> Scheduler {
    let core = Core::new(Policy::example(), launch_config(0), None, None, 0);
    Scheduler { manifests: ManifestController::new(now, core, Journal::default()), cluster: None, agent_list: None }
}

impl Simulation {
    /// Odd seeds have an API server, and even ones a directory. Both have static pods. With an API server, one seed in
    /// three starts executors on demand.
    pub(super) fn new(seed: u64, bug: InjectedBug, trace: bool) -> Self {
        let now = Instant::now();
        let mut simulation = Self {
            now,
            mesos: FakeMesos::default(),
            api: FakeApiServer::default(),
            manifests: BTreeMap::new(),
            journal: Journal::default(),
            saved_nodes: Vec::new(),
            has_run: BTreeMap::new(),
            unanswered_binds: BTreeSet::new(),
            with_api: seed % 2 == 1,
            keeps_executors: seed % 2 == 1 && seed % 6 != 5,
            scheduler: idle_scheduler(now),
            writes: Vec::new(),
            random: Rng::with_seed(seed),
            serial: 0,
            faulty: true,
            bug,
            trace,
        };
        (0..2).for_each(|_| simulation.mesos.add_agent());
        simulation.restart_scheduler();
        (0..2).for_each(|_| simulation.edit_pod());
        simulation
    }

    pub(super) fn core(&mut self) -> &mut Core {
        &mut self.scheduler.manifests.core
    }

    pub(super) fn log(&self, text: std::fmt::Arguments) {
        if self.trace {
            println!("{text}");
        }
    }

    /// Whether a fault of this likelihood happens. Never, once the faults have ended.
    pub(super) fn chance(&mut self, percent: u8) -> bool {
        self.faulty && self.random.u8(..100) < percent
    }

    pub(super) fn restart_scheduler(&mut self) {
        self.mesos.disconnect();
        self.writes.iter_mut().for_each(|(_, writer_is_alive)| *writer_is_alive = false);
        self.journal.generation += 1;
        let (now, mut journal) = (self.now, self.journal.clone());
        if self.bug == InjectedBug::ForgetLaunches {
            let no_runs =
                json!({"version": 1, "framework": journal.framework, "generation": journal.generation, "runs": []});
            journal = Journal::decode(no_runs.to_string().as_bytes()).unwrap();
        }
        let unreachable_timeout = (self.bug == InjectedBug::TreatUnreachableAsDead).then_some(Duration::ZERO);
        let policy = Policy { unreachable_timeout, ..Policy::example() };
        let (id, interval) = (journal.framework.clone().map(FrameworkId::new), Some(Duration::from_secs(60)));
        let (timeout, sha256) = (Duration::from_secs(60), vec![String::new()]);
        let mut launch_config = launch_config(journal.generation);
        launch_config.rollout = Some(crate::RolloutPolicy { parallelism: 2, timeout, max_failures: 9, sha256 });
        let mut core = Core::new(policy, launch_config, id, interval, self.random.u64(..));
        let cluster = self.with_api.then(|| {
            core.use_api_server(None);
            if self.keeps_executors {
                core.keep_executors();
            }
            let mut pods = PodController::new("default-scheduler".to_owned());
            let owner = NodeOwner { framework: journal.framework.clone(), ..NodeOwner::default() };
            let mut nodes = NodeController::new(AgentSelector::default(), 250, owner, self.saved_nodes.clone());
            let listed_nodes = self.api.nodes.values().map(ObservedNode::of).collect();
            nodes.handle_watch(now, &mut core, Watched::Listed(listed_nodes));
            pods.handle_watch(now, &mut core, &nodes, Watched::Listed(self.api.pods.values().cloned().collect()));
            (self.api.pod_events, self.api.node_events) = Default::default();
            (pods, nodes)
        });
        self.scheduler =
            Scheduler { manifests: ManifestController::new(now, core, journal), cluster, agent_list: None };
        [ManifestKind::Ordinary, ManifestKind::Static].into_iter().for_each(|kind| self.send_manifests(kind));
    }

    pub(super) fn send_manifests(&mut self, kind: ManifestKind) {
        let all = self.manifests.iter().filter(|((of, _), _)| *of == kind).map(|(_, bundle)| bundle.clone());
        self.scheduler.manifests.handle_update(self.now, kind, Update::Snapshot(all.collect()));
    }

    /// As the service's loop does after each event.
    fn run_scheduler(&mut self) -> Result<(), String> {
        let (now, Scheduler { manifests, cluster, agent_list }) = (self.now, &mut self.scheduler);
        loop {
            if let Some((pods, nodes)) = cluster {
                nodes.handle_timeout(now, &mut manifests.core);
                for node in nodes.poll_agent_changes() {
                    pods.handle_node_change(now, &mut manifests.core, nodes, &node);
                }
                pods.handle_timeout(now, &mut manifests.core, nodes);
            }
            let notices = manifests.advance(now);
            notices.iter().filter(|_| self.trace).for_each(|notice| println!("    {:.200}", format!("{notice:?}")));
            let Some((pods, nodes)) = cluster.as_mut().filter(|_| !notices.is_empty()) else { break };
            for notice in &notices {
                nodes.handle_notice(now, &mut manifests.core, notice);
                pods.handle_notice(now, &mut manifests.core, nodes, notice);
                if let (Notice::Ended(uid, _), InjectedBug::AcknowledgeBeforeStoring) = (notice, self.bug) {
                    manifests.core.acknowledge_end(uid);
                }
            }
        }
        if let Some(journal) = manifests.poll_journal() {
            self.journal = journal;
        }
        if let Some((pods, nodes)) = cluster {
            pods.poll_events();
            if let Some(saved) = nodes.poll_save(now) {
                self.saved_nodes = saved;
            }
            while let Some((uid, (_, write))) = pods.poll_write(now, nodes) {
                self.writes.push((PendingWrite::Pod(uid, write), true));
            }
            while let Some((name, write)) = nodes.poll_write(now, &manifests.core) {
                self.writes.push((PendingWrite::Node(name, write), true));
            }
        }
        let mut calls = Vec::new();
        for action in manifests.core.poll_actions() {
            match action {
                Action::ListAgents => *agent_list = Some(self.mesos.agent_list()),
                Action::Call(call) => calls.push(*call),
            }
        }
        calls.iter().try_for_each(|call| self.check_call(call))?;
        self.mesos.calls.extend(calls);
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        let cluster =
            self.scheduler.cluster.iter().flat_map(|(pods, nodes)| [pods.poll_timeout(), nodes.poll_timeout()]);
        cluster.chain([self.scheduler.manifests.poll_timeout()]).flatten().min()
    }

    /// Mesos loses neither offers nor declines on a connection that stays up.
    fn exchange_with_mesos(&mut self) -> Result<(), String> {
        while !self.chance(20)
            && let Some(call) = self.mesos.calls.pop_front()
        {
            let lost = call.r#type() != call::Type::Decline && self.chance(8);
            self.log(format_args!("call {:?}, lost: {lost}", call.r#type()));
            if !lost {
                self.mesos.handle_call(self.now, call)?;
            }
        }
        while !self.chance(20)
            && let Some(event) = self.mesos.events.pop_front()
        {
            let is_unreliable =
                matches!(event.r#type(), event::Type::Update | event::Type::Message | event::Type::Failure);
            let copies = if is_unreliable && self.chance(16) { self.random.choice([0, 2]).unwrap() } else { 1 };
            let status = event
                .update
                .as_ref()
                .map(|update| (update.status.task_id.as_str(), update.status.state(), update.status.source()));
            self.log(format_args!("event {:?} {status:?}, {copies} times", event.r#type()));
            (0..copies).for_each(|_| self.scheduler.manifests.core.handle_event(self.now, event.clone()));
            if self.random.bool() {
                self.run_scheduler()?;
            }
        }
        if !self.chance(40)
            && let Some(agent_list) = self.scheduler.agent_list.take()
        {
            let agent_list = Some(agent_list).filter(|_| !self.chance(10));
            self.scheduler.manifests.core.handle_agent_list(self.now, agent_list);
        }
        self.run_scheduler()
    }

    /// A write may fail before or after it has had its effect.
    fn exchange_with_api(&mut self) -> Result<(), String> {
        if self.mesos.subscribed
            && !self.chance(50)
            && let Scheduler { manifests, cluster: Some((pods, nodes)), .. } = &mut self.scheduler
            && pods.poll_needs_past_tasks()
        {
            let past = if self.bug == InjectedBug::ForgetPastTasks { Vec::new() } else { self.mesos.past_tasks() };
            pods.handle_past_tasks(self.now, &mut manifests.core, nodes, past);
        }
        for (write, writer_is_alive) in std::mem::take(&mut self.writes) {
            if self.chance(25) {
                self.writes.push((write, writer_is_alive));
                continue;
            }
            let (refused, unanswered) = (self.chance(8), self.chance(8));
            self.check_write_is_safe(&write)?;
            let Scheduler { manifests, cluster: Some((pods, nodes)), .. } = &mut self.scheduler else { continue };
            match write {
                PendingWrite::Pod(uid, write) => {
                    let result = if refused { Err(WriteFailed) } else { self.api.write_pod(&uid, &write) };
                    let is_answered = writer_is_alive && !unanswered;
                    if self.trace {
                        println!("write {uid} {write:?}, done: {}, answered: {is_answered}", result.is_ok());
                    }
                    if !is_answered && matches!(write, PodWrite::Bind { .. } | PodWrite::Annotate { .. }) {
                        self.unanswered_binds.insert(uid.clone());
                    }
                    if writer_is_alive {
                        let result = if unanswered { Err(WriteFailed) } else { result };
                        pods.handle_written(self.now, &mut manifests.core, nodes, (uid, write, result));
                    }
                }
                PendingWrite::Node(name, write) => {
                    let result = if refused { Err(WriteFailed) } else { self.api.write_node(&name, &write) };
                    let result = result.map(|node| node.as_ref().map(ObservedNode::of));
                    if writer_is_alive {
                        let result = if unanswered { Err(WriteFailed) } else { result };
                        nodes.handle_written(self.now, &mut manifests.core, (name, write, result));
                    }
                }
            }
        }
        while !(self.chance(25) || self.api.node_events.is_empty() && self.api.pod_events.is_empty()) {
            let Scheduler { manifests, cluster: Some((pods, nodes)), .. } = &mut self.scheduler else { break };
            if let Some(event) = self.api.node_events.pop_front() {
                nodes.handle_watch(self.now, &mut manifests.core, event);
            }
            if let Some(event) = self.api.pod_events.pop_front() {
                pods.handle_watch(self.now, &mut manifests.core, nodes, event);
            }
        }
        self.run_scheduler()
    }

    fn check_write_is_safe(&self, write: &PendingWrite) -> Result<(), String> {
        match write {
            PendingWrite::Pod(uid, PodWrite::ForceDelete) => {
                self.check_nothing_runs("was deleted by force", |_, id| id.uid() == uid)
            }
            PendingWrite::Pod(uid, PodWrite::Status(status)) if status["phase"].is_string() => {
                self.check_nothing_runs("was declared ended", |_, id| id.uid() == uid)
            }
            PendingWrite::Node(name, NodeWrite::Delete(_)) => {
                self.check_nothing_runs("lost its Node", |agent, _| agent.as_str() == name)
            }
            _ => Ok(()),
        }
    }

    /// Lets every party act once, with no new edit or fault.
    pub(super) fn turn(&mut self) -> Result<(), String> {
        if !self.mesos.subscribed && !self.chance(50) {
            self.mesos.subscribe();
        }
        self.mesos.allocate(self.now);
        self.run_agents();
        self.run_kubelets();
        self.exchange_with_mesos()?;
        if self.with_api {
            self.exchange_with_api()?;
        }
        self.check_invariants()
    }

    pub(super) fn step(&mut self) -> Result<(), String> {
        if self.chance(10) {
            self.edit_pod();
        }
        if self.chance(10) {
            self.inject_fault();
        }
        let millis = if self.chance(5) { 12_000 } else { self.random.u64(..600) };
        self.now += Duration::from_millis(millis);
        self.run_scheduler()?;
        self.turn()
    }

    /// Ends the faults, and runs until everything is as it should be.
    pub(super) fn settle(&mut self) -> Result<(), String> {
        self.log(format_args!("the faults end"));
        self.faulty = false;
        for agent in self.mesos.agents.keys().cloned().collect::<Vec<_>>() {
            if self.mesos.agents[&agent].state == AgentState::Unreachable {
                self.mesos.set_state(&agent, AgentState::Up);
            }
        }
        let limit = self.now + Duration::from_secs(20 * 60);
        for _ in 0..5000 {
            self.delete_pods_of_deleted_nodes();
            self.turn()?;
            let busy = !(self.mesos.calls.is_empty() && self.mesos.events.is_empty() && self.writes.is_empty());
            match self.check_settled(self.with_api, &self.scheduler.manifests.view()) {
                Ok(()) if !busy => return Ok(()),
                Err(cause) if self.now > limit => return Err(format!("it never settled: {cause}")),
                _ if busy => self.now += Duration::from_millis(50),
                _ => {
                    self.now = self
                        .deadline()
                        .unwrap_or(limit)
                        .clamp(self.now + Duration::from_millis(50), self.now + Duration::from_secs(20))
                }
            }
        }
        Err("the messages never stopped".to_owned())
    }
}
