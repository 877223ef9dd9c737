//! The scheduler's side of an API server: pods come in, and bindings, Nodes, Leases and events go out.
//!
//! [`Cluster`] owns the watches and the writes in flight. It passes their results to the pod and Node controllers,
//! which do no I/O. To follow a pod from the watch to its binding, start at `pods`.
//!
//! | module | job |
//! |---|---|
//! | `pods` | The controller that keeps pods and the core's tasks in step. |
//! | `nodes`, `selector` | The controller that keeps a Node for each agent, and which agents get one. |
//! | `work_queue`, `writes` | Which objects may need a write, and the API calls that make one. |
//! | `object_cache` | The other objects that placement reads: namespaces, claims, volumes, classes, budgets. |
//! | `past_tasks` | The tasks that the master remembers, which show that a pod has already run. |
//! | `permissions` | Checks the scheduler's RBAC permissions, at the start and while it runs. |
//! | `node_permissions`, `access_review` | Checks and creates those of nodes, and the calls that check one. |
//! | `network` | Publishes what nodes need of other nodes' pods, and warns of policies that are not applied. |
//! | `load_balancers` | Serves LoadBalancer Services on the agents' addresses. |
//! | `config_map` | The ConfigMap that stores the journal, saved Nodes and volumes, and recovery if it is deleted. |
//! | `identity` | Issues the certificates of each executor's node. |
//! | `mesos_endpoints`, `pod_ranges` | Publishes the addresses of Mesos, which nodes close to pods, and those of pods, which stay open. |
//! | `provisioner` | Provisions Mesos persistent volumes for claims. |
//! | `role_change` | Refuses a `--role` that would put volumes out of reach. |
//! | `pod_network` | Decides whether pods are on mesolet's network or on a CNI network. |
//! | `maintenance` | Cordons and drains Nodes for Mesos's maintenance. |
//! | `restart` | `mesolet node restart`. It runs in the operator's process. |
//! | `eviction` | Which pods a drain evicts, and the call that evicts one. |
//! | `simulation` | Tests the controllers and the core together, under seeded faults. |

mod access_review;
mod config_map;
mod eviction;
mod identity;
mod load_balancers;
mod maintenance;
mod mesos_endpoints;
mod network;
mod node_permissions;
mod nodes;
mod object_cache;
mod past_tasks;
mod permissions;
pub(crate) mod pod_network;
mod pod_ranges;
mod pods;
mod provisioner;
pub mod restart;
pub(crate) mod role_change;
mod selector;
#[cfg(test)]
mod simulation;
mod work_queue;
mod writes;

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::time::{Duration, Instant};

use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use mesolet_contract::ExecutorOptions;
use mesolet_contract::identity::CertificateResponse;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::Recorder;
use mesolet_kubeapi::{Connection, Rate, Watched, watch, watch_as, watch_pods};
use mesolet_placement::VolumeBinding;
use mesolet_proto::client::{self, MasterClient};
use mesolet_proto::v1::{AgentId, ExecutorId};
use tokio::task::JoinSet;

pub(crate) use self::config_map::FrameworkConfigMap;
use self::identity::CertificateIssuer;
pub use self::identity::{AgentAccess, CertificateOptions};
pub use self::load_balancers::LoadBalancerOptions;
pub(crate) use self::load_balancers::remove_statuses;
use self::load_balancers::{LoadBalancerEvent, LoadBalancers};
pub(crate) use self::maintenance::Maintenance;
pub(crate) use self::network::RecordCounts;
pub use self::network::pod_addresses;
use self::network::{Publisher, PublisherEvent};
pub(crate) use self::nodes::NodeController;
use self::nodes::NodeWritten;
pub use self::nodes::object::{CONFIG_MAP, FRAMEWORK_ID};
use self::nodes::object::{NodeOwner, ObservedNode};
use self::object_cache::{ObjectCache, ObjectEvent};
use self::past_tasks::PastTask;
pub use self::permissions::missing_permissions;
use self::pod_ranges::{PodRanges, RangeSource};
pub(crate) use self::pods::PodController;
use self::pods::PodWritten;
use self::provisioner::Provisioner;
pub use self::provisioner::VolumeOptions;
pub use self::selector::{AgentSelector, InvalidSelector};
use self::writes::log_failure;
use crate::core::{Core, Notice};
use crate::manifests::Journal;
use crate::network_features::PolicyEnforcement;
use crate::storage::Unpublished;
use crate::{Error, Framework, MissingAcls, NetworkFeatures};

