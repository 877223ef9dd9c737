//! The messages that a worker receives.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Mutex;

use mesolet_pod::PodBundle;
use mesolet_podsource::Removal;
use tokio::sync::Notify;

use crate::eviction::Eviction;
use crate::plan::RuntimeId;
use crate::pod_error::PodError;
use crate::resize::ResizePending;
use crate::sync::lock;

#[derive(Debug)]
pub(crate) enum Message {
    Update(PodBundle),
    /// The pod with its allocated resources, and why those are not the desired ones.
    UpdateWithoutResize(PodBundle, ResizePending),
    Admission(Result<(), PodError>),
    Evict(Eviction),
    Remove(Removal),
    AddressLost(IpAddr),
    /// The runtime has sent an event about this sandbox or container.
    Changed(RuntimeId),
    /// The worker may have missed an event, and must list the pod's containers again.
    Relist,
}

/// The messages that the worker has not read yet.
#[derive(Default)]
pub(super) struct Unread {
    pub(super) update: Option<PodBundle>,
    /// Belongs to `update`.
    pub(super) resize_pending: Option<ResizePending>,
    pub(super) admission: Option<Result<(), PodError>>,
    pub(super) eviction: Option<Eviction>,
    pub(super) removal: Option<Removal>,
    pub(super) lost_address: Option<IpAddr>,
    pub(super) changed: BTreeSet<RuntimeId>,
    pub(super) relist: bool,
}

/// Messages of one kind are merged, so the mailbox is bounded and no sender waits.
#[derive(Default)]
pub(crate) struct Mailbox {
    unread: Mutex<Unread>,
    pub(super) arrived: Notify,
}

impl Mailbox {
    pub(crate) fn send(&self, message: Message) {
        let mut unread = lock(&self.unread);
        match message {
            Message::Update(bundle) => (unread.update, unread.resize_pending) = (Some(bundle), None),
            Message::UpdateWithoutResize(bundle, cause) => {
                (unread.update, unread.resize_pending) = (Some(bundle), Some(cause))
            }
            Message::Admission(result) => unread.admission = Some(result),
            Message::Evict(eviction) => _ = unread.eviction.get_or_insert(eviction),
            Message::Remove(removal) => unread.removal = Some(removal),
            Message::AddressLost(ip) => unread.lost_address = Some(ip),
            Message::Changed(id) => _ = unread.changed.insert(id),
            Message::Relist => unread.relist = true,
        }
        self.arrived.notify_one();
    }

    pub(super) fn take(&self) -> Unread {
        std::mem::take(&mut lock(&self.unread))
    }
}
