//! The API server's pods and the core's tasks, kept in step. Pure.
//!
//! A pod is launched first and bound after, to that one task. Until the bind it may be placed again and again; from
//! then on the end of the task is the end of the pod. All of this is rebuilt from the pods after a restart.
//!
//! A list may show a pod as it was before it ran: etcd was restored, or its annotations were removed. So a listed pod is
//! neither bound nor ended until it has been compared with the tasks that the master remembers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Pod, Volume};
use mesolet_contract::TaskId;
use mesolet_contract::annotations::{AGENT_ID, TASK_ID};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::Watched;
use mesolet_kubeapi::events::{About, Event};
use mesolet_kubeapi::trace::{self, Trace};
use mesolet_pod::requests::host_ports;
use mesolet_pod::{Bundle, PodExt, PodName, PodUid};
use mesolet_proto::v1::{AgentId, TaskState};
use serde_json::{Value, json};

use super::chores::Chores;
use super::nodes::Nodes;
use super::past_tasks::PastTask;
use super::{is_older, pod_status};
use crate::core::{Core, Ending, Launch, Notice, Timers};

const MIRROR: &str = "kubernetes.io/config.mirror";

/// The executor watches its pods and writes their status itself. These are for when it cannot.
const KILL_DELETED_AFTER: Duration = Duration::from_secs(3);
const KILL_FINISHED_AFTER: Duration = Duration::from_secs(30);
const WRITE_PHASE_AFTER: Duration = Duration::from_secs(5);

/// A start that is heard of this long after the launch may be old news, from an executor that has since given up on the
/// bind. Mesos sends the task's end only once the start is acknowledged, so the bind waits for that.
const STALE_START: Duration = Duration::from_secs(20);
const WAIT_FOR_LATER_NEWS: Duration = Duration::from_secs(2);
const REST: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));
const SWEEP_POLL: Duration = Duration::from_millis(500);
/// The master remembers a thousand tasks, and none after its restart.
const MAX_DELETED: usize = 2048;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum PodWrite {
    Bind {
        node: String,
        task: TaskId,
        agent: AgentId,
    },
    /// For a pod that came with its node.
    Annotate {
        task: TaskId,
        agent: AgentId,
        version: Option<String>,
    },
    Status(Value),
    /// With the pod's own grace period.
    Evict,
    Delete,
}

struct Entry {
    pod: Arc<Pod>,
    /// Once known it stands, whatever a late watch event or an edit of the annotations says.
    bound: Option<(TaskId, AgentId)>,
    /// The bind has succeeded, and the watch has yet to show it.
    bind_unseen: bool,
    /// It came in a list, and the master's tasks have not been looked at since.
    unchecked: bool,
    /// How its task ended, by the master's list. Reconciliation would only say that the task is gone.
    past_end: Option<(TaskState, String)>,
    /// It is a StatefulSet's and its executor died, so its containers may run on until its agent is swept. Its controller
    /// would replace a failed pod, and the name would then run twice.
    awaits_sweep: bool,
    /// Its task was found, not launched by this scheduler.
    adopted: bool,
    /// What the core was last told to run, and where.
    given: Option<(Arc<Pod>, Option<AgentId>)>,
    stage: Stage,
    rest: Backoff,
    pending: Option<String>,
    nominated: Option<AgentId>,
    /// Why it must make room.
    preempted: Option<String>,
    deleted: bool,
    trace: Option<Trace>,
}

enum Stage {
    /// It has no task, and may get one from the given time on.
    Free(Option<Instant>),
    Launched {
        launch: Launch,
        stale_from: Instant,
        bind_at: Instant,
        kill_at: Option<Instant>,
        killed: bool,
    },
    /// The terminal status is unacknowledged. Left when the pod's phase is stored, or the pod proves to be unbound.
    Ended {
        ending: Box<Ending>,
        write_at: Instant,
    },
}

pub(super) struct Pods {
    scheduler_name: String,
    entries: BTreeMap<PodUid, Entry>,
    by_node: BTreeSet<(String, PodUid)>,
    /// The pods whose task is on an agent with no Node. They can be bound only when it has one again.
    awaiting_node: BTreeMap<PodUid, AgentId>,
    chores: Chores<PodUid>,
    timers: Timers<PodUid>,
    /// The tasks of the bound pods that were deleted last, which a restore may bring back.
    deleted: VecDeque<PastTask>,
    /// The caller answers with [`Self::handle_past_tasks`].
    pub(super) needs_past_tasks: bool,
    pub(super) events: Vec<Event>,
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.pod_spec().node_name.as_deref().filter(|name| !name.is_empty())
}

