//! Recovers the runs of a pod that has no checkpoint, from its status on the API server and from its log files.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as api;
use mesolet_runtime::{ContainerId, ContainerState, Exit, SandboxId};

use super::Planner;
use super::container::ContainerKind::{Ephemeral, Init};
use super::container::{LOST_REASON, Run};

impl Planner {
    /// Runs after the first listing. `logs` is as in [`super::Recovered::Logs`].
    pub(super) fn infer_runs(&mut self, logs: &BTreeMap<String, (u32, Timestamp)>, now: Timestamp) {
        // The API keeps whole seconds.
        let sandbox_at = |time: Timestamp| {
            let older = self.sandboxes.iter().filter(|(_, sandbox)| sandbox.created.as_second() <= time.as_second());
            older.max_by_key(|(_, sandbox)| sandbox.attempt).map_or(SandboxId(String::new()), |(id, _)| id.clone())
        };
        let status = self.pod.status.as_ref().filter(|_| self.config.from_api_server);
        let lists = status.into_iter().flat_map(|status| {
            [&status.init_container_statuses, &status.container_statuses, &status.ephemeral_container_statuses]
        });
        let statuses: Vec<_> = lists.flatten().flatten().collect();
        for container in &mut self.containers {
            let reported =
                statuses.iter().find(|status| status.name == container.name()).and_then(|it| reported_run(it));
            // A log file proves a run, because it is created when the container starts.
            let logged = logs.get(container.name()).map(|&(attempt, written)| {
                let (id, sandbox) = (ContainerId(String::new()), SandboxId(String::new()));
                Run::new(id, attempt, sandbox, written, ContainerState::Unknown)
            });
            for run in reported.into_iter().chain(logged) {
                let (sandbox, spec_image) = (sandbox_at(run.created), container.spec_image().to_owned());
                container.restore(Run { sandbox, spec_image, ..run }, now);
            }
        }
        self.complete_lost_init_containers();
    }

    /// A lost init container must have succeeded if a later container ran in the same sandbox.
    fn complete_lost_init_containers(&mut self) {
        let mut later_sandboxes = Vec::new();
        for container in self.containers.iter_mut().rev().filter(|it| it.kind != Ephemeral) {
            let Some(run) = &mut container.current else { continue };
            if let ContainerState::Exited(exit) = &mut run.state
                && container.kind == Init
                && exit.reason == LOST_REASON
                && later_sandboxes.contains(&run.sandbox)
            {
                let reason = "Completed".to_owned();
                *exit = Exit { code: 0, reason, message: String::new(), finished: run.created, started: exit.started };
            }
            later_sandboxes.push(run.sandbox.clone());
        }
    }
}

/// The run that the `containerID` and `restartCount` of a container's status describe.
fn reported_run(status: &api::ContainerStatus) -> Option<Run> {
    let (_, id) = status.container_id.as_ref()?.split_once("://")?;
    let state = status.state.as_ref().filter(|state| state.waiting.is_none()).or(status.last_state.as_ref())?;
    let (created, state) = match (&state.running, &state.terminated) {
        (Some(running), _) => {
            let started = running.started_at.as_ref()?.0;
            (started, ContainerState::Running { started })
        }
        (None, Some(ended)) if ended.container_id == status.container_id => {
            let started = ended.started_at.as_ref().map(|time| time.0).filter(|time| *time > Timestamp::UNIX_EPOCH);
            let finished = ended.finished_at.as_ref()?.0;
            let (reason, message) = (ended.reason.clone()?, ended.message.clone().unwrap_or_default());
            let exit = Exit { code: ended.exit_code, reason, message, started, finished };
            (started.unwrap_or(finished), ContainerState::Exited(exit))
        }
        _ => return None,
    };
    let (id, attempt) = (ContainerId(id.to_owned()), status.restart_count.try_into().ok()?);
    let run = Run::new(id, attempt, SandboxId(String::new()), created, state);
    Some(Run { image: status.image.clone(), image_id: status.image_id.clone(), ..run })
}
