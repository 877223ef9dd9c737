//! Declared host ports that several pods share, by address or protocol.
//!
//! Mesos knows a port only by its number, so one task holds it for all. When that task ends, Mesos takes the port for
//! free. The core does not track which task that is. After any event that may have freed such a port it reads offers
//! for a while, and a port that is offered although a pod uses it gets an extra task, which holds it for that pod.

use std::time::{Duration, Instant};

use mesolet_proto::resources::{PORTS, Resources};
use mesolet_proto::v1::TaskState;

use crate::core::offers::CycleOffers;
use crate::core::tasks::Task;
use crate::core::{Core, Timer};

const SEARCH_PERIOD: Duration = Duration::from_secs(30);
/// After this long the offers are read again, in case an extra task was lost or has failed. It is longer than
/// `LAUNCH_TIMEOUT`, which frees the offers of a lost `ACCEPT`.
const RECHECK_DELAY: Duration = Duration::from_secs(15);

impl Core {
    /// The caller requests offers.
    pub(in crate::core) fn search_for_shared_ports(&mut self, now: Instant) {
        self.out.timers.set(Timer::SharedPortSearch, now + SEARCH_PERIOD);
    }

    pub(super) fn is_searching_for_shared_ports(&self) -> bool {
        self.out.timers.is_set(&Timer::SharedPortSearch)
    }

    /// Whether a task that has left the table may have held a port for another.
    pub(super) fn may_have_held_shared_port(&self, ended: &Task) -> bool {
        let total = self.agents.get(&ended.launch.agent).and_then(|agent| agent.total.as_ref());
        let declared = total.map(|total| total.ranges(PORTS));
        let mut in_use = self.tasks.on_agent(&ended.launch.agent).flat_map(|task| &task.launch.ports);
        in_use.any(|used| {
            ended.launch.ports.iter().any(|own| own.port == used.port)
                && declared.as_ref().is_none_or(|declared| declared.contains(used.port.into()))
        })
    }

    pub(in crate::core) fn recheck_shared_ports(&mut self, now: Instant) {
        self.recently_held_ports.clear();
        self.search_for_shared_ports(now);
        self.request_offers(now);
    }

    pub(super) fn hold_shared_ports(&mut self, now: Instant, cycle: &mut CycleOffers) {
        if !self.is_searching_for_shared_ports() {
            return;
        }
        for (agent, offers) in cycle {
            let mut uses = Vec::new();
            for task in self.tasks.on_agent(agent).filter(|task| task.kill.is_none()) {
                // A recovered task may have ended, and so freed its own port.
                let is_confirmed = task.state == TaskState::TaskRunning || task.executor_status.is_some();
                uses.extend(task.launch.ports.iter().map(|used| (task.launch.task.clone(), used.port, is_confirmed)));
            }
            for (parent, port, is_confirmed) in uses {
                let number = u64::from(port);
                let Some(resources) = Resources::clone(&offers.free).take_ranges(PORTS, &(number..=number).into())
                else {
                    continue;
                };
                if self.recently_held_ports.contains(&(parent.clone(), port)) {
                    continue;
                }
                if is_confirmed && self.launch_extra_task(now, &parent, resources, offers).is_some() {
                    self.recently_held_ports.insert((parent, port));
                    self.out.timers.set(Timer::SharedPortRecheck, now + RECHECK_DELAY);
                } else {
                    offers.retry_soon = true;
                    self.search_for_shared_ports(now);
                }
            }
        }
    }
}
