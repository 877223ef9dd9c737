//! Keeps what a pod's tasks hold in step with what the pod requests: it asks for [`extra`] tasks, and ends them.
//!
//! A task ends only once the others cover the pod. So one that has become too large is first joined by one of the right
//! size, which then replaces it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_contract::StatusUpdate;
use mesolet_contract::extra::GrowthRequest;
use mesolet_kubelet::{Capacity, Grants, PodRequests};
use mesolet_proto::v1::{TaskId, TaskState};

use super::task::ExtraTask;
use super::{Action, Task, TaskPhase, TaskTable};
use crate::machine::capacity;

/// Mesos may drop a request, and a new scheduler knows of none.
const REQUEST_INTERVAL: Duration = Duration::from_secs(3);
/// A pod that has grown more often than this has its extra tasks replaced by one.
const MAX_EXTRA_TASKS: usize = 4;

/// A request for an extra task that has not come yet.
pub(super) struct OpenRequest {
    size: Capacity,
    pub(super) repeat_at: Duration,
}

impl TaskTable {
    /// What the tasks of each of the API server's pods hold, less those that are being killed.
    pub(crate) fn grants(&self) -> Grants {
        let pods = self.tasks.values().filter_map(Task::pod).filter(|pod| pod.from_api);
        let mut grants: Grants = pods.map(|pod| (pod.uid.clone(), capacity(pod.resources))).collect();
        for (_, extra) in self.extra_tasks().filter(|(_, extra)| !extra.killed) {
            let parent = self.tasks.get(&extra.parent).and_then(Task::pod);
            if let Some(grant) = parent.and_then(|pod| grants.get_mut(&pod.uid)) {
                *grant = *grant + capacity(extra.resources);
            }
        }
        grants
    }

    fn extra_tasks(&self) -> impl Iterator<Item = (&TaskId, &ExtraTask)> {
        self.tasks
            .iter()
            .filter_map(|(id, task)| if let TaskPhase::Extra(it) = &task.phase { Some((id, it)) } else { None })
    }

    pub(super) fn handle_extra_launch(&mut self, id: TaskId, extra: ExtraTask) {
        if !self.knows(&id) {
            self.tasks.insert(id.clone(), Task::new(TaskPhase::Extra(extra)));
            self.send(&id, StatusUpdate::new(TaskState::TaskRunning, ""));
        }
    }

    pub(super) fn advance_extra_tasks(&mut self) {
        let mut by_parent: BTreeMap<TaskId, Vec<(TaskId, ExtraTask)>> = BTreeMap::new();
        for (id, extra) in self.extra_tasks() {
            by_parent.entry(extra.parent.clone()).or_default().push((id.clone(), extra.clone()));
        }
        let may_grow =
            self.tasks.iter().filter(|(id, task)| task.needs_extra_task() || self.open_requests.contains_key(id));
        for (id, _) in may_grow {
            by_parent.entry(id.clone()).or_default();
        }
        for (parent, extras) in by_parent {
            let wanted = self.end_needless_tasks(&parent, extras);
            self.request_growth(parent, wanted);
        }
    }

    /// Returns the size of the task to ask for.
    fn end_needless_tasks(&mut self, parent: &TaskId, mut extras: Vec<(TaskId, ExtraTask)>) -> Capacity {
        let Some((task, pod)) = self.tasks.get(parent).and_then(|task| Some((task, task.pod()?))) else {
            extras.iter().for_each(|(id, extra)| self.end_extra_task(id, extra, "its pod's task has ended"));
            return Capacity::default();
        };
        let Some(PodRequests { in_use, deferred }) = task.requests else { return Capacity::default() };
        let (own, is_stopping) = (capacity(pod.resources), matches!(task.phase, TaskPhase::Started(_, Some(_))));
        let needed = whole_mebibytes(in_use.max(deferred.unwrap_or_default()) - own);
        let sum =
            |extras: &[(TaskId, ExtraTask)]| extras.iter().map(|(_, it)| capacity(it.resources)).sum::<Capacity>();

        // Those that are being killed go first, and then the oldest.
        extras.sort_by_key(|(_, extra)| (!extra.killed, extra.launched));
        for (id, extra) in extras.clone() {
            let must_cover = if extra.killed { in_use - own } else { needed };
            let others = Vec::from_iter(
                extras.iter().filter(|(other, it)| *other != id && (extra.killed || !it.killed)).cloned(),
            );
            if (extra.killed || !extra.has_ports) && sum(&others).covers(must_cover) {
                self.end_extra_task(&id, &extra, "its pod no longer needs it");
                extras.retain(|(other, _)| *other != id);
            }
        }
        extras.retain(|(_, extra)| !extra.killed && !extra.has_ports);
        match sum(&extras) {
            _ if is_stopping => Capacity::default(),
            held if !held.covers(needed) => needed - held,
            held if held != needed || extras.len() > MAX_EXTRA_TASKS => needed,
            _ => Capacity::default(),
        }
    }

    fn end_extra_task(&mut self, id: &TaskId, extra: &ExtraTask, reason: &str) {
        let state = if extra.killed { TaskState::TaskKilled } else { TaskState::TaskFinished };
        self.end(id, StatusUpdate::new(state, reason));
    }

    /// A size of zero withdraws the open request, if there is one.
    fn request_growth(&mut self, parent: TaskId, size: Capacity) {
        let (now, open) = (self.now.since_boot, self.open_requests.get(&parent));
        if open.map_or(size == Capacity::default(), |open| open.size == size && now < open.repeat_at) {
            return;
        }
        let (cpus, mem) = (size.cpus, size.memory.round_up());
        self.actions
            .extend(parent.as_str().parse().map(|parent| Action::RequestGrowth(GrowthRequest { parent, cpus, mem })));
        if size == Capacity::default() {
            self.open_requests.remove(&parent);
        } else {
            self.open_requests.insert(parent, OpenRequest { size, repeat_at: now + REQUEST_INTERVAL });
        }
    }
}

impl Task {
    /// Whether the pod requests more than its own task holds.
    fn needs_extra_task(&self) -> bool {
        let both = self.pod().zip(self.requests);
        both.is_some_and(|(pod, it)| !capacity(pod.resources).covers(it.in_use.max(it.deferred.unwrap_or_default())))
    }
}

fn whole_mebibytes(amount: Capacity) -> Capacity {
    Capacity { memory: amount.memory.round_up().into(), ..amount }
}