/// Annotations that were copied from another pod name a task with another UID.
fn binding(uid: &PodUid, pod: &Pod) -> Option<(TaskId, Option<AgentId>)> {
    let annotations = pod.metadata.annotations.as_ref()?;
    let task = annotations.get(TASK_ID)?.parse::<TaskId>().ok().filter(|task| task.uid() == uid)?;
    Some((task, annotations.get(AGENT_ID).map(AgentId::new)))
}

fn is_of_stateful_set(pod: &Pod) -> bool {
    let mut owners = pod.metadata.owner_references.iter().flatten();
    owners.any(|owner| owner.kind == "StatefulSet" && owner.controller == Some(true))
}

/// A bound pod is never sent again, so what only a kubelet reads can go.
fn trim(pod: &mut Pod) {
    let Some(spec) = &mut pod.spec else { return };
    if let Some(volumes) = &mut spec.volumes {
        let is_claim = |volume: &&Volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
        *volumes = volumes.iter().filter(is_claim).cloned().collect::<Box<[_]>>().into();
    }
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        (container.env, container.env_from, container.volume_mounts) = (None, None, None);
    }
}

fn same_for_placement(a: &Pod, b: &Pod) -> bool {
    let (x, y) = (&a.metadata, &b.metadata);
    (&x.labels, &x.annotations, &x.deletion_timestamp) == (&y.labels, &y.annotations, &y.deletion_timestamp)
        && a.spec == b.spec
}

impl Pods {
    pub(super) fn new(scheduler_name: String) -> Self {
        let (entries, by_node) = (BTreeMap::new(), BTreeSet::new());
        Self {
            scheduler_name,
            entries,
            by_node,
            awaiting_node: BTreeMap::new(),
            chores: Chores::default(),
            timers: Timers::default(),
            deleted: VecDeque::new(),
            needs_past_tasks: false,
            events: Vec::new(),
        }
    }

    pub(super) fn get(&self, uid: &PodUid) -> Option<&Arc<Pod>> {
        self.entries.get(uid).map(|entry| &entry.pod)
    }

    pub(super) fn bound(&self) -> impl Iterator<Item = &(TaskId, AgentId)> {
        self.entries.values().filter_map(|entry| entry.bound.as_ref())
    }

