//! The child process: an event loop that feeds the task table and executes its actions.
//!
//! - `start` builds it from the checkpoint, and `unrecoverable` ends the tasks whose checkpoint is damaged.
//! - `embedded` runs the kubelet, which gets its pods from `pods`, its settings from `settings` and its port from `port`.
//! - `load_balancers` forwards the ports of LoadBalancer Services.

mod embedded;
mod load_balancers;
mod pods;
mod port;
mod settings;
mod start;
mod unrecoverable;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use embedded::{EmbeddedKubelet, KubeletEvent};
use load_balancers::Forwarding;
use mesolet_config::PodNetworkMode;
use mesolet_contract::extra;
use mesolet_contract::identity::{CertificateResponse, NodeNames};
use mesolet_contract::service::{self, ServicePorts};
use mesolet_contract::{ExecutorOptions, ExecutorResponse, NodeResources, Request, StatusUpdate, sweep};
use mesolet_daemon::crash;
use mesolet_kubelet::{Crashes, KubeletNotice, MachineInfo, PodReport};
use mesolet_proto::resources::PORTS;
use mesolet_proto::v1::{TaskInfo, TaskState};
use nix::sys::resource::{Resource, setrlimit};
use pods::TaskPods;
use port::KubeletPorts;
use settings::CurrentSettings;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tracing::{error, info, warn};
use unrecoverable::UnrecoverableTasks;

use crate::agent::{Agent, AgentEvent};
use crate::checkpoint::{Checkpoint, NodeInfo, NodeState};
use crate::cluster::{ClusterClient, ClusterEvent};
use crate::descriptors::{descriptor_path, take_descriptor};
use crate::drain::DrainWatch;
use crate::environment::Environment;
use crate::handover::{self, ChildExit, Handover, UpgradeAttempt, message};
use crate::output::Outputs;
use crate::tasks::{Action, Event, ExtraTask, Now, ShutdownCause, Task, TaskPhase, TaskTable};
use crate::upgrade::{ChildStatus, UpgradeDecision, Upgrades};
use crate::{Error, cgroups, log_file, machine, warden};

/// How long a child on trial waits for the runtime to say where its CNI configurations are.
const RUNTIME_TIMEOUT: Duration = Duration::from_secs(3);
/// Caps each sleep, because a deadline may be `Duration::MAX`, which would overflow a timer.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

struct Child {
    table: TaskTable,
    /// The events that the table has yet to handle.
    events: VecDeque<Event>,
    agent: Agent,
    drain: DrainWatch,
    pods: TaskPods,
    kubelet_settings: CurrentSettings,
    checkpoint: Checkpoint,
    saved_node_state: NodeState,
    outputs: Outputs,
    kubelet: EmbeddedKubelet,
    upgrades: Upgrades,
    unrecoverable: UnrecoverableTasks,
    crashes: Crashes,
    /// The terminal status of the sweep task, if the executor was started with `--sweep`.
    sweep_status: Option<StatusUpdate>,
    node_info: Option<NodeInfo>,
    name_override: Option<String>,
    agent_ip: Option<IpAddr>,
    /// This, `cluster` and `forwarding` are `None` with no API server.
    bind_timeout: Option<Duration>,
    cluster: Option<ClusterClient>,
    forwarding: Option<Forwarding>,
    machine: watch::Sender<MachineInfo>,
    ports: watch::Sender<KubeletPorts>,
    /// Holds the node's names once the kubelet and the API server's watch may start. See [`Self::sync_node_state`].
    start_gate: watch::Sender<Option<NodeNames>>,
    /// Pods may start only once a warden is running, to kill them if the executor dies.
    warden_ready: bool,
    /// The kubelet could not start, or the sweep failed.
    failed: bool,
    /// False once the kubelet's clean-up of the node has failed.
    cleaned_up: bool,
}

