//! A node with a fake runtime and fake cgroups, whose files are in a temporary directory.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_config::CgroupConfig;
use mesolet_pod::{Bytes, Millicpus, PodBundle, PodUid};
use mesolet_podsource::{Removal, Source, Update};
use mesolet_runtime::fake::{FakeContainer, FakeRuntime, Method};
use mesolet_runtime::{ContainerId, ExecOutput};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::admission::Admitter;
use crate::cgroups::{PodCgroups, StartCall};
use crate::events::EventLog;
use crate::eviction::Eviction;
use crate::images::Images;
use crate::pods::{Inputs, Mode, PodLoop};
use crate::report::ReportStore;
use crate::sync::lock;
use crate::throttle::Throttle;
use crate::worker::Dependencies;
use crate::{Capacity, Crashes, Error, Grants, LocalNode, MachineInfo, NodePolicy, PodReport, Stage, testing};

/// A pod spec with one container, `main`.
pub(super) const ONE: &str = "containers: [{name: main, image: 'i:1'}]";
/// As [`ONE`], and it must never run twice.
pub(super) const JOB: &str = "restartPolicy: Never, containers: [{name: main, image: 'i:1'}]";

#[derive(Default)]
pub(super) struct FakeCgroups {
    pub(super) pods: Mutex<BTreeSet<PodUid>>,
    /// The pod from which the limits were last set.
    pub(super) limited_by: Mutex<Pod>,
    pub(super) working_set: Mutex<Option<Bytes>>,
    pub(super) fails_to_create: Mutex<bool>,
    pub(super) containers_have_processes: Mutex<bool>,
}

#[async_trait]
impl PodCgroups for FakeCgroups {
    fn list(&self) -> BTreeSet<PodUid> {
        lock(&self.pods).clone()
    }

    fn has_process(&self, _: &PodUid, _: &Pod, _: &ContainerId) -> bool {
        *lock(&self.containers_have_processes)
    }

    fn working_set(&self, _: &PodUid, _: &Pod, _: Option<&ContainerId>) -> Option<Bytes> {
        *lock(&self.working_set)
    }

    async fn set_shared_limits(&self, _: &MachineInfo, _: &[&Pod], _: &CgroupConfig) -> io::Result<()> {
        Ok(())
    }

    async fn create(&self, uid: &PodUid, pod: &Pod, _: &CgroupConfig) -> io::Result<String> {
        if *lock(&self.fails_to_create) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        lock(&self.pods).insert(uid.clone());
        lock(&self.limited_by).clone_from(pod);
        Ok(format!("/pod{uid}"))
    }

    async fn remove(&self, uid: &PodUid) -> io::Result<()> {
        lock(&self.pods).remove(uid);
        Ok(())
    }

    async fn start_with_oom_group(&self, _: &PodUid, _: &Pod, start: StartCall<'_>) -> mesolet_runtime::Result<()> {
        start.await
    }

    async fn restore_oom_groups(&self) {}
}

/// Its fields outlast a restart of the kubelet. A change to `flags` or `policy` takes effect at the next start.
pub(super) struct TestNode {
    pub(super) runtime: Arc<FakeRuntime>,
    pub(super) cgroups: Arc<FakeCgroups>,
    pub(super) node: Arc<LocalNode>,
    pub(super) flags: Vec<(&'static str, &'static str)>,
    pub(super) policy: NodePolicy,
    pub(super) grants: watch::Sender<Grants>,
    /// The exec probes and hooks that fail, by the first word of their command.
    failing_commands: Arc<Mutex<BTreeSet<String>>>,
    /// When the node was created, by the real clock and by the paused one.
    began: (Timestamp, Instant),
    kubelet: Option<RunningKubelet>,
    _dir: tempfile::TempDir,
}

struct RunningKubelet {
    deps: Arc<Dependencies>,
    updates: mpsc::Sender<(Source, Update)>,
    evictions: mpsc::Sender<Eviction>,
    mode: watch::Sender<Mode>,
    task: JoinHandle<Result<bool, Error>>,
}

/// A pod whose UID is its name. `spec` is the inside of a YAML mapping, and `objects` are further documents.
pub(super) fn pod_with(name: &str, spec: &str, objects: &str) -> PodBundle {
    let bundle = testing::bundle(&format!("metadata: {{name: {name}}}\nspec: {{{spec}}}\n{objects}"));
    PodBundle::new(uid(name), Pod::clone(bundle.pod()), (**bundle.referenced_objects()).clone())
}

