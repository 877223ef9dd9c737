//! Decides, for one agent, which Services get a task, which are refused, and which tasks are killed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_contract::service::{Fingerprint, Port, ServicePorts};
use mesolet_daemon::Backoff;
use mesolet_proto::resources::{MEM, PORTS, Ranges, Resources, Scalar};
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{TaskState, TaskStatus};

use super::conflicts::{AgentInput, ExecutorSupport, Hold, PortHolders, PortRefusal};
use super::tasks::{ServiceTask, ServiceTasks, TASK_MEBIBYTES, TaskPhase};
use super::{PortRequest, PortState, PortStatus};
use crate::core::outbox::{Notice, Outbox};

/// An agent is looked at this often while a Service or a task is on its way.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// And this often while a Service is refused or the agent has no executor, since no event says when that ends.
const SLOW_SYNC_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// An offer may lack a port for this long after the port's last task has ended.
const RELEASE_DELAY: Duration = Duration::from_secs(3);
const OFFER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct AgentPorts {
    /// In the order of precedence.
    services: Vec<Service>,
    /// The index in `services`, by the Service's UID.
    positions: BTreeMap<String, usize>,
    pub(super) tasks: ServiceTasks,
}

struct Service {
    request: PortRequest,
    fingerprint: Fingerprint,
    status: PortStatus,
    /// The requested ports on which it has been served. Nothing else takes them while it has no task.
    reserved: Vec<Port>,
    /// Since when it has only waited for an offer.
    due_since: Option<Instant>,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

enum Decision {
    /// The Service keeps its state.
    Wait,
    Launch,
    Serve,
    Refuse(PortRefusal),
}

impl Service {
    /// `earlier` is the same Service, as it was last requested.
    fn new(request: PortRequest, earlier: Option<Self>) -> Self {
        let was_served = |port: &Port| {
            request.published.contains(port) || earlier.as_ref().is_some_and(|it| it.reserved.contains(port))
        };
        let reserved = request.ports.ports.iter().copied().filter(was_served).collect();
        if let Some(earlier) = earlier.filter(|it| it.request.ports == request.ports) {
            return Self { request, reserved, ..earlier };
        }
        let (fingerprint, status) = (request.ports.fingerprint(), PortStatus::default());
        Self { request, fingerprint, status, reserved, due_since: None, retry_at: None, backoff: RETRY_BACKOFF }
    }

    fn retry_later(&mut self, now: Instant, state: PortState) {
        (self.status.state, self.due_since) = (state, None);
        self.retry_at = Some(now + self.backoff.next_delay());
    }

    /// Whether it needs a task of its own. That of an earlier request stays until the next one runs, and past a refusal
    /// if all of its ports are still wanted.
    fn needs(&self, task: &ServiceTask, held: &ServicePorts, agent: &AgentInput) -> bool {
        let wanted = &self.request.ports;
        let is_still_wanted = held.address == wanted.address && held.ports.iter().all(|it| wanted.ports.contains(it));
        let is_useful = match self.status.state {
            _ if task.fingerprint == self.fingerprint => true,
            PortState::Served => false,
            PortState::Undecided => task.phase == TaskPhase::Running,
            PortState::Interrupted | PortState::Refused(_) => task.phase == TaskPhase::Running && is_still_wanted,
        };
        is_useful && agent.check(held).is_ok()
    }

    /// `None` unless another Service, or its own killed task, is in the way.
    fn conflict(&self, holders: &PortHolders, agent: &AgentInput) -> Option<Decision> {
        let wanted = &self.request.ports;
        wanted.ports.iter().find_map(|&port| {
            holders.of(port, agent).find_map(|(holder, hold)| match hold {
                Hold::Ending => Some(Decision::Wait),
                _ if holder.uid == wanted.uid => None,
                Hold::Reserved if self.reserved.contains(&port) => None,
                Hold::Starting => Some(Decision::Wait),
                Hold::Task | Hold::Reserved => {
                    Some(Decision::Refuse(PortRefusal::HeldByService(port, holder.service.clone())))
                }
            })
        })
    }
}

impl AgentPorts {
    /// Returns whether they have changed.
    pub(super) fn set_requests(&mut self, requests: Vec<PortRequest>) -> bool {
        if self.services.iter().map(|service| &service.request).eq(&requests) {
            return false;
        }
        let mut earlier = Vec::from_iter(self.services.drain(..).map(Some));
        let positions = std::mem::take(&mut self.positions);
        for request in requests {
            let earlier = positions.get(&request.ports.uid).and_then(|index| earlier[*index].take());
            self.positions.insert(request.ports.uid.clone(), self.services.len());
            self.services.push(Service::new(request, earlier));
        }
        true
    }

