//! A map that a watch of the API server keeps up to date.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use mesolet_kubeapi::Watched;

const MAX_EVENTS_PER_CHANGE: usize = 4096;

/// A `None` value is treated as a deleted object, and a `None` key is ignored.
type Entry<K, V> = (Option<K>, Option<V>);

pub(super) struct WatchedMap<K, V> {
    events: BoxStream<'static, Watched<Entry<K, V>>>,
    kind: &'static str,
    /// `None` until the first list. Afterwards it stays as it is while the watch fails.
    known: Option<Arc<BTreeMap<K, V>>>,
    /// Why there has been no list yet.
    pub(super) failure: Option<String>,
}

impl<K: Ord + Clone, V: PartialEq + Clone> WatchedMap<K, V> {
    pub(super) fn new(kind: &'static str, events: BoxStream<'static, Watched<Entry<K, V>>>) -> Self {
        Self { events, kind, known: None, failure: None }
    }

    /// Waits for a change, and also takes those that are ready behind it. With no map it waits forever. Cancel-safe.
    pub(super) async fn changed(this: &mut Option<Self>) {
        let Some(this) = this else { return pending().await };
        while let Some(event) = this.events.next().await {
            if this.handle_event(event) {
                for _ in 0..MAX_EVENTS_PER_CHANGE {
                    let Some(Some(event)) = this.events.next().now_or_never() else { break };
                    this.handle_event(event);
                }
                return;
            }
        }
        pending().await
    }

    /// Returns whether anything has changed.
    fn handle_event(&mut self, event: Watched<Entry<K, V>>) -> bool {
        match (event, &mut self.known) {
            (Watched::Listed(entries), known) => {
                *known = Some(Arc::new(entries.into_iter().filter_map(|(key, value)| key.zip(value)).collect()));
                self.failure = None;
                true
            }
            (Watched::Applied((Some(key), Some(value))), Some(known)) => {
                known.get(&key) != Some(&value) && {
                    Arc::make_mut(known).insert(key, value);
                    true
                }
            }
            (Watched::Applied((Some(key), None)) | Watched::Deleted((Some(key), _)), Some(known)) => {
                Arc::make_mut(known).remove(&key).is_some()
            }
            (Watched::Failed(cause), None) => {
                let failure = Some(format!("cannot list {}: {cause}", self.kind));
                std::mem::replace(&mut self.failure, failure) != self.failure
            }
            _ => false,
        }
    }

    /// The map, or why it is not known.
    pub(super) fn get(&self) -> Result<Arc<BTreeMap<K, V>>, String> {
        let unlisted = || self.failure.clone().unwrap_or_else(|| format!("the node has not listed {} yet", self.kind));
        self.known.clone().ok_or_else(unlisted)
    }
}
