//! Carries out the master's actions: the registry first, then the messages.

use tokio_util::sync::CancellationToken;

use super::core::{Action, MasterCore};
use crate::Error;
use crate::driver::{ConnectionId, Shell, Time};
use crate::link::LinkMessage;
use crate::store::{Durability, RecordStore};
use crate::streams::OpenStreams;
use crate::wire::{AlwaysPresentLists, encode_state};

pub(super) const REGISTRY: &str = "registry";
pub(super) const ALWAYS_PRESENT: &AlwaysPresentLists = &[
    ("get_agents", &["agents", "recovered_agents"]),
    ("get_executors", &["executors"]),
    ("get_frameworks", &["frameworks", "completed_frameworks"]),
    ("get_tasks", &["tasks", "unreachable_tasks", "completed_tasks"]),
];

pub(super) struct MasterShell {
    pub core: MasterCore,
    pub streams: OpenStreams,
    /// `None` when embedded.
    pub store: Option<RecordStore>,
    pub failure: Option<Error>,
    /// Cancelled when the master has failed or is stopping. From then on it sends nothing.
    pub stopped: CancellationToken,
}

impl MasterShell {
    pub(super) fn handle_closed(&mut self, connection: ConnectionId) {
        self.streams.close(connection);
        self.core.handle_closed(connection);
    }
}

impl Shell for MasterShell {
    fn handle_timeout(&mut self, now: Time) {
        self.core.handle_timeout(now);
    }

    fn perform_actions(&mut self) {
        if let Some(registry) = self.core.poll_registry()
            && let Some(store) = &self.store
            && let Err(error) = store.save(REGISTRY, registry, Durability::Synced)
        {
            self.failure = Some(error);
            self.stopped.cancel();
        }
        // No message may reveal a change that is not on disk, so if the write fails, the master stops, as Mesos does.
        for action in self.core.poll_actions().into_iter().filter(|_| !self.stopped.is_cancelled()) {
            match action {
                Action::ToScheduler(stream, event) => {
                    self.streams.send_event(stream, event.r#type().as_str_name(), &*event)
                }
                Action::ToOperator(stream, event) => {
                    let encode = |encoding| encode_state(encoding, &*event, ALWAYS_PRESENT);
                    self.streams.send_record(stream, event.r#type().as_str_name(), encode);
                }
                Action::ToAgent(link, message) => self.streams.send_frame(link, message.frame()),
                Action::Close(connection) => self.streams.close(connection),
            }
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        Some(self.core.poll_timeout())
    }
}
