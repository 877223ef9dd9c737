//! Brings the runtime's events to the worker whose container they concern.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};

use mesolet_pod::PodUid;

use crate::mutex::lock;
use crate::plan::Live;
use crate::worker::{Mail, Mailbox};

/// A container can exit before its worker has learnt its ID, so this many unclaimed events are kept.
const KEPT_UNCLAIMED: usize = 4096;

#[derive(Default)]
pub(crate) struct Exits(Mutex<Claims>);

#[derive(Default)]
struct Claims {
    by_pod: BTreeMap<PodUid, BTreeSet<Live>>,
    by_id: BTreeMap<String, (Live, Arc<Mailbox>)>,
    /// Hashes, since thousands of small strings would each pin a page. A false match only costs a look.
    unclaimed: VecDeque<u64>,
}

impl Exits {
    /// Replaces the pod's claims.
    pub(crate) fn claim(&self, uid: &PodUid, live: &BTreeSet<Live>, mailbox: &Arc<Mailbox>) {
        let mut claims = lock(&self.0);
        let before = claims.by_pod.remove(uid).unwrap_or_default();
        for ended in before.difference(live) {
            claims.by_id.remove(ended.id());
        }
        for new in live.difference(&before) {
            claims.by_id.insert(new.id().to_owned(), (new.clone(), mailbox.clone()));
            if claims.unclaimed.contains(&hash(new.id())) {
                mailbox.post(|mail| _ = mail.changed.insert(new.clone()));
            }
        }
        if !live.is_empty() {
            claims.by_pod.insert(uid.clone(), live.clone());
        }
    }

    pub(crate) fn deliver(&self, id: String) {
        let mut claims = lock(&self.0);
        if let Some((live, mailbox)) = claims.by_id.get(&id) {
            return mailbox.post(|mail| _ = mail.changed.insert(live.clone()));
        }
        if claims.unclaimed.len() == KEPT_UNCLAIMED {
            claims.unclaimed.pop_front();
        }
        claims.unclaimed.push_back(hash(&id));
    }

    /// Reaches the pod's worker, if anything of the pod runs.
    pub(crate) fn post(&self, uid: &PodUid, write: impl FnOnce(&mut Mail)) {
        let claims = lock(&self.0);
        if let Some((_, mailbox)) = claims.by_pod.get(uid).and_then(|live| claims.by_id.get(live.first()?.id())) {
            mailbox.post(write);
        }
    }

    /// What the pod's worker believes to be running.
    pub(crate) fn claimed(&self, uid: &PodUid) -> BTreeSet<Live> {
        lock(&self.0).by_pod.get(uid).cloned().unwrap_or_default()
    }
}

fn hash(id: &str) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(id)
}
