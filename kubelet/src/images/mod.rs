//! Getting a container's image onto the node.
//!
//! - `reference`: its name; `credentials`: which to try for it; `pulls`: those in flight.
//! - `ledger`: the images that this node brought; `access`: which pods may run them.

mod access;
mod credentials;
mod ledger;
mod pulls;
mod reference;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_config::KubeletConfig;
use mesolet_daemon::{atomic_file, unless_absent};
use mesolet_pod::PodExt;
use mesolet_runtime::{Error, Image, PullProgress, RegistryAuth, Runtime};
use tokio::sync::watch;
use tokio::time::Instant;

use self::access::PullRecords;
use self::credentials::PullSecret;
use self::ledger::Ledger;
pub(crate) use self::ledger::Unused;
use self::pulls::{Pull, Pulled, Pulls, Request, Turns};
use self::reference::Reference;
use crate::events::EventRecorder;
use crate::metrics::Metrics;
use crate::objects::Objects;
use crate::pod_error::{PodError, Reason};
use crate::report::ReportStore;
use crate::sync::{WatchExt, lock};
use crate::{Node, Stage};

const RECORDS: &str = "image-pulls.json";
const BETWEEN_PROGRESS_NOTICES: Duration = Duration::from_millis(100);

pub(crate) struct Images {
    store: Arc<Store>,
    pulls: Pulls,
}

/// What a pull needs, which may outlive the call that began it.
struct Store {
    node: Arc<Node>,
    runtime: Arc<dyn Runtime>,
    settings: watch::Receiver<Arc<KubeletConfig>>,
    reports: Arc<ReportStore>,
    metrics: Arc<Metrics>,
    turns: Turns,
    ledger: Mutex<Ledger>,
    records: Mutex<PullRecords>,
    /// Held from reading the records to having written them, so that an older version never replaces a newer.
    saving: Mutex<()>,
}

/// Keeps a pull's intent in the records. A pull that is cancelled counts as abandoned.
struct PullIntent<'a> {
    store: &'a Store,
    name: &'a Reference,
    outcome_is_known: bool,
}

impl Drop for PullIntent<'_> {
    fn drop(&mut self) {
        lock(&self.store.records).end_pull(self.name, (!self.outcome_is_known).then(Timestamp::now));
    }
}

impl Images {
    pub(crate) fn new(
        node: Arc<Node>,
        runtime: Arc<dyn Runtime>,
        settings: watch::Receiver<Arc<KubeletConfig>>,
        reports: Arc<ReportStore>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let ledger = Mutex::new(Ledger::open(node.root_dir().join("images.json")));
        let records = Mutex::new(open_records(&node.root_dir().join(RECORDS)));
        let (turns, saving) = Default::default();
        let store = Store { node, runtime, settings, reports, metrics, turns, ledger, records, saving };
        Self { store: Arc::new(store), pulls: Pulls::default() }
    }

