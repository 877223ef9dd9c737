//! The random actions of users, executors and controllers, and the injected faults.

use k8s_openapi::api::core::v1::{Node, Pod};
use mesolet_contract::TaskId;
use mesolet_pod::{PodExt, PodUid, RestartPolicy};
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::TaskState::*;
use mesolet_proto::v1::task_status::Source;
use serde_json::json;

use super::api::{bound_task, has_ready_kubelet};
use super::mesos::AgentState;
use super::world::Simulation;
use crate::core::tests::bundle;
use crate::manifests::ManifestKind;

impl Simulation {
    /// The user adds, changes or removes a pod. Each version of a manifest has a UID that no other has had.
    pub(super) fn edit_pod(&mut self) {
        self.serial += 1;
        let (serial, slot) = (self.serial, self.random.u8(..4));
        // Slot 0 is a static pod, 1 and 2 have host ports, and 3 must not restart.
        let uid = PodUid::new(format!("m{serial}")).unwrap();
        let kind = if slot == 0 { ManifestKind::Static } else { ManifestKind::Ordinary };
        let policy = if slot == 3 { "Never" } else { "Always" };
        let mut spec = json!({"restartPolicy": policy, "schedulerName": "default-scheduler"});
        spec["containers"] =
            json!([{"name": "c", "ports": [{"containerPort": 1, "hostPort": ([0, 80, 31000, 0][usize::from(slot)])}]}]);
        if self.with_api && kind == ManifestKind::Ordinary {
            let known = self.random.choice(self.api.pods.keys().cloned().collect::<Vec<_>>());
            match known.filter(|_| self.api.pods.len() > 3 || self.random.u8(..3) == 0) {
                Some(uid) => self.api.delete(&uid, self.random.u8(..4) == 0),
                None => {
                    // Those that name a node compete for a host port, so some are rejected.
                    let ports = (slot == 1).then(|| json!([{"containerPort": 1, "hostPort": 81}]));
                    spec["containers"] = json!([{"name": "c", "ports": ports}]);
                    spec["nodeName"] = json!((slot == 1).then_some("agent0"));
                    self.api.put_pod(&uid, (**bundle(uid.as_str(), uid.as_str(), json!({}), spec).pod()).clone());
                }
            }
            return;
        }
        let key = (kind, format!("pod{slot}"));
        let kept_uid = self.manifests.get(&key).map(|known| known.uid().clone()).filter(|_| self.random.bool());
        let uid = kept_uid.unwrap_or(uid);
        let metadata = json!({"labels": {"manifest": uid, "edit": serial.to_string()}});
        match self.random.u8(..5) {
            0 => self.manifests.remove(&key),
            _ => self.manifests.insert(key.clone(), bundle(&key.1, uid.as_str(), metadata, spec)),
        };
        self.send_manifests(kind);
    }

    pub(super) fn inject_fault(&mut self) {
        let agent = self.random.choice(self.mesos.agents.keys().cloned().collect::<Vec<_>>()).unwrap();
        let (state, fault) = (self.mesos.agents[&agent].state, self.random.u8(..12));
        self.log(format_args!("fault {fault} on {agent}, which is {state:?}"));
        match (fault, state) {
            (0 | 1, _) => self.restart_scheduler(),
            // The subscription ends. In case 3 the cause is a failover of the master.
            (2 | 3, _) => {
                self.mesos.disconnect();
                self.core().handle_disconnect();
                let agents = self.mesos.agents.values_mut().filter(|agent| fault == 3 && agent.state == AgentState::Up);
                agents.for_each(|agent| agent.state = AgentState::Recovering);
            }
            (4, _) => self.mesos.rescind(&agent),
            (5, _) => self.mesos.end_executor(&agent),
            (6 | 7, _) if self.mesos.live_tasks(&agent).is_empty() => self.mesos.end_executor(&agent),
            (8 | 9, AgentState::Up | AgentState::Recovering) => self.mesos.set_state(&agent, AgentState::Unreachable),
            (8 | 9, AgentState::Unreachable) => self.mesos.set_state(&agent, AgentState::Up),
            (10, _) if agent.as_str() != "agent0" && state != AgentState::Gone => {
                self.mesos.set_state(&agent, AgentState::Gone)
            }
            (11, _) if self.mesos.agents.len() < 3 => self.mesos.add_agent(),
            _ => {}
        }
    }

