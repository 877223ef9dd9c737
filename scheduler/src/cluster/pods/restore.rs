//! Keeps a pod from running twice when the API server has lost the record of its first run.
//!
//! That happens when etcd is restored, or someone removes the pod's annotations. So a pod from the watch's full list is
//! neither bound nor ended until it has been compared with the tasks that the master remembers.

use std::collections::BTreeMap;
use std::time::Instant;

use mesolet_contract::TaskId;
use mesolet_contract::annotations::TASK_ID;
use mesolet_pod::PodUid;
use mesolet_proto::v1::{AgentId, TaskState};

use super::PodController;
use super::status::is_terminal;
use super::tracked::{KUBELET_STATUS_TIMEOUT, TaskPhase};
use crate::cluster::nodes::NodeController;
use crate::cluster::past_tasks::PastTask;
use crate::core::{Core, Launch, Termination};

impl PodController {
    /// If true, the caller lists the master's tasks and calls [`Self::handle_past_tasks`].
    pub(crate) fn poll_needs_past_tasks(&mut self) -> bool {
        std::mem::take(&mut self.needs_past_tasks)
    }

    pub(crate) fn handle_past_tasks(
        &mut self,
        now: Instant,
        core: &mut Core,
        nodes: &NodeController,
        tasks: Vec<PastTask>,
    ) {
        // If a pod has several tasks the last one wins, and the list has the live tasks last.
        let by_pod = BTreeMap::from_iter(tasks.into_iter().map(|past| (past.task.uid().clone(), past)));
        for (uid, past) in by_pod {
            let (task, size) = (past.task.clone(), past.size);
            if self.pods.get(&uid).is_some_and(|tracked| tracked.awaits_past_tasks) {
                self.apply_past_task(now, core, nodes, past);
            }
            if let Some(size) = size {
                core.set_task_size(&task, size);
            }
        }
        let waiting =
            self.pods.iter_mut().filter_map(|(uid, pod)| std::mem::take(&mut pod.awaits_past_tasks).then_some(uid));
        for uid in Vec::from_iter(waiting.cloned()) {
            self.sync(now, core, nodes, &uid);
        }
    }

    /// Records that a pod has run as this task, whatever the API server says.
    pub(super) fn apply_past_task(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, past: PastTask) {
        let (uid, PastTask { task, agent, end, .. }) = (past.task.uid().clone(), past);
        let Some(tracked) = self.pods.get_mut(&uid).filter(|tracked| !is_terminal(&tracked.pod)) else { return };
        match (&tracked.bound, end) {
            (None, None) => tracked.set_bound(now, core, task, agent),
            (Some((bound, _)), _) if *bound != task => {}
            (Some(_), end) if !matches!(tracked.task_phase, TaskPhase::NoTask { .. }) => tracked.end_from_master = end,
            (_, Some(end)) => self.end_pod(now, core, (task, agent), end),
            (Some(_), None) => {}
        }
        self.sync(now, core, nodes, &uid);
    }

    /// Fails a pod that has a `startTime` but no known task, instead of running it again. The executor of its Node has
    /// accepted a new task for the pod, which proves that the old task has ended.
    pub(super) fn fail_if_already_run(&mut self, now: Instant, core: &mut Core, uid: &PodUid) {
        if let Some(tracked) = self.pods.get(uid)
            && (tracked.bound.is_none() && !tracked.awaits_past_tasks && !tracked.adopted)
            && tracked.pod.status.as_ref().is_some_and(|status| status.start_time.is_some())
            && let TaskPhase::Launched { launch: Launch { task, agent, started: true, .. }, .. } = &tracked.task_phase
        {
            let message = format!("the pod had already run when its annotation {TASK_ID} was removed");
            self.end_pod(now, core, (task.clone(), agent.clone()), (TaskState::TaskLost, message));
        }
    }

    /// Ends a pod that must not run again, and kills any task that was launched for it in the meantime.
    fn end_pod(&mut self, now: Instant, core: &mut Core, bound: (TaskId, AgentId), end: (TaskState, String)) {
        let (uid, write_at) = (bound.0.uid().clone(), now + KUBELET_STATUS_TIMEOUT);
        let Some(tracked) = self.pods.get_mut(&uid) else { return };
        let termination = Termination { task: Some(bound.0.clone()), state: end.0, message: end.1, summary: None };
        tracked.task_phase = TaskPhase::Ended { termination: Box::new(termination), write_at };
        (tracked.bound, tracked.submitted) = (Some(bound), None);
        core.remove_pod(now, &uid, None);
        self.timers.set(uid, write_at);
    }
}