    /// Follows the container's pull policy, with upstream's events. Cancel-safe. The reason of a refusal is the
    /// container's waiting reason: `InvalidImageName`, `ImageInspectError`, `ErrImageNeverPull` or `ErrImagePull`. The
    /// caller backs off after `ErrImagePull`, and records the `Error: REASON` event.
    pub(crate) async fn ensure(
        &self,
        pod: &Pod,
        container: &Container,
        objects: &dyn Objects,
        events: &EventRecorder,
    ) -> Result<Image, PodError> {
        let (Store { node, runtime, settings, .. }, name) =
            (&*self.store, container.image.as_deref().unwrap_or_default());
        let refuse = |event, reason, message: String| {
            events.warning(event, &message);
            PodError::new(reason, message)
        };
        let image: Reference = name.parse().map_err(|cause| {
            let message =
                format!("Failed to apply default image tag {name:?}: couldn't parse image name {name:?}: {cause}");
            refuse("InspectFailed", Reason::InvalidImageName, message)
        })?;
        let (tagged, policy) = (reference::with_tag(name), container.image_pull_policy.as_deref());
        let secrets = tokio::sync::OnceCell::new();
        let secrets = || secrets.get_or_init(|| credentials::for_pod(pod, &image, objects, events));
        if policy != Some("Always") {
            let present = runtime.image(&tagged).await.map_err(|cause| {
                refuse("InspectFailed", Reason::ImageInspectError, format!("Failed to inspect image {name:?}: {cause}"))
            })?;
            if let Some(present) = present
                && (self.store.needs_no_credentials(pod, &present, &image)
                    || self.store.admit(&present, &image, secrets().await).await)
            {
                lock(&self.store.ledger).used(&present.id, Timestamp::now());
                events.normal("Pulled", format!("Container image {name:?} already present on machine"));
                return Ok(present);
            }
        }
        if policy == Some("Never") {
            let message = format!("Container image {name:?} is not present with pull policy of Never");
            return Err(refuse("ErrImageNeverPull", Reason::ErrImageNeverPull, message));
        }

        let secrets = secrets().await;
        let mut of_pod: Vec<_> = secrets.iter().map(|secret| secret.auth.clone()).collect();
        of_pod.dedup();
        let request = Request {
            image: image.clone(),
            of_pod,
            of_node: credentials::for_node(node, &settings.current().images, &image, events).await,
        };
        let began = Instant::now();
        let pull =
            self.pulls.join(request.clone(), |progress| self.store.clone().pull(tagged, request, progress).boxed());
        events.normal("Pulling", format!("Pulling image {name:?}"));
        let Pulled { image: pulled, took } = watch_pull(pull, name, events).await.map_err(|cause| {
            events.warning("Failed", format!("Failed to pull image {name:?}: {cause}"));
            PodError::new(Reason::ErrImagePull, cause)
        })?;
        let [took, in_all] = [took.min(began.elapsed()), began.elapsed()]
            .map(|time| mesolet_daemon::duration::format(Duration::from_millis(time.as_millis() as u64)));
        // It records the Secret that held the credentials.
        self.store.admit(&pulled, &image, secrets).await;
        let size = pulled.size.0;
        events.normal(
            "Pulled",
            format!(
                "Successfully pulled image {name:?} in {took} ({in_all} including waiting). Image size: {size} bytes."
            ),
        );
        Ok(pulled)
    }

    /// The images that this node brought and that none of its live pods names or runs, the longest idle first.
    pub(crate) async fn unused(&self) -> mesolet_runtime::Result<Vec<Unused>> {
        let Store { runtime, reports, ledger, records, .. } = &*self.store;
        if lock(ledger).is_empty() && lock(records).is_empty() {
            return Ok(Vec::new());
        }
        let now = Timestamp::now();
        let present = runtime.images().await?;
        if lock(records).reconcile(&present, now) {
            self.store.save_or_warn().await;
        }
        let mut wanted = BTreeSet::new();
        for report in reports.all().iter().filter(|report| report.stage < Stage::Stopped) {
            let named = report.pod.all_containers().filter_map(|container| container.image.as_deref());
            let run = report.container_statuses().map(|status| status.image_id.as_str());
            wanted.extend(named.chain(run).map(reference::in_full));
        }
        Ok(lock(ledger).unused(present, &wanted, now))
    }

    pub(crate) async fn remove(&self, unused: &Unused) -> mesolet_runtime::Result<()> {
        self.store.runtime.remove_image(&unused.image.id).await?;
        lock(&self.store.ledger).removed(&unused.image.id);
        Ok(())
    }
}

impl Store {
    /// mesolet 0.1.0 kept only the ledger. What it pulled is not preloaded, and no credentials are known for it.
    fn is_preloaded(&self, image: &Image) -> bool {
        !lock(&self.records).has(image) && !lock(&self.ledger).has(&image.id)
    }

    /// A pod that has run an image may do so again, so that no restart of a container needs the registry.
    fn needs_no_credentials(&self, pod: &Pod, image: &Image, name: &Reference) -> bool {
        let has_run_it = || {
            let reports = self.reports.all();
            let own = reports.iter().filter(|report| Some(report.uid.as_str()) == pod.metadata.uid.as_deref());
            own.flat_map(|report| report.container_statuses()).any(|status| status.image_id == image.id)
        };
        self.is_preloaded(image) || lock(&self.records).is_open_to_all(image, name) || has_run_it()
    }

    async fn admit(self: &Arc<Self>, image: &Image, name: &Reference, secrets: &[PullSecret]) -> bool {
        let changed = lock(&self.records).admit(image, name, secrets);
        if changed == Some(true) {
            self.save_or_warn().await;
        }
        changed.is_some()
    }

    async fn save(self: &Arc<Self>) -> io::Result<()> {
        let store = self.clone();
        let write = move || {
            let _saving = lock(&store.saving);
            let bytes = serde_json::to_vec(&*lock(&store.records))?;
            atomic_file::write(&store.node.root_dir().join(RECORDS), &bytes, 0o600)
        };
        tokio::task::spawn_blocking(write).await?
    }