pub(super) fn pod(name: &str, spec: &str) -> PodBundle {
    pod_with(name, spec, "")
}

pub(super) fn uid(name: &str) -> PodUid {
    PodUid::new(name).unwrap()
}

/// Returns when every task waits for a timer or for the test, because paused time advances only then.
pub(super) async fn run_until_idle() {
    sleep(Duration::from_millis(1)).await;
}

pub(super) async fn advance(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
    run_until_idle().await;
}

impl TestNode {
    /// A node with the image `i:1`, whose kubelet has not started.
    pub(super) fn new() -> Self {
        let (dir, runtime) = (tempfile::tempdir().unwrap(), Arc::new(FakeRuntime::default()));
        runtime.add_image("i:1");
        let failing_commands = Arc::<Mutex<BTreeSet<String>>>::default();
        let failing = failing_commands.clone();
        runtime.on_exec(move |_, command| {
            Ok(ExecOutput { code: lock(&failing).contains(&command[0]).into(), ..ExecOutput::default() })
        });
        Self {
            runtime,
            cgroups: Arc::default(),
            node: Arc::new(LocalNode::in_dir(dir.path())),
            flags: vec![("resolv-conf", "")],
            policy: NodePolicy { sync_checkpoints: false, ..NodePolicy::default() },
            grants: watch::Sender::default(),
            failing_commands,
            began: (Timestamp::now(), Instant::now()),
            kubelet: None,
            _dir: dir,
        }
    }

    /// A node whose kubelet runs, and has no pods.
    pub(super) async fn started() -> Self {
        let mut node = Self::new();
        node.start(Vec::new()).await;
        node
    }

    /// A node that has the pod `p`.
    pub(super) async fn running(spec: &str) -> Self {
        let node = Self::started().await;
        node.apply(pod("p", spec)).await;
        node
    }

    /// Starts a kubelet whose one source, files, has these pods.
    pub(super) async fn start(&mut self, pods: Vec<PodBundle>) {
        self.start_with_sources(vec![Source::File]).await;
        self.send(Source::File, Update::Snapshot(pods)).await;
    }

    pub(super) async fn start_with_sources(&mut self, sources: Vec<Source>) {
        let capacity = Capacity { cpus: Millicpus(2000), memory: Bytes(1 << 30) };
        let machine = watch::channel(MachineInfo { capacity, allocatable: capacity, allocated: None }).1;
        let settings = watch::channel(Arc::new(testing::settings(&self.flags))).1;
        let (node, policy, began, reports) =
            (self.node.clone(), self.policy, self.began, Arc::<ReportStore>::default());
        let images = Images::new(node.clone(), self.runtime.clone(), settings.clone(), reports.clone(), Arc::default());
        let deps = Arc::new(Dependencies {
            node: node.clone(),
            policy,
            settings: settings.clone(),
            machine: machine.clone(),
            // The fake runtime stamps exits with the real time, so a restart back-off has its full length only until a
            // test first advances the paused clock.
            clock: Box::new(move || began.0 + began.1.elapsed()),
            runtime: self.runtime.clone(),
            cgroups: self.cgroups.clone(),
            images: Arc::new(images),
            cluster: None,
            gate: None,
            reports,
            events: Arc::new(EventLog::new(Arc::default(), false)),
            router: Default::default(),
            sandbox_starts: Throttle::for_starts(),
            sandbox_stops: Throttle::for_stops(),
            crashes: Arc::new(Crashes::read(node.root_dir())),
        });
        let check_pressure = Box::new(|_: &Pod| Ok(()));
        let admitter = Admitter {
            node_name: node.name.clone(),
            policy,
            settings,
            machine,
            runtime: deps.runtime.clone(),
            check_pressure,
            node_cache: None,
        };
        let pods = PodLoop::new(deps.clone(), admitter, sources).await.unwrap();
        let ((send_update, updates), (evict, evictions)) = (mpsc::channel(1), mpsc::channel(1));
        let mode = watch::Sender::new(Mode::Run);
        let task = tokio::spawn(pods.run(Inputs {
            updates,
            evictions,
            mode: mode.subscribe(),
            grants: self.grants.subscribe(),
        }));
        self.kubelet = Some(RunningKubelet { deps, updates: send_update, evictions: evict, mode, task });
    }

    /// Returns once the kubelet has ended.
    pub(super) async fn end(&mut self, mode: Mode) {
        let kubelet = self.kubelet.take().unwrap();
        kubelet.mode.send_replace(mode);
        kubelet.task.await.unwrap().unwrap();
    }

