//! The scheduling cycle: match the held offers against the queue, commit the planner's assignments, and answer the offers.

use std::collections::BTreeSet;
use std::time::Instant;

use mesolet_contract::{TaskId, sweep, task_info, with_discovery_info};
use mesolet_placement::{DryRun, UnschedulableReason};
use mesolet_pod::{NamespacedName, PodExt};
use mesolet_proto::resources::{CPUS, Resources, Scalar};
use mesolet_proto::v1::{AgentId, ExecutorInfo, KillPolicy, Offer, TaskInfo};

use crate::core::agents::Agent;
use crate::core::assumed::ASSUME_TIMEOUT;
use crate::core::gangs::GangPhase;
use crate::core::offers::{AgentOffers, CycleOffers};
use crate::core::planner::{Assignment, OfferPlanner, PlannerInput};
use crate::core::readiness::Readiness;
use crate::core::resources::{KUBELET_PORT_FLAG, OfferAllocation, describe, describe_with_ports};
use crate::core::tasks::{LAUNCH_TIMEOUT, Task, is_out_of_contact};
use crate::core::{Core, Launch, LaunchDetails, Notice, Timer, agent_node, sweeps};

const DEFAULT_AGENT_PORT: u16 = 5051;

impl Core {
    fn needs_offers(&self) -> bool {
        self.pods.has_waiting()
            || self.growth.requests().next().is_some()
            || self.is_searching_for_shared_ports()
            || !self.service_ports.due().is_empty()
            || !self.sweeps.due.is_empty()
            || !self.starts.due().is_empty()
    }

    /// Schedules a cycle over the held offers and a `REVIVE`, if a pod, a sweep or a start waits for an offer.
    pub(in crate::core) fn request_offers(&mut self, now: Instant) {
        if self.out.connected && self.needs_offers() {
            self.offers.request_cycle();
            self.offers.reviver.request(now, &mut self.out);
        }
    }

    pub(in crate::core) fn revive(&mut self, now: Instant) {
        if self.out.connected && self.needs_offers() {
            self.offers.reviver.revive(now, self.agents.len(), &mut self.out);
        }
    }

    pub(in crate::core) fn handle_offer(&mut self, now: Instant, offer: Offer) {
        let port = offer.url.as_ref().and_then(|url| url.address.port.try_into().ok()).unwrap_or(DEFAULT_AGENT_PORT);
        let node = agent_node(&offer.hostname, port, &offer.attributes, offer.domain.as_ref());
        self.set_agent_node(&offer.agent_id, node);
        let is_first_offer = self.agents.get(&offer.agent_id).is_some_and(|agent| !agent.readiness.was_offered());
        if is_first_offer && offer.resources.iter().any(|resource| resource.name == CPUS) {
            self.change_readiness(&offer.agent_id, Readiness::handle_offered);
        }
        // An offer shows that the agent is reachable.
        let out_of_contact = self.tasks.on_agent(&offer.agent_id).filter(|task| is_out_of_contact(task.state));
        self.reconciler.request(now, out_of_contact, &mut self.out);
        let offers_needed = self.needs_offers();
        self.offers.reviver.handle_offer(now, offers_needed, &mut self.out);
        self.offers.insert(offer);
    }

    pub(in crate::core) fn answer_offers(&mut self, now: Instant) {
        // Unless a gang is waiting, no offer stays held, so answer any that are.
        if !self.pods.has_waiting() || self.gangs.is_empty() {
            self.offers.request_cycle();
        }
        let awaits_master = [Timer::AwaitAgentList, Timer::AwaitTaskList].iter().any(|it| self.out.timers.is_set(it));
        let launches_tasks = self.pods.has_waiting() || self.growth.requests().next().is_some();
        if self.offers.is_cycle_due() && !(awaits_master && launches_tasks) {
            self.run_cycle(now);
        }
        if !self.needs_offers() {
            self.offers.reviver.suppress(&mut self.out);
        }
    }

    fn run_cycle(&mut self, now: Instant) {
        let mut cycle = self.offers.begin_cycle();
        for (id, offers) in &mut cycle {
            self.sync_executor_from_offers(now, id, offers);
            self.limit_cpus(id, offers);
        }
        self.hold_shared_ports(now, &mut cycle);
        self.launch_service_tasks(now, &mut cycle);
        self.grow_pods(now, &mut cycle);
        self.place_pods(now, &mut cycle);
        self.launch_sweeps(now, &mut cycle);
        self.launch_starts(now, &mut cycle);

        if self.pods.has_waiting() {
            for (id, offers) in &mut cycle {
                let Some(agent) = self.agents.get(id) else { continue };
                offers.retry_soon |= agent.blocked == Some(UnschedulableReason::ExecutorStartingOrEnding);
                if agent.total.is_none() {
                    self.request_agent_list(now);
                }
            }
        }
        self.offers.finish_cycle(now, cycle, &mut self.out);
        self.explainer.request_round(now, &self.pods, &mut self.out);
    }

