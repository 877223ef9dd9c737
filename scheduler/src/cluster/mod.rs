//! The scheduler's side of an API server: pods in, and bindings, Nodes, Leases and events out.
//!
//! | module | job |
//! |---|---|
//! | `pods`, `nodes` | Pure. They say what to write, and this module connects them to watches and writes. |
//! | `pod_status`, `node_object` | What those writes hold. |
//! | `chores`, `writes` | Which objects are due a write, and carrying it out. |
//! | `facts` | The objects that placement only reads. |
//! | `selector` | Which agents become Nodes. |
//! | `access`, `record` | The check of the scheduler's rights, and the ConfigMap with the framework's ID. |
//! | `lost_record`, `saved_nodes`, `past_tasks` | What makes up for a deleted ConfigMap, a deleted Node, and a pod that has forgotten its task. |
//! | `identity` | Gives executors their certificates. |
//! | `volumes` | Gives claims Mesos's volumes. |
//! | `maintenance` | Cordons and evicts for Mesos's maintenance. |

mod access;
mod chores;
mod facts;
mod identity;
mod lost_record;
mod maintenance;
mod node_object;
mod nodes;
mod past_tasks;
mod pod_status;
mod pods;
mod record;
mod saved_nodes;
mod selector;
#[cfg(test)]
mod simulation;
mod volumes;
mod writes;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use mesolet_contract::TaskId;
use mesolet_kubeapi::events::Recorder;
use mesolet_kubeapi::{Connection, Rate, Watched, explain, status_code, watch, watch_as};
use mesolet_pod::PodUid;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::{AgentId, ExecutorId};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

pub use self::access::lacking_permissions;
use self::facts::{Fact, Facts};
use self::identity::Issuer;
pub use self::identity::{AgentAccess, CertificateOptions};
pub(crate) use self::lost_record::recover_framework;
pub(crate) use self::maintenance::Maintenance;
pub use self::node_object::FRAMEWORK_ID;
use self::node_object::{NodeOwner, Seen};
use self::nodes::{NodeWrite, Nodes};
use self::past_tasks::PastTask;
use self::pods::{PodWrite, Pods};
pub(crate) use self::record::Record;
pub use self::selector::{AgentSelector, InvalidSelector};
pub use self::volumes::VolumeOptions;
use crate::Error;
use crate::core::{Core, Notice};
use crate::place::Binding;
use crate::roster::Journal;
use crate::storage::Unpublished;

const EVENT_RATE: Rate = Rate { per_second: 50.0, burst: 100 };
const MAX_BATCH: usize = 1024;
const BINDING_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ClusterOptions {
    pub connection: Connection,
    /// Pods with this `schedulerName` are placed. Those that name one of the framework's Nodes are run whatever theirs.
    pub scheduler_name: String,
    pub agent_selector: AgentSelector,
    /// By default each executor takes one from its offer.
    pub kubelet_port: Option<u16>,
    /// Of the ConfigMap, named for the framework, that holds its ID.
    pub namespace: String,
    /// For writes to pods. Nodes and Leases never wait behind those.
    pub rate: Rate,
    pub certificates: CertificateOptions,
    pub volumes: VolumeOptions,
}

enum Change {
    Pods(Box<Watched<Pod>>),
    Nodes(Box<Watched<Box<Seen>>>),
    Fact(Box<Fact>),
}

enum Written {
    Pod(PodUid, PodWrite, Box<Result<Option<Pod>, ()>>),
    Node(String, NodeWrite, Result<Option<Box<Seen>>, ()>),
    /// Those of a pod's claims that could not be bound.
    Unbound(Vec<Binding>),
    PastTasks(Vec<PastTask>),
}

pub(crate) struct News(Heard);

enum Heard {
    Change(Change),
    Written(Written),
    /// For an executor that asked for certificates.
    Verdict(AgentId, ExecutorId, Vec<u8>),
}

pub(crate) struct Cluster {
    pods: Pods,
    nodes: Nodes,
    facts: Facts,
    changes: SelectAll<BoxStream<'static, Change>>,
    writes: JoinSet<Written>,
    pod_client: Client,
    node_client: Client,
    recorder: Recorder,
    issuer: Issuer,
    master: MasterClient,
    /// The master's tasks are being listed.
    lists_tasks: bool,
    record: Record,
    volumes: VolumeOptions,
    /// As an earlier scheduler left them, until the provisioner starts.
    unpublished: Unpublished,
    /// Started once the framework has its ID.
    provisioner: Option<AbortOnDropHandle<()>>,
    _event_writer: AbortOnDropHandle<()>,
    _record_keeper: AbortOnDropHandle<()>,
}

/// A write's answer can overtake the watch.
fn is_older(version: &Option<String>, known: &Option<String>) -> bool {
    let number = |version: &Option<String>| version.as_ref()?.parse::<u64>().ok();
    number(version).zip(number(known)).is_some_and(|(version, known)| version < known)
}

