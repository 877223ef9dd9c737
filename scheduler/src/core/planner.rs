//! Decides where pods go, which pods are preempted, and why a pod is pending. It joins `mesolet_placement`'s filters and
//! scores to the resources of Mesos's offers.
//!
//! The planner changes no pod, task or offer. `Core` commits the plan that it returns, or drops it.

use std::borrow::Cow;
use std::collections::BTreeMap;

use mesolet_contract::TaskId;
use mesolet_placement::{DryRun, Explanation, Fit, Preemption, UnschedulableReason, Victim, VolumeBinding};
use mesolet_pod::requests::HostPort;
use mesolet_pod::{PodExt, PodUid};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::AgentId;

use super::agents::{Agent, AgentRegistry};
use super::assumed::AssumedPods;
use super::gangs::Gangs;
use super::nominations::Nominations;
use super::offers::{AgentOffers, CycleOffers, OfferPool};
use super::outbox::Launch;
use super::port_conflicts::PortConflicts;
use super::queue::{PodEntry, PodQueue};
use super::resources::{AgentCapacity, DiskRequest, KubeletPort, OfferAllocation};
use super::service_ports::ServicePortTable;
use super::tasks::{Task, TaskTable, is_out_of_contact};
use crate::policy::Policy;

const NOMINATED: UnschedulableReason = UnschedulableReason::Other("being cleared for a pod of higher priority");
const KILLS_FOR_FULL_VOLUMES: UnschedulableReason =
    UnschedulableReason::Other("run with --xfs_kill_containers, under which a full volume would end every pod");

type Reasons<'a> = &'a mut dyn Iterator<Item = UnschedulableReason>;

pub(super) struct OfferPlanner<'a> {
    pub(super) placer: DryRun<'a, AgentId>,
    pub(super) state: PlannerInput<'a>,
}

/// The parts of the core that the planner reads.
#[derive(Clone, Copy)]
pub(super) struct PlannerInput<'a> {
    pub(super) policy: &'a Policy,
    pub(super) kubelet_port: KubeletPort,
    pub(super) master_region: Option<&'a str>,
    pub(super) all_agents_known: bool,
    pub(super) pods: &'a PodQueue,
    pub(super) tasks: &'a TaskTable,
    pub(super) agents: &'a AgentRegistry,
    pub(super) offers: &'a OfferPool,
    pub(super) gangs: &'a Gangs,
    pub(super) assumed: &'a AssumedPods,
    pub(super) nominations: &'a Nominations,
    pub(super) port_conflicts: &'a PortConflicts,
    pub(super) service_ports: &'a ServicePortTable,
    pub(super) budgets: &'a mesolet_placement::DisruptionBudgets,
}

/// A decision to put a pod on an agent.
pub(super) struct Assignment {
    pub(super) uid: PodUid,
    pub(super) agent: AgentId,
    pub(super) allocation: OfferAllocation,
    /// For a new executor, if it needs one.
    pub(super) kubelet_port: Option<u64>,
    /// If there are any, the pod is only assumed on the agent, and launches once its claims are bound.
    pub(super) bindings: Vec<VolumeBinding>,
}

impl Assignment {
    pub(super) fn is_launch(&self) -> bool {
        self.bindings.is_empty()
    }
}

/// The effects of a plan's earlier assignments, which its later ones must respect.
struct PartialPlan<'a> {
    /// For each agent that gets a task: what its offers have left, and the host ports that are taken.
    launches: BTreeMap<AgentId, (Resources, Vec<HostPort>)>,
    assumed: Cow<'a, AssumedPods>,
}

impl PlannerInput<'_> {
    fn is_nominated_for_higher_priority(&self, agent: &AgentId, pod: &PodEntry) -> bool {
        self.nominations.priority_on(agent).is_some_and(|priority| priority > pod.priority())
    }

    /// An API server's pod with `nodeName` is launched although a program may listen, so that its kubelet can reject it.
    fn check_port_conflicts(&self, agent: &AgentId, pod: &PodEntry) -> Result<(), UnschedulableReason> {
        pod.request().map_or(Ok(()), |request| self.service_ports.check(agent, &request.host_ports))?;
        let request = pod.request().filter(|_| !(pod.from_api && pod.pinned_to.is_some()));
        request.map_or(Ok(()), |request| self.port_conflicts.check(agent, &request.host_ports))
    }

    fn used_ports(&self, agent: &AgentId) -> impl Iterator<Item = &HostPort> + Clone {
        self.tasks.on_agent(agent).flat_map(|task| &task.launch.ports)
    }
}

