//! The client of the agent's executor API.

use std::time::Duration;

use mesolet_daemon::Backoff;

use super::events::{self, EventClass};
use super::session::Session;
use super::transport::Transport;
use super::{ClientEvent, Error, Settings, payloads};
use crate::detect::Endpoint;
use crate::v1::executor::{Call, Event, call, event};
use crate::v1::{ExecutorId, FrameworkId};

pub(super) const PATH: &str = "/api/v1/executor";

/// A restarted agent kills an executor that has not subscribed within 2 s, so the ceiling is far below that.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));

/// An executor's connection to its agent. Dropping it closes the subscription.
pub struct ExecutorClient {
    session: Session<Event, Call>,
    framework_id: FrameworkId,
    executor_id: ExecutorId,
}

impl ExecutorClient {
    /// Nothing is sent until [`Self::next`] is polled.
    pub fn new(
        agent: Endpoint,
        framework_id: FrameworkId,
        executor_id: ExecutorId,
        settings: &Settings,
    ) -> Result<Self, Error> {
        let transport = Transport::new(settings, PATH)?;
        Ok(Self { session: Session::new(transport, agent.into(), BACKOFF), framework_id, executor_id })
    }

    /// Subscribes whenever there is no subscription, with what `unacknowledged` returns at that moment. Cancel-safe.
    pub async fn next(&mut self, mut unacknowledged: impl FnMut() -> call::Subscribe) -> ClientEvent<Event, Call> {
        let (framework_id, executor_id) = (&self.framework_id, &self.executor_id);
        self.session
            .next(move || Call {
                framework_id: framework_id.clone(),
                executor_id: executor_id.clone(),
                ..unacknowledged().into()
            })
            .await
    }

    /// Queues a call behind the others and fills in both IDs. No update is lost if the caller lists it until it is
    /// acknowledged: the call is dropped only when another `SUBSCRIBE` is still to be built.
    pub fn send(&mut self, call: impl Into<Call>) {
        self.session.send(Call {
            framework_id: self.framework_id.clone(),
            executor_id: self.executor_id.clone(),
            ..call.into()
        });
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

impl events::Event for Event {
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