impl ClusterOptions {
    /// Returns once the API server answers and allows all that the scheduler does.
    pub(crate) async fn record(&self, framework_name: &str) -> Result<Record, Error> {
        let client = self.connection.client(Rate::UNLIMITED);
        access::check(&client, &self.namespace, framework_name, self.certificates.proxy_rights).await?;
        Ok(Record::new(client, &self.namespace, framework_name))
    }
}

impl Cluster {
    /// Returns when every kind of object has been listed, so that the core knows all bound pods before it hears of
    /// their tasks.
    pub(crate) async fn start(
        (options, record): (ClusterOptions, Record),
        master: MasterClient,
        journal: &Journal,
        core: &mut Core,
    ) -> Result<Self, Error> {
        let (framework, removed_frameworks) = (journal.framework.clone(), journal.removed_frameworks.clone());
        let owner = NodeOwner { framework, removed_frameworks, record: record.full_name() };
        let ClusterOptions { connection, scheduler_name, agent_selector, kubelet_port, rate, .. } = options;
        let (recorder, event_writer) = Recorder::new(connection.client(EVENT_RATE), &scheduler_name, None);
        let client = connection.client(Rate::UNLIMITED);
        core.join_cluster(kubelet_port);
        let mut cluster = Self {
            pods: Pods::new(scheduler_name),
            nodes: Nodes::new(agent_selector, core.placer().max_pods(), owner, record.load_key(record::NODES).await?),
            facts: Facts::default(),
            changes: SelectAll::new(),
            writes: JoinSet::new(),
            pod_client: connection.client(rate),
            node_client: client.clone(),
            recorder,
            issuer: Issuer::new(client.clone(), options.certificates),
            master,
            lists_tasks: false,
            volumes: options.volumes,
            unpublished: record.load_key(record::VOLUMES).await?,
            provisioner: None,
            _event_writer: AbortOnDropHandle::new(tokio::spawn(event_writer)),
            _record_keeper: AbortOnDropHandle::new(tokio::spawn(record.clone().keep())),
            record,
        };
        cluster
            .follow(core, watch(Api::all(client.clone()), ""), |news| Change::Fact(Box::new(Fact::Namespace(*news))))
            .await;
        cluster
            .follow(core, watch(Api::all(client.clone()), ""), |news| Change::Fact(Box::new(Fact::Class(*news))))
            .await;
        cluster
            .follow(core, watch(Api::all(client.clone()), ""), |news| Change::Fact(Box::new(Fact::Volume(*news))))
            .await;
        cluster
            .follow(core, watch(Api::all(client.clone()), ""), |news| Change::Fact(Box::new(Fact::Claim(*news))))
            .await;
        cluster
            .follow(core, watch(Api::all(client.clone()), ""), |news| Change::Fact(Box::new(Fact::Budget(*news))))
            .await;
        cluster.follow(core, watch_as(Api::all(client.clone()), "", Seen::of), Change::Nodes).await;
        cluster.follow(core, watch(Api::all(client.clone()), ""), Change::Pods).await;
        Ok(cluster)
    }

