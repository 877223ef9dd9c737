//! Routes each of the runtime's events to the worker that watches its sandbox or container.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};

use mesolet_pod::PodUid;

use super::mailbox::{Mailbox, Message};
use crate::plan::RuntimeId;
use crate::sync::lock;

/// A container can exit before its worker knows its ID, so this many events with no watcher are remembered.
const MAX_UNDELIVERED: usize = 4096;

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
