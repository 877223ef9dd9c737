//! The messages that a worker receives, and the router that gets each of the runtime's events to the right worker.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use mesolet_pod::{PodBundle, PodUid};
use mesolet_podsource::Removal;
use tokio::sync::Notify;

use crate::eviction::Eviction;
use crate::plan::RuntimeId;
use crate::pod_error::PodError;
use crate::sync::lock;

/// A container can exit before its worker knows its ID, so this many events with no watcher are remembered.
const MAX_UNDELIVERED: usize = 4096;

#[derive(Debug)]
pub(crate) enum Message {
    Update(PodBundle),
    ResizeRequested(bool),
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
    pub(super) resize_requested: Option<bool>,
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
            Message::Update(bundle) => unread.update = Some(bundle),
            Message::ResizeRequested(requested) => unread.resize_requested = Some(requested),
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

#[derive(Default)]
pub(crate) struct EventRouter(Mutex<Routes>);

#[derive(Default)]
struct Routes {
    by_pod: BTreeMap<PodUid, BTreeSet<RuntimeId>>,
    by_id: BTreeMap<String, (RuntimeId, Arc<Mailbox>)>,
    /// Hashes of IDs, since thousands of small strings would each pin a heap page. A collision costs one extra inspect.
    undelivered: VecDeque<u64>,
}

impl EventRouter {
    /// Replaces the set of IDs that the pod's worker watches.
    pub(super) fn watch(&self, uid: &PodUid, ids: BTreeSet<RuntimeId>, mailbox: &Arc<Mailbox>) {
        let mut routes = lock(&self.0);
        let before = routes.by_pod.remove(uid).unwrap_or_default();
        for ended in before.difference(&ids) {
            routes.by_id.remove(ended.as_str());
        }
        for new in ids.difference(&before) {
            routes.by_id.insert(new.as_str().to_owned(), (new.clone(), mailbox.clone()));
            if routes.undelivered.contains(&hash(new.as_str())) {
                mailbox.send(Message::Changed(new.clone()));
            }
        }
        if !ids.is_empty() {
            routes.by_pod.insert(uid.clone(), ids);
        }
    }

    pub(crate) fn deliver(&self, id: String) {
        let mut routes = lock(&self.0);
        if let Some((id, mailbox)) = routes.by_id.get(&id) {
            return mailbox.send(Message::Changed(id.clone()));
        }
        if routes.undelivered.len() == MAX_UNDELIVERED {
            routes.undelivered.pop_front();
        }
        routes.undelivered.push_back(hash(&id));
    }

    /// The message is dropped unless the pod has a running sandbox or container.
    pub(crate) fn send_if_running(&self, uid: &PodUid, message: Message) {
        let routes = lock(&self.0);
        if let Some((_, mailbox)) = routes.by_pod.get(uid).and_then(|ids| routes.by_id.get(ids.first()?.as_str())) {
            mailbox.send(message);
        }
    }

    /// The sandboxes and containers that the pod's worker believes to be running.
    pub(crate) fn watched_by(&self, uid: &PodUid) -> BTreeSet<RuntimeId> {
        lock(&self.0).by_pod.get(uid).cloned().unwrap_or_default()
    }
}

fn hash(id: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
}