const EVENT_RATE: Rate = Rate { per_second: 50.0, burst: 100 };
const MAX_EVENTS_PER_BATCH: usize = 1024;
const CLAIM_BINDING_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ClusterOptions {
    pub connection: Connection,
    /// Pods with this `schedulerName` are placed. A pod that names one of the framework's Nodes is run in any case.
    pub scheduler_name: String,
    pub agent_selector: AgentSelector,
    /// By default each executor takes 10250 if it can, and otherwise a port from its offer.
    pub kubelet_port: Option<u16>,
    /// Whether every Node has an executor, and not only those that have pods.
    pub keep_executors: bool,
    /// The namespace of the framework's ConfigMap and Lease.
    pub namespace: String,
    /// Limits the writes to pods. Writes to Nodes and Leases never wait behind them.
    pub rate: Rate,
    pub certificates: CertificateOptions,
    pub volumes: VolumeOptions,
    /// `None` turns LoadBalancer Services off.
    pub load_balancers: Option<LoadBalancerOptions>,
}

impl ClusterOptions {
    /// Those by which `teardown` finds an object that the framework has made.
    pub fn owner_annotations(&self, framework_name: &str) -> BTreeMap<String, String> {
        let client = self.connection.client(Rate::UNLIMITED);
        [(CONFIG_MAP.to_owned(), FrameworkConfigMap::new(client, &self.namespace, framework_name).full_name())].into()
    }
}

/// The result of a watch or of a background call.
pub(crate) enum ClusterEvent {
    Pod(Box<Watched<Pod>>),
    Node(Watched<Box<ObservedNode>>),
    Object(Box<ObjectEvent>),
    PodWritten(Box<PodWritten>),
    NodeWritten(NodeWritten),
    LoadBalancer(LoadBalancerEvent),
    Publisher(Box<PublisherEvent>),
    /// The attempt to bind a pod's claims has ended, and these bindings were not written.
    ClaimsWritten(Vec<VolumeBinding>),
    PastTasks(Vec<PastTask>),
    /// The answer to an executor's request for certificates.
    CertificateReply(AgentId, ExecutorId, CertificateResponse),
}

pub(crate) struct Cluster {
    pub(crate) pods: PodController,
    pub(crate) nodes: NodeController,
    objects: ObjectCache,
    load_balancers: Option<LoadBalancers>,
    publisher: Publisher,
    pod_ranges: PodRanges,
    watches: SelectAll<BoxStream<'static, ClusterEvent>>,
    calls: JoinSet<ClusterEvent>,
    pod_client: Client,
    node_client: Client,
    recorder: Recorder,
    issuer: CertificateIssuer,
    master: MasterClient,
    missing_acls: MissingAcls,
    is_listing_tasks: bool,
    config_map: FrameworkConfigMap,
    /// The provisioner starts from these once the framework has its ID.
    provisioner_input: Option<(VolumeOptions, Unpublished)>,
    background_tasks: JoinSet<()>,
}

impl ClusterOptions {
    /// Returns once the API server answers, and grants every permission that the scheduler needs.
    pub(crate) async fn open_config_map(&self, framework: &Framework) -> Result<FrameworkConfigMap, Error> {
        let client = self.connection.client(Rate::UNLIMITED);
        let features = self.network_features(&framework.node_config.executor);
        permissions::check(&client, &self.namespace, &framework.name, features).await?;
        Ok(FrameworkConfigMap::new(client, &self.namespace, &framework.name))
    }

    fn network_features(&self, executor: &ExecutorOptions) -> NetworkFeatures {
        NetworkFeatures::new(&executor.runtime.network, &executor.network, self.load_balancers.is_some())
    }
}

