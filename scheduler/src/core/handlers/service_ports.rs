//! Launching the tasks that hold the ports of LoadBalancer Services.

use std::collections::BTreeMap;
use std::time::Instant;

use mesolet_pod::PodExt;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::AgentId;

use crate::core::agents::AgentRegistry;
use crate::core::offers::{AgentOffers, CycleOffers};
use crate::core::queue::PodQueue;
use crate::core::service_ports::AgentInput;
use crate::core::tasks::TaskTable;
use crate::core::{Core, PortRequest, PortState, Timer};
use crate::policy::Policy;

impl Core {
    /// Every Service that should be served, by agent and in the order of precedence. The first call must come before the
    /// subscription, since the tasks of any other Service are killed.
    pub(crate) fn request_service_ports(&mut self, requests: BTreeMap<AgentId, Vec<PortRequest>>) {
        self.service_ports.set_requests(requests);
    }

    /// `None` unless the Service with this UID was requested on the agent.
    pub(crate) fn service_port_state(&self, agent: &AgentId, uid: &str) -> Option<&PortState> {
        self.service_ports.state(agent, uid)
    }

    pub(in crate::core) fn sync_service_ports(&mut self, now: Instant) {
        let (mut in_reach, mut needs_offers) = (Vec::new(), false);
        for id in self.service_ports.take_changed() {
            let input = agent_input(&id, &self.agents, &self.tasks, &self.pods, &self.policy);
            needs_offers |= self.service_ports.sync(now, &id, &input, &mut self.out);
            in_reach.extend(input.takes_tasks.then_some(id));
        }
        if !self.out.timers.is_set(&Timer::AwaitTaskList) {
            self.service_ports.find_tasks(now, &in_reach, &mut self.out);
        }
        if needs_offers {
            self.request_offers(now);
        }
    }

    /// Services come before pods, which can go to another agent.
    pub(super) fn launch_service_tasks(&mut self, now: Instant, cycle: &mut CycleOffers) {
        for (id, offers) in cycle {
            while self.service_ports.due().contains(id) && self.launch_service_task(now, id, offers).is_some() {}
            offers.retry_soon |= self.service_ports.due().contains(id);
        }
    }

    fn launch_service_task(&mut self, now: Instant, id: &AgentId, offers: &mut AgentOffers) -> Option<()> {
        let executor = self.agents.get(id).filter(|agent| agent.blocked.is_none())?.pod_executor()?.info.unpack();
        let input = agent_input(id, &self.agents, &self.tasks, &self.pods, &self.policy);
        let (ports, resources) = self.service_ports.allocate(now, id, &input, &offers.free, &mut self.out)?;
        let remainder = Resources::clone(&offers.free) - &resources;
        let task = ports.task_info(self.random(), id.clone(), executor, resources);
        self.service_ports.handle_launched(now, (id, task.task_id.clone()), ports, offers.ids());
        offers.add_task(task, remainder);
        Some(())
    }
}

fn agent_input<'a>(
    id: &'a AgentId,
    agents: &'a AgentRegistry,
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
    let takes_tasks = agent.is_some_and(|agent| {
        agent.listing.as_ref().is_some_and(|listing| listing.active)
            && agent.pod_executor().is_some_and(|executor| !executor.draining && !executor.exiting)
    });
    AgentInput { capacity: agent.map(|agent| agent.capacity()).unwrap_or_default(), takes_tasks, host_ports, policy }
}