    pub(super) fn status(&self, uid: &str) -> Option<&PortStatus> {
        Some(&self.services[*self.positions.get(uid)?].status)
    }

    pub(super) fn reserved(&self, uid: &str) -> &[Port] {
        self.positions.get(uid).map_or(&[], |index| &self.services[*index].reserved)
    }

    /// The ports that no pod may take, each group with its Service.
    pub(super) fn held_ports(&self) -> impl Iterator<Item = (&ServicePorts, &[Port])> {
        let of_tasks = self.tasks.by_id.values().flat_map(|task| &task.ports).map(|held| (held, &held.ports[..]));
        of_tasks.chain(self.services.iter().map(|service| (&service.request.ports, &service.reserved[..])))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.services.is_empty() && self.tasks.by_id.is_empty()
    }

    pub(super) fn is_due(&self) -> bool {
        self.services.iter().any(|service| service.due_since.is_some())
    }

    pub(super) fn awaits_task_list(&self) -> bool {
        !self.tasks.are_known && self.services.iter().any(|service| service.status.state != PortState::Served)
    }

    pub(super) fn next_sync(&self, now: Instant, agent: &AgentInput) -> Option<Instant> {
        let of_services = self.services.iter().filter_map(|service| match service.status.state {
            PortState::Served => None,
            PortState::Refused(_) => {
                Some(service.retry_at.filter(|time| *time > now).unwrap_or(now + SLOW_SYNC_INTERVAL))
            }
            _ if agent.executor == ExecutorSupport::NotNow => Some(now + SLOW_SYNC_INTERVAL),
            PortState::Undecided | PortState::Interrupted => Some(now + SYNC_INTERVAL),
        });
        let has_unsettled_task = self.tasks.by_id.values().any(|task| !task.is_settled());
        of_services.chain(has_unsettled_task.then_some(now + SYNC_INTERVAL)).min()
    }

    /// Returns whether a Service has begun to wait for an offer.
    pub(super) fn sync(&mut self, now: Instant, agent: &AgentInput, out: &mut Outbox) -> bool {
        self.identify_tasks();
        let before = Vec::from_iter(self.services.iter().map(|service| service.status.clone()));
        let (decisions, mut needs_offer) = (self.decide(now, agent), false);
        for (service, decision) in self.services.iter_mut().zip(decisions) {
            let due_since = service.due_since.take();
            match decision {
                Decision::Wait => {}
                Decision::Launch => {
                    needs_offer |= due_since.is_none();
                    if now >= *service.due_since.insert(due_since.unwrap_or(now)) + OFFER_TIMEOUT {
                        service.status.state = PortState::Refused(PortRefusal::NoRoom);
                    }
                }
                Decision::Serve => {
                    service.status.state = PortState::Served;
                    service.reserved.clone_from(&service.request.ports.ports);
                }
                Decision::Refuse(refusal) => service.status.state = PortState::Refused(refusal),
            }
        }
        self.review_tasks(now, agent);
        if self.services.iter().map(|service| &service.status).ne(&before) {
            out.notify(Notice::ServicePortsChanged);
        }
        needs_offer
    }

    /// An earlier scheduler's task has the ports that its Service requests, or those in the Service's status.
    fn identify_tasks(&mut self) {
        for task in self.tasks.by_id.values_mut().filter(|task| task.ports.is_none()) {
            let service = self.services.iter().find(|it| it.fingerprint.service == task.fingerprint.service);
            let Some(Service { request: PortRequest { ports, published }, .. }) = service else { continue };
            let candidates = [ports.clone(), ServicePorts { ports: published.clone(), ..ports.clone() }];
            task.ports = candidates.into_iter().find(|it| it.fingerprint() == task.fingerprint);
        }
    }

    /// One decision for each Service. Those that are to be launched share no port.
    fn decide(&self, now: Instant, agent: &AgentInput) -> Vec<Decision> {
        let (mut holders, mut phases) = (PortHolders::default(), BTreeMap::new());
        let mut can_launch = self.tasks.are_known && agent.executor == ExecutorSupport::TakesTasks;
        for task in self.tasks.by_id.values() {
            let hold = match task.phase {
                TaskPhase::Starting => Hold::Starting,
                TaskPhase::Waiting(_) | TaskPhase::Running => Hold::Task,
                TaskPhase::Killed => Hold::Ending,
            };
            match &task.ports {
                Some(held) => holders.add(held, &held.ports, hold),
                None => can_launch = false,
            }
            if hold != Hold::Ending {
                phases.entry(task.fingerprint).or_insert(&task.phase);
            }
        }
        for service in &self.services {
            holders.add(&service.request.ports, &service.reserved, Hold::Reserved);
        }
        let mut decisions = Vec::new();
        for service in &self.services {
            let wanted = &service.request.ports;
            // The check is made for a running task too, since a new scheduler may have other flags.
            let decision = match (agent.check(wanted), phases.get(&service.fingerprint)) {
                (Err(refusal), _) => Decision::Refuse(refusal),
                (_, Some(TaskPhase::Running)) => Decision::Serve,
                (_, Some(TaskPhase::Waiting(cause))) => Decision::Refuse(PortRefusal::Task(cause.clone())),
                (_, Some(_)) => Decision::Wait,
                _ if !can_launch || service.retry_at.is_some_and(|time| now < time) => Decision::Wait,
                _ => service.conflict(&holders, agent).unwrap_or(Decision::Launch),
            };
            if matches!(decision, Decision::Launch) {
                holders.add(wanted, &wanted.ports, Hold::Starting);
            }
            decisions.push(decision);
        }
        decisions
    }

