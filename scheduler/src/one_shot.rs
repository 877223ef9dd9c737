//! A framework that lasts only as long as the pods that it is given, for `mesolet run`.
//!
//! The caller adds pods, and then repeats: [`OneShot::poll_events`] until it returns none, [`OneShot::send_calls`],
//! and [`OneShot::receive`]. Nothing is stored, and Mesos ends the pods as soon as the process is gone.

use std::time::{Duration, Instant};

use mesolet_contract::{StatusUpdate, TaskId};
pub use mesolet_placement::{Explanation, Outlook};
use mesolet_pod::{PodBundle, PodUid};
use mesolet_proto::v1::{ExecutorId, FrameworkId, Url};

use crate::core::{Core, Launch, Notice, Termination};
use crate::driver::{Driver, DriverError, SubscribeOptions, sleep_until};
use crate::{Error, Framework};

pub struct OneShot {
    core: Core,
    driver: Driver,
    uses_tls: bool,
}

pub enum Event {
    Subscribed(FrameworkId),
    /// The reason why a pod has no task has changed.
    Pending(PodUid, Explanation),
    Launched(Box<LaunchedTask>),
    /// A status update of a live task.
    StatusUpdate(PodUid, Box<StatusUpdate>),
    /// A task ended before its pod began, and the pod will be placed again.
    LaunchFailed {
        pod: PodUid,
        message: String,
        /// The cause is not a race, so the same launch would fail again.
        executor_at_fault: bool,
        executor_died: bool,
    },
    /// A pod has ended for good, with this final status.
    Ended(PodUid, Box<StatusUpdate>),
    /// After [`OneShot::shut_down_executors`]: no task or executor is left.
    ExecutorsGone,
}

pub struct LaunchedTask {
    pub task: TaskId,
    pub executor: ExecutorId,
    pub node: String,
    /// The agent's HTTP API, through which the executor's sandbox can be read.
    pub agent_url: Option<Url>,
    /// The resources of the offer and of the task, as text.
    pub offered: String,
    pub taken: String,
}

impl OneShot {
    /// `shutdown_grace` is how long pods get to stop when Mesos shuts their executor down.
    pub async fn new(framework: Framework, shutdown_grace: Duration) -> Result<Self, Error> {
        let options = SubscribeOptions { generation: 1, shutdown_grace, output_to_sandbox: true, ..Default::default() };
        let uses_tls = framework.uses_tls();
        let (driver, core) = Driver::new(framework, options).await?;
        Ok(Self { core, driver, uses_tls })
    }

    pub fn add_pod(&mut self, pod: PodBundle) {
        self.core.upsert_from_manifest(Instant::now(), pod, None);
    }

    /// `grace` replaces the pod's own grace period.
    pub fn stop_pod(&mut self, uid: &PodUid, grace: Option<Duration>) {
        self.core.remove_pod(Instant::now(), uid, grace);
    }

    /// Call it once the output of a pod's ended task has been read. Until then the agent keeps the framework, without
    /// which it cannot tell that an `access_sandboxes` rule for root covers the sandbox.
    pub fn acknowledge_end(&mut self, uid: &PodUid) {
        self.core.acknowledge_end(uid);
    }

    /// From here on, every executor is shut down once it has no task.
    pub fn shut_down_executors(&mut self) {
        self.core.begin_shutdown();
    }

    pub fn poll_events(&mut self, now: Instant) -> Vec<Event> {
        self.core.advance(now);
        std::iter::from_fn(|| self.core.poll_notice()).filter_map(|notice| to_event(notice, self.uses_tls)).collect()
    }

    pub fn send_calls(&mut self) {
        self.driver.send_calls(&mut self.core);
    }

    /// Returns when Mesos has sent something, an internal timer is due, or `deadline` has come. Cancel-safe.
    pub async fn receive(&mut self, deadline: Option<Instant>) -> Result<(), DriverError> {
        let deadline = [self.core.poll_timeout(), deadline].into_iter().flatten().min();
        tokio::select! {
            () = sleep_until(deadline) => Ok(()),
            received = self.driver.receive(&mut self.core) => received,
        }
    }

    /// Removes the framework. Mesos then ends whatever is left of it.
    pub async fn tear_down(self) {
        self.driver.tear_down().await;
    }
}

fn to_event(notice: Notice, uses_tls: bool) -> Option<Event> {
    Some(match notice {
        Notice::Subscribed(id) => Event::Subscribed(id),
        Notice::Pending(uid, _, explanation) => Event::Pending(uid, explanation),
        Notice::Launched(Launch { task, executor, .. }, details) => {
            let (node, offered, taken) = (details.node, details.offered, details.taken);
            let mut agent_url = details.agent_url;
            // An offer gives its agent's scheme as `http` even if the agent uses TLS.
            if let Some(url) = agent_url.as_mut().filter(|_| uses_tls) {
                url.scheme = "https".to_owned();
            }
            Event::Launched(Box::new(LaunchedTask { task, executor, node, agent_url, offered, taken }))
        }
        Notice::StatusUpdate(task, status) => Event::StatusUpdate(task.uid().clone(), status),
        Notice::LaunchFailed { task, message, executor_at_fault, executor_died } => {
            Event::LaunchFailed { pod: task.uid().clone(), message, executor_at_fault, executor_died }
        }
        Notice::Ended(uid, termination) => {
            let Termination { state, message, summary, .. } = *termination;
            Event::Ended(uid, Box::new(StatusUpdate { summary, ..StatusUpdate::new(state, message) }))
        }
        Notice::ShutDown => Event::ExecutorsGone,
        _ => return None,
    })
}
