//! The API server's pods and the core's tasks, kept in step. Pure.
//!
//! A pod is launched first and bound after, to that one task. Until the bind it may be placed again and again; from
//! then on the end of the task is the end of the pod. All of this is rebuilt from the pods after a restart.

use std::collections::{BTreeMap, BTreeSet};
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
use mesolet_proto::v1::AgentId;
use serde_json::{Value, json};

use super::chores::Chores;
use super::nodes::Nodes;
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
    chores: Chores<PodUid>,
    timers: Timers<PodUid>,
    pub(super) events: Vec<Event>,
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.pod_spec().node_name.as_deref().filter(|name| !name.is_empty())
}

/// Annotations that were copied from another pod name a task with another UID.
fn binding(uid: &PodUid, pod: &Pod) -> Option<(TaskId, AgentId)> {
    let annotations = pod.metadata.annotations.as_ref()?;
    let task = annotations.get(TASK_ID)?.parse::<TaskId>().ok().filter(|task| task.uid() == uid)?;
    Some((task, AgentId::new(annotations.get(AGENT_ID)?)))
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
            chores: Chores::default(),
            timers: Timers::default(),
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
                pods.into_iter().for_each(|pod| self.watched(now, core, nodes, Watched::Applied(pod)));
            }
            Watched::Applied(pod) => {
                uid(&pod).into_iter().zip([pod]).for_each(|(uid, pod)| self.store(now, core, nodes, &uid, pod))
            }
            Watched::Deleted(pod) => uid(&pod).into_iter().for_each(|uid| self.forget(now, core, &uid)),
            Watched::Failed(_) => {}
        }
    }

    fn store(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, uid: &PodUid, mut pod: Pod) {
        let known = self.entries.get(uid);
        let is_mirror = pod.metadata.annotations.as_ref().is_some_and(|all| all.contains_key(MIRROR));
        if known
            .map_or(is_mirror, |known| is_older(&pod.metadata.resource_version, &known.pod.metadata.resource_version))
        {
            return;
        }
        if node_of(&pod).is_some() && binding(uid, &pod).is_some() {
            trim(&mut pod);
        }
        let pod = Arc::new(pod);
        self.by_node.extend(node_of(&pod).map(|node| (node.to_owned(), uid.clone())));
        let new = || Entry {
            pod: pod.clone(),
            bound: None,
            given: None,
            stage: Stage::Free(None),
            rest: REST,
            pending: None,
            nominated: None,
            preempted: None,
            deleted: false,
            trace: Trace::of(&pod).filter(|_| binding(uid, &pod).is_none()),
        };
        self.entries.entry(uid.clone()).or_insert_with(new).pod = pod.clone();
        self.sync(now, core, nodes, uid);
    }

    fn forget(&mut self, now: Instant, core: &mut Core, uid: &PodUid) {
        let Some(entry) = self.entries.remove(uid) else { return };
        self.by_node.remove(&(node_of(&entry.pod).unwrap_or_default().to_owned(), uid.clone()));
        self.timers.cancel(uid);
        core.remove(now, uid, None);
        core.release(uid);
    }

    pub(super) fn node_rehomed(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, node: &str) {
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
                let stale_from = if matches!(notice, Notice::Adopted(_)) { now } else { now + STALE_START };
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
        self.settle_ending(now, core, uid);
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

    /// The task that the pod names is its task, even if this scheduler has meanwhile launched another.
    fn learn_binding(&mut self, now: Instant, core: &mut Core, nodes: &Nodes, uid: &PodUid) {
        let Some(entry) = self.entries.get_mut(uid).filter(|entry| entry.bound.is_none()) else { return };
        let Some((task, agent)) = binding(uid, &entry.pod) else { return };
        if node_of(&entry.pod).and_then(|node| nodes.agent(node)).is_none() {
            return;
        }
        entry.bound = Some((task.clone(), agent.clone()));
        match &entry.stage {
            Stage::Launched { launch, .. } if launch.task == task => {}
            Stage::Ended { ending, .. } if ending.task.as_ref() == Some(&task) => {}
            _ if pod_status::is_terminal(&entry.pod) => {
                entry.stage = Stage::Free(None);
                core.remove(now, uid, None);
                core.release(uid);
            }
            _ => {
                let launch =
                    Launch { task, agent, executor: <_>::default(), ports: host_ports(&entry.pod), started: true };
                core.release(uid);
                core.recover_bound(now, launch.clone());
                entry.stage = Stage::Launched { launch, stale_from: now, bind_at: now, kill_at: None, killed: false };
                entry.given = None;
            }
        }
    }

    fn settle_ending(&mut self, now: Instant, core: &mut Core, uid: &PodUid) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let Stage::Ended { ending, .. } = &entry.stage else { return };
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
        let entries = &self.entries;
        self.chores.next(now, |uid| entries.get(uid).and_then(|it| Some((it.pod.full_name(), it.write(now, nodes)?))))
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
            (_, Ok(Some(pod))) => self.store(now, core, nodes, uid, pod),
            (PodWrite::Bind { node, task, agent }, _) => {
                entry.bound.get_or_insert((task, agent));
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
            Stage::Launched { launch, bind_at, killed: false, .. }
                if launch.started && self.bound.is_none() && now >= *bind_at =>
            {
                let (task, agent, own_node) = (launch.task.clone(), launch.agent.clone(), nodes.name(&launch.agent)?);
                Some(match node {
                    None => PodWrite::Bind { node: own_node.to_owned(), task, agent },
                    Some(_) => PodWrite::Annotate { task, agent, version: pod.metadata.resource_version.clone() },
                })
            }
            Stage::Launched { .. } => None,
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
