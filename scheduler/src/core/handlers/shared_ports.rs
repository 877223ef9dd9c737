//! Declared host ports that several pods share, by address or protocol.
//!
//! Mesos knows a port only by its number, so one task holds it for all. When that task ends, Mesos takes the port for
//! free. The next offer that has it then gets an extra task, which holds it for a pod that still uses it.

use std::time::Instant;

use mesolet_proto::resources::{PORTS, Resources};
use mesolet_proto::v1::AgentId;

use crate::core::Core;
use crate::core::offers::CycleOffers;
use crate::core::tasks::Task;

impl Core {
    fn users_of_port<'a>(&'a self, agent: &'a AgentId, port: u16) -> impl Iterator<Item = &'a Task> {
        self.tasks.on_agent(agent).filter(move |task| task.launch.ports.iter().any(|used| used.port == port))
    }

    /// `ended` has left the task table.
    pub(super) fn track_shared_ports(&mut self, ended: &Task) {
        let agent = &ended.launch.agent;
        let total = self.agents.get(agent).and_then(|agent| agent.total.as_ref());
        let declared = total.map(|total| total.ranges(PORTS));
        for port in ended.launch.ports.iter().map(|it| it.port) {
            if self.users_of_port(agent, port).next().is_none() {
                self.unheld_ports.remove(&(agent.clone(), port));
            } else if declared.as_ref().is_none_or(|declared| declared.contains(port.into())) {
                self.unheld_ports.insert((agent.clone(), port));
            }
        }
    }

    pub(super) fn hold_shared_ports(&mut self, now: Instant, cycle: &mut CycleOffers) {
        for (agent, port) in self.unheld_ports.clone() {
            let Some(offers) = cycle.get_mut(&agent) else { continue };
            let number = u64::from(port);
            let Some(resources) = Resources::clone(&offers.free).take_ranges(PORTS, &(number..=number).into()) else {
                continue;
            };
            let user = self.users_of_port(&agent, port).find(|task| task.launch.started && task.kill.is_none());
            let parent = user.map(|task| task.launch.task.clone());
            if parent.and_then(|parent| self.launch_extra_task(now, &parent, resources, offers)).is_some() {
                self.unheld_ports.remove(&(agent, port));
            } else {
                offers.retry_soon = true;
            }
        }
    }
}