    pub(super) fn watched(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, watched: Watched<Pod>) {
        let uid = |pod: &Pod| PodUid::new(pod.metadata.uid.clone()?).ok();
        match watched {
            Watched::Listed(mut pods) => {
                let listed: BTreeSet<_> = pods.iter().filter_map(uid).collect();
                for vanished in self.entries.keys().filter(|uid| !listed.contains(uid)).cloned().collect::<Vec<_>>() {
                    self.forget(now, core, &vanished);
                }
                pods.sort_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp));
                let deleted = std::mem::take(&mut self.deleted).into_iter();
                let (mut past, deleted): (VecDeque<_>, _) = deleted.partition(|it| listed.contains(it.task.uid()));
                self.deleted = deleted;
                for (uid, pod) in pods.into_iter().filter_map(|pod| Some((uid(&pod)?, pod))) {
                    past.extend(self.entries.get(&uid).and_then(Entry::past_task).filter(|it| it.end.is_some()));
                    if let Some(entry) = self.store(&uid, pod) {
                        entry.unchecked = !pod_status::is_terminal(&entry.pod);
                        (entry.bind_unseen, entry.deleted) = (false, false);
                        self.needs_past_tasks |= entry.unchecked;
                        self.sync(now, core, nodes, &uid);
                    }
                }
                past.into_iter().for_each(|past| self.apply_past_task(now, core, nodes, past));
            }
            Watched::Applied(pod) => {
                if let Some(uid) = uid(&pod) {
                    self.store_if_newer(now, core, nodes, &uid, pod);
                }
            }
            Watched::Deleted(pod) => uid(&pod).into_iter().for_each(|uid| self.forget(now, core, &uid)),
            Watched::Failed(_) => {}
        }
    }

    fn store_if_newer(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, uid: &PodUid, pod: Pod) {
        let known = self.entries.get(uid).map(|known| &known.pod.metadata.resource_version);
        if !known.is_some_and(|known| is_older(&pod.metadata.resource_version, known)) && self.store(uid, pod).is_some()
        {
            self.sync(now, core, nodes, uid);
        }
    }

    /// `None` for a mirror pod.
    fn store(&mut self, uid: &PodUid, mut pod: Pod) -> Option<&mut Entry> {
        let is_mirror = pod.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(MIRROR));
        if is_mirror && !self.entries.contains_key(uid) {
            return None;
        }
        if node_of(&pod).is_some() && binding(uid, &pod).is_some() {
            trim(&mut pod);
        }
        let pod = Arc::new(pod);
        self.by_node.extend(node_of(&pod).map(|node| (node.to_owned(), uid.clone())));
        let new = || Entry {
            pod: pod.clone(),
            bound: None,
            bind_unseen: false,
            unchecked: false,
            past_end: None,
            awaits_sweep: false,
            adopted: false,
            given: None,
            stage: Stage::Free(None),
            rest: REST,
            pending: None,
            nominated: None,
            preempted: None,
            deleted: false,
            trace: Trace::of(&pod).filter(|_| binding(uid, &pod).is_none()),
        };
        let entry = self.entries.entry(uid.clone()).or_insert_with(new);
        if let Some(former) = node_of(&entry.pod).filter(|former| node_of(&pod) != Some(former)) {
            self.by_node.remove(&(former.to_owned(), uid.clone()));
        }
        entry.bind_unseen &= node_of(&pod).is_none();
        entry.pod = pod;
        Some(entry)
    }

    /// Takes the tasks that the master remembers, after which the listed pods go on.
    pub(super) fn handle_past_tasks(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, past: Vec<PastTask>) {
        // If a pod has several, a live one comes last in the master's list, and is the one that counts.
        let past = BTreeMap::from_iter(past.into_iter().map(|past| (past.task.uid().clone(), past)));
        for past in past.into_values() {
            if self.entries.get(past.task.uid()).is_some_and(|entry| entry.unchecked) {
                self.apply_past_task(now, core, nodes, past);
            }
        }
        let unchecked =
            self.entries.iter_mut().filter_map(|(uid, it)| std::mem::take(&mut it.unchecked).then_some(uid));
        for uid in Vec::from_iter(unchecked.cloned()) {
            self.sync(now, core, nodes, &uid);
        }
    }

    /// The pod has run as this task, whatever the API server says.
    fn apply_past_task(
        &mut self,
        now: Instant,
        core: &mut Core,
        nodes: &Nodes,
        PastTask { task, agent, end }: PastTask,
    ) {
        let uid = task.uid().clone();
        let Some(entry) = self.entries.get_mut(&uid).filter(|entry| !pod_status::is_terminal(&entry.pod)) else {
            return;
        };
        match (&entry.bound, end) {
            (None, None) => entry.bind(now, core, task, agent),
            (Some((bound, _)), _) if *bound != task => {}
            (Some(_), end) if !matches!(entry.stage, Stage::Free(_)) => entry.past_end = end,
            (_, Some(end)) => self.end(now, core, (task, agent), end),
            (Some(_), None) => {}
        }
        self.sync(now, core, nodes, &uid);
    }

    /// Ends a pod that must not run again, and kills any task that was launched for it meanwhile.
    fn end(&mut self, now: Instant, core: &mut Core, bound: (TaskId, AgentId), (state, message): (TaskState, String)) {
        let (uid, write_at) = (bound.0.uid().clone(), now + WRITE_PHASE_AFTER);
        let Some(entry) = self.entries.get_mut(&uid) else { return };
        let ending = Box::new(Ending { task: Some(bound.0.clone()), state, message, summary: None });
        (entry.stage, entry.bound, entry.given) = (Stage::Ended { ending, write_at }, Some(bound), None);
        core.remove(now, &uid, None);
        self.timers.set(uid, write_at);
    }

    fn forget(&mut self, now: Instant, core: &mut Core, uid: &PodUid) {
        let Some(entry) = self.entries.remove(uid) else { return };
        self.by_node.remove(&(node_of(&entry.pod).unwrap_or_default().to_owned(), uid.clone()));
        self.timers.cancel(uid);
        self.awaiting_node.remove(uid);
        if let Some(past) = entry.past_task() {
            self.deleted.truncate(MAX_DELETED - 1);
            self.deleted.push_front(past);
        }
        core.remove(now, uid, None);
        core.release(uid);
    }

    pub(super) fn node_rehomed(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, node: &str) {
        for (uid, _) in self.awaiting_node.extract_if(.., |_, agent| nodes.agent(node) == Some(agent)) {
            self.chores.touch(&uid);
        }
        let Ok(least) = PodUid::new("-") else { return };
        let there = self.by_node.range((node.to_owned(), least)..).take_while(|(name, _)| name == node);
        for uid in there.map(|(_, uid)| uid.clone()).collect::<Vec<_>>() {
            self.sync(now, core, nodes, &uid);
        }
    }

    pub(super) fn observe(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, notice: &Notice) {
        let uid = match notice {
            Notice::Pending(uid, ..)
            | Notice::Ended(uid, _)
            | Notice::Nominated(uid, _)
            | Notice::Preempted { victim: uid, .. } => uid,
            Notice::Launched(Launch { task, .. }, _) | Notice::Adopted(Launch { task, .. }) => task.uid(),
            Notice::Progress(task, _) | Notice::FalseStart { task, .. } => task.uid(),
            _ => return,
        };
        let Some(entry) = self.entries.get_mut(uid) else { return core.release(uid) };
        let has_ended = matches!(entry.stage, Stage::Ended { .. });
        let current = if let Stage::Launched { launch, .. } = &mut entry.stage { Some(launch) } else { None };
        match (notice, current) {
            (Notice::Pending(_, _, explanation), _) => {
                entry.pending = Some(explanation.message.clone());
                self.record(uid, true, "FailedScheduling", explanation.message.clone());
            }
            (Notice::Nominated(_, agent), _) => entry.nominated.clone_from(agent),
            (Notice::Preempted { by, agent, .. }, _) => {
                let message = format!("Preempted by pod {by} on node {}", nodes.name(agent).unwrap_or_default());
                entry.preempted = Some(message.clone());
                self.record(uid, false, "Preempted", message);
            }
            (Notice::Launched(launch, _) | Notice::Adopted(launch), _) if entry.bound.is_none() => {
                (entry.pending, entry.nominated) = (None, None);
                entry.trace.iter_mut().for_each(|trace| trace.mark("launched"));
                entry.adopted = matches!(notice, Notice::Adopted(_));
                let stale_from = if entry.adopted { now } else { now + STALE_START };
                entry.stage =
                    Stage::Launched { launch: launch.clone(), stale_from, bind_at: now, kill_at: None, killed: false };
            }
            (Notice::Progress(task, _), Some(launch)) if launch.task == *task => {
                let had_started = std::mem::replace(&mut launch.started, core.has_started(task));
                entry.trace.iter_mut().filter(|_| !had_started).for_each(|trace| trace.mark("executor answered"));
                if let Stage::Launched { stale_from, bind_at, .. } = &mut entry.stage
                    && !had_started
                    && now >= *stale_from
                {
                    *bind_at = now + WAIT_FOR_LATER_NEWS;
                }
            }
            (Notice::FalseStart { task, message, .. }, Some(launch)) if launch.task == *task => {
                entry.stage = Stage::Free(None);
                self.set_back(uid, message);
            }
            (Notice::Ended(_, ending), Some(launch)) if ending.task.as_ref() == Some(&launch.task) => {
                let write_at = if ending.summary.is_some() { now + WRITE_PHASE_AFTER } else { now };
                (entry.stage, entry.given) = (Stage::Ended { ending: ending.clone(), write_at }, None);
                self.timers.set(uid.clone(), write_at);
                // A notice just before this one may have had the pod upserted again.
                core.remove(now, uid, None);
            }
            // The end of a task that the pod was not bound to.
            (Notice::Ended(..), _) if !has_ended => core.release(uid),
            _ => {}
        }
        self.sync(now, core, nodes, uid);
    }

    fn set_back(&mut self, uid: &PodUid, cause: &str) {
        let message = format!("its task did not start, and is launched again: {cause}");
        self.entries.get_mut(uid).into_iter().for_each(|entry| entry.pending = Some(message.clone()));
        self.record(uid, true, "FailedScheduling", message);
    }

    fn record(&mut self, uid: &PodUid, warning: bool, reason: &'static str, message: String) {
        if let Some(entry) = self.entries.get(uid) {
            let about = About::Pod { name: entry.pod.full_name(), uid: uid.clone(), field_path: None };
            self.events.push(Event { about, warning, reason, message });
        }
    }

    pub(super) fn advance(&mut self, now: Instant, core: &mut Core, nodes: &Nodes) {
        while let Some(uid) = self.timers.pop_due(now) {
            self.sync(now, core, nodes, &uid);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.chores.deadline()).min()
    }

    fn sync(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, uid: &PodUid) {
        self.chores.touch(uid);
        self.learn_binding(now, core, nodes, uid);
        if let Some(trace) = self.entries.get_mut(uid).and_then(|it| it.trace.take_if(|_| it.bound.is_some())) {
            self.record(uid, false, trace::REASON, trace.end("bound"));
        }
        self.refuse_second_run(now, core, uid);
        self.settle_ending(now, core, nodes, uid);
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let pod = entry.pod.clone();
        let (terminal, deleting) = (pod_status::is_terminal(&pod), pod.metadata.deletion_timestamp.is_some());
        let home = node_of(&pod).map(|node| nodes.agent(node));
        let wanted = match &mut entry.stage {
            Stage::Ended { .. } | Stage::Launched { killed: true, .. } => false,
            Stage::Free(from) => {
                let spec = pod.pod_spec();
                let gated = spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
                let ours =
                    home.map_or(spec.scheduler_name.as_ref() == Some(&self.scheduler_name), |agent| agent.is_some());
                ours && !gated && !terminal && !deleting && entry.bound.is_none() && from.is_none_or(|from| now >= from)
            }
            Stage::Launched { launch, bind_at, kill_at, killed, .. } => {
                let delay = if deleting { Some(KILL_DELETED_AFTER) } else { terminal.then_some(KILL_FINISHED_AFTER) };
                let delay = match entry.bound {
                    Some(_) => delay,
                    None => (delay.is_some() || home.is_some_and(|agent| agent != Some(&launch.agent)))
                        .then_some(Duration::ZERO),
                };
                *kill_at = kill_at.iter().copied().chain(delay.map(|delay| now + delay)).min();
                *killed = kill_at.is_some_and(|time| now >= time);
                if *killed {
                    let grace =
                        pod.metadata.deletion_grace_period_seconds.and_then(|seconds| u64::try_from(seconds).ok());
                    entry.given = None;
                    core.remove(now, uid, grace.filter(|seconds| *seconds > 0).map(Duration::from_secs));
                } else if let Some(time) = kill_at {
                    self.timers.set(uid.clone(), *time);
                } else if now < *bind_at {
                    self.timers.set(uid.clone(), *bind_at);
                }
                !*killed
            }
        };
        let pinned_to = home.flatten().cloned();
        if !wanted {
            if entry.given.is_some() {
                core.remove(now, uid, None);
            }
        } else if let Some(bundle) = Bundle::shared(pod.clone()) {
            match &entry.given {
                Some((given, to))
                    if *to == pinned_to && (Arc::ptr_eq(given, &pod) || same_for_placement(given, &pod)) =>
                {
                    core.refresh(bundle)
                }
                _ => core.upsert_from_api(now, bundle, pinned_to.clone()),
            }
        }
        // Always the latest version, so that no earlier one is kept in memory.
        entry.given = wanted.then_some((pod, pinned_to));
    }

    /// Takes the task that the pod names, if its Node is this framework's or was until it was deleted.
    fn learn_binding(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, uid: &PodUid) {
        let Some(entry) = self.entries.get_mut(uid).filter(|entry| entry.bound.is_none()) else { return };
        let Some(((task, named), node)) = binding(uid, &entry.pod).zip(node_of(&entry.pod)) else { return };
        let is_ours = entry.pod.pod_spec().scheduler_name.as_ref() == Some(&self.scheduler_name);
        let orphaned = || named.clone().filter(|_| is_ours && !nodes.exists(node));
        // The pod's owner can edit the pod's annotations, but not the Node's.
        if let Some(agent) = nodes.agent(node).cloned().or_else(|| nodes.former_agent(node)).or_else(orphaned) {
            let agent = named.filter(|_| pod_status::is_terminal(&entry.pod)).unwrap_or(agent);
            entry.bind(now, core, task, agent);
        }
    }

    /// Fails a pod that has a `startTime` but no known task, instead of running it again. Its node's executor has
    /// accepted a new task for it, which proves that the old one has ended.
    fn refuse_second_run(&mut self, now: Instant, core: &mut Core, uid: &PodUid) {
        let Some(entry) = self.entries.get(uid).filter(|it| it.bound.is_none() && !it.unchecked && !it.adopted) else {
            return;
        };
        let has_run = entry.pod.status.as_ref().is_some_and(|status| status.start_time.is_some());
        if let Stage::Launched { launch: Launch { task, agent, started: true, .. }, .. } = &entry.stage
            && has_run
        {
            let message = format!("the pod had already run when its annotation {TASK_ID} was removed");
            self.end(now, core, (task.clone(), agent.clone()), (TaskState::TaskLost, message));
        }
    }

    fn settle_ending(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, uid: &PodUid) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let Stage::Ended { ending, write_at } = &mut entry.stage else { return };
        if let Some(end) = entry.past_end.take().filter(|(state, _)| ending.summary.is_none() && *state != ending.state)
        {
            // Its kubelet may still have it, and knows more.
            ((ending.state, ending.message), *write_at) = (end, now + WRITE_PHASE_AFTER);
            self.timers.set(uid.clone(), *write_at);
        }
        let executor_died = ending.summary.is_none()
            && matches!(ending.state, TaskState::TaskFailed | TaskState::TaskGone | TaskState::TaskLost);
        let may_still_run = entry.bound.as_ref().zip(node_of(&entry.pod)).is_some_and(|((_, agent), node)| {
            // Once begun, the wait outlasts the agent's absence, but not its Node.
            core.is_sweeping(agent)
                || (entry.awaits_sweep && nodes.agent(node).is_some() && core.needs_sweep(agent, node))
        });
        entry.awaits_sweep = executor_died && may_still_run && is_of_stateful_set(&entry.pod);
        if entry.awaits_sweep {
            self.timers.set(uid.clone(), (now + SWEEP_POLL).max(*write_at));
        }
        if pod_status::is_terminal(&entry.pod) {
            entry.stage = Stage::Free(None);
        } else if entry.bound.is_none() && !self.chores.is_under_way(uid) {
            let (cause, from) = (ending.message.clone(), now + entry.rest.next_delay());
            let worth_telling = entry.pod.metadata.deletion_timestamp.is_none() && !cause.is_empty();
            entry.stage = Stage::Free(Some(from));
            self.timers.set(uid.clone(), from);
            if worth_telling {
                self.set_back(uid, &cause);
            }
        } else {
            return;
        }
        core.release(uid);
    }

    pub(super) fn next_write(&mut self, now: Instant, nodes: &Nodes) -> Option<(PodUid, (PodName, PodWrite))> {
        self.chores.next(now, |uid| {
            let entry = self.entries.get(uid)?;
            if let Stage::Launched { launch, .. } = &entry.stage
                && nodes.name(&launch.agent).is_none()
            {
                self.awaiting_node.insert(uid.clone(), launch.agent.clone());
            }
            Some((entry.pod.full_name(), entry.write(now, nodes)?))
        })
    }

    /// `result` holds the pod as it now is, if the write tells.
    pub(super) fn written(
        &mut self,
        now: Instant,
        (core, nodes): (&mut Core, &Nodes),
        uid: &PodUid,
        write: PodWrite,
        result: Result<Option<Pod>, ()>,
    ) {
        self.chores.done(now, uid, result.is_ok());
        let Some(entry) = self.entries.get_mut(uid) else { return };
        match (write, result) {
            (_, Err(())) => {}
            (_, Ok(Some(pod))) => self.store_if_newer(now, core, nodes, uid, pod),
            (PodWrite::Bind { node, task, agent }, _) => {
                entry.bound.get_or_insert((task, agent));
                entry.bind_unseen = node_of(&entry.pod).is_none();
                let message = format!("Successfully assigned {} to {node}", entry.pod.full_name());
                self.record(uid, false, "Scheduled", message);
            }
            (PodWrite::Evict, _) => entry.preempted = None,
            // It is gone, and the watch has yet to say so.
            (PodWrite::Delete | PodWrite::Status(_) | PodWrite::Annotate { .. }, _) => entry.deleted = true,
        }
        self.sync(now, core, nodes, uid);
    }
}

