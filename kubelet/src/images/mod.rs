//! Pulls containers' images, and tracks which images this node may remove.
//!
//! - `credentials`: which credentials to try for an image.
//! - `pulls`: shares and limits the pulls in flight.
//! - `pull_records`: which pods may use an image that is already present.
//! - `owned`: the images that this node added, for garbage collection.

mod credentials;
mod owned;
mod pull_records;
mod pulls;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_config::KubeletConfig;
use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::PodExt;
use mesolet_runtime::reference::{Reference, normalize, with_default_tag};
use mesolet_runtime::{Error, Image, PullProgress, RegistryAuth, Runtime};
use tokio::sync::watch;
use tokio::time::Instant;

use self::credentials::PullSecret;
use self::owned::OwnedImages;
pub(crate) use self::owned::UnusedImage;
use self::pull_records::PullRecords;
use self::pulls::{
    CompletedPull, InFlightPulls, ProgressSender, PullError, PullHandle, PullLimiter, PullRequest, PullResult,
};
use crate::events::EventRecorder;
use crate::metrics::Metrics;
use crate::objects::Objects;
use crate::pod_error::{PodError, Reason};
use crate::report::ReportStore;
use crate::sync::{WatchExt, lock};
use crate::{LocalNode, Stage};

const PULL_RECORDS_FILE: &str = "image-pulls.json";
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The node's image manager. It is held in an `Arc`, because a pull may outlive the call that started it.
pub(crate) struct Images {
    node: Arc<LocalNode>,
    runtime: Arc<dyn Runtime>,
    settings: watch::Receiver<Arc<KubeletConfig>>,
    reports: Arc<ReportStore>,
    metrics: Arc<Metrics>,
    pulls: InFlightPulls,
    limiter: PullLimiter,
    owned: Mutex<OwnedImages>,
    records: Arc<Mutex<PullRecords>>,
    /// Held while the records are serialized and written, so that an older version never overwrites a newer one.
    saving: Arc<Mutex<()>>,
}

/// When dropped, ends the *intent*: the record that a pull is in flight. A cancelled pull counts as abandoned.
struct IntentGuard<'a> {
    records: &'a Mutex<PullRecords>,
    name: &'a Reference,
    outcome_is_known: bool,
}

impl Drop for IntentGuard<'_> {
    fn drop(&mut self) {
        lock(self.records).end_pull(self.name, (!self.outcome_is_known).then(Timestamp::now));
    }
}

impl Images {
    pub(crate) fn new(
        node: Arc<LocalNode>,
        runtime: Arc<dyn Runtime>,
        settings: watch::Receiver<Arc<KubeletConfig>>,
        reports: Arc<ReportStore>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let owned = Mutex::new(OwnedImages::open(node.root_dir().join("images.json")));
        let records = Arc::new(Mutex::new(open_records(&node.root_dir().join(PULL_RECORDS_FILE))));
        let (pulls, limiter, saving) = Default::default();
        Self { node, runtime, settings, reports, metrics, pulls, limiter, owned, records, saving }
    }

