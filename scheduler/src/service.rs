//! The framework as a long-running service: one loop that feeds pods and Mesos's events to the core.

use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use jiff::Timestamp;
use mesolet_daemon::heap;
use mesolet_kubeapi::Rate;
use mesolet_pod::printable;
use mesolet_podsource::Update;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::FrameworkId;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::cluster::{Cluster, FrameworkConfigMap, pod_network, role_change};
use crate::core::Notice;
use crate::driver::{Driver, DriverError, SubscribeOptions, sleep_until};
use crate::election::Election;
use crate::inspect::{InspectorBackend, LeaderInfo};
use crate::leader_record::{ConsoleAddress, network_annotations};
use crate::log::{LastWarning, log_notice};
use crate::manifests::{Journal, ManifestController, ManifestKind, StateDir};
use crate::{ClusterOptions, Error, Framework, MissingAcls};

const LIST_AGENTS_INTERVAL: Duration = Duration::from_secs(60);

/// Where the framework's ID is kept.
pub enum Backend {
    Files(StateDir),
    /// In a ConfigMap. The scheduler also runs this API server's pods.
    Cluster(Box<ClusterOptions>),
}

/// A [`Backend`] once it is open: where the journal is written.
enum Store {
    Files(StateDir),
    Cluster(Box<FrameworkConfigMap>),
}

impl Store {
    async fn save(&self, journal: Journal) -> Result<(), Error> {
        match self {
            Self::Files(state) => state.save(journal).await,
            Self::Cluster(config_map) => config_map.save(&journal).await,
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Files(state) => state.path.display().to_string(),
            Self::Cluster(config_map) => config_map.describe(),
        }
    }
}

pub struct Service {
    pub framework: Framework,
    pub backend: Backend,
    pub console: ConsoleAddress,
    pub inspector_backend: InspectorBackend,
    /// With an API server, how long a dead leader's Lease blocks the standbys. `None` turns leader election off.
    pub lease_duration: Option<Duration>,
    /// With an API server, how long before a maintenance window its agents' pods are evicted.
    pub maintenance_lead_time: Duration,
    /// How long Mesos keeps the pods running while no scheduler is subscribed.
    pub failover_timeout: Duration,
    /// How long pods get to stop when Mesos shuts their executor down.
    pub shutdown_grace: Duration,
    /// Pods from manifests. Each stream begins with a snapshot. A UID identifies a manifest: an update with the same
    /// UID changes the pod in place.
    pub pods: Option<mpsc::Receiver<Update>>,
    pub static_pods: Option<mpsc::Receiver<Update>>,
}

impl Service {
    /// Returns on `shutdown`, with the pods left running for the next scheduler.
    pub async fn run(self, shutdown: CancellationToken) -> Result<(), Error> {
        let Some(election) = shutdown.run_until_cancelled(self.election()).await else { return Ok(()) };
        let work = async { shutdown.run_until_cancelled(self.serve()).await.unwrap_or(Ok(())) };
        match election? {
            Some(election) => election.lead(&shutdown, work).await,
            None => work.await,
        }
    }

    async fn election(&self) -> Result<Option<Election>, Error> {
        let (Backend::Cluster(options), Some(duration)) = (&self.backend, self.lease_duration) else { return Ok(None) };
        let name = &self.framework.name;
        // This checks the permissions, so that a standby that lacks one fails now and not at a failover.
        options.open_config_map(&self.framework).await?;
        Ok(Some(Election::new(options.connection.client(Rate::UNLIMITED), &options.namespace, name, duration)))
    }