impl Cluster {
    /// Returns when every kind of object has been listed, so that the core knows all bound pods before Mesos reports
    /// their tasks.
    pub(crate) async fn start(
        options: ClusterOptions,
        executor: &ExecutorOptions,
        config_map: FrameworkConfigMap,
        master: MasterClient,
        missing_acls: MissingAcls,
        journal: &Journal,
        core: &mut Core,
    ) -> Result<Self, Error> {
        let (framework, removed_frameworks) = (journal.framework.clone(), journal.removed_frameworks.clone());
        let owner = NodeOwner { framework, removed_frameworks, config_map: config_map.full_name() };
        let network = options.network_features(executor);
        let ClusterOptions { connection, scheduler_name, agent_selector, kubelet_port, rate, .. } = options;
        let (recorder, event_writer) = Recorder::new(connection.client(EVENT_RATE), &scheduler_name, None);
        let client = connection.client(Rate::UNLIMITED);
        core.use_api_server(kubelet_port);
        if options.keep_executors {
            core.keep_executors();
        }
        let saved_nodes = config_map.load_key(config_map::NODES_KEY).await?;
        let mut cluster = Self {
            pods: PodController::new(scheduler_name),
            nodes: NodeController::new(agent_selector, core.placer().max_pods(), owner, saved_nodes),
            objects: ObjectCache::default(),
            load_balancers: None,
            publisher: Publisher::start(&connection, &recorder, config_map.full_name(), network.policy),
            pod_ranges: PodRanges::new(match network.policy {
                PolicyEnforcement::Enforced | PolicyEnforcement::TurnedOff => RangeSource::Nodes,
                PolicyEnforcement::LeftToCni | PolicyEnforcement::RuntimeNetwork => {
                    RangeSource::Pods(executor.mesos_access.mesos_ports.0.clone())
                }
            }),
            watches: SelectAll::new(),
            calls: JoinSet::new(),
            pod_client: connection.client(rate),
            node_client: client.clone(),
            recorder,
            issuer: CertificateIssuer::new(client.clone(), options.certificates),
            master,
            missing_acls,
            is_listing_tasks: false,
            provisioner_input: Some((options.volumes, config_map.load_key(config_map::VOLUMES_KEY).await?)),
            background_tasks: JoinSet::new(),
            config_map,
        };
        cluster.background_tasks.spawn(event_writer);
        cluster.background_tasks.spawn(cluster.config_map.clone().repair_forever());
        cluster.background_tasks.spawn(permissions::repair_forever(client.clone(), network));
        let object = |event| ClusterEvent::Object(Box::new(event));
        let watches = [
            from_first_list(watch(Api::all(client.clone()), ""), move |event| object(ObjectEvent::Namespace(event))),
            from_first_list(watch(Api::all(client.clone()), ""), move |event| object(ObjectEvent::Class(event))),
            from_first_list(watch(Api::all(client.clone()), ""), move |event| object(ObjectEvent::Volume(event))),
            from_first_list(watch(Api::all(client.clone()), ""), move |event| object(ObjectEvent::Claim(event))),
            from_first_list(watch(Api::all(client.clone()), ""), move |event| object(ObjectEvent::Budget(event))),
            from_first_list(watch_as(Api::all(client.clone()), "", ObservedNode::of), ClusterEvent::Node),
            from_first_list(watch_pods(client, ""), |event| ClusterEvent::Pod(Box::new(event))),
        ];
        for mut watch in watches {
            if let Some(list) = watch.next().await {
                cluster.dispatch(Instant::now(), core, list);
            }
            cluster.watches.push(watch);
        }
        let (client, name) = (cluster.pod_client.clone(), cluster.config_map.name().to_owned());
        if let Some(options) = options.load_balancers {
            let api = (client, cluster.recorder.clone());
            cluster.load_balancers = Some(LoadBalancers::start(options, &name, api, core, &cluster.nodes).await);
        } else {
            cluster.background_tasks.spawn(load_balancers::withdraw(client, name));
        }
        Ok(cluster)
    }

    pub(crate) fn publish_mesos_endpoints(
        &mut self,
        endpoints: tokio::sync::watch::Receiver<Option<mesolet_config::Endpoints>>,
    ) {
        let (client, owner) = (self.node_client.clone(), self.config_map.full_name());
        self.background_tasks.spawn(mesos_endpoints::publish(client, owner, endpoints, self.pod_ranges.subscribe()));
    }