    async fn save_or_warn(self: &Arc<Self>) {
        if let Err(error) = self.save().await {
            tracing::warn!("after a restart, pods may have to pull their images again: {error}");
        }
    }

    async fn pull(
        self: Arc<Self>,
        name: String,
        request: Request,
        progress: watch::Sender<PullProgress>,
    ) -> Result<Pulled, String> {
        let _turn = self.turns.take(&self.settings.current().images).await;
        let (began, now) = (Instant::now(), Timestamp::now());
        let before = self.runtime.images().await.map_err(|error| error.to_string())?;
        // This pull may take its name from the image of an abandoned one.
        lock(&self.records).reconcile(&before, now);
        let preloaded: Vec<_> = before.iter().filter(|image| self.is_preloaded(image)).collect();
        let in_full = request.image.to_string();
        let has_name =
            |image: &&&Image| image.tags.iter().chain(&image.digests).any(|it| reference::in_full(it) == in_full);
        lock(&self.records).begin_pull(&request.image, preloaded.iter().find(has_name).map(|image| image.id.clone()));
        let mut intent = PullIntent { store: &self, name: &request.image, outcome_is_known: true };
        self.save().await.map_err(|error| error.to_string())?;

        intent.outcome_is_known = false;
        let result = self.try_credentials(&name, &request, &progress).await;
        if let Ok((image, secret)) = &result {
            // Or any pod could lock the others out of a preloaded image, by pulling a copy of its own.
            if preloaded.iter().all(|old| old.id != image.id) {
                lock(&self.records).record(&image.id, &request.image, *secret, Timestamp::now());
            }
            let was_there = before.iter().any(|old| old.id == image.id);
            lock(&self.ledger).pulled(&image.id, in_full, was_there, Timestamp::now());
            self.metrics.time("kubelet_image_pull_duration_seconds", &[], began.elapsed());
        }
        intent.outcome_is_known = !matches!(result, Err(Error::Unavailable(_)));
        drop(intent);
        let took = began.elapsed();
        self.save_or_warn().await;
        result.map(|(image, _)| Pulled { image, took }).map_err(|error| error.to_string())
    }

    /// Returns the image, and the pod's credentials if it was they that pulled it.
    async fn try_credentials<'r>(
        &self,
        name: &str,
        request: &'r Request,
        progress: &watch::Sender<PullProgress>,
    ) -> Result<(Image, Option<&'r RegistryAuth>), Error> {
        let (runtime, Request { of_pod, of_node, .. }) = (&self.runtime, request);
        let anonymous = (of_pod.is_empty() && of_node.is_empty()).then_some(None);
        let attempts: Vec<_> = of_pod.iter().chain(of_node).map(Some).chain(anonymous).collect();
        let (mut causes, mut all_refused) = (Vec::new(), true);
        for credentials in attempts {
            if let Err(cause) = runtime.pull_image(name, credentials, &|now| _ = progress.send_replace(now)).await {
                all_refused &= matches!(cause, Error::Failed(_));
                causes.push(cause.to_string());
                continue;
            }
            let image = runtime.image(name).await.map_err(|error| Error::Unavailable(error.to_string()))?;
            let image = image.ok_or_else(|| Error::Failed("the image was removed as soon as it was pulled".into()))?;
            return Ok((image, credentials.filter(|auth| !of_node.contains(auth))));
        }
        causes.dedup();
        Err(if all_refused { Error::Failed } else { Error::Unavailable }(causes.join("; ")))
    }
}

/// With the records lost, the ledger still tells which images are not preloaded.
fn open_records(path: &Path) -> PullRecords {
    let read = || -> io::Result<_> {
        Ok(unless_absent(std::fs::read(path))?.map(|bytes| PullRecords::parse(&bytes, Timestamp::now())).transpose()?)
    };
    let warn = |error: &io::Error| {
        tracing::warn!("cannot read {}, so pods must pull their images again: {error}", path.display());
    };
    read().inspect_err(warn).ok().flatten().unwrap_or_default()
}

async fn watch_pull(Pull { result, mut progress }: Pull, name: &str, events: &EventRecorder) -> Result<Pulled, String> {
    let notices = async {
        while progress.changed().await.is_ok() {
            events.pull_progress(name, *progress.borrow_and_update());
            tokio::time::sleep(BETWEEN_PROGRESS_NOTICES).await;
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