impl<'a> OfferPlanner<'a> {
    /// Assigns as many of the pods as fit the offers together, in order.
    pub(super) fn plan(mut self, uids: &[PodUid], offers: &CycleOffers) -> Vec<Assignment> {
        let mut partial = PartialPlan { launches: BTreeMap::new(), assumed: Cow::Borrowed(self.state.assumed) };
        let mut plan = Vec::new();
        for (index, uid) in uids.iter().enumerate() {
            let Some(pod) = self.state.pods.get(uid) else { continue };
            let Some(assignment) = self.assign(pod, offers, &partial) else { continue };
            if index + 1 < uids.len() {
                let Assignment { agent, allocation, bindings, .. } = &assignment;
                self.placer.assume(uid, pod.info.clone(), agent, bindings);
                if assignment.is_launch() {
                    let (free, ports) = partial.launches.entry(agent.clone()).or_default();
                    free.clone_from(&allocation.remainder);
                    ports.extend(pod.request().iter().flat_map(|request| &request.host_ports));
                    partial.assumed.to_mut().remove(uid);
                } else {
                    partial.assumed.to_mut().insert(uid, agent, &allocation.task);
                }
            }
            plan.push(assignment);
        }
        plan
    }

    fn assign(&mut self, pod: &PodEntry, offers: &CycleOffers, partial: &PartialPlan) -> Option<Assignment> {
        let (state, uid, request) = (self.state, pod.bundle.uid(), pod.request()?);
        let disks = DiskRequest::new(self.placer.storage(), &pod.info);
        let capacity = |id: &AgentId, agent: &'a Agent| AgentCapacity {
            has_executor: agent.executor.is_some() || partial.launches.contains_key(id),
            ..agent.capacity()
        };
        let free = |id: &AgentId| partial.launches.get(id).map(|(free, _)| free);
        let allocate = |id: &AgentId, agent: AgentCapacity, free: &Resources| {
            let planned_ports = partial.launches.get(id).into_iter().flat_map(|(_, ports)| ports);
            let used_ports = state.used_ports(id).chain(planned_ports);
            let allocation = request.allocate(agent, free, used_ports, state.policy).ok()?;
            let has_kubelet_port = agent.has_executor || state.kubelet_port.is_available_in(&allocation.remainder);
            let is_allowed = has_kubelet_port && partial.assumed.fit_in_remainder(uid, id, &allocation.remainder);
            if is_allowed { disks.allocate(allocation).ok() } else { None }
        };
        let fit = |id: &AgentId, offers: &AgentOffers| {
            let agent = state
                .agents
                .get(id)
                .filter(|it| it.blocked.is_none() && !state.is_nominated_for_higher_priority(id, pod))?;
            check_volumes(&disks, agent, state.policy).ok()?;
            state.check_port_conflicts(id, pod).ok()?;
            let (capacity, free) = (capacity(id, agent), free(id).unwrap_or(&offers.free));
            let utilization = request.utilization(capacity, free)?;
            // Allocating is costly, so if the scalars alone decide, it is done only for the best agent. An agent whose
            // offer has no port for a new executor is blocked already.
            if request.needs_more_than_scalars() || !disks.is_empty() || partial.assumed.any_on(id) {
                allocate(id, capacity, free)?;
            }
            Some(Fit { utilization, failed_launches: agent.failed_launches })
        };
        // An assumed pod is in the placer already, and must not count against itself.
        let (agent, bindings) = self.placer.without([uid]).find_node(&pod.info, pod.pinned_to.as_ref(), offers, fit)?;
        let capacity = capacity(&agent, state.agents.get(&agent)?);
        let mut allocation = allocate(&agent, capacity, free(&agent).unwrap_or(&offers.get(&agent)?.free))?;
        let kubelet_port = if capacity.has_executor {
            None
        } else {
            state.kubelet_port.allocate(&mut allocation, state.agents.get(&agent)?.failed_launches)
        };
        Some(Assignment { uid: uid.clone(), agent, allocation, kubelet_port, bindings })
    }

    /// Why no agent has taken the pod.
    pub(super) fn explain(&mut self, pod: &PodEntry) -> Option<Explanation> {
        let all_agents_known = self.state.all_agents_known;
        self.with_reasons(pod, |reasons| mesolet_placement::explain(reasons, all_agents_known))
    }

    /// Passes `read` a lazy iterator over the reason of each agent that the pod may use.
    pub(super) fn with_reasons<T>(&mut self, pod: &PodEntry, read: impl FnOnce(Reasons) -> T) -> Option<T> {
        let (state, request) = (self.state, pod.request()?);
        let disks = DiskRequest::new(self.placer.storage(), &pod.info);
        let mut placer = self.placer.without([pod.bundle.uid()]);
        let filters = placer.filters(&pod.info);
        // Report a permanent reason (selector, agent too small) before a temporary one (other pods, the last offer).
        let check = |id: &AgentId, agent: &Agent| {
            let not_ready = agent.not_ready(state.policy, state.master_region);
            // A Node that is not ready has a taint, and may still count as new, which says less than the cause.
            let filtered = match filters.check(id) {
                Err(UnschedulableReason::Taint(_) | UnschedulableReason::ReservedForDaemonSets)
                    if not_ready.is_some() =>
                {
                    Ok(())
                }
                filtered => filtered.map(drop),
            };
            if filtered.as_ref().err().is_none_or(UnschedulableReason::depends_on_other_pods) {
                request.check_total(agent.capacity(), state.policy)?;
            }
            filtered?;
            if let Some(not_ready) = not_ready {
                return Err(UnschedulableReason::NodeNotReady(not_ready.message));
            }
            check_volumes(&disks, agent, state.policy)?;
            state.check_port_conflicts(id, pod)?;
            if let Some(reason) = &agent.blocked {
                return Err(reason.clone());
            }
            if let Some((free, _)) = state.offers.remainder(id) {
                disks.allocate(request.allocate(agent.capacity(), &free, state.used_ports(id), state.policy)?)?;
            }
            if state.is_nominated_for_higher_priority(id, pod) { Err(NOMINATED) } else { Ok(()) }
        };
        let agents = state.agents.one_or_all(pod.pinned_to.as_ref());
        Some(read(&mut agents.map(|(id, agent)| check(id, agent).err().unwrap_or(UnschedulableReason::NotOffered))))
    }

    /// Only the API server's pods preempt, or are preempted.
    pub(super) fn plan_preemption(mut self, uid: &PodUid) -> Option<Preemption<AgentId>> {
        let state = self.state;
        let pod = state.pods.get(uid).filter(|pod| pod.from_api && !state.nominations.has_pod(uid))?;
        let never_preempts = pod.bundle.pod().pod_spec().preemption_policy.as_deref() == Some("Never");
        if never_preempts || state.gangs.unstarted(pod, state.tasks).is_some() {
            return None;
        }
        let (request, disks) = (pod.request()?, DiskRequest::new(self.placer.storage(), &pod.info));
        Preemption::least_harmful(state.agents.one_or_all(pod.pinned_to.as_ref()).filter_map(|(id, agent)| {
            if agent.blocked.is_some() || state.nominations.priority_on(id).is_some() {
                return None;
            }
            check_volumes(&disks, agent, state.policy).ok()?;
            state.check_port_conflicts(id, pod).ok()?;
            // If the agent has not been offered since the pod asked for offers, another framework has what was free.
            let spare = state.offers.remainder(id).filter(|(_, answered_at)| *answered_at >= pod.queued_at);
            let spare = spare.map(|(free, _)| free);
            let has_room = |victims: &[Victim<(&TaskId, Resources)>]| {
                let free = victims.iter().map(|victim| &victim.resources.1).chain(&spare).sum();
                let stays = |task: &&Task| victims.iter().all(|victim| *victim.resources.0 != task.launch.task);
                let used_ports = state.tasks.on_agent(id).filter(stays).flat_map(|task| &task.launch.ports);
                request.allocate(agent.capacity(), &free, used_ports, state.policy).is_ok()
            };
            let victims = victims_on(state, id, agent.capacity(), pod.priority());
            Preemption::on_node(&mut self.placer, state.budgets, &pod.info, id, victims, has_room)
        }))
    }
}