pub(crate) fn run(options: &ExecutorOptions, environment: Environment, handover: &Handover) -> ChildExit {
    // A panic in one async task would leave a pod unmanaged, so the whole process exits, and the next child recovers
    // the pods.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::exit(101);
    }));
    let left_cgroups = cgroups::leave(&environment.container);
    if let Err(error) = &left_cgroups {
        warn!("the kubelet stays under the limits of Mesos's cgroups, since it cannot leave them: {error}");
    }
    // A core file would hold Secrets, and be written to the sandbox.
    _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let serve = || {
        let sandbox = descriptor_path(handover.sandbox);
        std::thread::Builder::new().name("log-rotation".to_owned()).spawn(|| log_file::keep_rotating(sandbox))?;
        let sweep_status = options.sweep.then(|| sweep_node(options, &environment, handover));
        let socket = std::os::unix::net::UnixStream::from(take_descriptor(handover.socket)?);
        socket.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let exit = runtime.block_on(async {
            if handover.upgrade.as_ref().is_some_and(UpgradeAttempt::is_trial) {
                check_pod_network(options).await?;
            }
            let socket = UnixStream::from_std(socket)?;
            let ports = KubeletPorts::new(options, left_cgroups.is_ok());
            let child = Child::new(options, environment, handover, sweep_status, ports)?;
            Ok::<_, Error>(child.serve(socket, options.hang_timeout).await)
        });
        runtime.shutdown_background();
        exit
    };
    serve().unwrap_or_else(|error| {
        error!("{error}");
        ChildExit::NeedsCleanup
    })
}

/// Fails an upgrade after which the node could not connect new pods. The previous program carries on.
async fn check_pod_network(options: &ExecutorOptions) -> Result<(), Error> {
    let has_bridge =
        options.api_server.is_some() && options.runtime.network.cluster_mode() == Some(PodNetworkMode::Mesolet);
    let enforces_policies = has_bridge && options.network.network_policy;
    if enforces_policies || options.mesos_access.close_mesos {
        mesolet_network::check_firewall_support(enforces_policies).await.map_err(Error::Trial)?;
    }
    let Some(mode) = options.runtime.network.pod_network else { return Ok(()) };
    let conf_dir = match tokio::time::timeout(RUNTIME_TIMEOUT, mesolet_runtime::connect(&options.runtime)).await {
        Ok(Ok(runtime)) => runtime.info().cni_conf_dir.clone(),
        _ => options.runtime.network.conf_dir(),
    };
    mesolet_network::cni::check_takeover(mode, &conf_dir).map_err(|error| Error::Trial(error.to_string()))
}

/// Returns the terminal status of the sweep task.
fn sweep_node(options: &ExecutorOptions, environment: &Environment, handover: &Handover) -> StatusUpdate {
    if let Some(fatal_error) = &handover.fatal_error {
        return StatusUpdate::new(TaskState::TaskFailed, fatal_error);
    }
    match warden::sweep_pods(options, environment) {
        Ok(()) => StatusUpdate::new(TaskState::TaskFinished, "nothing is left of earlier executors"),
        Err(error) => StatusUpdate::new(TaskState::TaskFailed, error.to_string()),
    }
}