    /// Compares what an agent's offers say of its executors with the registry.
    fn sync_executor_from_offers(&mut self, now: Instant, id: &AgentId, offers: &AgentOffers) {
        let summary =
            |agent: &Agent| (agent.is_known_to_have_no_executor(), agent.listing.as_ref().map(|it| it.active));
        let before = self.agents.get(id).map(summary);
        self.agents.handle_offers(id, offers, self.is_busy(id), self.kubelet_port);
        let Some(agent) = self.agents.get(id) else { return };
        if before != Some(summary(agent)) {
            self.out.notify(Notice::AgentChanged(id.clone()));
        }
        if agent.executor.is_none() {
            self.rollout.forget(id);
        }
        let needs_listing = self.has_api_server() && agent.listing.is_none();
        if needs_listing || agent.blocked == Some(UnschedulableReason::ExecutorUnlisted) {
            self.request_agent_list(now);
        }
    }

    /// Leaves out of the offers the cpus that would make the agent destroy the executor.
    fn limit_cpus(&self, id: &AgentId, offers: &mut AgentOffers) {
        let Some((agent, max)) = self.agents.get(id).and_then(|agent| Some((agent, agent.max_cpus()?))) else { return };
        let of_executor = agent.executor.iter().map(|it| Resources::from(it.info.unpack().resources).scalar(CPUS));
        // A task of unknown size is an orphan that is being killed. Until it has ended, it may hold all that is allowed.
        let of_tasks = self.tasks.on_agent(id).map(|task| task.size.map_or(max, |size| size.cpus));
        let held: Scalar = of_tasks.chain(of_executor).chain([self.growth.cpus_on(id)]).sum();
        let mut free = Resources::clone(&offers.free);
        if let Some(allowed) = free.take_scalar(CPUS, max - held.min(max)) {
            offers.free = (free.filter(|resource| resource.name != CPUS) + allowed).into();
        }
    }

