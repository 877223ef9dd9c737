//! The optional features of a runtime, which can change when its daemon restarts with another version or configuration.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::StreamExt;
use tokio::sync::watch;

use crate::subscription::Events;
use crate::{Event, Result};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuntimeFeatures {
    /// By name; the default handler's is empty. A runtime as old as containerd 1 reports none.
    pub handlers: BTreeMap<String, HandlerFeatures>,
    /// Whether it can leave out the groups that the image gives a container's user.
    pub supplemental_groups_policy: bool,
    /// Linux capabilities that the runtime is too old to grant. A container that adds one starts without it.
    pub unsupported_capabilities: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HandlerFeatures {
    pub recursive_read_only_mounts: bool,
    pub user_namespaces: bool,
}

/// The features as they were last read.
pub(crate) struct FeatureCache(watch::Sender<Arc<RuntimeFeatures>>);

impl FeatureCache {
    pub(crate) fn new(features: RuntimeFeatures) -> Self {
        Self(watch::Sender::new(features.into()))
    }

    pub(crate) fn get(&self) -> Arc<RuntimeFeatures> {
        self.0.borrow().clone()
    }

    /// Passes `events` on, and calls `read` before each that shows a new connection.
    pub(crate) fn refresh_on_connect<F>(&self, events: Events, read: impl Fn() -> F + Send + 'static) -> Events
    where
        F: Future<Output = Result<RuntimeFeatures>> + Send + 'static,
    {
        let cache = self.0.clone();
        let refresh = move |event| {
            let refresh = (event == Event::Connected).then(|| (cache.clone(), read()));
            async move {
                // If the read fails, the daemon has gone again, and another connection will follow.
                if let Some((cache, read)) = refresh
                    && let Ok(features) = read.await
                {
                    cache.send_replace(features.into());
                }
                event
            }
        };
        events.then(refresh).boxed()
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    #[tokio::test]
    async fn features_are_read_again_when_the_daemon_is_back() {
        let cache = FeatureCache::new(RuntimeFeatures::default());
        let upgraded = || async { Ok(RuntimeFeatures { supplemental_groups_policy: true, ..<_>::default() }) };
        let events = stream::iter([Event::Changed { id: "c".into() }, Event::Connected]).boxed();
        let mut events = cache.refresh_on_connect(events, upgraded);
        events.next().await;
        assert!(!cache.get().supplemental_groups_policy);
        assert_eq!(events.next().await, Some(Event::Connected));
        assert!(cache.get().supplemental_groups_policy);
    }
}