impl Entry {
    fn past_task(&self) -> Option<PastTask> {
        let ((task, agent), status) = (self.bound.clone()?, self.pod.status.as_ref());
        let end = match (status.and_then(|status| status.phase.as_deref()), &self.stage) {
            (Some("Succeeded"), _) => Some(TaskState::TaskFinished),
            (Some("Failed"), _) => Some(TaskState::TaskFailed),
            (_, Stage::Ended { ending, .. }) => Some(ending.state),
            _ => None,
        };
        Some(PastTask { task, agent, end: end.map(|state| (state, String::new())) })
    }

    /// From now on this is its task, even if this scheduler has meanwhile launched another.
    fn bind(&mut self, now: Instant, core: &mut Core, task: TaskId, agent: AgentId) {
        let uid = &task.uid().clone();
        self.bound = Some((task.clone(), agent.clone()));
        match &self.stage {
            Stage::Launched { launch, .. } if launch.task == task => {}
            Stage::Ended { ending, .. } if ending.task.as_ref() == Some(&task) => {}
            _ if pod_status::is_terminal(&self.pod) => {
                self.stage = Stage::Free(None);
                core.remove(now, uid, None);
                core.release(uid);
            }
            _ => {
                let launch =
                    Launch { task, agent, executor: <_>::default(), ports: host_ports(&self.pod), started: true };
                core.release(uid);
                core.recover_bound(now, launch.clone());
                self.stage = Stage::Launched { launch, stale_from: now, bind_at: now, kill_at: None, killed: false };
                self.given = None;
            }
        }
    }

