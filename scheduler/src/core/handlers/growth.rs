//! Launching the extra tasks that resized pods need.

use std::cmp::Reverse;
use std::time::Instant;

use mesolet_contract::TaskId;
use mesolet_contract::extra::{self, GrowthRequest};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::AgentId;

use crate::core::Core;
use crate::core::offers::{AgentOffers, CycleOffers};

impl Core {
    /// The sender of a message is not authenticated, so a request counts only for a task on the agent that it came from.
    pub(super) fn handle_growth_request(&mut self, now: Instant, agent: &AgentId, request: GrowthRequest) {
        let is_live = self.tasks.get(&request.parent).is_some_and(|it| it.launch.agent == *agent && it.kill.is_none());
        if is_live && self.growth.handle_request(now, request, &mut self.out) {
            self.request_offers(now);
        }
    }

    /// A pod that runs comes before one that waits, as in Kubernetes, where a deferred resize counts as used.
    pub(super) fn grow_pods(&mut self, now: Instant, cycle: &mut CycleOffers) {
        let mut requests = Vec::from_iter(self.growth.requests().cloned());
        requests.sort_by_key(|request| Reverse(self.pods.get(request.parent.uid()).map(|pod| pod.priority())));
        for request in requests {
            self.grow_pod(now, &request, cycle);
        }
    }

    fn grow_pod(&mut self, now: Instant, request: &GrowthRequest, cycle: &mut CycleOffers) -> Option<()> {
        let (task, pod) = self.tasks.get(&request.parent).zip(self.pods.get(request.parent.uid()))?;
        if self.nominations.priority_on(&task.launch.agent).is_some_and(|priority| priority > pod.priority()) {
            return None;
        }
        let offers = cycle.get_mut(&task.launch.agent)?;
        let resources = pod.request()?.allocate_growth(request, &offers.free)?;
        self.launch_extra_task(now, &request.parent, resources, offers)?;
        self.growth.remove_request(&request.parent, &mut self.out);
        Some(())
    }

    /// `resources` must be free in the `offers` of the agent that has the `parent` task.
    pub(super) fn launch_extra_task(
        &mut self,
        now: Instant,
        parent: &TaskId,
        resources: Resources,
        offers: &mut AgentOffers,
    ) -> Option<()> {
        let (nonce, agent) = (self.random(), self.tasks.get(parent)?.launch.agent.clone());
        let executor = self.agents.get(&agent).filter(|it| it.blocked.is_none())?.executor.as_ref()?.info.unpack();
        let remainder = Resources::clone(&offers.free) - &resources;
        let task = extra::task_info(parent, nonce, agent, executor, resources);
        self.growth.handle_launched(now, parent, &task, offers.ids(), &mut self.out);
        offers.add_task(task, remainder);
        Some(())
    }
}