    /// Applies the container's pull policy, and records upstream's events. Cancel-safe. An error's reason is the
    /// container's waiting reason: `InvalidImageName`, `ImageInspectError`, `ErrImageNeverPull` or `ErrImagePull`. The
    /// caller backs off after `ErrImagePull`, and records the `Error: REASON` event.
    pub(crate) async fn ensure(
        self: &Arc<Self>,
        pod: &Pod,
        container: &Container,
        objects: &dyn Objects,
        events: &EventRecorder,
    ) -> Result<Image, PodError> {
        let name = container.image.as_deref().unwrap_or_default();
        let fail = |event, reason, message: String| {
            events.warning(event, &message);
            PodError::new(reason, message)
        };
        let image: Reference = name.parse().map_err(|cause| {
            let message =
                format!("Failed to apply default image tag {name:?}: couldn't parse image name {name:?}: {cause}");
            fail("InspectFailed", Reason::InvalidImageName, message)
        })?;
        let (tagged, policy) = (with_default_tag(name), container.image_pull_policy.as_deref());
        let secrets = tokio::sync::OnceCell::new();
        let secrets = || secrets.get_or_init(|| credentials::for_pod(pod, &image, objects, events));
        if policy != Some("Always") {
            let present = self.runtime.image(&tagged).await.map_err(|cause| {
                fail("InspectFailed", Reason::ImageInspectError, format!("Failed to inspect image {name:?}: {cause}"))
            })?;
            if let Some(present) = present
                && (self.needs_no_credentials(pod, &present, &image)
                    || self.authorize(&present, &image, secrets().await).await)
            {
                lock(&self.owned).record_use(&present.id, Timestamp::now());
                events.normal("Pulled", format!("Container image {name:?} already present on machine"));
                return Ok(present);
            }
        }
        if policy == Some("Never") {
            let message = format!("Container image {name:?} is not present with pull policy of Never");
            return Err(fail("ErrImageNeverPull", Reason::ErrImageNeverPull, message));
        }

        let secrets = secrets().await;
        let mut pod_auth: Vec<_> = secrets.iter().map(|secret| secret.auth.clone()).collect();
        pod_auth.dedup();
        let config_file = credentials::config_file(&self.node, &self.settings.current().images);
        let node_auth = credentials::for_node(config_file, &image, events).await;
        let request = PullRequest { image: image.clone(), pod_auth, node_auth };
        let started = Instant::now();
        let pull = self.pulls.join(request.clone(), |progress| self.clone().pull(tagged, request, progress).boxed());
        events.normal("Pulling", format!("Pulling image {name:?}"));
        let CompletedPull { image: pulled, took } = watch_pull(pull, name, events).await.map_err(|cause| {
            events.warning("Failed", format!("Failed to pull image {name:?}: {cause}"));
            PodError::new(Reason::ErrImagePull, cause)
        })?;
        let [took, total] = [took.min(started.elapsed()), started.elapsed()]
            .map(|time| mesolet_daemon::duration::format(Duration::from_millis(time.as_millis() as u64)));
        // Records which Secret held the credentials.
        self.authorize(&pulled, &image, secrets).await;
        let cost = format!("in {took} ({total} including waiting). Image size: {} bytes.", pulled.size.0);
        events.normal("Pulled", format!("Successfully pulled image {name:?} {cost}"));
        Ok(pulled)
    }

    /// The images that this node added and that none of its active pods names or runs, longest idle first.
    pub(crate) async fn unused(&self) -> mesolet_runtime::Result<Vec<UnusedImage>> {
        let Self { runtime, reports, owned, records, .. } = self;
        if lock(owned).is_empty() && lock(records).is_empty() {
            return Ok(Vec::new());
        }
        let now = Timestamp::now();
        let present = runtime.images().await?;
        if lock(records).reconcile(&present, now) {
            self.save_records_or_warn().await;
        }
        let mut in_use = BTreeSet::new();
        for report in reports.all().iter().filter(|report| report.stage < Stage::Stopped) {
            let named = report.pod.all_containers().filter_map(|container| container.image.as_deref());
            let run = report.container_statuses().map(|status| status.image_id.as_str());
            in_use.extend(named.chain(run).map(normalize));
        }
        Ok(lock(owned).unused(present, &in_use, now))
    }

    pub(crate) async fn remove(&self, unused: &UnusedImage) -> mesolet_runtime::Result<()> {
        self.runtime.remove_image(&unused.image.id).await?;
        lock(&self.owned).record_removal(&unused.image.id);
        Ok(())
    }

    /// mesolet 0.1.0 recorded only the owned images. Those are not preloaded, and no credentials are known for them.
    fn is_preloaded(&self, image: &Image) -> bool {
        !lock(&self.records).was_pulled(image) && !lock(&self.owned).contains(&image.id)
    }

    /// A pod that has already run an image may run it again, so that restarting a container never needs the registry.
    fn needs_no_credentials(&self, pod: &Pod, image: &Image, name: &Reference) -> bool {
        let has_run_image = || {
            let reports = self.reports.all();
            let own_reports = reports.iter().filter(|report| Some(report.uid.as_str()) == pod.metadata.uid.as_deref());
            own_reports.flat_map(|report| report.container_statuses()).any(|status| status.image_id == image.id)
        };
        self.is_preloaded(image) || lock(&self.records).is_public(image, name) || has_run_image()
    }

    /// Whether one of the pod's `secrets` allows it to use an image that is already on the node.
    async fn authorize(&self, image: &Image, name: &Reference, secrets: &[PullSecret]) -> bool {
        let changed = lock(&self.records).authorize(image, name, secrets);
        if changed == Some(true) {
            self.save_records_or_warn().await;
        }
        changed.is_some()
    }

    async fn save_records(&self) -> io::Result<()> {
        let (records, saving) = (self.records.clone(), self.saving.clone());
        let path = self.node.root_dir().join(PULL_RECORDS_FILE);
        let write = move || {
            let _saving = lock(&saving);
            let bytes = serde_json::to_vec(&*lock(&records))?;
            atomic_file::write(&path, &bytes, 0o600)
        };
        tokio::task::spawn_blocking(write).await?
    }

