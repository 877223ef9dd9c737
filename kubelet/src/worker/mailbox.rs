//! What others tell a worker. Messages of a kind merge, so it never fills up and no sender waits.

use std::collections::BTreeSet;
use std::sync::Mutex;

use mesolet_pod::Bundle;
use mesolet_podsource::Removal;
use tokio::sync::Notify;

use crate::host::Refusal;
use crate::mutex::lock;
use crate::plan::Live;
use crate::reclaim::Eviction;

#[derive(Default)]
pub(crate) struct Mail {
    pub(crate) bundle: Option<Bundle>,
    pub(crate) resize_asked: Option<bool>,
    pub(crate) admission: Option<Result<(), Refusal>>,
    pub(crate) eviction: Option<Eviction>,
    pub(crate) removal: Option<Removal>,
    pub(crate) lost_address: Option<std::net::IpAddr>,
    pub(crate) changed: BTreeSet<Live>,
    /// The runtime lists something other than what the worker believes.
    pub(crate) doubt: bool,
}

#[derive(Default)]
pub(crate) struct Mailbox {
    mail: Mutex<Mail>,
    arrived: Notify,
}

impl Mailbox {
    pub(crate) fn post(&self, write: impl FnOnce(&mut Mail)) {
        write(&mut lock(&self.mail));
        self.arrived.notify_one();
    }

    pub(super) fn take(&self) -> Mail {
        std::mem::take(&mut lock(&self.mail))
    }

    pub(super) async fn arrived(&self) {
        self.arrived.notified().await;
    }
}
