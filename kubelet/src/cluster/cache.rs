//! Caches of API objects. A watch keeps each one current for as long as something holds it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures::StreamExt;
use kube::{Api, Resource, ResourceExt};
use mesolet_kubeapi::Watched;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use crate::sync::lock;

/// How long a read waits for the first list. The Node authorizer allows it only a moment after the pod is bound.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(3);

/// By namespace and name.
pub(super) type ObjectMap<K> = BTreeMap<(String, String), Arc<K>>;

/// Why a cache has no contents yet.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum NotListed {
    #[error("the API server has not answered yet")]
    NoResponse,
    #[error("{cause}")]
    WatchFailed { cause: String },
}

/// Lets pods that read the same object share one cache. Keyed by the watch's URL.
#[derive(Default)]
pub(super) struct SharedCaches<K>(Mutex<BTreeMap<String, Weak<ObjectCache<K>>>>);

pub(super) struct ObjectCache<K> {
    objects: watch::Receiver<Result<ObjectMap<K>, NotListed>>,
    listeners: Arc<Mutex<Vec<Weak<Notify>>>>,
    _task: AbortOnDropHandle<()>,
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> SharedCaches<K> {
    /// The cache of the objects that match the field selector.
    pub(super) fn get_or_start(&self, api: Api<K>, fields: &str) -> Arc<ObjectCache<K>> {
        let (mut all, key) = (lock(&self.0), format!("{}?{fields}", api.resource_url()));
        if let Some(running) = all.get(&key).and_then(Weak::upgrade) {
            return running;
        }
        let cache = Arc::new(ObjectCache::start(api, fields));
        all.retain(|_, cache| cache.strong_count() > 0);
        all.insert(key, Arc::downgrade(&cache));
        cache
    }
}

impl<K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static> ObjectCache<K> {
    pub(super) fn start(api: Api<K>, fields: &str) -> Self {
        let (sender, objects) = watch::channel(Err(NotListed::NoResponse));
        let (changes, listeners) = (mesolet_kubeapi::watch(api, fields), Arc::<Mutex<Vec<Weak<Notify>>>>::default());
        let to_notify = listeners.clone();
        let task = tokio::spawn(changes.for_each(move |change| {
            let is_change = !matches!(change, Watched::Failed(_));
            sender.send_modify(|objects| apply(objects, change));
            if is_change {
                lock(&to_notify).iter().filter_map(Weak::upgrade).for_each(|listener| listener.notify_one());
            }
            std::future::ready(())
        }));
        Self { objects, listeners, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) async fn read<T>(&self, pick: impl FnOnce(&ObjectMap<K>) -> T) -> Result<T, NotListed> {
        let mut objects = self.objects.clone();
        _ = tokio::time::timeout(FIRST_LIST_TIMEOUT, objects.wait_for(Result::is_ok)).await;
        objects.borrow().as_ref().map(pick).map_err(NotListed::clone)
    }

    /// Notifies `listener` of each later change, until it is dropped.
    pub(super) fn subscribe(&self, listener: &Arc<Notify>) {
        let (mut listeners, listener) = (lock(&self.listeners), Arc::downgrade(listener));
        listeners.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&listener));
        listeners.push(listener);
    }
}

/// After the first list, the cache keeps its contents through any failure of the watch.
fn apply<K: Resource>(objects: &mut Result<ObjectMap<K>, NotListed>, change: Watched<K>) {
    let key = |object: &K| (object.namespace().unwrap_or_default(), object.meta().name.clone().unwrap_or_default());
    match (change, objects) {
        (Watched::Listed(all), objects) => *objects = Ok(all.into_iter().map(|it| (key(&it), Arc::new(it))).collect()),
        (Watched::Applied(object), Ok(objects)) => _ = objects.insert(key(&object), Arc::new(object)),
        (Watched::Deleted(object), Ok(objects)) => _ = objects.remove(&key(&object)),
        (Watched::Failed(cause), Err(error)) => *error = NotListed::WatchFailed { cause },
        _ => {}
    }
}
