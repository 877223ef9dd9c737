//! Getting a container's image onto the node.
//!
//! - `reference`: its name; `credentials`: which to try for it; `pulls`: those in flight.
//! - `ledger`: the images that this node brought.

mod credentials;
mod ledger;
mod pulls;
mod reference;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_pod::PodExt;
use mesolet_runtime::{Image, PullProgress};
use tokio::sync::watch;
use tokio::time::Instant;

use self::ledger::Ledger;
pub(crate) use self::ledger::Unused;
use self::pulls::{Pull, Pulled, Pulls, Request, Turns};
use self::reference::Reference;
use crate::Stage;
use crate::events::Events;
use crate::host::{Host, Refusal};
use crate::mutex::lock;
use crate::objects::Objects;

const BETWEEN_PROGRESS_NOTICES: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, clap::Args)]
#[group(id = "images")]
pub(crate) struct Settings {
    /// The most image pulls started in a second; 0 for no limit
    #[arg(long, value_name = "N", default_value_t = 5)]
    registry_qps: u32,
    /// How many pulls may start at once before --registry-qps holds them back
    #[arg(long, value_name = "N", default_value_t = 10)]
    registry_burst: u32,
    /// The most image pulls at one time; 0 for no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_parallel_image_pulls: usize,
    /// The directory of the node's Docker config.json [default: the root directory, $DOCKER_CONFIG or ~/.docker]
    #[arg(long, value_name = "DIR")]
    docker_config: Option<PathBuf>,
}

pub(crate) struct Images {
    store: Arc<Store>,
    pulls: Pulls,
}

/// What a pull needs, which may outlive the call that began it.
struct Store {
    host: Arc<Host>,
    turns: Turns,
    ledger: Mutex<Ledger>,
}

impl Images {
    pub(crate) fn new(host: Arc<Host>) -> Self {
        let ledger = Mutex::new(Ledger::open(host.node.root_dir().join("images.json")));
        Self { store: Arc::new(Store { host, turns: Turns::default(), ledger }), pulls: Pulls::default() }
    }

    /// Follows the container's pull policy, with upstream's events. Cancel-safe. The reason of a refusal is the
    /// container's waiting reason: `InvalidImageName`, `ImageInspectError`, `ErrImageNeverPull` or `ErrImagePull`. The
    /// caller backs off after `ErrImagePull`, and records the `Error: REASON` event.
    pub(crate) async fn ensure(
        &self,
        pod: &Pod,
        container: &Container,
        objects: &dyn Objects,
        events: &Events,
    ) -> Result<Image, Refusal> {
        let (host, name) = (&self.store.host, container.image.as_deref().unwrap_or_default());
        let refuse = |event, reason, message: String| {
            events.warning(event, &message);
            Refusal::new(reason, message)
        };
        let image: Reference = name.parse().map_err(|cause| {
            let message =
                format!("Failed to apply default image tag {name:?}: couldn't parse image name {name:?}: {cause}");
            refuse("InspectFailed", "InvalidImageName", message)
        })?;
        let (tagged, policy) = (reference::with_tag(name), container.image_pull_policy.as_deref());
        if policy != Some("Always") {
            let present = host.runtime.image(&tagged).await.map_err(|cause| {
                refuse("InspectFailed", "ImageInspectError", format!("Failed to inspect image {name:?}: {cause}"))
            })?;
            if let Some(image) = present {
                lock(&self.store.ledger).used(&image.id, Timestamp::now());
                events.normal("Pulled", format!("Container image {name:?} already present on machine"));
                return Ok(image);
            }
        }
        if policy == Some("Never") {
            let message = format!("Container image {name:?} is not present with pull policy of Never");
            return Err(refuse("ErrImageNeverPull", "ErrImageNeverPull", message));
        }

        let request = Request { credentials: credentials::find(host, pod, &image, objects, events).await, image };
        let began = Instant::now();
        let pull =
            self.pulls.join(request.clone(), |progress| self.store.clone().pull(tagged, request, progress).boxed());
        events.normal("Pulling", format!("Pulling image {name:?}"));
        let Pulled { image, took } = watch_pull(pull, name, events).await.map_err(|cause| {
            events.warning("Failed", format!("Failed to pull image {name:?}: {cause}"));
            Refusal::new("ErrImagePull", cause)
        })?;
        let [took, in_all] = [took.min(began.elapsed()), began.elapsed()]
            .map(|time| mesolet_daemon::duration::format(Duration::from_millis(time.as_millis() as u64)));
        let size = image.size.0;
        events.normal(
            "Pulled",
            format!(
                "Successfully pulled image {name:?} in {took} ({in_all} including waiting). Image size: {size} bytes."
            ),
        );
        Ok(image)
    }

    /// The images that this node brought and that none of its live pods names or runs, the longest idle first.
    pub(crate) async fn unused(&self) -> mesolet_runtime::Result<Vec<Unused>> {
        let Store { host, ledger, .. } = &*self.store;
        if lock(ledger).is_empty() {
            return Ok(Vec::new());
        }
        let now = Timestamp::now();
        let present = host.runtime.images().await?;
        let mut wanted = BTreeSet::new();
        for report in host.reports.all().iter().filter(|report| report.stage < Stage::Stopped) {
            let named = report.pod.all_containers().filter_map(|container| container.image.as_deref());
            let run = report.container_statuses().map(|status| status.image_id.as_str());
            wanted.extend(named.chain(run).map(reference::in_full));
        }
        Ok(lock(ledger).unused(present, &wanted, now))
    }

    pub(crate) async fn remove(&self, unused: &Unused) -> mesolet_runtime::Result<()> {
        self.store.host.runtime.remove_image(&unused.image.id).await?;
        lock(&self.store.ledger).removed(&unused.image.id);
        Ok(())
    }
}

impl Store {
    async fn pull(
        self: Arc<Self>,
        name: String,
        request: Request,
        progress: watch::Sender<PullProgress>,
    ) -> Result<Pulled, String> {
        let runtime = &self.host.runtime;
        let _turn = self.turns.take(&self.host.settings().images).await;
        let began = Instant::now();
        let before = runtime.images().await.map_err(|error| error.to_string())?;
        let anonymous = request.credentials.is_empty().then_some(None);
        let attempts: Vec<_> = request.credentials.iter().map(Some).chain(anonymous).collect();
        let mut causes = Vec::new();
        for credentials in attempts {
            if let Err(cause) = runtime.pull_image(&name, credentials, &|now| _ = progress.send_replace(now)).await {
                causes.push(cause.to_string());
                continue;
            }
            let image = runtime.image(&name).await.map_err(|error| error.to_string())?;
            let image = image.ok_or("the image was removed as soon as it was pulled")?;
            let was_there = before.iter().any(|old| old.id == image.id);
            lock(&self.ledger).pulled(&image.id, request.image.to_string(), was_there, Timestamp::now());
            self.host.events.metrics.time("kubelet_image_pull_duration_seconds", &[], began.elapsed());
            return Ok(Pulled { image, took: began.elapsed() });
        }
        causes.dedup();
        Err(causes.join("; "))
    }
}

async fn watch_pull(Pull { result, mut progress }: Pull, name: &str, events: &Events) -> Result<Pulled, String> {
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
