//! One task for each pod. It feeds the planner, carries its actions out side by side, and posts its status.
//!
//! - `mailbox`: what others tell a worker.
//! - `observe`: asking the runtime; `build`: making things; `clear`: ending them; both by `turns`.
//! - `checkpoint`: what the next process must know of the pod.
//! - `head_start`: what is begun before there is a worker; `stages`: the trace of a start.
//! - `set_aside`: in place of a worker, for a pod that has crashed the kubelet.

mod build;
mod checkpoint;
mod clear;
mod head_start;
mod mailbox;
mod observe;
pub(crate) mod set_aside;
mod stages;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{AbortHandle, Abortable, BoxFuture};
use futures::stream::{FuturesUnordered, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_kubeapi::trace::Trace;
use mesolet_pod::{Bundle, PodExt};
use mesolet_podsource::Source;
use mesolet_runtime::ContainerId;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::checkpoint::CheckpointFile;
pub(crate) use self::head_start::HeadStart;
pub(crate) use self::mailbox::{Mail, Mailbox};
pub(crate) use self::turns::Turns;
use crate::cgroups::PodTree;
use crate::cluster::ApiObjects;
use crate::events::Events;
use crate::exits::Exits;
use crate::host::Host;
use crate::images::Images;
use crate::objects::Objects;
use crate::plan::{Action, Input, Live, Operation, Planner, PlannerConfig};
use crate::probes::{self, Subject};
use crate::volumes::Mounted;
use crate::{ContainerLog, Report, Stage, logs};

const CHECKPOINT_RETRY: Duration = Duration::from_secs(2);

/// What all workers share.
pub(crate) struct Tools {
    pub(crate) host: Arc<Host>,
    pub(crate) tree: Arc<PodTree>,
    pub(crate) images: Arc<Images>,
    pub(crate) exits: Exits,
    pub(crate) sandbox_starts: Turns,
    pub(crate) sandbox_stops: Turns,
}

/// The pod as it was when an action began.
#[derive(Clone)]
struct Errand {
    tools: Arc<Tools>,
    source: Source,
    bundle: Bundle,
    objects: Arc<dyn Objects>,
    /// Its ephemeral containers.
    visitors: Arc<[Container]>,
    events: Events,
    started: Timestamp,
    ips: Vec<IpAddr>,
    prepared: Arc<Mutex<Prepared>>,
    stopping: CancellationToken,
}

#[derive(Clone, Default)]
struct Prepared {
    cgroup_parent: String,
    volumes: Mounted,
}

struct Worker {
    planner: Planner,
    checkpoint: CheckpointFile,
    /// Whether the file has all that the planner knows.
    checkpointed: Result<(), String>,
    errand: Errand,
    mailbox: Arc<Mailbox>,
    errands: FuturesUnordered<Abortable<BoxFuture<'static, Option<Input>>>>,
    jobs: BTreeMap<(String, Operation), AbortHandle>,
    probe_results: mpsc::Sender<Input>,
    claimed: BTreeSet<Live>,
    trace: Option<Trace>,
}

/// What the node has of a pod before its worker begins.
pub(crate) enum Past {
    Nothing,
    /// From an earlier process.
    Remains,
    HeadStart(Box<HeadStart>),
}

/// Returns once the pod is gone. Dropping it leaves the pod as it is.
pub(crate) async fn run(tools: Arc<Tools>, source: Source, bundle: Bundle, mailbox: Arc<Mailbox>, past: Past) {
    let host = &tools.host;
    let config = PlannerConfig {
        node_ip: host.node.ip,
        from_api_server: source == Source::ApiServer,
        under_mesos: !host.node.framework.is_empty(),
        runtime: host.runtime.info().name.clone(),
        max_restart_backoff: host.settings().max_container_restart_period,
    };
    let (mut errand, has_remains) = (Errand::new(tools, source, bundle), matches!(past, Past::Remains));
    if let Past::HeadStart(head_start) = &past {
        errand.started = head_start.started();
    }
    let (node, uid) = (&errand.host().node, errand.bundle.uid());
    let checkpoint = CheckpointFile::new(node, uid);
    let recovered = has_remains.then(|| checkpoint.recover(node, uid, errand.pod()));
    let (probe_results, mut probed) = mpsc::channel(1);
    let mut worker = Worker {
        planner: Planner::new(errand.bundle.pod().clone(), config, recovered, errand.started),
        checkpoint,
        checkpointed: Ok(()),
        trace: Trace::of(errand.pod()).filter(|_| !has_remains),
        errand,
        mailbox,
        errands: FuturesUnordered::new(),
        jobs: BTreeMap::new(),
        probe_results,
        claimed: BTreeSet::new(),
    };
    if let Past::HeadStart(head_start) = past {
        head_start.hand_to(&mut worker).await;
    }
    loop {
        worker.read_mail();
        let wait = worker.step().await;
        if worker.planner.stage() == Stage::Gone {
            return;
        }
        let input = tokio::select! {
            Some(answer) = worker.errands.next() => answer.ok().flatten(),
            result = probed.recv() => result,
            () = worker.mailbox.arrived() => None,
            () = worker.errand.objects.changed() => Some(Input::ObjectsChanged),
            () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => None,
        };
        if let Some(input) = input {
            worker.learn(input);
        }
    }
}

fn visitors(pod: &Pod) -> Arc<[Container]> {
    mesolet_pod::ephemeral_containers(pod).into_iter().map(|(container, _)| container).collect()
}

impl Worker {
    fn learn(&mut self, input: Input) {
        self.trace_input(&input);
        self.planner.handle_input(input, Timestamp::now());
    }

    fn read_mail(&mut self) {
        let mail = self.mailbox.take();
        let companions =
            mail.bundle.as_ref().map(Bundle::companions).filter(|new| *new != self.errand.bundle.companions());
        let objects_changed = companions.map(|companions| {
            self.errand.objects = companions.clone();
            Input::ObjectsChanged
        });
        let updated = mail.bundle.map(|bundle| {
            (self.errand.visitors, self.errand.bundle) = (visitors(bundle.pod()), bundle);
            Input::Updated(self.errand.bundle.pod().clone())
        });
        let inputs = [
            updated,
            objects_changed,
            mail.resize_asked.map(Input::ResizeRequested),
            mail.admission.map(Input::Admitted),
            mail.eviction.map(Input::Evicted),
            mail.removal.map(Input::Removed),
            mail.lost_address.map(Input::AddressLost),
            mail.doubt.then_some(Input::RelistNeeded),
        ];
        for input in inputs.into_iter().flatten() {
            self.learn(input);
        }
        for live in mail.changed {
            let errand = self.errand.clone();
            self.begin(
                None,
                async move { Some(errand.look_at(live).await.map_or(Input::RelistNeeded, Input::Observed)) },
            );
        }
    }

    /// Returns how long the planner may be left alone.
    async fn step(&mut self) -> Option<Duration> {
        let now = Timestamp::now();
        let actions = self.planner.poll_actions(now);
        let retry = self.save_checkpoint().await;
        self.errand.started = self.planner.started();
        self.errand.ips = self.planner.ips().to_vec();
        if self.planner.stage() > Stage::Running {
            self.errand.stopping.cancel();
        }
        for action in actions {
            self.perform(action);
        }
        let live = self.planner.live();
        if live != self.claimed {
            self.errand.tools.exits.claim(self.errand.bundle.uid(), &live, &self.mailbox);
            self.claimed = live;
        }
        if self.planner.has_status() {
            self.report(now);
        }
        let wait = self
            .planner
            .poll_timeout()
            .map(|wake| Duration::try_from(wake.duration_since(Timestamp::now())).unwrap_or_default());
        wait.into_iter().chain(retry).min()
    }

    /// Returns when to try again. A failure holds back only starts: on a full disk, pods must still be able to end.
    async fn save_checkpoint(&mut self) -> Option<Duration> {
        let result = self.checkpoint.save(self.planner.checkpoint()).await;
        // A pod that ends before it has a directory has run nothing here.
        let failure = result.as_ref().err().filter(|error| error.kind() != std::io::ErrorKind::NotFound);
        if let (Some(error), Ok(())) = (failure, &self.checkpointed) {
            self.errand.complain("save its checkpoint", error);
        }
        let retry = failure.map(|_| CHECKPOINT_RETRY);
        self.checkpointed = result.map_err(|error| error.to_string());
        retry
    }

    fn report(&mut self, now: Timestamp) {
        let status = self.planner.status(now);
        self.trace_status(&status);
        let (host, uid, pod) = (&self.errand.tools.host, self.errand.bundle.uid(), self.errand.bundle.pod());
        let log = |(container, attempt, ended): (&str, u32, bool)| {
            let path = logs::path(&host.node, &pod.full_name(), uid, container, attempt);
            ContainerLog { container: container.to_owned(), attempt, path, ended }
        };
        host.reports.post(Report {
            uid: uid.clone(),
            pod: pod.clone(),
            source: self.errand.source,
            status,
            stage: self.planner.stage(),
            removal: self.planner.removal().cloned(),
            logs: self.planner.runs().into_iter().map(log).collect(),
        });
    }

    fn perform(&mut self, action: Action) {
        let errand = self.errand.clone();
        match action {
            Action::Relist(known) => self.ask(async move { errand.relist(known).await }),
            Action::Prepare => self.ask(async move { errand.prepare().await }),
            Action::RunSandbox { attempt } => self.ask(async move { errand.run_sandbox(attempt).await }),
            Action::StopSandbox(id) => self.ask(async move { errand.stop_sandbox(id).await }),
            Action::RemoveSandbox(id) => self.ask(async move { errand.remove_sandbox(id).await }),
            Action::Create(launch) => self.ask(async move { errand.launch(launch).await }),
            Action::Start { container, id } => {
                let checkpointed = self.checkpointed.clone();
                self.ask(async move { errand.start(container, id, checkpointed).await });
            }
            Action::Discard(id) => self.ask(async move { errand.discard(id).await }),
            Action::Release => self.ask(async move { errand.release().await }),
            Action::CleanUp => self.ask(async move { errand.clear().await }),
            Action::Pull { container } => {
                self.begin(Some((container.clone(), Operation::Pull)), async move { errand.pull(container).await });
            }
            Action::Stop { container, id, grace } => {
                self.begin(Some((container, Operation::Stop)), async move { Some(errand.stop(id, grace).await) });
            }
            Action::RunHook { container, id, hook } => {
                self.begin(Some((container.clone(), Operation::Hook)), async move {
                    let passed = probes::run_hook(&errand.subject(&container, &id)?, hook).await;
                    Some(Input::HookEnded { id, hook, passed })
                });
            }
            Action::Probe { container, id, state: run } => {
                let results = self.probe_results.clone();
                self.begin(Some((container.clone(), Operation::Probes)), async move {
                    probes::watch(&errand.subject(&container, &id)?, errand.started, run, &results).await;
                    None
                });
            }
            Action::Cancel { container, operation: job } => {
                self.jobs.remove(&(container, job)).iter().for_each(AbortHandle::abort)
            }
            Action::RecordEvent { container, severity, reason, message } => {
                let events = container.map_or(errand.events.clone(), |name| errand.events_of(&name));
                events.record(severity, reason, message);
            }
        }
    }

    fn ask(&mut self, errand: impl Future<Output = Input> + Send + 'static) {
        self.begin(None, async move { Some(errand.await) });
    }

    /// A job replaces the container's last job of that kind.
    fn begin(
        &mut self,
        job: Option<(String, Operation)>,
        errand: impl Future<Output = Option<Input>> + Send + 'static,
    ) {
        let (handle, registration) = AbortHandle::new_pair();
        self.errands.push(Abortable::new(Box::pin(errand), registration));
        if let Some(replaced) = job.and_then(|job| self.jobs.insert(job, handle)) {
            replaced.abort();
        }
    }
}

impl Errand {
    fn new(tools: Arc<Tools>, source: Source, bundle: Bundle) -> Self {
        let objects: Arc<dyn Objects> = match tools.host.cluster.clone().filter(|_| source == Source::ApiServer) {
            Some(cluster) => Arc::new(ApiObjects::new(cluster, bundle.pod().clone())),
            None => bundle.companions().clone(),
        };
        Self {
            events: tools.host.events.about(bundle.uid(), bundle.pod()),
            tools,
            source,
            objects,
            visitors: visitors(bundle.pod()),
            bundle,
            started: Timestamp::now(),
            ips: Vec::new(),
            prepared: Arc::default(),
            stopping: CancellationToken::new(),
        }
    }

    fn host(&self) -> &Host {
        &self.tools.host
    }

    fn pod(&self) -> &Pod {
        self.bundle.pod()
    }

    fn container(&self, name: &str) -> Option<&Container> {
        self.pod().all_containers().chain(self.visitors.iter()).find(|container| container.name == name)
    }

    fn events_of(&self, container: &str) -> Events {
        self.events.container(self.pod(), container)
    }

    fn subject<'a>(&'a self, container: &str, id: &'a ContainerId) -> Option<Subject<'a>> {
        Some(Subject {
            runtime: self.host().runtime.as_ref(),
            id,
            container: self.container(container)?,
            ip: self.ips.first().copied(),
            events: self.events_of(container),
            stopping: &self.stopping,
        })
    }
}