    async fn save_records_or_warn(&self) {
        if let Err(error) = self.save_records().await {
            tracing::warn!("after a restart, pods may have to pull their images again: {error}");
        }
    }

    async fn pull(self: Arc<Self>, name: String, request: PullRequest, progress: ProgressSender) -> PullResult {
        let _permit = self.limiter.acquire(&self.settings.current().images).await;
        let (started, now) = (Instant::now(), Timestamp::now());
        let before = self.runtime.images().await?;
        // Record the image of an abandoned pull first, because this pull may move its name to another image.
        lock(&self.records).reconcile(&before, now);
        let preloaded: Vec<_> = before.iter().filter(|image| self.is_preloaded(image)).collect();
        let full_name = request.image.to_string();
        let has_name = |image: &&&Image| image.tags.iter().chain(&image.digests).any(|it| normalize(it) == full_name);
        lock(&self.records).begin_pull(&request.image, preloaded.iter().find(has_name).map(|image| image.id.clone()));
        let mut intent = IntentGuard { records: &self.records, name: &request.image, outcome_is_known: true };
        self.save_records().await.map_err(|error| PullError::SaveIntent(error.into()))?;

        intent.outcome_is_known = false;
        let result = self.try_credentials(&name, &request, &progress).await;
        if let Ok((image, secret)) = &result {
            // A preloaded image gets no record. Otherwise a pod could lock others out of it, by pulling a private copy.
            if preloaded.iter().all(|old| old.id != image.id) {
                lock(&self.records).record(&image.id, &request.image, *secret, Timestamp::now());
            }
            let was_present = before.iter().any(|old| old.id == image.id);
            lock(&self.owned).record_pull(&image.id, full_name, was_present, Timestamp::now());
            self.metrics.observe_pull(image.size, started.elapsed());
        }
        intent.outcome_is_known = !matches!(result, Err(Error::Unavailable(_)));
        drop(intent);
        let took = started.elapsed();
        self.save_records_or_warn().await;
        Ok(CompletedPull { image: result?.0, took })
    }

    /// Tries each credential in turn. Returns the image, and the credential that pulled it unless it is the node's.
    async fn try_credentials<'r>(
        &self,
        name: &str,
        request: &'r PullRequest,
        progress: &ProgressSender,
    ) -> Result<(Image, Option<&'r RegistryAuth>), Error> {
        let (runtime, PullRequest { pod_auth, node_auth, .. }) = (&self.runtime, request);
        let anonymous = (pod_auth.is_empty() && node_auth.is_empty()).then_some(None);
        let attempts: Vec<_> = pod_auth.iter().chain(node_auth).map(Some).chain(anonymous).collect();
        let (mut causes, mut all_refused) = (Vec::new(), true);
        for credentials in attempts {
            if let Err(cause) = runtime.pull_image(name, credentials, &|now| _ = progress.send_replace(now)).await {
                all_refused &= matches!(cause, Error::Failed(_));
                causes.push(cause.to_string());
                continue;
            }
            let image = runtime.image(name).await.map_err(|error| Error::Unavailable(error.to_string()))?;
            let image = image.ok_or_else(|| Error::Failed("the image was removed as soon as it was pulled".into()))?;
            return Ok((image, credentials.filter(|auth| !node_auth.contains(auth))));
        }
        causes.dedup();
        Err(if all_refused { Error::Failed } else { Error::Unavailable }(causes.join("; ")))
    }
}

/// If the records are lost, the list of owned images still shows which images are not preloaded.
fn open_records(path: &Path) -> PullRecords {
    let read = std::fs::read(path).and_then(|bytes| Ok(PullRecords::parse(&bytes, Timestamp::now())?));
    let records = ignore_not_found(read).inspect_err(|error| {
        tracing::warn!("cannot read {}, so pods must pull their images again: {error}", path.display());
    });
    records.ok().flatten().unwrap_or_default()
}

/// Waits for the pull, and publishes its progress meanwhile.
async fn watch_pull(pull: PullHandle, name: &str, events: &EventRecorder) -> PullResult {
    let PullHandle { result, mut progress } = pull;
    let notices = async {
        while progress.changed().await.is_ok() {
            events.pull_progress(name, *progress.borrow_and_update());
            tokio::time::sleep(PROGRESS_INTERVAL).await;
        }
        std::future::pending().await
    };
    let pulled = tokio::select! { pulled = result => pulled, never = notices => never }?;
    let total = progress.borrow().total;
    if total.0 > 0 {
        events.pull_progress(name, PullProgress { done: total, total });
    }
    Ok(pulled)
}
