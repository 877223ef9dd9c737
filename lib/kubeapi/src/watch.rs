//! Lists, then watches, forever.

use std::fmt::Debug;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use mesolet_daemon::Backoff;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::DecodedPod;
use crate::errors::explain;

#[derive(Clone, Debug)]
pub enum Watched<K> {
    /// Every object: at first, and again after any failure. It is authoritative even if it holds older versions than
    /// were seen before, as it does after etcd has been restored.
    Listed(Vec<K>),
    Applied(K),
    Deleted(K),
    /// The watch logs repeated failures and retries by itself. The text is for status reports.
    Failed(String),
}

/// The object's resource version as a number. It rises with each write, and falls when etcd is restored.
pub fn resource_version_number(object: &impl Resource) -> Option<u128> {
    object.meta().resource_version.as_ref()?.parse().ok()
}

/// Whether one resource version is before another. False unless both are numbers.
pub fn is_older_version(version: Option<&str>, other: Option<&str>) -> bool {
    let number = |version: Option<&str>| version?.parse::<u64>().ok();
    number(version).zip(number(other)).is_some_and(|(version, other)| version < other)
}

/// `fields` is a field selector, or empty. Managed fields are dropped. The stream never ends.
pub fn watch<K>(api: Api<K>, fields: &str) -> BoxStream<'static, Watched<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // A decoded `Vec` has capacity for at least four items, and a pod's take kilobytes each. A clone has no spare
    // capacity.
    watch_as(api, fields, K::clone)
}

/// As [`watch`], for pods of every namespace that will be placed or run. Each has a record of its unknown fields.
pub fn watch_pods(client: Client, fields: &str) -> BoxStream<'static, Watched<Pod>> {
    watch_as(Api::all(client), fields, |decoded: &DecodedPod| decoded.clone().into_pod())
}

/// As [`watch`], with only what `keep` takes of each object. A long list is then never in memory as a whole.
pub fn watch_as<K, T>(api: Api<K>, fields: &str, keep: fn(&K) -> T) -> BoxStream<'static, Watched<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Send + 'static,
{
    let field_selector = Some(fields.to_owned()).filter(|f| !f.is_empty());
    watch_with(api, watcher::Config { field_selector, ..<_>::default() }, keep)
}

/// As [`watch`], with a label selector.
pub fn watch_labelled<K>(api: Api<K>, labels: &str) -> BoxStream<'static, Watched<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    watch_with(api, watcher::Config::default().labels(labels), K::clone)
}

fn watch_with<K, T>(api: Api<K>, config: watcher::Config, keep: fn(&K) -> T) -> BoxStream<'static, Watched<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: Send + 'static,
{
    // A node's right to read a Secret follows a pod's binding by milliseconds, so the first retries are quick.
    let backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(3));
    let start = Box::new(move || watcher::watcher(api.clone(), config.clone()).boxed());
    let (events, listed) = (start(), Vec::new());
    let watch = Watch { start, events, keep, listed, backoff, failures: 0, last_failure: None, retry_at: None };
    stream::unfold(watch, |mut watch| async { Some((watch.next().await?, watch)) }).boxed()
}

/// Fewer failures in a row than this are not logged.
const QUIET_FAILURES: u32 = 5;
/// A failure this long after the last begins a new series. A successful list does not; otherwise a watch that
/// always fails would list without pause.
const HEALTHY_AFTER: Duration = Duration::from_secs(60);

type Events<K> = BoxStream<'static, watcher::Result<Event<K>>>;

struct Watch<K, T> {
    start: Box<dyn Fn() -> Events<K> + Send>,
    events: Events<K>,
    keep: fn(&K) -> T,
    listed: Vec<T>,
    backoff: Backoff,
    failures: u32,
    last_failure: Option<Instant>,
    retry_at: Option<Instant>,
}

impl<K: Resource<DynamicType = ()>, T> Watch<K, T> {
    async fn next(&mut self) -> Option<Watched<T>> {
        if let Some(time) = self.retry_at.take() {
            tokio::time::sleep_until(time).await;
        }
        let keep = self.keep;
        let trimmed = |mut object: K| {
            object.meta_mut().managed_fields = None;
            keep(&object)
        };
        loop {
            match self.events.next().await? {
                Ok(Event::Init) => self.listed.clear(),
                Ok(Event::InitApply(object)) => self.listed.push(trimmed(object)),
                Ok(Event::InitDone) => return Some(Watched::Listed(std::mem::take(&mut self.listed))),
                Ok(Event::Apply(object)) => return Some(Watched::Applied(trimmed(object))),
                Ok(Event::Delete(object)) => return Some(Watched::Deleted(trimmed(object))),
                // The watch has expired, and a new list follows.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => {}
                Err(error) => return Some(self.handle_failure(error)),
            }
        }
    }

    fn handle_failure(&mut self, error: watcher::Error) -> Watched<T> {
        use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
        // Left to itself, the watcher resumes from its last version, which a restored etcd may not have reached.
        if !matches!(error, WatchFailed(kube::Error::SerdeError(_))) {
            self.events = (self.start)();
        }
        let now = Instant::now();
        if self.last_failure.replace(now).is_some_and(|last| now - last > HEALTHY_AFTER) {
            self.failures = 0;
            self.backoff.reset();
        }
        self.retry_at = Some(now + self.backoff.next_jittered());
        let cause = match error {
            InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => explain(&error),
            WatchError(status) => status.message,
            other => other.to_string(),
        };
        self.failures = self.failures.wrapping_add(1);
        if self.failures % 20 == QUIET_FAILURES {
            tracing::warn!("cannot watch {}, and will keep trying: {cause}", K::plural(&()));
        }
        Watched::Failed(cause)
    }
}
