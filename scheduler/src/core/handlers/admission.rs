//! The kubelet's admission, for API server pods that come with `nodeName`.
//!
//! Upstream, such a pod goes straight to its kubelet, which fails it if it does not fit, so that its controller
//! replaces it. Here the kubelet would see it only with a task, which it may never get. So the core applies the same
//! rules, to the Node and to the pods that have tasks there. What other frameworks use does not count: a pod that lacks
//! only an offer waits.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::admission::{self, Decision, NodeFit, Rejection};
use mesolet_pod::{PodExt, PodUid};
use mesolet_proto::resources::Scalar;
use mesolet_proto::v1::AgentId;

use crate::core::queue::PodEntry;
use crate::core::{Core, Notice, Timer};

/// A pod must fail twice, this far apart. Nodes and pods come through separate watches, so the first failure may rest
/// on a Node that is out of date. The delay also paces a controller whose every pod is rejected.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(500);

impl Core {
    /// Returns whether the pod may wait for an offer. If not, it leaves the queue until its timer.
    pub(super) fn admit(&mut self, now: Instant, uid: &PodUid) -> bool {
        if self.pods.get(uid).is_none_or(|pod| self.decide_admission(pod) == Decision::Admit) {
            return true;
        }
        self.pods.dequeue(uid, &mut self.out);
        self.out.timers.set(Timer::Admission(uid.clone()), now + CONFIRMATION_DELAY);
        false
    }

    /// The agent's Node or its pods have changed, so the pods that wait for it may no longer fit.
    pub(super) fn request_readmission(&mut self, agent: &AgentId) {
        if self.has_api_server() && self.pods.has_waiting() {
            self.readmission_due.insert(agent.clone());
        }
    }

    pub(in crate::core) fn readmit_pods(&mut self, now: Instant) {
        let agents = std::mem::take(&mut self.readmission_due);
        if agents.is_empty() {
            return;
        }
        let pods =
            self.pods.waiting_for_one_node().filter(|pod| pod.pinned_to.as_ref().is_some_and(|it| agents.contains(it)));
        for uid in Vec::from_iter(pods.map(|pod| pod.bundle.uid().clone())) {
            self.admit(now, &uid);
        }
    }

    pub(in crate::core) fn handle_admission_timer(&mut self, now: Instant, uid: &PodUid) {
        // Until the master has listed its tasks, the pod may have one, and others may have lost theirs.
        if !self.out.connected || self.out.timers.is_set(&Timer::AwaitTaskList) {
            return self.out.timers.set(Timer::Admission(uid.clone()), now + CONFIRMATION_DELAY);
        }
        let Some((pod, agent)) = self.pods.get(uid).and_then(|pod| Some((pod, pod.pinned_to.as_ref()?))) else {
            return;
        };
        match self.decide_admission(pod) {
            Decision::Reject(rejection) => return self.out.notify(Notice::Rejected(uid.clone(), rejection)),
            Decision::Preempt(victims) => {
                let victims = Vec::from_iter(victims.into_iter().cloned());
                let grace = victims.iter().filter_map(|it| self.pods.get(it)).map(|it| it.bundle.pod().grace_period());
                let grace = grace.max().unwrap_or_default();
                for victim in &victims {
                    self.out.notify(Notice::PreemptedForCritical { victim: victim.clone(), by: uid.clone() });
                }
                self.nominations.hold(now, pod, agent.clone(), victims, grace, &mut self.out);
            }
            Decision::Admit => {}
        }
        self.enqueue(now, uid);
    }

    fn decide_admission<'a>(&'a self, entry: &'a PodEntry) -> Decision<&'a PodUid> {
        let pod = entry.bundle.pod();
        // A pod that has run has been admitted, and so has one whose victims are stopping.
        let is_admitted = pod.status.as_ref().is_some_and(|it| it.start_time.is_some())
            || self.nominations.has_pod(entry.bundle.uid());
        let Some((id, agent, node)) =
            entry.pinned_to.as_ref().filter(|_| entry.from_api && !is_admitted).and_then(|id| {
                let agent = self.agents.get(id)?;
                Some((id, agent, agent.node_object.as_ref()?))
            })
        else {
            return Decision::Admit;
        };
        if let Err(rejection) = admission::check_os(pod) {
            return Decision::Reject(rejection);
        }
        let mut allocatable = node.allocatable.clone();
        for resource in admission::scalar_requests(pod).into_keys() {
            if let Some(declared) = agent.total.as_ref().map(|it| it.scalar(resource)).filter(|it| *it > Scalar::ZERO) {
                allocatable.set(resource, declared.whole().min(allocatable.get(resource).unwrap_or(u64::MAX)));
            }
        }
        let live = self.tasks.on_agent(id).filter(|task| task.kill.is_none());
        let others =
            live.filter_map(|task| self.pods.get(task.launch.task.uid())).filter(|it| !is_stopping(it.bundle.pod()));
        let others = Vec::from_iter(others.map(|it| (it.from_api.then(|| it.bundle.uid()), &**it.bundle.pod())));
        let fit = NodeFit {
            allocatable: &allocatable,
            matches_affinity: entry.info.selects(node),
            tolerates_taints: entry.info.tolerates_no_execute_taints(node),
        };
        let ports = entry.request().map(|request| {
            request.check_ports_allowed(agent.capacity(), &self.policy)?;
            self.service_ports.check(id, &request.host_ports)
        });
        match (admission::decide(pod, fit, &others), ports) {
            (Decision::Reject(rejection), _) => Decision::Reject(rejection),
            (_, Some(Err(reason))) => Decision::Reject(Rejection::host_port(format_args!("it {}", reason.sentence()))),
            // The pod cannot be launched at all, so it must not make room.
            (_, None) => Decision::Admit,
            (decision, Some(Ok(()))) => decision,
        }
    }
}

/// A new pod waits for what such a pod holds.
fn is_stopping(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_some()
        || matches!(phase, Some("Succeeded" | "Failed"))
        || admission::is_preempted(pod)
}