    /// Cancel-safe.
    pub(crate) async fn next_event(&mut self) -> ClusterEvent {
        tokio::select! {
            Some(event) = self.watches.next() => event,
            Some(joined) = self.calls.join_next() => joined.unwrap_or_else(|error| resume_unwind(error.into_panic())),
            Some(event) = self.publisher.next_event() => ClusterEvent::Publisher(Box::new(event)),
            Some(event) = LoadBalancers::next_event(&mut self.load_balancers) => ClusterEvent::LoadBalancer(event),
            (agent, executor, reply) = self.issuer.next_reply() => ClusterEvent::CertificateReply(agent, executor, reply),
        }
    }

    /// Also handles the events that are ready behind `first`.
    pub(crate) fn handle_event(&mut self, core: &mut Core, first: ClusterEvent) {
        self.dispatch(Instant::now(), core, first);
        for _ in 1..MAX_EVENTS_PER_BATCH {
            let Some(event) = self.next_event().now_or_never() else { break };
            self.dispatch(Instant::now(), core, event);
        }
    }

    fn dispatch(&mut self, now: Instant, core: &mut Core, event: ClusterEvent) {
        if matches!(event, ClusterEvent::Node(_) | ClusterEvent::NodeWritten(_)) {
            self.load_balancers.iter_mut().for_each(|it| it.handle_node_event(now));
        }
        let Self { pods, nodes, objects, .. } = self;
        match event {
            ClusterEvent::Pod(event) => {
                self.publisher.records.handle_pods(&event);
                self.pod_ranges.handle_pods(&event);
                pods.handle_watch(now, core, nodes, *event);
            }
            ClusterEvent::Node(event) => {
                if self.publisher.records.handle_nodes(&event) {
                    self.pod_ranges.set_node_ranges(self.publisher.records.own_ranges());
                }
                nodes.handle_watch(now, core, event);
            }
            ClusterEvent::Publisher(event) => return self.publisher.handle_event(now, *event),
            ClusterEvent::LoadBalancer(event) => {
                if let Some(load_balancers) = &mut self.load_balancers {
                    load_balancers.handle_event(now, event);
                }
            }
            ClusterEvent::Object(event) => objects.handle_watch(core, *event),
            ClusterEvent::PodWritten(done) => pods.handle_written(now, core, nodes, *done),
            ClusterEvent::NodeWritten(done) => nodes.handle_written(now, core, done),
            ClusterEvent::ClaimsWritten(failed) => failed.iter().for_each(|binding| objects.revert(core, binding)),
            ClusterEvent::PastTasks(tasks) => {
                self.is_listing_tasks = false;
                pods.handle_past_tasks(now, core, nodes, tasks);
            }
            ClusterEvent::CertificateReply(agent, executor, reply) => {
                let refusal = match &reply {
                    CertificateResponse::Refused { cause, challenge: None } => Some(cause.as_str()),
                    _ => None,
                };
                core.handle_certificate_reply(&agent, &executor, refusal);
                return core.send_message(&agent, &executor, reply.encode());
            }
        }
        for node in nodes.poll_agent_changes() {
            pods.handle_node_change(now, core, nodes, &node);
        }
    }

