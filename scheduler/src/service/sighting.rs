//! One pod as the scheduler's loop knows it, and the report that is made of that outside the loop.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{DefaultRequests, Demand, Phase, Progress, Redactor, TaskId};
use mesolet_pod::{PodExt, PodName, PodUid};
use mesolet_proto::resources::Scalar;
use mesolet_proto::v1::TaskState;

use super::Inside;
use super::history::Course;
use super::holdings::Amount;
use crate::core::{PodState, TaskView, is_silence};
use crate::operator::{AgentState, Diagnosis, PodReport, State, TaskReport};
use crate::place::Explanation;
use crate::why::containers::{self, Evidence};
use crate::why::placement::{self, Market};
use crate::why::task;

pub(super) struct Sighting {
    name: PodName,
    uid: Option<PodUid>,
    /// The API server's, with its status, or else the core's.
    pod: Option<Arc<Pod>>,
    course: Option<Arc<Course>>,
    stage: Stage,
}

enum Stage {
    Pending(Option<Explanation>),
    Launched(Box<TaskView>),
    /// With no API server. One that rests will run again.
    Ended(PodState, String),
    /// The API server still has it. With its task, its agent's ID, and whether an executor runs there.
    Finished(TaskId, String, bool),
}

/// What a report needs besides its pod.
pub(super) struct Setting<'a> {
    pub(super) now: Timestamp,
    pub(super) has_api: bool,
    pub(super) market: Market<'a>,
    /// That of its agent.
    pub(super) agent: Option<AgentState>,
}

/// It copies little, since the loop waits meanwhile.
pub(super) fn all(Inside { roster, cluster, history, .. }: &Inside) -> Vec<Sighting> {
    let view = roster.view();
    let mut tasks = BTreeMap::from_iter(view.tasks.into_iter().map(|task| (task.id.clone(), task)));
    let last_runs = BTreeMap::from_iter(history.ended().map(|(uid, course)| (course.pod.full_name(), uid)));
    let sight = |name: Option<PodName>, uid: Option<PodUid>, stage: Stage| {
        let course = uid.as_ref().and_then(|uid| history.course(uid)).cloned();
        let known = |uid| cluster.and_then(|it| it.pod(uid)).or_else(|| Some(roster.core.pod(uid)?.0)).cloned();
        let pod = uid.as_ref().and_then(known).or_else(|| Some(course.as_ref()?.pod.clone()));
        let of_task = if let Stage::Launched(task) = &stage { Some(task.id.name()) } else { None };
        let name = name.or_else(|| Some(pod.as_ref()?.full_name())).or_else(|| of_task.cloned())?;
        Some(Sighting { name, uid, pod, course, stage })
    };
    let mut all = Vec::new();
    for pod in view.pods {
        let uid = pod.uid.or_else(|| last_runs.get(&pod.name).copied().cloned());
        let stage = match (pod.task.and_then(|id| tasks.remove(&id)), pod.ended) {
            (Some(task), _) => Stage::Launched(Box::new(task)),
            (None, Some(message)) => Stage::Ended(pod.state, message),
            (None, None) => Stage::Pending(pod.pending),
        };
        all.extend(sight(Some(pod.name), uid, stage));
    }
    // The core forgets a pod when it has been told to stop it.
    all.extend(
        tasks.into_iter().filter_map(|(id, task)| sight(None, Some(id.uid().clone()), Stage::Launched(Box::new(task)))),
    );
    let live = BTreeSet::from_iter(all.iter().filter_map(|it| it.uid.clone()));
    let finished = cluster.iter().flat_map(|it| it.bound_pods()).filter(|(task, _)| !live.contains(task.uid()));
    all.extend(finished.filter_map(|(task, agent)| {
        sight(
            None,
            Some(task.uid().clone()),
            Stage::Finished(task.clone(), agent.to_string(), roster.core.has_executor_on(agent)),
        )
    }));
    all
}

impl Sighting {
    /// A pod that has gone, and that only the history has.
    pub(super) fn gone(uid: PodUid, course: Arc<Course>) -> Self {
        let (name, pod) = (course.pod.full_name(), Some(course.pod.clone()));
        Self { name, uid: Some(uid), pod, course: Some(course), stage: Stage::Ended(PodState::Failed, String::new()) }
    }

    pub(super) fn live_task(&self) -> Option<&TaskView> {
        if let Stage::Launched(task) = &self.stage { Some(task) } else { None }
    }

    pub(super) fn demand(&self, defaults: DefaultRequests) -> Amount {
        let Demand { cpus, mem, .. } = self.pod.as_ref().map(|pod| Demand::of(pod, defaults)).unwrap_or_default();
        Amount { cpus: Scalar::from_milli(cpus.0), mem: Scalar::from_whole(mem.0) }
    }

