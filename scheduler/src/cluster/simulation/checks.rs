//! The invariants, seen from outside the scheduler.

use std::collections::BTreeSet;

use mesolet_contract::TaskId;
use mesolet_pod::requests::host_ports;
use mesolet_pod::{PodExt, RestartPolicy};
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::scheduler::Call;

use super::api::{bound_task, has_ready_kubelet};
use super::mesos::{AgentState, FakeTask};
use super::world::Simulation;
use crate::cluster::pods::status::is_terminal;
use crate::core::{PodState, View};
use crate::manifests::ManifestKind;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl Simulation {
    fn tasks(&self) -> impl Iterator<Item = (&AgentId, &TaskId, &FakeTask)> {
        self.mesos.agents.iter().flat_map(|(agent, fake)| fake.tasks.iter().map(move |(id, task)| (agent, id, task)))
    }

    fn running(&self) -> impl Iterator<Item = (&AgentId, &TaskId, &FakeTask)> {
        self.tasks().filter(|(.., task)| task.running)
    }

    pub(super) fn check_nothing_runs(
        &self,
        what: &str,
        concerns: impl Fn(&AgentId, &TaskId) -> bool,
    ) -> Result<(), String> {
        let runs = self.running().find(|(agent, id, _)| concerns(agent, id));
        runs.map_or(Ok(()), |(_, id, _)| Err(format!("the pod of {id} {what} while it ran")))
    }

    pub(super) fn check_invariants(&self) -> Result<(), String> {
        let (mut names, mut ports) = (BTreeSet::new(), BTreeSet::new());
        for (agent, id, task) in self.running() {
            require(names.insert(id.name()), || format!("{} runs in two places", id.name()))?;
            let mut wanted = host_ports(task.bundle.pod()).into_iter();
            require(wanted.all(|host_port| ports.insert((agent, host_port.port))), || {
                format!("{id} shares a host port")
            })?;
        }
        let mut uids = BTreeSet::new();
        for id in self.mesos.started_tasks.keys() {
            require(uids.insert(id.uid()), || format!("{} ran again under its UID", id.name()))?;
        }
        let run_once =
            self.manifests.values().filter(|manifest| manifest.pod().restart_policy() == RestartPolicy::Never);
        let mut runs = run_once.filter_map(|manifest| self.has_run.get_key_value(manifest.uid()));
        runs.try_for_each(|(manifest, pods)| {
            require(pods.len() == 1, || format!("{manifest}, which must not restart, ran again"))
        })
    }

    /// Checks a call at the moment when the scheduler makes it.
    pub(super) fn check_call(&self, call: &Call) -> Result<(), String> {
        let find = |id: &str| self.tasks().find(|(_, known, _)| known.to_string() == id);
        if let Some((acknowledge, (_, id, task))) =
            call.acknowledge.as_ref().and_then(|ack| Some((ack, find(ack.task_id.as_str())?)))
        {
            let mut statuses = task.unacknowledged.iter();
            let ends =
                statuses.any(|status| status.uuid.as_ref() == Some(&acknowledge.uuid) && status.state().is_terminal());
            // A bind whose answer was lost is unknown to the scheduler, which then learns of the end by reconciling.
            let pod = self.api.pods.get(id.uid()).filter(|_| !self.unanswered_binds.contains(id.uid()));
            let is_unfinished = || pod.is_some_and(|pod| bound_task(pod).as_ref() == Some(id) && !is_terminal(pod));
            let stored = || !is_unfinished() && !self.journal.encode().contains(&id.to_string());
            require(!ends || stored(), || format!("{id} was acknowledged before its end was stored"))?;
        }
        if let Some((_, id, task)) =
            call.kill.as_ref().and_then(|kill| find(kill.task_id.as_str())).filter(|(.., task)| task.running)
        {
            let manifest = task.bundle.pod().metadata.labels.as_ref().map(|labels| labels["manifest"].as_str());
            let pod = self.api.pods.get(id.uid()).filter(|_| !self.unanswered_binds.contains(id.uid()));
            let wanted = pod.is_some_and(|pod| pod.metadata.deletion_timestamp.is_none())
                || self.manifests.values().any(|known| Some(known.uid().as_str()) == manifest);
            require(!wanted, || format!("{id} was killed though it is wanted"))?;
        }
        Ok(())
    }

    /// Whether the pods, tasks and Nodes are as they should be once the faults have ended.
    pub(super) fn check_settled(&self, with_api: bool, view: &View) -> Result<(), String> {
        let agents: Vec<_> = self.mesos.agents.iter().filter(|(_, agent)| agent.state != AgentState::Gone).collect();
        let mut expected = 0;
        for ((kind, name), manifest) in &self.manifests {
            let is_current =
                |(.., task): &(_, _, &FakeTask)| task.bundle.pod().metadata.labels == manifest.pod().metadata.labels;
            let complete = view
                .pods
                .iter()
                .any(|pod| pod.name.name == *name && matches!(pod.state, PodState::Succeeded | PodState::Failed));
            let runs_once = manifest.pod().restart_policy() == RestartPolicy::Never;
            let wanted =
                if *kind == ManifestKind::Static { agents.len() } else { usize::from(!(complete && runs_once)) };
            require(self.running().filter(is_current).count() == wanted, || {
                format!("{name} is not as its manifest says")
            })?;
            expected += wanted;
        }
        for (uid, pod) in &self.api.pods {
            require(pod.metadata.deletion_timestamp.is_none(), || format!("{uid} is stuck terminating"))?;
            let runs = self.running().any(|(_, id, _)| bound_task(pod).as_ref() == Some(id));
            require(runs != is_terminal(pod), || format!("{uid} has neither a task nor an end"))?;
            expected += usize::from(runs);
        }
        require(self.tasks().count() == expected && view.tasks.len() == expected, || {
            "some task has no pod".to_owned()
        })?;
        require(self.tasks().all(|(.., task)| task.unacknowledged.is_empty()), || {
            "a status is unacknowledged".to_owned()
        })?;
        require(agents.iter().all(|(_, agent)| agent.offers.is_empty()), || "an offer is held".to_owned())?;
        require(self.mesos.suppressed, || "offers are not suppressed".to_owned())?;
        let release = [format!("--{}", self.journal.generation)];
        let upgraded = agents.iter().all(|(_, agent)| agent.executor.is_none() || agent.release == release);
        require(upgraded, || "an executor is not upgraded".to_owned())?;
        for (id, agent) in agents.iter().filter(|(_, agent)| self.keeps_executors && agent.state == AgentState::Up) {
            let is_ready = self.api.nodes.get(id.as_str()).is_some_and(has_ready_kubelet);
            require(agent.executor.is_some() && is_ready, || format!("{id} has no kubelet"))?;
        }
        let one_each = self.api.nodes.keys().eq(agents.iter().map(|(id, _)| id.as_str()));
        require(!with_api || one_each, || "Nodes and agents differ".to_owned())
    }
}