    pub(crate) fn handle_notice(&mut self, now: Instant, core: &mut Core, notice: &Notice) {
        self.nodes.handle_notice(now, core, notice);
        self.pods.handle_notice(now, core, &self.nodes, notice);
        match notice {
            Notice::Message(agent, executor, data) => self.issuer.handle_request(core, agent, executor, data),
            Notice::Subscribed(framework) if let Some((options, saved)) = self.provisioner_input.take() => {
                let (client, master, recorder) = (self.pod_client.clone(), self.master.clone(), self.recorder.clone());
                let (config_map, missing_acls) = (self.config_map.clone(), self.missing_acls.clone());
                let provisioner = Provisioner { client, master, recorder, config_map, missing_acls, saved };
                self.background_tasks.spawn(provisioner.run(options, framework.to_string()));
            }
            Notice::ServicePortsChanged => self.load_balancers.iter_mut().for_each(|it| it.request_sync(now)),
            Notice::BindVolumes(volumes) => _ = self.calls.spawn(bind_claims(self.pod_client.clone(), volumes.clone())),
            _ => {}
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant, core: &mut Core) {
        self.nodes.handle_timeout(now, core);
        self.nodes.restart_drained(core, |node| self.pods.is_drained(node));
        self.pods.handle_timeout(now, core, &self.nodes);
        self.load_balancers.iter_mut().for_each(|it| it.handle_timeout(now, core, &self.nodes));
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        [
            self.pods.poll_timeout(),
            self.nodes.poll_timeout(),
            self.load_balancers.as_ref().and_then(LoadBalancers::poll_timeout),
            self.publisher.records.poll_timeout(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub(crate) fn record_counts(&self) -> RecordCounts {
        self.publisher.records.counts()
    }

    /// Stores the Nodes' settings. Call it before [`Self::start_calls`], which may delete a Node.
    pub(crate) async fn save(&mut self, now: Instant) -> Result<(), Error> {
        let Some(nodes) = self.nodes.poll_save(now) else { return Ok(()) };
        self.config_map.save_key(config_map::NODES_KEY, &nodes).await
    }

    /// Starts the calls that the controllers ask for. Each result comes back as a [`ClusterEvent`].
    pub(crate) fn start_calls(&mut self, now: Instant, core: &Core) {
        self.publisher.records.wind_down(|| self.nodes.agents().all(|agent| core.has_current_settings(agent)));
        self.publisher.start_writes(now);
        if !self.is_listing_tasks
            && let Some(framework) = core.framework_id().filter(|_| core.is_subscribed())
            && self.pods.poll_needs_past_tasks()
        {
            self.is_listing_tasks = true;
            self.calls.spawn(past_tasks::list(self.master.clone(), framework).map(ClusterEvent::PastTasks));
        }
        self.load_balancers.iter_mut().for_each(|it| it.start_writes(now, core));
        self.pods.poll_events().into_iter().for_each(|event| self.recorder.record(event));
        while let Some((uid, (name, write))) = self.pods.poll_write(now, &self.nodes) {
            let client = self.pod_client.clone();
            self.calls.spawn(async move {
                let result = writes::pod(client, &name, &uid, &write).await;
                let _span = tracing::error_span!("pod", pod = %name).entered();
                let result = result.map_err(|error| log_failure("pod", &name, &error));
                ClusterEvent::PodWritten(Box::new((uid, write, result)))
            });
        }
        while let Some((name, write)) = self.nodes.poll_write(now, core) {
            let client = self.node_client.clone();
            self.calls.spawn(async move {
                let result = writes::node(client, &name, &write).await.map(|node| node.as_ref().map(ObservedNode::of));
                let result = result.map_err(|error| log_failure("Node", &name, &error));
                ClusterEvent::NodeWritten((name, write, result))
            });
        }
    }
}

/// Skips the failures before a watch's first list. A watch makes no call until it is polled.
fn from_first_list<K: Send + 'static>(
    watch: BoxStream<'static, Watched<K>>,
    to_event: impl Fn(Watched<K>) -> ClusterEvent + Send + 'static,
) -> BoxStream<'static, ClusterEvent> {
    watch.skip_while(|event| std::future::ready(!matches!(event, Watched::Listed(_)))).map(to_event).boxed()
}

/// Repeats a query until the master answers or refuses it. `what` completes "the master to list".
async fn retry_master<T, F>(what: &str, query: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, client::Error>>,
{
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    loop {
        match query().await {
            Err(error) if !error.is_permanent() => tracing::warn!("waiting for the master to list {what}: {error}"),
            result => return Ok(result?),
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

async fn bind_claims(client: Client, mut bindings: Vec<VolumeBinding>) -> ClusterEvent {
    while let Some(binding) = bindings.last() {
        if let Err(error) = writes::claim_binding(client.clone(), binding).await {
            log_failure("the binding of", &"a claim", &error);
            tokio::time::sleep(CLAIM_BINDING_RETRY_DELAY).await;
            break;
        }
        bindings.pop();
    }
    ClusterEvent::ClaimsWritten(bindings)
}
