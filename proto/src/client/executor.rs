//! The client of the agent's executor API.

use std::time::Duration;

use mesolet_daemon::Backoff;

use super::session::{self, EventClass, Session};
use super::transport::Transport;
use super::{ClientEvent, Result, Settings, payloads};
use crate::detect::Endpoint;
use crate::v1::executor::{Call, Event, call, event};
use crate::v1::{ExecutorId, FrameworkId};

pub(super) const PATH: &str = "/api/v1/executor";

/// A restarted agent kills an executor that has not subscribed within 2 s, so the ceiling is far below that.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));

/// An executor's connection to its agent. Dropping it closes the subscription.
pub struct ExecutorClient {
    session: Session<Event, Call>,
    framework: FrameworkId,
    executor: ExecutorId,
}

impl ExecutorClient {
    /// Nothing is sent until [`Self::next`] is polled.
    pub fn new(agent: Endpoint, framework: FrameworkId, executor: ExecutorId, settings: &Settings) -> Result<Self> {
        Ok(Self { session: Session::new(Transport::new(settings, PATH)?, agent.into(), BACKOFF), framework, executor })
    }

    /// Subscribes whenever there is no subscription, with what `unacknowledged` returns at that moment. Cancel-safe.
    pub async fn next(&mut self, mut unacknowledged: impl FnMut() -> call::Subscribe) -> ClientEvent<Event, Call> {
        let with_ids = |call| Call { framework_id: self.framework.clone(), executor_id: self.executor.clone(), ..call };
        self.session.next(|| with_ids(unacknowledged().into())).await
    }

    /// Queues a call behind the others and fills in both IDs. No update is lost if the caller lists it until it is
    /// acknowledged: the call is dropped only when another `SUBSCRIBE` is still to be built.
    pub fn send(&mut self, call: impl Into<Call>) {
        let (framework_id, executor_id) = (self.framework.clone(), self.executor.clone());
        self.session.send(Call { framework_id, executor_id, ..call.into() });
    }

    /// Waits until every queued call has been answered. False if the subscription failed first.
    pub async fn flush(&mut self) -> bool {
        self.session.flush().await
    }

    /// Closes the subscription; [`Self::next`] opens another.
    pub fn disconnect(&mut self) {
        self.session.disconnect();
    }
}

impl session::Event for Event {
    fn class(&self) -> EventClass {
        match self.r#type() {
            // The agent's heartbeats are half an hour apart; TCP keep-alive finds a dead connection sooner.
            event::Type::Subscribed => EventClass::Subscribed(None),
            event::Type::Heartbeat | event::Type::Unknown => EventClass::Ignored,
            _ => EventClass::Other,
        }
    }
}

payloads! { Message => message, Subscribe => subscribe, Update => update }