    /// Takes one task to its next state, as its executor would.
    fn run_task(&mut self, agent: &AgentId, id: &TaskId) {
        let (finishes, writes_phase) = (self.chance(4), !self.chance(40));
        let task = &self.mesos.agents[agent].tasks[id];
        let pod = self.api.pods.get(id.uid());
        let bound = pod.and_then(bound_task);
        let unwanted = pod.is_none_or(|pod| pod.metadata.deletion_timestamp.is_some())
            || bound.as_ref().is_some_and(|task| task != id);
        let state = match task.state {
            TaskStaging => TaskStarting,
            _ if task.killed || (task.bound_by_api && unwanted && writes_phase) => TaskKilled,
            TaskStarting if !task.bound_by_api || (bound.is_some() && !unwanted) => TaskRunning,
            TaskRunning if finishes && task.bundle.pod().restart_policy() == RestartPolicy::Never => TaskFinished,
            _ => return,
        };
        if let Some(manifest) = task.bundle.pod().metadata.labels.as_ref().filter(|_| state == TaskRunning) {
            self.has_run.entry(PodUid::new(&manifest["manifest"]).unwrap()).or_default().insert(id.uid().clone());
        }
        self.log(format_args!("{id} on {agent} is {state:?}"));
        if state.is_terminal() && bound.as_ref() == Some(id) && writes_phase {
            self.api
                .patch_status(id.uid(), json!({"phase": if state == TaskFinished { "Succeeded" } else { "Failed" }}));
        }
        self.mesos.send_status(agent, id, state, Source::Executor);
    }

    pub(super) fn run_agents(&mut self) {
        for agent in self.mesos.agents.keys().cloned().collect::<Vec<_>>() {
            if self.mesos.agents[&agent].state == AgentState::Recovering && !self.chance(80) {
                self.mesos.set_state(&agent, AgentState::Up);
            }
            for id in self.mesos.agents[&agent].tasks.keys().cloned().collect::<Vec<_>>() {
                if !self.chance(80) {
                    self.mesos.resend_status(&agent, &id);
                }
                if !self.mesos.agents[&agent].tasks[&id].state.is_terminal() && !self.chance(40) {
                    self.run_task(&agent, &id);
                }
            }
        }
    }

    /// Each executor's kubelet reports that its Node is ready, unless the Node says so already.
    pub(super) fn run_kubelets(&mut self) {
        let with_executor = self.mesos.agents.iter().filter(|(_, agent)| agent.executor.is_some());
        for name in Vec::from_iter(with_executor.map(|(id, _)| id.to_string())) {
            let node = self.api.nodes.get(&name).filter(|node| !has_ready_kubelet(node)).cloned();
            if let Some(node) = node.filter(|_| self.keeps_executors && !self.chance(60)) {
                let status = json!({"conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}]});
                self.api.put_node(&name, Node { status: serde_json::from_value(status).unwrap(), ..node });
            }
        }
    }

    /// As upstream's pod garbage collector does with the pods of a Node that has been deleted.
    pub(super) fn delete_pods_of_deleted_nodes(&mut self) {
        let is_orphan = |pod: &&Pod| {
            bound_task(pod).is_some()
                && pod.pod_spec().node_name.as_ref().is_some_and(|node| !self.api.nodes.contains_key(node))
        };
        let orphans: Vec<_> =
            self.api.pods.iter().filter(|(_, pod)| is_orphan(pod)).map(|(uid, _)| uid.clone()).collect();
        orphans.iter().for_each(|uid| self.api.delete(uid, true));
    }
}