    pub(super) fn report(self, demand: Amount, setting: &Setting) -> PodReport {
        let (progress, course) = (self.progress(), self.course.as_deref());
        let containers = progress.iter().flat_map(|it| &it.summary).flat_map(|summary| &summary.containers);
        let created = self.pod.as_ref().and_then(|pod| pod.metadata.creation_timestamp.as_ref());
        let node = self.node();
        let task = match &self.stage {
            Stage::Launched(task) => Some(TaskReport {
                id: task.id.to_string(),
                state: Some(task.state.as_str_name().to_owned()),
                node,
                agent: task.agent.clone(),
                executor: Some(task.executor.clone()).filter(|id| !id.is_empty()),
                ip: progress.as_ref().and_then(|it| it.ip),
            }),
            Stage::Finished(id, agent, _) => Some(TaskReport {
                id: id.to_string(),
                state: None,
                node,
                agent: agent.clone(),
                executor: None,
                ip: None,
            }),
            Stage::Pending(_) | Stage::Ended(..) => None,
        };
        PodReport {
            diagnosis: self.diagnose(progress.as_ref(), setting),
            task,
            since: created.filter(|_| setting.has_api).map(|time| time.0).or(course.map(|it| it.since)),
            cpus: demand.cpus.to_f64(),
            mem: demand.mem.to_f64(),
            restarts: containers.map(|container| container.restarts).sum(),
            start: course.map(|it| it.start).unwrap_or_default(),
            name: self.name,
            uid: self.uid,
        }
    }

    fn node(&self) -> String {
        let named = self.pod.as_ref().and_then(|pod| pod.pod_spec().node_name.as_ref());
        let known = [self.live_task().map(|task| &task.node), named, self.course.as_ref().map(|course| &course.node)];
        known.into_iter().flatten().find(|name| !name.is_empty()).map_or("its node", String::as_str).to_owned()
    }

    /// The kubelet's latest word. After the scheduler's restart only the API server has it, and there a container's
    /// message may quote a Secret.
    fn progress(&self) -> Option<Progress> {
        let course = self.course.as_deref();
        let ending = course.and_then(|it| it.ending.as_ref());
        let heard = match ending {
            Some(end) => {
                Some(Progress { summary: end.summary.clone(), ..Progress::new(end.state, end.message.clone()) })
            }
            None => course.and_then(|it| it.progress.clone()),
        };
        let stored = || {
            let pod = self.pod.as_ref().filter(|_| ending.is_none())?;
            let progress = Progress::of_pod(pod, pod.status.as_ref()?, &Redactor::blind());
            progress
                .summary
                .as_ref()
                .is_some_and(|it| !it.containers.is_empty() || it.reason.is_some())
                .then_some(progress)
        };
        if heard.as_ref().is_some_and(|it| it.summary.is_some()) { heard } else { stored().or(heard) }
    }

    fn diagnose(&self, progress: Option<&Progress>, setting: &Setting) -> Diagnosis {
        let (node, course) = (&self.node(), self.course.as_deref());
        let false_start = course.and_then(|it| it.false_starts.as_ref());
        let false_start = false_start.map(|(node, message, times)| task::false_start(node, message, *times));
        let by_containers = || {
            let (pod, summary, ready) = (self.pod.as_ref()?, progress?.summary.as_ref()?, progress?.healthy);
            let last_exit = course.and_then(|it| it.last_exit).or_else(|| containers::last_exit(pod));
            let (now, has_kubectl) = (setting.now, setting.has_api);
            Some(containers::diagnose(&Evidence {
                now,
                pod,
                node,
                summary,
                ready,
                last_exit,
                events: None,
                has_kubectl,
                has_logs: matches!(self.stage, Stage::Launched(_) | Stage::Finished(.., true)),
            }))
        };
        let by_ending = |message: &str| match progress {
            Some(Progress { state: TaskState::TaskKilled, message, .. }) => {
                task::ended(Some(TaskState::TaskKilled), message)
            }
            Some(last)
                if last.summary.as_ref().is_some_and(|it| matches!(it.phase, Phase::Succeeded | Phase::Failed)) =>
            {
                by_containers().unwrap_or_else(|| task::ended(Some(last.state), &last.message))
            }
            Some(last) if course.is_some_and(|it| it.ending.is_some()) => task::ended(Some(last.state), &last.message),
            _ => task::ended(None, message),
        };
        match &self.stage {
            // Agents' reasons are newer than any false start, which replaces them.
            Stage::Pending(explanation) => false_start
                .filter(|_| explanation.as_ref().is_none_or(|it| it.misses.is_empty()))
                .unwrap_or_else(|| placement::diagnose(explanation.as_ref(), setting.market)),
            Stage::Launched(it) => match it.state {
                state if is_silence(state) => task::unreachable(node, &it.agent, true),
                _ if setting.agent == Some(AgentState::Disconnected) => task::unreachable(node, &it.agent, false),
                state if it.killing || state == TaskState::TaskKilling => task::stopping(),
                state => by_containers()
                    .or(false_start)
                    .unwrap_or_else(|| task::bare(node, state, progress.and_then(|it| it.healthy))),
            },
            Stage::Ended(PodState::Resting, message) => {
                let last = by_ending(message);
                Diagnosis { state: State::Failing, message: format!("{}; it will be run again", last.message), ..last }
            }
            Stage::Ended(PodState::Succeeded, _) => task::ended(Some(TaskState::TaskFinished), ""),
            Stage::Ended(_, message) => by_ending(message),
            Stage::Finished(..) => by_ending(""),
        }
    }
}