    async fn follow<K: 'static>(
        &mut self,
        core: &mut Core,
        mut stream: BoxStream<'static, Watched<K>>,
        change: fn(Box<Watched<K>>) -> Change,
    ) {
        while let Some(watched) = stream.next().await {
            if matches!(watched, Watched::Listed(_)) {
                self.changed(Instant::now(), core, change(Box::new(watched)));
                break;
            }
        }
        self.changes.push(stream.map(move |watched| change(Box::new(watched))).boxed());
    }

    /// Waits for news from the API server. Cancel-safe.
    pub(crate) async fn listen(&mut self) -> News {
        News(tokio::select! {
            Some(change) = self.changes.next() => Heard::Change(change),
            Some(written) = self.writes.join_next() => {
                Heard::Written(written.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic())))
            }
            (agent, executor, verdict) = self.issuer.next() => Heard::Verdict(agent, executor, verdict),
        })
    }

    /// Takes in the news, and whatever more has come.
    pub(crate) fn hear(&mut self, core: &mut Core, first: News) {
        let mut next = Some(first);
        for taken in 1.. {
            match next.take() {
                Some(News(Heard::Change(change))) => self.changed(Instant::now(), core, change),
                Some(News(Heard::Written(written))) => self.written(Instant::now(), core, written),
                Some(News(Heard::Verdict(agent, executor, verdict))) => core.send_message(&agent, &executor, verdict),
                None => break,
            }
            if taken < MAX_BATCH {
                next = self.listen().now_or_never();
            }
        }
    }

    fn changed(&mut self, now: Instant, core: &mut Core, change: Change) {
        match change {
            Change::Pods(pods) => self.pods.watched(now, core, &self.nodes, *pods),
            Change::Nodes(nodes) => self.nodes.watched(now, core, *nodes),
            Change::Fact(fact) => self.facts.learn(core, *fact),
        }
        self.rehome(now, core);
    }

    fn written(&mut self, now: Instant, core: &mut Core, written: Written) {
        match written {
            Written::Pod(uid, write, result) => self.pods.written(now, (core, &self.nodes), &uid, write, *result),
            Written::Node(name, write, result) => self.nodes.written(now, core, &name, &write, result),
            Written::Unbound(bindings) => bindings.iter().for_each(|binding| self.facts.retract(core, binding)),
            Written::PastTasks(past) => {
                self.lists_tasks = false;
                self.pods.handle_past_tasks(now, core, &self.nodes, past);
            }
        }
        self.rehome(now, core);
    }

    fn rehome(&mut self, now: Instant, core: &mut Core) {
        for node in std::mem::take(&mut self.nodes.rehomed) {
            self.pods.node_rehomed(now, core, &self.nodes, &node);
        }
    }

    pub(crate) fn observe(&mut self, now: Instant, core: &mut Core, notice: &Notice) {
        self.nodes.observe(now, core, notice);
        self.pods.observe(now, core, &self.nodes, notice);
        if let Notice::Message(agent, executor, data) = notice {
            self.issuer.hear(agent, executor, data, core.peer(agent));
        }
        if let (Notice::Subscribed(framework), None) = (notice, &self.provisioner) {
            let (client, recorder) = (self.pod_client.clone(), self.recorder.clone());
            let stored = (self.record.clone(), std::mem::take(&mut self.unpublished));
            let serving = self.volumes.clone().serve(framework.to_string(), client, recorder, stored);
            self.provisioner = Some(AbortOnDropHandle::new(tokio::spawn(serving)));
        }
        if let Notice::Bind(bindings) = notice {
            self.writes.spawn(bind_claims(self.pod_client.clone(), bindings.clone()));
        }
    }

    pub(crate) fn advance(&mut self, now: Instant, core: &mut Core) {
        self.nodes.advance(now, core);
        self.pods.advance(now, core, &self.nodes);
    }

    /// As the API server has it, with its status.
    pub(crate) fn pod(&self, uid: &PodUid) -> Option<&Arc<Pod>> {
        self.pods.get(uid)
    }

    /// The task and the agent of each pod that is bound, also if it has ended.
    pub(crate) fn bound_pods(&self) -> impl Iterator<Item = &(TaskId, AgentId)> {
        self.pods.bound()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.pods.deadline().into_iter().chain(self.nodes.deadline()).min()
    }

    /// Before [`Self::carry_out`], which may delete a Node.
    pub(crate) async fn save(&mut self, now: Instant) -> Result<(), Error> {
        let Some(nodes) = self.nodes.unsaved(now) else { return Ok(()) };
        self.record.save_key(record::NODES, &nodes).await
    }

    pub(crate) fn carry_out(&mut self, now: Instant, core: &Core) {
        if self.pods.needs_past_tasks
            && !self.lists_tasks
            && let Some(framework) = core.framework_id().filter(|_| core.is_subscribed())
        {
            (self.pods.needs_past_tasks, self.lists_tasks) = (false, true);
            self.writes.spawn(past_tasks::list(self.master.clone(), framework).map(Written::PastTasks));
        }
        self.pods.events.drain(..).for_each(|event| self.recorder.record(event));
        self.nodes.warnings.drain(..).for_each(|warning| tracing::warn!("{warning}"));
        while let Some((uid, (name, write))) = self.pods.next_write(now, &self.nodes) {
            let client = self.pod_client.clone();
            self.writes.spawn(async move {
                let result = writes::pod(client, &name, &uid, &write).await;
                let _about = tracing::error_span!("pod", pod = %name).entered();
                Written::Pod(uid, write, Box::new(result.map_err(|error| complain("pod", &name, &error))))
            });
        }
        while let Some((name, write)) = self.nodes.next_write(now, core) {
            let client = self.node_client.clone();
            self.writes.spawn(async move {
                let result = writes::node(client, &name, &write).await.map_err(|error| complain("Node", &name, &error));
                Written::Node(name, write, result.map(|node| node.as_ref().map(Seen::of)))
            });
        }
    }
}

async fn bind_claims(client: Client, mut bindings: Vec<Binding>) -> Written {
    while let Some(binding) = bindings.last() {
        if let Err(error) = writes::binding(client.clone(), binding).await {
            complain("the binding of", &"a claim", &error);
            tokio::time::sleep(BINDING_RETRY).await;
            break;
        }
        bindings.pop();
    }
    Written::Unbound(bindings)
}

/// An object that has changed or gone meanwhile is routine: the watch brings the news.
fn complain(kind: &str, name: &impl std::fmt::Display, error: &kube::Error) {
    match status_code(error) {
        Some(404 | 409) => tracing::debug!("{kind} {name} has changed: {}", explain(error)),
        _ => tracing::warn!("cannot write {kind} {name}, and will try again: {}", explain(error)),
    }
}
