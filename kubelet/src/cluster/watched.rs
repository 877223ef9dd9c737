//! Objects that are kept current by a watch for as long as something holds them.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::StreamExt;
use kube::{Api, Resource};
use mesolet_kubeapi::Watched as Change;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::sync::lock;

/// The node's right to read an object comes a moment after the binding of the pod that uses it.
const FIRST_LIST: Duration = Duration::from_secs(3);

/// By namespace and name.
pub(super) type Found<K> = BTreeMap<(String, String), Arc<K>>;

pub(super) struct Watches<K>(Mutex<BTreeMap<String, Weak<Watched<K>>>>);

pub(super) struct Watched<K> {
    found: watch::Receiver<Result<Found<K>, String>>,
    listeners: Arc<Mutex<Vec<Weak<Notify>>>>,
    _task: AbortOnDropHandle<()>,
}

impl<K> Default for Watches<K> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Watches<K> {
    /// Joins the watch of these objects, or starts one.
    pub(super) fn of(&self, api: Api<K>, fields: &str) -> Arc<Watched<K>> {
        let (mut all, key) = (lock(&self.0), format!("{}?{fields}", api.resource_url()));
        if let Some(running) = all.get(&key).and_then(Weak::upgrade) {
            return running;
        }
        let watched = Arc::new(Watched::start(api, fields));
        all.retain(|_, watched| watched.strong_count() > 0);
        all.insert(key, Arc::downgrade(&watched));
        watched
    }
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Watched<K> {
    pub(super) fn start(api: Api<K>, fields: &str) -> Self {
        let (sender, found) = watch::channel(Err("the API server has not answered yet".to_owned()));
        let (changes, listeners) = (mesolet_kubeapi::watch(api, fields), Arc::<Mutex<Vec<Weak<Notify>>>>::default());
        let to_tell = listeners.clone();
        let task = tokio::spawn(changes.for_each(move |change| {
            let is_news = !matches!(change, Change::Failed(_));
            sender.send_modify(|found| apply(found, change));
            lock(&to_tell).iter().filter(|_| is_news).filter_map(Weak::upgrade).for_each(|pod| pod.notify_one());
            std::future::ready(())
        }));
        Self { found, listeners, _task: AbortOnDropHandle::new(task) }
    }
}

/// What was once listed outlasts any failure.
fn apply<K: Resource>(found: &mut Result<Found<K>, String>, change: Change<K>) {
    let key = |object: &K| {
        (object.meta().namespace.clone().unwrap_or_default(), object.meta().name.clone().unwrap_or_default())
    };
    match (change, found) {
        (Change::Listed(all), found) => *found = Ok(all.into_iter().map(|one| (key(&one), Arc::new(one))).collect()),
        (Change::Applied(one), Ok(found)) => _ = found.insert(key(&one), Arc::new(one)),
        (Change::Deleted(one), Ok(found)) => _ = found.remove(&key(&one)),
        (Change::Failed(cause), Err(error)) => *error = cause,
        _ => {}
    }
}

impl<K> Watched<K> {
    pub(super) async fn read<T>(&self, pick: impl FnOnce(&Found<K>) -> T) -> Result<T, String> {
        let mut found = self.found.clone();
        _ = tokio::time::timeout(FIRST_LIST, found.wait_for(Result::is_ok)).await;
        found.borrow().as_ref().map(pick).map_err(String::clone)
    }

    pub(super) fn tell(&self, listener: &Arc<Notify>) {
        let (mut listeners, listener) = (lock(&self.listeners), Arc::downgrade(listener));
        listeners.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&listener));
        listeners.push(listener);
    }
}
