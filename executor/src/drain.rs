//! Notices that the agent is being drained.
//!
//! `DRAIN_AGENT` kills tasks, but leaves their executors. The agent then drops every framework's launches until the last
//! executor has exited, even after `REACTIVATE_AGENT`. No event tells an executor so, so an idle one asks.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_proto::client::{self, AgentClient};
use tracing::{debug, warn};

use crate::environment::Environment;

/// The agent logs two lines for each call.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct DrainWatch {
    /// `None` once the agent has refused to answer.
    agent: Option<AgentClient>,
    polling: Option<BoxFuture<'static, Result<(), client::Error>>>,
}

impl DrainWatch {
    pub(crate) fn new(environment: &Environment) -> Result<Self, client::Error> {
        let agent = AgentClient::for_executor(environment.endpoint.clone(), &environment.client)?;
        Ok(Self { agent: Some(agent), polling: None })
    }

    /// Returns when the executor is idle and its agent is draining. Cancel-safe.
    pub(crate) async fn wait(&mut self, is_idle: bool) {
        if let Some(agent) = self.agent.as_ref().filter(|_| is_idle) {
            let result = self.polling.get_or_insert_with(|| poll(agent.clone()).boxed()).await;
            self.polling = None;
            let Err(error) = result else { return };
            warn!("only the scheduler will notice a drain of this agent, which does not answer the executor: {error}");
            self.agent = None;
        }
        self.polling = None;
        std::future::pending().await
    }
}

async fn poll(agent: AgentClient) -> Result<(), client::Error> {
    loop {
        match agent.is_draining().await {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) if error.is_permanent() => return Err(error),
            Err(error) => debug!("cannot ask whether the agent is draining: {error}"),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
