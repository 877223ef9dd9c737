//! Shutting down the executor of a drained agent.
//!
//! The master counts an agent as drained once its tasks have ended, and then allows `REACTIVATE_AGENT`. But the agent
//! drops every framework's launches until its executors have exited too. So the last task's end is acknowledged only
//! after the executor's exit, which keeps the master from saying `DRAINED` too early.

use std::time::{Duration, Instant};

use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::scheduler::call;

use crate::core::{Core, Timer};

/// How long acknowledgements wait for an exit, which Mesos reports only once.
const EXIT_TIMEOUT: Duration = Duration::from_secs(30);

impl Core {
    /// `is_draining` says that Mesos has just shown a drain of the agent. That lasts for as long as its executor does.
    pub(super) fn shut_down_if_drained(&mut self, now: Instant, id: &AgentId, is_draining: bool) {
        if is_draining {
            self.agents.mark_draining(id);
        }
        let Some(executor) = self.agents.executor(id).filter(|executor| executor.draining) else {
            return self.out.stop_awaiting_executor_exit(id);
        };
        if !self.is_busy(id) {
            self.out.call(call::Shutdown { executor_id: executor.id.clone(), agent_id: id.clone() });
            self.out.await_executor_exit(id);
            self.out.timers.set_no_later_than(Timer::DrainedExecutor(id.clone()), now + EXIT_TIMEOUT);
        }
    }

    pub(in crate::core) fn handle_drained_executor_timer(&mut self, now: Instant, id: &AgentId) {
        self.out.stop_awaiting_executor_exit(id);
        if self.has_executor_on(id) {
            self.request_agent_list(now);
        }
    }
}