    pub(in crate::core) fn planner(&mut self) -> OfferPlanner<'_> {
        let state = PlannerInput {
            policy: &self.policy,
            kubelet_port: self.kubelet_port,
            master_region: self.master_region.as_deref(),
            all_agents_known: self.listing_schedule.complete,
            pods: &self.pods,
            tasks: &self.tasks,
            agents: &self.agents,
            offers: &self.offers,
            gangs: &self.gangs,
            assumed: &self.assumed,
            nominations: &self.nominations,
            port_conflicts: &self.port_conflicts,
            service_ports: &self.service_ports,
            budgets: &self.budgets,
        };
        OfferPlanner { placer: DryRun::new(&mut self.placer), state }
    }

    fn place_pods(&mut self, now: Instant, cycle: &mut CycleOffers) {
        let waiting: Vec<_> = self.pods.waiting(..).map(|pod| pod.bundle.uid().clone()).collect();
        let mut gangs_tried = BTreeSet::new();
        for uid in waiting {
            let Some(pod) = self.pods.get(&uid) else { continue };
            if let Some(group) = self.gangs.unstarted(pod, &self.tasks).cloned() {
                if gangs_tried.insert(group.clone()) {
                    self.place_gang(now, &group, cycle);
                }
            } else if self.tasks.id_of_pod(&uid).is_none() {
                for assignment in self.planner().plan(&[uid], cycle) {
                    self.commit(now, assignment, cycle);
                }
            }
        }
    }

    /// Commits the launches of a gang only if enough of its members fit. Volume bindings are committed either way, since
    /// no member with an unbound claim could ever launch otherwise.
    fn place_gang(&mut self, now: Instant, group: &NamespacedName, cycle: &mut CycleOffers) {
        let (members, min_size) = self.gangs.waiting_members(group, &self.pods);
        if members.len() < min_size {
            return;
        }
        let plan = self.planner().plan(&members, cycle);
        let (launches, bindings): (Vec<_>, Vec<_>) = plan.into_iter().partition(Assignment::is_launch);
        if launches.len() >= min_size {
            self.gangs.handle_launched(group, launches.len(), &mut self.out);
            launches.into_iter().for_each(|assignment| self.commit(now, assignment, cycle));
        } else if self.gangs.handle_too_few(now, group, launches.len(), &mut self.out) {
            for assignment in launches {
                cycle.entry(assignment.agent).and_modify(|offers| offers.keep = true);
            }
        }
        bindings.into_iter().for_each(|assignment| self.commit(now, assignment, cycle));
    }

    pub(in crate::core) fn handle_gang_timer(&mut self, now: Instant, group: &NamespacedName) {
        match self.gangs.handle_timer(now, group, &mut self.out) {
            // The offers that were declined during the backoff may fit the gang if they are held together.
            Some(GangPhase::Ready) => self.request_offers(now),
            // The next cycle declines the offers that the gang kept.
            Some(_) => self.offers.request_cycle(),
            None => {}
        }
    }

    fn commit(&mut self, now: Instant, assignment: Assignment, cycle: &mut CycleOffers) {
        if assignment.is_launch() {
            self.launch(now, assignment, cycle);
            return;
        }
        let Assignment { uid, agent, allocation, bindings, .. } = assignment;
        bindings.iter().for_each(|binding| self.placer.assume_binding(binding.clone()));
        self.assumed.insert(&uid, &agent, &allocation.task);
        self.sync_placer(&uid);
        self.out.timers.set(Timer::AssumedPod(uid), now + ASSUME_TIMEOUT);
        self.out.notify(Notice::BindVolumes(bindings));
    }

    /// If the agent has no executor, records a new one with the extra `flag` and its share of the `offer`.
    pub(super) fn ensure_executor(
        &mut self,
        id: &AgentId,
        flag: Option<String>,
        offer: &OfferAllocation,
    ) -> Option<ExecutorInfo> {
        let (executor_id, agent) = (self.random(), self.agents.get(id)?);
        if let Some(executor) = &agent.executor {
            return Some(executor.info.unpack());
        }
        let mut spec = self.launch_config.executor.clone();
        // `mesolet run` gives up at the first failed launch, so it cannot risk a bad download in the cache.
        spec.program.set_cache(self.listing_schedule.is_periodic() && agent.may_use_fetcher_cache());
        spec.args.extend(flag);
        let info = spec.info(self.framework.as_ref()?, executor_id, offer.executor.to_vec());
        self.agents.handle_executor_launched(id, &info);
        Some(info)
    }

    /// Adds the pod's task to its agent's offers. `OfferPool::finish_cycle` then sends the `ACCEPT`.
    fn launch(&mut self, now: Instant, assignment: Assignment, cycle: &mut CycleOffers) -> Option<()> {
        let Assignment { uid, agent, allocation, kubelet_port, .. } = assignment;
        let (nonce, offers) = (self.random() as u32, cycle.get_mut(&agent)?);
        offers.starts_executor |= !self.has_executor_on(&agent);
        let flag = kubelet_port.map(|port| format!("{KUBELET_PORT_FLAG}{port}"));
        let (executor, pod) = (self.ensure_executor(&agent, flag, &allocation)?, self.pods.get(&uid)?);
        let (prepared, name) = (pod.prepared.as_ref().ok()?, pod.bundle.pod().full_name());
        let details = LaunchDetails {
            node: self.agents.node_name(&agent).to_owned(),
            agent_url: offers.agent_url(),
            offered: describe(&offers.offered),
            taken: describe_with_ports(&allocation.task),
        };
        let (task, ports) = (TaskId::new(uid.clone(), &name, nonce), prepared.request.host_ports.clone());
        let launch =
            Launch { task, agent: agent.clone(), executor: executor.executor_id.clone(), ports, started: false };
        let info = task_info(&launch.task, &name, prepared.envelope.clone(), agent, executor, allocation.task.into());
        // Without a kill policy, a drain's `max_grace_period` would replace a shorter grace period too.
        let kill_policy = Some(KillPolicy { grace_period: Some(pod.bundle.pod().grace_period().into()) });
        offers.add_task(with_discovery_info(TaskInfo { kill_policy, ..info }, pod.bundle.pod()), allocation.remainder);
        self.out.notify(Notice::Launched(launch.clone(), Box::new(details)));
        self.out.timers.set(Timer::Launch(launch.task.clone()), now + LAUNCH_TIMEOUT);
        let mut task = Task::new(launch, pod.from_api);
        (task.offers, task.joined_executor) = (offers.ids(), !offers.starts_executor);
        self.pods.dequeue(&uid, &mut self.out);
        self.add_task(task);
        if self.nominations.end(&uid, &mut self.out) {
            self.request_offers(now);
        }
        Some(())
    }

    /// Sweeps come after pods, since a pod's executor makes a sweep needless.
    fn launch_sweeps(&mut self, now: Instant, cycle: &mut CycleOffers) {
        for id in self.sweeps.due.clone() {
            let Some(offers) = cycle.get_mut(&id) else { continue };
            let can_join = |agent: &Agent| agent.blocked.is_none() && self.has_kept_executor(&id);
            if self.agents.get(&id).is_some_and(|agent| agent.can_start_executor() || can_join(agent)) {
                self.launch_sweep(now, id, offers);
            } else {
                self.sweeps.postpone(now, &id, &mut self.out);
            }
        }
    }

    fn launch_sweep(&mut self, now: Instant, agent_id: AgentId, offers: &mut AgentOffers) -> Option<()> {
        let (task_id, agent) = (sweep::task_id(self.random()), self.agents.get(&agent_id)?.capacity());
        let allocation = sweeps::request(&self.policy)?.allocate(agent, &offers.free, [].iter(), &self.policy).ok()?;
        let info = self.ensure_executor(&agent_id, Some(sweep::FLAG.to_owned()), &allocation)?;
        self.sweeps.handle_launched(now, &agent_id, (task_id.clone(), offers.ids()), &mut self.out);
        let (name, resources) = (sweep::TASK_NAME.to_owned(), allocation.task.into());
        let task = TaskInfo { name, task_id, agent_id, resources, executor: Some(info), ..TaskInfo::default() };
        offers.add_task(task, allocation.remainder);
        Some(())
    }
}
