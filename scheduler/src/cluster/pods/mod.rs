//! Keeps the API server's pods and the core's tasks in step. It does no I/O.
//!
//! A pod is launched first and bound afterwards, to that one task. Until the bind it may be placed any number of
//! times; after it, the end of the task is the end of the pod. A new scheduler rebuilds all of this from the pods.
//!
//! | step | module | what happens to a new pod |
//! |---|---|---|
//! | 1 | `watch` | The watch delivers the pod, and it gets a [`TrackedPod`] (see `tracked`). |
//! | 2 | `sync` | The pod is submitted to the core, where `core/handlers/offers.rs` places it and launches a task. |
//! | 3 | `sync` | The core reports the launch, and then that the executor has started the task. |
//! | 4 | `writes` | The controller decides to bind the pod to its Node, and `cluster/writes.rs` makes the call. |
//!
//! Every input ends in `sync`. `status` builds the status of a pod that is pending or rejected, or whose kubelet cannot
//! report its end. `restore` handles pods that have run, though the API server has no record of that.

mod restore;
pub(super) mod status;
mod sync;
mod tracked;
mod watch;
mod writes;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::TaskId;
use mesolet_kubeapi::events::{Event, InvolvedObject};
use mesolet_pod::{PodExt, PodUid};
use mesolet_proto::v1::AgentId;

use self::tracked::TrackedPod;
pub(super) use self::writes::{PodWrite, PodWritten};
use super::nodes::NodeController;
use super::past_tasks::PastTask;
use super::work_queue::WorkQueue;
use crate::core::{Core, Timers};

#[derive(Default)]
pub(crate) struct PodController {
    scheduler_name: String,
    pods: BTreeMap<PodUid, TrackedPod>,
    by_node: BTreeSet<(String, PodUid)>,
    /// Pods whose task is on an agent with no Node. They can be bound only when the agent has a Node again.
    awaiting_node: BTreeMap<PodUid, AgentId>,
    queue: WorkQueue<PodUid>,
    /// When to sync each pod again.
    timers: Timers<PodUid>,
    /// The tasks of the most recently deleted bound pods, since a restore of etcd may bring those pods back.
    deleted_tasks: VecDeque<PastTask>,
    needs_past_tasks: bool,
    events: Vec<Event>,
}

impl PodController {
    pub(super) fn new(scheduler_name: String) -> Self {
        Self { scheduler_name, ..Self::default() }
    }

    /// The pod as the API server has it, with its status.
    pub(crate) fn get(&self, uid: &PodUid) -> Option<&Arc<Pod>> {
        self.pods.get(uid).map(|tracked| &tracked.pod)
    }

    /// The task and the agent of each bound pod, including pods that have ended.
    pub(crate) fn bindings(&self) -> impl Iterator<Item = &(TaskId, AgentId)> {
        self.pods.values().filter_map(|tracked| tracked.bound.as_ref())
    }

    /// The named Node now belongs to another agent, or to none.
    pub(super) fn handle_node_change(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, node: &str) {
        for (uid, _) in self.awaiting_node.extract_if(.., |_, agent| nodes.agent(node) == Some(agent)) {
            self.queue.add(&uid);
        }
        for uid in Vec::from_iter(self.on_node(node).cloned()) {
            self.sync(now, core, nodes, &uid);
        }
    }

    fn on_node<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a PodUid> {
        let from_node = PodUid::new("-").into_iter().flat_map(|lowest| self.by_node.range((node.to_owned(), lowest)..));
        from_node.take_while(move |(name, _)| name == node).map(|(_, uid)| uid)
    }

    /// Whether the Node has only the pods that a drain leaves. A finished pod counts too, since it has logs.
    pub(super) fn is_drained(&self, node: &str) -> bool {
        self.on_node(node).filter_map(|uid| self.get(uid)).all(|pod| status::stays_in_drain(pod))
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, core: &mut Core, nodes: &NodeController) {
        while let Some(uid) = self.timers.pop_due(now) {
            self.sync(now, core, nodes, &uid);
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.queue.next_retry()).min()
    }

    /// The Kubernetes events to record.
    pub(super) fn poll_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    fn emit_event(&mut self, uid: &PodUid, warning: bool, reason: impl Into<Cow<'static, str>>, message: String) {
        if let Some(tracked) = self.pods.get(uid) {
            let about = InvolvedObject::Pod { name: tracked.pod.full_name(), uid: uid.clone(), field_path: None };
            self.events.push(Event { about, warning, reason: reason.into(), message });
        }
    }

    fn report_relaunch(&mut self, uid: &PodUid, cause: &str) {
        self.report_unschedulable(uid, format!("its task did not start, and is launched again: {cause}"));
    }

    fn report_unschedulable(&mut self, uid: &PodUid, message: String) {
        if let Some(tracked) = self.pods.get_mut(uid) {
            tracked.unschedulable_message = Some(message.clone());
        }
        self.emit_event(uid, true, "FailedScheduling", message);
    }
}
