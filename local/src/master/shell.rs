//! Carries out the master's actions: the registry first, then the messages.

use tokio_util::sync::CancellationToken;

use super::core::{Action, Master};
use super::http::LISTS;
use crate::Error;
use crate::driver::{Connection, Shell, Time};
use crate::link::LinkMessage;
use crate::store::{Outlives, Store};
use crate::wire::{Outlets, encode_state};

pub(super) const REGISTRY: &str = "registry";

pub(super) struct MasterShell {
    pub core: Master,
    pub outlets: Outlets,
    /// `None` when embedded.
    pub store: Option<Store>,
    pub failure: Option<Error>,
    /// It has failed or is stopping, and says no more.
    pub silenced: CancellationToken,
}

impl MasterShell {
    pub(super) fn closed(&mut self, connection: Connection) {
        self.outlets.close(connection);
        self.core.closed(connection);
    }
}

impl Shell for MasterShell {
    fn advance(&mut self, now: Time) {
        self.core.advance(now);
    }

    fn carry_out(&mut self) {
        if std::mem::take(&mut self.core.registry_changed)
            && let Some(Err(error)) =
                self.store.as_ref().map(|it| it.save(REGISTRY, &self.core.registry, Outlives::Machine))
        {
            self.failure = Some(error);
            self.silenced.cancel();
        }
        // Nothing is promised to anyone that is not on record: if the registry fails, the master stops, as Mesos does.
        for action in self.core.actions.drain(..).filter(|_| !self.silenced.is_cancelled()) {
            match action {
                Action::ToScheduler(stream, event) => self.outlets.event(stream, event.r#type().as_str_name(), &*event),
                Action::ToOperator(stream, event) => {
                    let encode = |encoding| encode_state(encoding, &*event, LISTS);
                    self.outlets.record(stream, event.r#type().as_str_name(), encode);
                }
                Action::ToAgent(link, message) => self.outlets.frame(link, message.frame()),
                Action::Close(connection) => self.outlets.close(connection),
            }
        }
    }

    fn deadline(&self) -> Option<Time> {
        Some(self.core.deadline())
    }
}
