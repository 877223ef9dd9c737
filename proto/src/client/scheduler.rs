//! The client of the master's scheduler API.

use std::time::Duration;

use mesolet_daemon::Backoff;

use super::session::{self, EventClass, Session};
use super::transport::Transport;
use super::{ClientEvent, Result, Settings, payloads};
use crate::detect::Masters;
use crate::v1::FrameworkId;
use crate::v1::scheduler::{Call, Event, call, event};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));

/// A framework's connection to the leading master. Dropping it closes the subscription.
pub struct SchedulerClient {
    session: Session<Event, Call>,
    framework_id: Option<FrameworkId>,
}

impl SchedulerClient {
    /// Nothing is sent until [`Self::next`] is polled.
    pub fn new(masters: Masters, settings: &Settings) -> Result<Self> {
        let transport = Transport::new(settings, "/api/v1/scheduler")?;
        Ok(Self { session: Session::new(transport, masters, BACKOFF), framework_id: None })
    }

    /// Subscribes whenever there is no subscription, with what `subscribe` returns at that moment; the framework ID
    /// that Mesos gave is added if it has none. Cancel-safe.
    ///
    /// An `ERROR` event means that the framework was removed or replaced. Polling on after one subscribes again.
    pub async fn next(&mut self, mut subscribe: impl FnMut() -> call::Subscribe) -> ClientEvent<Event, Call> {
        let known = &self.framework_id;
        let subscription = move || {
            let mut subscribe = subscribe();
            let framework_id = subscribe.framework_info.id.take().or_else(|| known.clone());
            subscribe.framework_info.id.clone_from(&framework_id);
            Call { framework_id, ..subscribe.into() }
        };
        let event = self.session.next(subscription).await;
        if let ClientEvent::Event(Event { subscribed: Some(subscribed), .. }) = &event {
            self.framework_id = Some(subscribed.framework_id.clone());
        }
        event
    }

    /// Queues a call behind the others and fills in the framework ID. One made before the first `SUBSCRIBED`, or
    /// between subscriptions, is dropped, as Mesos itself may drop any: reconcile after each `SUBSCRIBED`.
    pub fn send(&mut self, call: impl Into<Call>) {
        if self.framework_id.is_some() {
            self.session.send(Call { framework_id: self.framework_id.clone(), ..call.into() });
        }
    }

    /// Waits until every queued call has been answered. False if the subscription failed first.
    pub async fn flush(&mut self) -> bool {
        self.session.flush().await
    }
}

impl session::Event for Event {
    fn class(&self) -> EventClass {
        let heartbeat_interval = self.subscribed.as_ref().and_then(|subscribed| subscribed.heartbeat_interval_seconds);
        match self.r#type() {
            event::Type::Subscribed => EventClass::Subscribed(heartbeat_interval),
            event::Type::Heartbeat | event::Type::Unknown => EventClass::Ignored,
            _ => EventClass::Other,
        }
    }
}

impl Call {
    pub fn teardown() -> Self {
        Self { r#type: Some(call::Type::Teardown.into()), ..Self::default() }
    }
}

payloads! {
    Accept => accept,
    AcceptInverseOffers => accept_inverse_offers,
    Acknowledge => acknowledge,
    Decline => decline,
    DeclineInverseOffers => decline_inverse_offers,
    Kill => kill,
    Message => message,
    Reconcile => reconcile,
    Revive => revive,
    Shutdown => shutdown,
    Subscribe => subscribe,
    Suppress => suppress,
}