/// Reads the monotonic clock directly, because an `Instant` cannot be stored for the next child.
fn now() -> Now {
    let mut time = libc::timespec::default();
    #[allow(unsafe_code)]
    // SAFETY: the pointer is to a live `timespec`, and every Linux has this clock.
    unsafe {
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time);
    }
    Now {
        since_boot: Duration::new(time.tv_sec as u64, time.tv_nsec as u32),
        since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

impl Child {
    async fn serve(mut self, mut supervisor: UnixStream, hang_timeout: Duration) -> ChildExit {
        let mut heartbeat = tokio::time::interval(handover::heartbeat_interval(hang_timeout).unwrap_or(LONGEST_SLEEP));
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        if self.crashes.last_crash_was_caused_by_pod() {
            _ = supervisor.write_u8(message::CRASH_CAUSED_BY_POD).await;
        }
        loop {
            let kubelet_keeps = |uid: &_| self.table.task_of(uid).is_some() || self.pods.has_api_pod(uid);
            self.events.extend(self.unrecoverable.poll_ended(kubelet_keeps));
            self.events.extend(self.pods.stop_missing(std::time::Instant::now(), self.table.tasks()));
            let has_api_pods = self.cluster.is_some() && self.pods.may_have_api_pods();
            if has_api_pods != self.table.has_api_pods() {
                self.events.push_front(Event::HasApiPods(has_api_pods));
            }
            while let Some(event) = self.events.pop_front() {
                let actions = self.table.handle_event(now(), event);
                if self.fails_trial(&actions) {
                    return ChildExit::NeedsCleanup;
                }
                for action in actions {
                    if let Some(exit) = self.execute(action, &mut supervisor).await {
                        return exit;
                    }
                }
            }
            self.sync_node_state();
            match self.poll_upgrade() {
                Some(UpgradeDecision::Exit(_)) => return ChildExit::Upgrade,
                Some(UpgradeDecision::TrialPassed) => _ = supervisor.write_u8(message::TRIAL_PASSED).await,
                None => {}
            }
            let deadlines = self.table.deadline().into_iter().chain(self.upgrades.state.deadline());
            let waits = deadlines.map(|time| time.saturating_sub(now().since_boot)).chain(self.unrecoverable.timeout());
            let wait = waits.chain(self.pods.timeout()).fold(LONGEST_SLEEP, Duration::min);
            tokio::select! {
                event = self.agent.next(self.table.tasks()) => self.handle_agent_event(event),
                event = self.kubelet.next(&mut self.pods.updates, self.table.grants()) => self.handle_kubelet_event(event),
                event = ClusterClient::next(&mut self.cluster) => self.handle_cluster_event(event),
                Some(events) = Forwarding::next(&mut self.forwarding, self.table.load_balancer_requests()) => self.events.extend(events),
                () = self.drain.wait(self.table.is_idle()) => self.events.push_back(Event::ShutDown(ShutdownCause::Drained)),
                () = self.upgrades.wait_for_io(|| now().since_boot) => {}
                id = self.outputs.next_closed() => self.events.push_back(Event::OutputClosed(id)),
                () = tokio::time::sleep(wait) => self.events.push_back(Event::Tick),
                _ = heartbeat.tick() => {
                    _ = supervisor.write_u8(message::HEARTBEAT).await;
                    // If this loop hangs, the watchdog records the pod being handled, one heartbeat before the
                    // supervisor kills the child.
                    crash::reset_watchdog(heartbeat.period() * (handover::MAX_MISSED_HEARTBEATS - 1));
                }
                received = supervisor.read_u8() => match received {
                    Ok(message::WARDEN_READY) => self.warden_ready = true,
                    Ok(message::SHUTTING_DOWN) => self.events.push_back(Event::ShutDown(ShutdownCause::Signal)),
                    Ok(_) => {}
                    Err(_) => return ChildExit::NeedsCleanup,
                },
            }
        }
    }

    async fn execute(&mut self, action: Action, supervisor: &mut UnixStream) -> Option<ChildExit> {
        match action {
            Action::Save(id) => {
                _ = self.checkpoint.save_task(&id, self.table.tasks().get(&id)).inspect_err(|error| warn!("{error}"));
            }
            Action::Send(status) => self.agent.send_status(*status),
            Action::PreparePodSandbox(id) => self.pods.prepare_sandbox(&id),
            Action::Relist => self.cluster.iter().for_each(|cluster| cluster.connection.relist()),
            Action::RequestGrowth(request) => self.agent.send_framework_message(request.encode()),
            Action::StartPod(id) => {
                if self.pods.wants_output(&id) {
                    self.outputs.open(&id);
                }
                self.pods.start(&id);
            }
            Action::RemovePod(uid, removal) => self.pods.remove(uid, removal),
            Action::CloseOutput(id) => {
                self.events.extend((!self.outputs.close(&id)).then_some(Event::OutputClosed(id)))
            }
            Action::ForgetPod(id) => self.pods.forget(&id),
            Action::CleanUpNode => self.kubelet.clean_up(),
            Action::BeginShutdown(cause) => {
                info!("exiting, because {cause}");
                _ = supervisor.write_u8(message::SHUTTING_DOWN).await;
            }
            Action::Exit { cleaned_up } if !cleaned_up || !self.cleaned_up => return Some(ChildExit::NeedsCleanup),
            Action::Exit { .. } => return Some(if self.failed { ChildExit::Failed } else { ChildExit::Done }),
        }
        None
    }

    fn poll_upgrade(&mut self) -> Option<UpgradeDecision> {
        let unsynced = self.cluster.is_some() && !self.pods.has_synced;
        let not_ready_reason = (!self.kubelet.is_running())
            .then_some("the kubelet has not started")
            .or_else(|| self.table.not_ready_reason())
            .or(self.unrecoverable.timeout().map(|_| "a pod whose checkpoint is damaged is being stopped"))
            .or(unsynced.then_some("the node has not yet listed its pods from the API server"));
        let settings = self.kubelet_settings.applied();
        let status = ChildStatus { not_ready_reason, is_settled: self.table.is_settled(), settings };
        if let Some(response) = self.upgrades.poll_response(now().since_boot, status) {
            self.agent.send_framework_message(ExecutorResponse::UpgradeStatus(response).encode());
        }
        self.upgrades.poll_decision(now().since_boot, status, &self.checkpoint)
    }

    /// Whether a child on trial must exit, and be rolled back, instead of executing `actions`. They would stop pods
    /// for a failure that the new program may have caused.
    fn fails_trial(&self, actions: &[Action]) -> bool {
        let lost_agent = actions.contains(&Action::BeginShutdown(ShutdownCause::Disconnected));
        if self.upgrades.state.on_trial() && lost_agent {
            error!("the new child cannot reach the agent");
        }
        self.upgrades.state.on_trial() && (self.failed || lost_agent)
    }

    fn node_resources(&self) -> Option<NodeResources> {
        let tasks = self.table.tasks().values().filter_map(Task::resources);
        Some(self.node_info.as_ref()?.resources.node_resources(tasks))
    }

    /// Checkpoints the node's state, gives the machine's allocation to the kubelet, and opens the start gate. It must
    /// run before the kubelet gets the pod updates that depend on these.
    fn sync_node_state(&mut self) {
        let (node_info, settings) = (self.node_info.clone(), self.kubelet_settings.applied().cloned());
        let state = NodeState { node_info, settings, disconnected_since: self.table.disconnected_since() };
        if state != self.saved_node_state {
            _ = self.checkpoint.save_node(&state).inspect_err(|error| warn!("{error}"));
            self.saved_node_state = state;
        }
        let machine = self.node_resources().map(machine::for_kubelet);
        let (Some(machine), Some(node_info)) = (machine, &self.node_info) else { return };
        self.machine.send_if_modified(|known| std::mem::replace(known, machine) != machine);
        // With an API server the kubelet reads some settings only as it starts, so it waits for the first task's.
        let configured = self.cluster.is_none()
            || (self.kubelet_settings.applied().is_some() && node_info.declares_kubelet_port.is_some());
        if self.warden_ready && configured && self.start_gate.borrow().is_none() {
            let node = self.name_override.as_ref().unwrap_or(&node_info.node_name).trim().to_lowercase();
            let names = NodeNames { node, hostname: node_info.hostname.clone(), ip: self.agent_ip };
            if node_info.declares_kubelet_port == Some(true) {
                self.ports.send_modify(|ports| *ports = ports.only_given());
            }
            self.start_gate.send_replace(Some(names));
        }
    }

    fn handle_cluster_event(&mut self, event: ClusterEvent) {
        match event {
            ClusterEvent::Send(data) => self.agent.send_framework_message(data),
            ClusterEvent::BindBlocked(reason) => self.events.push_back(Event::BindBlocked(reason)),
            ClusterEvent::Pods(update) => self.events.extend(self.pods.handle_api_update(update, self.table.tasks())),
        }
    }

    fn handle_agent_event(&mut self, event: AgentEvent) {
        match event {
            // The table does not know an unrecoverable task, and would send TASK_KILLED while its pod may still run.
            AgentEvent::ForTable(Event::Kill(id, _)) if self.unrecoverable.0.contains_key(&id) => {}
            AgentEvent::ForTable(event) => self.events.push_back(event),
            AgentEvent::Subscribed(node_info, capabilities) => {
                self.node_info = Some(node_info);
                self.events.push_back(Event::Subscribed(capabilities));
            }
            AgentEvent::Launch(task) if self.table.knows(&task.task_id) => {}
            AgentEvent::Launch(task) => {
                let event = self.handle_launch(*task);
                self.events.push_back(event);
            }
            AgentEvent::LaunchGroup(tasks) => {
                let refusal = "mesolet runs a pod as one task, and takes no task group";
                self.events.extend(tasks.into_iter().map(|task| Event::Rejected(task.task_id, refusal.to_owned())));
            }
            AgentEvent::Message(data) => {
                if let Some(cluster) = &self.cluster
                    && let Ok(response) = CertificateResponse::decode(&data)
                {
                    cluster.handle_response(response);
                } else if let Some(response) = self.handle_request(&data) {
                    // The scheduler does not repeat a request once it is answered, so its effect is saved first.
                    self.sync_node_state();
                    self.agent.send_framework_message(response.encode());
                }
            }
        }
    }

    fn handle_launch(&mut self, task: TaskInfo) -> Event {
        if self.sweep_status.is_some() {
            let status = self.sweep_status.clone().filter(|_| sweep::is_task(&task.task_id));
            return Event::LaunchAfterSweep(task.task_id, status);
        }
        if mesolet_contract::start::is_task(&task.task_id) {
            return self.handle_start_task(task);
        } else if sweep::is_task(&task.task_id) {
            // The kubelet removes the containers of earlier executors as it starts.
            return Event::LaunchWithoutPod(task.task_id);
        } else if service::is_task(&task.task_id) && self.forwarding.is_some() {
            return match ServicePorts::decode(task.data()) {
                Ok(ports) => Event::LaunchService(task.task_id, ports),
                Err(error) => Event::Rejected(task.task_id, error.to_string()),
            };
        }
        if let Some(parent) = extra::parent_of(&task).filter(|_| extra::is_task(&task.task_id)) {
            let (resources, launched) = (machine::cpu_and_memory(&task.resources), now().since_boot);
            let has_ports = task.resources.iter().any(|resource| resource.name == PORTS);
            return Event::LaunchExtra(
                task.task_id,
                ExtraTask { parent, resources, has_ports, launched, killed: false },
            );
        }
        let id = task.task_id.as_str().parse::<mesolet_contract::TaskId>().ok();
        let uid = id.as_ref().map(|id| id.uid());
        if let Some(reason) = uid.and_then(|uid| self.crashes.quarantine_reason(uid)) {
            return Event::Rejected(task.task_id, reason);
        }
        let bind_deadline = self.bind_timeout.map(|timeout| now().since_boot.saturating_add(timeout));
        // A crash while decoding is attributed to this pod.
        let accept = || self.pods.accept_task(&task, bind_deadline, &mut self.kubelet_settings);
        match crash::sync_scope(uid.map_or("", |uid| uid.as_str()), accept) {
            Ok(pod) => Event::Launch(task.task_id, pod),
            Err(rejection) => Event::Rejected(task.task_id, rejection.to_string()),
        }
    }

    fn handle_start_task(&mut self, task: TaskInfo) -> Event {
        let applied = mesolet_contract::start::Data::decode(task.data())
            .map_err(|error| error.to_string())
            .and_then(|data| self.kubelet_settings.apply(&data.settings).map_err(|error| error.to_string()));
        match applied {
            Ok(()) => Event::LaunchWithoutPod(task.task_id),
            Err(message) => Event::Rejected(task.task_id, message),
        }
    }

    /// Returns `None` if there is no response yet: [`Self::poll_upgrade`] responds to an upgrade request later, and the
    /// scheduler repeats an update for a task that has not started.
    fn handle_request(&mut self, data: &[u8]) -> Option<ExecutorResponse> {
        Some(match Request::decode(data) {
            Err(error) => {
                warn!("{error}");
                ExecutorResponse::NotUnderstood { cause: error.to_string() }
            }
            Ok(Request::Configure(settings)) => ExecutorResponse::Configured {
                generation: settings.generation,
                refusal: self.kubelet_settings.apply(&settings).err().map(|error| error.to_string()),
            },
            Ok(Request::Upgrade { release, begin }) => {
                self.upgrades.handle_request(release, begin);
                return None;
            }
            Ok(Request::Update { task, revision, bundle }) => {
                let id = task.to_mesos();
                let refusal = match self.table.tasks().get(&id).map(|task| &task.phase) {
                    Some(TaskPhase::Started(..)) => {
                        self.pods.update_pod(&id, revision, bundle).err().map(|it| it.to_string())
                    }
                    Some(TaskPhase::Queued(_)) => return None,
                    _ => self.table.knows(&id).then(|| Some("the task has ended".to_owned()))?,
                };
                ExecutorResponse::Updated { task, revision, refusal }
            }
        })
    }

    fn handle_kubelet_event(&mut self, event: KubeletEvent) {
        match event {
            KubeletEvent::Started => self.events.push_back(Event::KubeletStarted),
            KubeletEvent::Notice(notice) => self.write_notice(&notice),
            KubeletEvent::Report(report) => self.handle_report(&report),
            KubeletEvent::FatalError(fatal_error) => {
                error!("{fatal_error}");
                self.failed = true;
                self.events.push_back(Event::FatalError(fatal_error.to_string()));
            }
            KubeletEvent::CleanedUp(cleaned_up) => {
                self.cleaned_up = cleaned_up;
                self.events.push_back(Event::NodeCleanedUp);
            }
        }
    }

    fn write_notice(&mut self, notice: &KubeletNotice) {
        let uid = match notice {
            KubeletNotice::Event(event) => &event.uid,
            KubeletNotice::Pull { uid, .. } => uid,
        };
        if let Some(id) = self.table.task_of(uid)
            && let Some(redactor) = self.pods.redactor(id)
        {
            self.outputs.write_notice(id, notice, redactor);
        }
    }

    fn handle_report(&mut self, report: &PodReport) {
        // The report may close the task's output, so the pod's earlier events are written first.
        while let Some(notice) = self.kubelet.try_notice() {
            self.write_notice(&notice);
        }
        let Some(id) = self.table.task_of(&report.uid) else { return };
        self.outputs.set_logs(id, &report.logs);
        self.pods.save_probe_results(id, &report.status);
        // A task with no redactor has ended, and the table then reads only the report's stage.
        let mut update =
            StatusUpdate::of_pod(&report.pod, &report.status, self.pods.redactor(id).unwrap_or(&Default::default()));
        update.summary.iter_mut().for_each(|summary| summary.machine = self.node_resources());
        if self.pods.is_latest_spec(id, &report.pod) {
            self.events.push_back(Event::Requests(id.clone(), Some(report.requests)));
        }
        self.events.push_back(Event::Report(report.uid.clone(), report.stage, update));
    }
}
