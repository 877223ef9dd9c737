//! Launching the tasks that hold the ports of LoadBalancer Services.

use std::collections::BTreeMap;
use std::time::Instant;

use mesolet_contract::service::Port;
use mesolet_pod::PodExt;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::AgentId;

use crate::core::agents::AgentRegistry;
use crate::core::offers::{AgentOffers, CycleOffers};
use crate::core::queue::PodQueue;
use crate::core::rollout::RolloutController;
use crate::core::service_ports::{AgentInput, ExecutorSupport};
use crate::core::tasks::TaskTable;
use crate::core::{Core, PortRequest, PortStatus, Timer};
use crate::policy::Policy;

impl Core {
    /// Every Service that should be served, by agent and in the order of precedence. The first call must come before the
    /// subscription, since the tasks of any other Service are killed.
    pub(crate) fn request_service_ports(&mut self, requests: BTreeMap<AgentId, Vec<PortRequest>>) {
        self.service_ports.set_requests(requests);
    }

    /// `None` unless the Service with this UID was requested on the agent.
    pub(crate) fn service_port_status(&self, agent: &AgentId, uid: &str) -> Option<&PortStatus> {
        self.service_ports.status(agent, uid)
    }

    /// The requested ports on which the Service has been served on that agent, whether or not it is now.
    pub(crate) fn reserved_service_ports(&self, agent: &AgentId, uid: &str) -> &[Port] {
        self.service_ports.reserved(agent, uid)
    }

    pub(in crate::core) fn sync_service_ports(&mut self, now: Instant) {
        let (changed, mut needs_offers) = (self.service_ports.take_changed(), false);
        for id in &changed {
            let input = agent_input(id, &self.agents, &self.rollout, &self.tasks, &self.pods, &self.policy);
            needs_offers |= self.service_ports.sync(now, id, &input, &mut self.out);
        }
        if !self.out.timers.is_set(&Timer::AwaitTaskList) {
            self.service_ports.find_tasks(now, &changed, |id| is_in_reach(id, &self.agents), &mut self.out);
        }
        if needs_offers {
            self.request_offers(now);
        }
    }

    /// Services come before pods, which can go to another agent.
    pub(super) fn launch_service_tasks(&mut self, now: Instant, cycle: &mut CycleOffers) {
        for (id, offers) in cycle {
            if self.service_ports.due().contains(id) {
                self.launch_service_tasks_on(now, id, offers);
            }
            offers.retry_soon |= self.service_ports.due().contains(id);
        }
    }

    fn launch_service_tasks_on(&mut self, now: Instant, id: &AgentId, offers: &mut AgentOffers) {
        let agent = self.agents.get(id).filter(|agent| agent.blocked.is_none());
        let Some(executor) = agent.and_then(|agent| agent.pod_executor()).map(|it| it.info.unpack()) else { return };
        let input = agent_input(id, &self.agents, &self.rollout, &self.tasks, &self.pods, &self.policy);
        for (ports, resources) in self.service_ports.allocate(now, id, &input, &offers.free, &mut self.out) {
            let remainder = Resources::clone(&offers.free) - &resources;
            let task = ports.task_info(self.random(), id.clone(), executor.clone(), resources);
            self.service_ports.handle_launched(now, (id, task.task_id.clone()), ports, offers.ids());
            offers.add_task(task, remainder);
        }
        let input = agent_input(id, &self.agents, &self.rollout, &self.tasks, &self.pods, &self.policy);
        self.service_ports.sync(now, id, &input, &mut self.out);
    }
}

/// The agent is active, and has an executor that stays.
fn is_in_reach(id: &AgentId, agents: &AgentRegistry) -> bool {
    agents.get(id).is_some_and(|agent| {
        agent.listing.as_ref().is_some_and(|listing| listing.active)
            && agent.pod_executor().is_some_and(|executor| !executor.draining && !executor.exiting)
    })
}

fn agent_input<'a>(
    id: &'a AgentId,
    agents: &'a AgentRegistry,
    rollout: &RolloutController,
    tasks: &'a TaskTable,
    pods: &PodQueue,
    policy: &'a Policy,
) -> AgentInput<'a> {
    let (agent, mut host_ports) = (agents.get(id), Vec::new());
    for launch in tasks.on_agent(id).map(|task| &task.launch).filter(|launch| !launch.ports.is_empty()) {
        let uid = launch.task.uid();
        let name = pods.get(uid).map_or_else(|| uid.to_string(), |pod| pod.bundle.pod().full_name().to_string());
        host_ports.extend(launch.ports.iter().map(|port| (port, name.clone())));
    }
    let executor = match rollout.serves_load_balancers(id) {
        Some(false) => ExecutorSupport::TooOld,
        Some(true) if is_in_reach(id, agents) => ExecutorSupport::TakesTasks,
        _ => ExecutorSupport::NotNow,
    };
    AgentInput { capacity: agent.map(|agent| agent.capacity()).unwrap_or_default(), executor, host_ports, policy }
}
