//! A map that a watch of the API server keeps up to date.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use mesolet_kubeapi::Watched;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// A `None` value is treated as a deleted object, and a `None` key is ignored.
type Entry<K, V> = (Option<K>, Option<V>);

/// The watch has a task of its own, so that a burst of events is read during one slow update, and not one for each.
pub(super) struct WatchedMap<K, V> {
    state: watch::Receiver<State<K, V>>,
    kind: &'static str,
    _task: AbortOnDropHandle<()>,
}

enum State<K, V> {
    Unlisted,
    /// The first list has failed, for this cause.
    Failed(String),
    /// It stays as it is while the watch fails.
    Known(Arc<BTreeMap<K, V>>),
}

impl<K: Ord + Clone + Send + Sync + 'static, V: PartialEq + Clone + Send + Sync + 'static> WatchedMap<K, V> {
    pub(super) fn new(kind: &'static str, mut events: BoxStream<'static, Watched<Entry<K, V>>>) -> Self {
        let (sender, state) = watch::channel(State::Unlisted);
        let task = tokio::spawn(async move {
            while let Some(event) = events.next().await {
                sender.send_if_modified(|state| state.handle_event(event));
            }
        });
        Self { state, kind, _task: AbortOnDropHandle::new(task) }
    }

    /// Waits for a change since the last [`Self::get`]. With no map it waits forever. Cancel-safe.
    pub(super) async fn changed(this: &mut Option<Self>) {
        let Some(this) = this else { return pending().await };
        if this.state.changed().await.is_err() {
            pending().await
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(*self.state.borrow(), State::Failed(_))
    }

    /// The map, or why it is not known.
    pub(super) fn get(&mut self) -> Result<Arc<BTreeMap<K, V>>, String> {
        match &*self.state.borrow_and_update() {
            State::Unlisted => Err(format!("the node has not listed {} yet", self.kind)),
            State::Failed(cause) => Err(format!("cannot list {}: {cause}", self.kind)),
            State::Known(map) => Ok(map.clone()),
        }
    }
}

impl<K: Ord + Clone, V: PartialEq + Clone> State<K, V> {
    /// Returns whether anything has changed.
    fn handle_event(&mut self, event: Watched<Entry<K, V>>) -> bool {
        match (event, &mut *self) {
            (Watched::Listed(entries), _) => {
                *self = Self::Known(Arc::new(entries.into_iter().filter_map(|(key, value)| key.zip(value)).collect()));
                true
            }
            (Watched::Applied((Some(key), Some(value))), Self::Known(map)) if map.get(&key) != Some(&value) => {
                Arc::make_mut(map).insert(key, value);
                true
            }
            (Watched::Applied((Some(key), None)) | Watched::Deleted((Some(key), _)), Self::Known(map)) => {
                Arc::make_mut(map).remove(&key).is_some()
            }
            (Watched::Failed(cause), Self::Unlisted | Self::Failed(_)) => {
                *self = Self::Failed(cause.to_string());
                true
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_read_while_nobody_waits_for_it() {
        // As from a connection, which needs a turn of the runtime for each event.
        let burst = stream::iter(0..500).then(|key| async move {
            tokio::task::yield_now().await;
            Watched::Applied((Some(key), Some(())))
        });
        let mut map = WatchedMap::new("numbers", stream::iter([Watched::Listed(Vec::new())]).chain(burst).boxed());
        assert_eq!(map.get().unwrap_err(), "the node has not listed numbers yet");
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(map.get().unwrap().len(), 500);
    }
}