/// Whether the agent could give the pod its Mesos volumes, if it had room.
fn check_volumes(disks: &DiskRequest, agent: &Agent, policy: &Policy) -> Result<(), UnschedulableReason> {
    if !disks.is_empty() && agent.readiness.kills_for_full_volumes() {
        return Err(KILLS_FOR_FULL_VOLUMES);
    }
    disks.check_role(agent.capacity(), policy)
}

/// A pod with its task and that task's resources.
type TaskVictim<'a> = Victim<'a, (&'a TaskId, Resources)>;

/// The agent's pods of lower priority that may be preempted, in the queue's order.
fn victims_on<'a>(
    state: PlannerInput<'a>,
    id: &'a AgentId,
    agent: AgentCapacity,
    preemptor_priority: i32,
) -> Vec<TaskVictim<'a>> {
    let live = state.tasks.on_agent(id).filter(|task| !is_out_of_contact(task.state) && task.kill.is_none());
    let ranked = live.filter_map(|Task { launch: Launch { task, .. }, size, .. }| {
        let pod = state.pods.get(task.uid()).filter(|pod| pod.from_api && pod.priority() < preemptor_priority)?;
        let resources = (task, pod.request()?.held((*size)?, agent, state.policy)?);
        Some((pod.rank, Victim { uid: task.uid(), pod: pod.bundle.pod(), priority: pod.priority(), resources }))
    });
    BTreeMap::from_iter(ranked).into_values().collect()
}