    /// Marks the tasks that no Service needs, and notes what the others forward.
    fn review_tasks(&mut self, now: Instant, agent: &AgentInput) {
        self.services.iter_mut().for_each(|service| service.status.forwarded.clear());
        let mut kept = BTreeSet::new();
        for task in self.tasks.by_id.values_mut().filter(|task| task.phase != TaskPhase::Killed) {
            let found = task.ports.as_ref().and_then(|held| Some((held, *self.positions.get(&held.uid)?)));
            match found.map(|(held, index)| (held, &mut self.services[index])) {
                Some((held, service)) if service.needs(task, held, agent) && kept.insert(task.fingerprint) => {
                    if task.phase == TaskPhase::Running {
                        let wanted = service.request.ports.ports.iter().copied();
                        service.status.forwarded = wanted.filter(|port| held.ports.contains(port)).collect();
                    }
                }
                _ => task.mark_killed(now),
            }
        }
    }

    /// The Services that are due and that `free` has the resources for, with those.
    pub(super) fn allocate(
        &mut self,
        now: Instant,
        agent: &AgentInput,
        free: &Resources,
        out: &mut Outbox,
    ) -> Vec<(ServicePorts, Resources)> {
        let (mut free, mut launches) = (free.filter(|resource| resource.revocable.is_none()), Vec::new());
        let declared = |it: &ServicePorts| -> Ranges {
            it.ports.iter().filter(|port| agent.declares(**port)).map(|port| u64::from(port.number)).collect()
        };
        for service in &mut self.services {
            let Some(due_since) = service.due_since else { continue };
            let wanted = declared(&service.request.ports);
            let missing = wanted.difference(&free.ranges(PORTS));
            if missing.numbers().next().is_none() {
                if let Some(memory) = free.take_scalar(MEM, Scalar::from_whole(TASK_MEBIBYTES)) {
                    let ports = free.take_ranges(PORTS, &wanted).unwrap_or_default();
                    launches.push((service.request.ports.clone(), memory + ports));
                }
                continue;
            }
            // Mesos gives a port to one task at a time, so the Service's earlier task goes once nothing else is missing.
            let is_own = |task: &&mut ServiceTask| task.fingerprint.service == service.fingerprint.service;
            let own = Vec::from_iter(self.tasks.by_id.values_mut().filter(is_own));
            let own_ports = own.iter().flat_map(|task| &task.ports).map(declared);
            let missing = own_ports.fold(missing, |missing, held| missing.difference(&held));
            let first_missing = missing.numbers().next();
            match first_missing {
                None => own.into_iter().for_each(|task| task.mark_killed(now)),
                Some(port) if now >= due_since + RELEASE_DELAY || service.retry_at.is_some() => {
                    service.retry_later(now, PortState::Refused(PortRefusal::NotOffered(port as u16)));
                    out.notify(Notice::ServicePortsChanged);
                }
                Some(_) => {}
            }
        }
        launches
    }

    pub(super) fn handle_task_gone(&mut self, now: Instant, task: &ServiceTask, status: &TaskStatus) {
        let is_its = |it: &&mut Service| it.fingerprint == task.fingerprint && task.phase != TaskPhase::Killed;
        let Some(service) = self.services.iter_mut().find(is_its) else { return };
        if task.phase == TaskPhase::Running {
            service.backoff.reset();
        }
        // The agent fails the tasks of an executor that has died, which says nothing about their ports.
        let is_refusal = match status.state() {
            TaskState::TaskFailed => status.source() == Source::Executor || !task.is_settled(),
            state => state == TaskState::TaskError,
        };
        let cause = status.message.clone().unwrap_or_else(|| format!("its task is {}", status.state().as_str_name()));
        let state = if is_refusal { PortState::Refused(PortRefusal::Task(cause)) } else { PortState::Interrupted };
        service.retry_later(now, state);
    }
}