    /// Whether the pod says where it runs, or soon will.
    fn shows_binding(&self, (task, agent): &(TaskId, AgentId)) -> bool {
        let is_named = |(named, on): (TaskId, Option<AgentId>)| named == *task && on.as_ref() == Some(agent);
        self.bind_unseen || (node_of(&self.pod).is_some() && binding(task.uid(), &self.pod).is_some_and(is_named))
    }

    fn bind_write(&self, nodes: &Nodes, task: TaskId, agent: AgentId) -> Option<PodWrite> {
        let own_node = nodes.name(&agent)?;
        Some(match node_of(&self.pod) {
            None => PodWrite::Bind { node: own_node.to_owned(), task, agent },
            Some(_) => PodWrite::Annotate { task, agent, version: self.pod.metadata.resource_version.clone() },
        })
    }

    fn write(&self, now: Instant, nodes: &Nodes) -> Option<PodWrite> {
        let (pod, node) = (&*self.pod, node_of(&self.pod));
        let (terminal, deleting) = (pod_status::is_terminal(pod), pod.metadata.deletion_timestamp.is_some());
        match &self.stage {
            _ if self.deleted => None,
            Stage::Launched { .. } if self.preempted.is_some() && !deleting => {
                let told = pod_status::condition(pod, "DisruptionTarget").is_some_and(|it| it.status == "True");
                let condition = pod_status::disrupted("PreemptionByScheduler", self.preempted.as_ref()?);
                Some(if told { PodWrite::Evict } else { PodWrite::Status(json!({"conditions": [condition]})) })
            }
            Stage::Launched { .. } | Stage::Ended { .. } if self.unchecked => None,
            Stage::Launched { launch, bind_at, killed: false, .. }
                if launch.started && self.bound.is_none() && now >= *bind_at =>
            {
                self.bind_write(nodes, launch.task.clone(), launch.agent.clone())
            }
            Stage::Launched { killed: false, .. } if !deleting && !terminal => {
                let (task, agent) = self.bound.clone().filter(|bound| !self.shows_binding(bound))?;
                self.bind_write(nodes, task, agent)
            }
            Stage::Launched { .. } => None,
            Stage::Ended { .. } if self.awaits_sweep => pod_status::awaiting_sweep(pod).map(PodWrite::Status),
            Stage::Ended { ending, write_at } => {
                (self.bound.is_some() && now >= *write_at).then(|| PodWrite::Status(pod_status::ended(pod, ending)))
            }
            Stage::Free(_)
                if deleting && (self.bound.is_some() || node.and_then(|node| nodes.agent(node)).is_some()) =>
            {
                // With no grace left, only finalizers hold it.
                let lingers = pod.metadata.deletion_grace_period_seconds != Some(0);
                if terminal {
                    lingers.then_some(PodWrite::Delete)
                } else {
                    Some(PodWrite::Status(pod_status::never_launched()))
                }
            }
            Stage::Free(_) if node.is_none() && self.bound.is_none() && !deleting && !terminal => {
                let nominated = self.nominated.as_ref().and_then(|agent| nodes.name(agent));
                pod_status::unschedulable(pod, self.pending.as_ref()?, nominated).map(PodWrite::Status)
            }
            Stage::Free(_) => None,
        }
    }
}