    async fn serve(self) -> Result<(), Error> {
        let Self { mut framework, backend, console, mut inspector_backend, mut pods, mut static_pods, .. } = self;
        let master = MasterClient::new(framework.masters.clone(), &framework.client)?;
        let (mut journal, store, api) = match backend {
            Backend::Files(state) => (state.load()?, Store::Files(state), None),
            Backend::Cluster(options) => {
                let config_map = options.open_config_map(&framework).await?;
                let mut journal = config_map.load(console.annotations(&framework.masters)).await?;
                if journal.framework.is_none() {
                    config_map.recover_framework_id(&mut journal, &options.agent_selector, &master).await?;
                }
                let role = &framework.policy.role;
                role_change::check(options.connection.client(Rate::UNLIMITED), &master, &journal, role).await?;
                journal.role = Some(role.clone());
                let network = &mut framework.node_config.executor.runtime.network;
                pod_network::resolve(options.connection.client(Rate::UNLIMITED), &mut journal, network).await?;
                journal.raise_generation_to(Timestamp::now());
                (journal, Store::Cluster(Box::new(config_map.clone())), Some((*options, config_map)))
            }
        };
        let missing_acls = MissingAcls::default();
        let leader = LeaderInfo {
            missing_acls: missing_acls.clone(),
            since: Timestamp::now(),
            framework_name: framework.name.clone(),
            role: framework.policy.role.clone(),
            masters: framework.masters.to_string(),
            master_client: MasterClient::new(framework.masters.clone(), &framework.client)?,
            mesos_uses_tls: framework.uses_tls(),
            default_requests: framework.policy.default_requests,
            has_api_server: api.is_some(),
        };
        journal.generation += 1;
        let subscribe_options = SubscribeOptions {
            id: journal.framework.clone().map(FrameworkId::new),
            generation: journal.generation,
            failover_timeout: self.failover_timeout,
            shutdown_grace: self.shutdown_grace,
            output_to_sandbox: false,
            webui: Some((console.host, console.url)),
            list_agents_interval: Some(LIST_AGENTS_INTERVAL),
            missing_acls: Some(missing_acls.clone()),
            watch_agents: static_pods.is_some() || api.is_some(),
            offer_constraints: api.as_ref().and_then(|(api, _)| api.agent_selector.offer_constraints(&leader.role)),
        };
        let (executor, annotations) = (framework.node_config.executor.clone(), network_annotations(&framework));
        let (mut driver, mut core) = Driver::new(framework, subscribe_options).await?;
        let mut cluster = None;
        if let Some((options, config_map)) = api {
            driver.follow_maintenance(options.connection.client(options.rate), self.maintenance_lead_time);
            for (key, value) in annotations {
                config_map.annotate(key, &value).await;
            }
            cluster =
                Some(Cluster::start(options, &executor, config_map, master, missing_acls, &journal, &mut core).await?);
        }
        if let Some(cluster) = &mut cluster {
            cluster.publish_mesos_endpoints(driver.mesos_endpoints());
        }
        let mut controller = ManifestController::new(Instant::now(), core, journal);

        // Read each source's snapshot before any event from Mesos: what a task's end means depends on its manifest.
        for (kind, source) in [(ManifestKind::Ordinary, &mut pods), (ManifestKind::Static, &mut static_pods)] {
            let first = match source {
                Some(source) => source.recv().await,
                None => Some(Update::Snapshot(Vec::new())),
            };
            let Some(first) = first else { return Ok(()) };
            controller.handle_update(Instant::now(), kind, first);
        }

        let (mut last_warning, mut subscribed_once) = (LastWarning::default(), false);
        let mut heap_release = heap::IdleTimer::default();
        inspector_backend.start_leading(leader);
        loop {
            let (began, time) = (Instant::now(), Timestamp::now());
            let offers = controller.core.take_offer_count();
            for notice in advance(&mut controller, cluster.as_mut()) {
                heap_release.record_activity(began);
                if let Notice::Subscribed(_) = notice {
                    subscribed_once = true;
                    last_warning.clear();
                }
                log_notice(&notice);
                inspector_backend.handle_notice((began, time), &controller.core, &notice);
            }
            if heap_release.poll_due(began) {
                inspector_backend.compact(&controller.core, cluster.as_ref());
                heap::release();
            }
            inspector_backend.handle_step((began, time), offers);
            if let Some(journal) = controller.poll_journal() {
                store.save(journal).await?;
            }
            driver.send_calls(&mut controller.core);
            if let Some(cluster) = &mut cluster {
                cluster.save(Instant::now()).await?;
                cluster.start_calls(Instant::now(), &controller.core);
            }
            let cluster_deadline = cluster.as_ref().and_then(Cluster::poll_timeout);
            let deadlines = [controller.poll_timeout(), cluster_deadline, heap_release.deadline()];
            tokio::select! {
                () = sleep_until(deadlines.into_iter().flatten().min()) => {}
                Some(update) = next(&mut pods) => controller.handle_update(Instant::now(), ManifestKind::Ordinary, update),
                Some(update) = next(&mut static_pods) => controller.handle_update(Instant::now(), ManifestKind::Static, update),
                Some(query) = inspector_backend.queries.recv() => inspector_backend.answer_query(query, &controller, cluster.as_ref()),
                Some(event) = OptionFuture::from(cluster.as_mut().map(Cluster::next_event)) => {
                    if let Some(cluster) = &mut cluster {
                        cluster.handle_event(&mut controller.core, event);
                    }
                }
                received = driver.receive(&mut controller.core) => match received {
                    Err(DriverError::Fatal(error)) => return Err(error.explain_dismissal(store.describe())),
                    // After a successful subscription, a refusal is more likely a temporary fault than a wrong flag.
                    Err(DriverError::Disconnected(error)) if error.is_permanent() && !subscribed_once => {
                        return Err(error.into());
                    }
                    Err(error) => {
                        last_warning.warn(printable(&error.to_string()).into_owned());
                        inspector_backend.handle_error(&error);
                    }
                    Ok(()) => {}
                },
            }
        }
    }
}

/// Advances the pure state machines, passing notices to `cluster`, until they produce no more.
fn advance(controller: &mut ManifestController, mut cluster: Option<&mut Cluster>) -> Vec<Notice> {
    let (now, mut notices) = (Instant::now(), Vec::new());
    if let Some(cluster) = &mut cluster {
        cluster.handle_timeout(now, &mut controller.core);
    }
    loop {
        let more = controller.advance(now);
        let Some(cluster) = cluster.as_mut().filter(|_| !more.is_empty()) else {
            notices.extend(more);
            return notices;
        };
        more.iter().for_each(|notice| cluster.handle_notice(now, &mut controller.core, notice));
        notices.extend(more);
    }
}

async fn next(source: &mut Option<mpsc::Receiver<Update>>) -> Option<Update> {
    source.as_mut()?.recv().await
}