    pub(super) async fn restart(&mut self, pods: Vec<PodBundle>) {
        self.end(Mode::Detach).await;
        self.start(pods).await;
    }

    fn kubelet(&self) -> &RunningKubelet {
        self.kubelet.as_ref().unwrap()
    }

    pub(super) async fn send(&self, source: Source, update: Update) {
        self.kubelet().updates.send((source, update)).await.unwrap();
        run_until_idle().await;
    }

    pub(super) async fn apply(&self, pod: PodBundle) {
        self.send(Source::File, Update::Upsert(pod)).await;
    }

    pub(super) async fn remove(&self, name: &str) {
        self.send(Source::File, Update::Remove(uid(name), Removal::default())).await;
    }

    pub(super) async fn evict(&self, eviction: Eviction) {
        self.kubelet().evictions.send(eviction).await.unwrap();
        run_until_idle().await;
    }

    pub(super) fn set_failing(&self, commands: &[&str]) {
        *lock(&self.failing_commands) = commands.iter().map(ToString::to_string).collect();
    }

    /// The newest container with this name.
    pub(super) fn container(&self, name: &str) -> FakeContainer {
        self.runtime.containers().into_iter().rfind(|container| container.spec.name == name).unwrap()
    }

    pub(super) async fn exit(&self, container: &str, code: i32) {
        self.runtime.exit(&self.container(container).status.id, code);
        run_until_idle().await;
    }

    pub(super) fn running_containers(&self) -> Vec<String> {
        self.runtime.containers().into_iter().filter(FakeContainer::is_running).map(|it| it.spec.name).collect()
    }

    /// The name of the container in each start call so far.
    pub(super) fn starts(&self) -> Vec<String> {
        self.runtime.calls_of(Method::StartContainer)
    }

    pub(super) fn pod_dir(&self, name: &str) -> PathBuf {
        self.node.pod_dir(&uid(name))
    }

    pub(super) fn report(&self, name: &str) -> Option<Arc<PodReport>> {
        self.kubelet().deps.reports.all().into_iter().find(|report| report.uid == uid(name))
    }

    /// `None` if the pod is gone.
    pub(super) fn stage(&self, name: &str) -> Option<Stage> {
        self.report(name).map(|report| report.stage)
    }

    pub(super) fn status(&self, name: &str) -> Value {
        json!(self.report(name).unwrap().status)
    }

    /// The status of one container of the pod `p`.
    pub(super) fn status_of(&self, container: &str) -> Value {
        json!(self.report("p").unwrap().container_statuses().find(|status| status.name == container).unwrap())
    }

    /// One condition of the pod `p`.
    pub(super) fn condition(&self, name: &str) -> Value {
        self.status("p")["conditions"].as_array().unwrap().iter().find(|it| it["type"] == name).unwrap().clone()
    }

    /// Each event of this kubelet, as `Warning Reason: message`.
    fn events(&self) -> Vec<String> {
        let events = self.kubelet().deps.events.recent();
        events.iter().map(|event| format!("{:?} {}: {}", event.severity, event.reason, event.message)).collect()
    }

    pub(super) fn samples(&self, prefix: &str) -> Vec<String> {
        self.kubelet().deps.events.metrics.samples(prefix)
    }

    pub(super) fn count_events(&self, part: &str) -> usize {
        self.events().iter().filter(|event| event.contains(part)).count()
    }

    #[track_caller]
    pub(super) fn assert_event(&self, part: &str) {
        assert!(self.count_events(part) > 0, "{part:?} is not in {:#?}", self.events());
    }

    #[track_caller]
    pub(super) fn assert_waiting(&self, container: &str, reason: &str, part: &str) {
        let status = self.status_of(container);
        let waiting = &status["state"]["waiting"];
        assert!(waiting["reason"] == reason && waiting["message"].as_str().unwrap_or("").contains(part), "{status}");
    }

    /// Asserts that no container, sandbox, cgroup, pod directory or log is left.
    #[track_caller]
    pub(super) fn assert_empty(&self) {
        let entries = |dir| std::fs::read_dir(dir).map_or(0, Iterator::count);
        let files = [self.node.pods_dir(), self.node.options.pod_logs_dir.clone()].map(entries);
        let in_runtime = [self.runtime.containers().len(), self.runtime.sandboxes().len()];
        assert_eq!((in_runtime, lock(&self.cgroups.pods).len(), files), ([0, 0], 0, [0, 0]));
    }
}
