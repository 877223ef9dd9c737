//! The task that runs one pod. In a loop, it passes inputs to the planner, saves the planner's checkpoint, performs
//! the planner's actions concurrently, and publishes the pod's status.
//!
//! - `mailbox`: the messages that a worker receives; `router`: which worker gets each of the runtime's events.
//! - `create`, `inspect`, `resize`, `teardown`: the actions; `context`: what they work with.
//! - `checkpoint`: the file from which a restarted kubelet recovers the pod.
//! - `early_sandbox`: a sandbox that starts before the pod has a worker.
//! - `metrics`: what the worker records about the pod's start and its own work.
//! - `quarantine`: replaces the worker of a pod that has crashed the kubelet.

mod checkpoint;
mod context;
mod create;
mod early_sandbox;
mod firewall;
mod inspect;
mod mailbox;
mod metrics;
pub(crate) mod quarantine;
mod resize;
mod router;
mod teardown;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{AbortHandle, BoxFuture, FutureExt, abortable};
use futures::stream::{FuturesUnordered, StreamExt};
use jiff::Timestamp;
use mesolet_kubeapi::trace::{self, Trace};
use mesolet_network::LocalPod;
use mesolet_podsource::Source;
use tokio::sync::mpsc;

use self::checkpoint::CheckpointFile;
pub(crate) use self::checkpoint::allocated_resources;
pub(crate) use self::context::{ActionContext, Dependencies};
pub(crate) use self::early_sandbox::EarlySandbox;
pub(crate) use self::mailbox::{Mailbox, Message};
use self::metrics::PodMetrics;
pub(crate) use self::router::EventRouter;
use crate::plan::{Action, Input, Operation, Planner, PlannerConfig};
use crate::sync::WatchExt;
use crate::{ContainerLog, PodReport, Stage, probes};

const CHECKPOINT_RETRY: Duration = Duration::from_secs(2);

/// A container's name, and one of its operations.
type OperationKey = (String, Operation);

struct Worker {
    planner: Planner,
    context: ActionContext,
    mailbox: Arc<Mailbox>,
    checkpoint: CheckpointFile,
    /// The actions in progress. Each may yield an input for the planner.
    actions: FuturesUnordered<BoxFuture<'static, Option<Input>>>,
    /// The actions that the planner can cancel.
    operations: BTreeMap<OperationKey, AbortHandle>,
    probe_results: mpsc::Sender<Input>,
    /// Times the steps of the pod's start, if the pod asks for that.
    trace: Option<Trace>,
    metrics: PodMetrics,
}

/// Returns once the pod is gone. Dropping the future leaves the pod as it is. `recover` is true if an earlier kubelet
/// process may have left containers or files.
pub(crate) async fn run(context: ActionContext, mailbox: Arc<Mailbox>, recover: bool, early: Option<EarlySandbox>) {
    let ActionContext { deps, source, bundle, .. } = &context;
    let config = PlannerConfig {
        node_ips: vec![deps.node.ip],
        from_api_server: *source == Source::ApiServer,
        trust_logs_without_containers: deps.policy.trust_logs_without_containers,
        runtime: deps.runtime.info().name.clone(),
        max_restart_backoff: deps.settings.current().max_container_restart_period,
    };
    let checkpoint = CheckpointFile::new(&deps.node, bundle.uid(), deps.policy.sync_checkpoints);
    let recovered = recover.then(|| checkpoint.recover(&deps.node, bundle.uid(), bundle.pod()));
    let started = early.as_ref().map_or(context.started, |sandbox| sandbox.context.started);
    let planner = Planner::new(bundle.pod().clone(), config, recovered, started);
    let trace = Trace::if_annotated(context.pod(), mesolet_podsource::TRACE_START_ANNOTATION).filter(|_| !recover);
    let metrics = PodMetrics::new(deps.events.metrics.clone(), bundle, recover);
    let (probe_results, mut probed) = mpsc::channel(1);
    let (actions, operations) = (FuturesUnordered::new(), BTreeMap::new());
    let mut worker =
        Worker { planner, context, mailbox, checkpoint, actions, operations, probe_results, trace, metrics };
    if let Some(sandbox) = early {
        worker.take_over(sandbox).await;
    }
    loop {
        worker.metrics.begin_sync();
        worker.read_mailbox();
        let timeout = worker.step().await;
        worker.metrics.end_sync_if_idle(worker.planner.stage);
        if worker.planner.stage == Stage::Gone {
            return;
        }
        let input = tokio::select! {
            Some(result) = worker.actions.next() => result,
            result = probed.recv() => result,
            () = worker.mailbox.arrived.notified() => None,
            () = worker.context.objects.changed() => Some(Input::ObjectsChanged),
            () = tokio::time::sleep(timeout.unwrap_or_default()), if timeout.is_some() => None,
        };
        if let Some(input) = input {
            worker.handle_input(input);
        }
    }
}

impl Worker {
    /// Waits for the early sandbox's directories, and then treats its start as one of this worker's actions.
    async fn take_over(&mut self, sandbox: EarlySandbox) {
        sandbox.dirs_done.cancelled().await;
        // If the sandbox is already up, it may have died while no worker watched it.
        let (mailbox, was_unwatched) = (self.mailbox.clone(), sandbox.task.is_finished());
        (self.context.stopping, self.trace) = (sandbox.context.stopping, sandbox.trace);
        self.context.policies_synced = sandbox.context.policies_synced;
        self.handle_input(Input::EarlySandboxStarted);
        self.begin(async move {
            let input = sandbox.task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            if was_unwatched {
                mailbox.send(Message::Relist);
            }
            input
        });
    }

    fn handle_input(&mut self, input: Input) {
        if let Some(trace) = &mut self.trace {
            match &input {
                Input::EarlySandboxStarted => trace.mark("bound"),
                Input::Admitted(Ok(())) => trace.mark("admitted"),
                Input::Prepared { succeeded: true } => trace.mark("volumes"),
                Input::SandboxRan(Ok(_)) => trace.mark("sandbox"),
                Input::Pulled { container, result: Ok(_), .. } => trace.mark(&format!("image of {container}")),
                Input::Started { container, result: Ok(()), .. } => trace.mark(&format!("start of {container}")),
                _ => {}
            }
        }
        self.metrics.handle_input(&input, self.context.pod());
        self.planner.handle_input(input, self.context.now());
    }

    fn read_mailbox(&mut self) {
        let unread = self.mailbox.take();
        let inputs = [
            unread.update.as_ref().map(|bundle| Input::Updated(bundle.pod().clone())),
            unread.update.as_ref().map(|_| Input::ResizePending(unread.resize_pending)),
            unread.update.is_some_and(|bundle| self.context.update(bundle)).then_some(Input::ObjectsChanged),
            unread.admission.map(Input::Admitted),
            unread.eviction.map(Input::Evicted),
            unread.removal.map(Input::Removed),
            unread.lost_address.map(Input::AddressLost),
            unread.relist.then_some(Input::RelistNeeded),
        ];
        for input in inputs.into_iter().flatten() {
            self.handle_input(input);
        }
        for id in unread.changed {
            let context = self.context.clone();
            self.begin(async move { context.inspect(id).await.map_or(Input::RelistNeeded, Input::Observed) });
        }
    }

    /// Polls the planner and acts on the result. Returns how long to wait if no input arrives.
    async fn step(&mut self) -> Option<Duration> {
        let now = self.context.now();
        let actions = self.planner.poll_actions(now);
        let retry = self.save_checkpoint().await;
        self.context.started = self.planner.started;
        self.context.ips = self.planner.ips.clone();
        self.context.sandbox_has_containers = self.planner.sandbox_has_containers();
        self.report_sandbox_to_firewall();
        self.context.pod_for_cgroup = self.planner.pod_for_cgroup();
        if self.planner.stage > Stage::Running {
            self.context.stopping.cancel();
        }
        for action in actions {
            self.perform(action);
        }
        self.context.deps.router.watch(self.context.bundle.uid(), self.planner.running(), &self.mailbox);
        if !self.planner.awaiting_first_listing {
            self.report(now);
        }
        let until = |time: Timestamp| Duration::try_from(time.duration_since(self.context.now())).unwrap_or_default();
        self.planner.poll_timeout().map(until).into_iter().chain(retry).min()
    }

    fn report_sandbox_to_firewall(&self) {
        let (context, is_connected) = (&self.context, self.planner.has_ready_sandbox() && !self.context.ips.is_empty());
        let Some(gate) = context.gate() else { return };
        let (pod, has_containers) = (context.bundle.pod().clone(), context.sandbox_has_containers);
        let (addresses, policies_synced) = (context.ips.clone(), context.policies_synced.clone());
        let pod = is_connected.then_some(LocalPod { pod, addresses, has_containers, policies_synced });
        gate.set_pod(context.bundle.uid(), pod.filter(|_| self.planner.stage < Stage::Released));
    }

    /// Returns the delay before a retry. A failure blocks only container starts, so that pods can end on a full disk.
    async fn save_checkpoint(&mut self) -> Option<Duration> {
        let error = self.checkpoint.save(self.planner.checkpoint()).await.err().map(Arc::new);
        let was_failing = std::mem::replace(&mut self.context.checkpoint_error, error.clone()).is_some();
        // A pod that ends before it has a directory has run nothing here.
        let error = error.filter(|error| error.kind() != io::ErrorKind::NotFound)?;
        if !was_failing {
            self.context.log_failure::<()>("save its checkpoint", Err(error));
        }
        Some(CHECKPOINT_RETRY)
    }

    fn report(&mut self, now: Timestamp) {
        let (status, stage, context) = (self.planner.status(now), self.planner.stage, &self.context);
        self.metrics.handle_status(context.pod(), &status, now);
        // The trace ends when the pod is ready, or never will be.
        let is_ready = || status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        if let Some(trace) = self.trace.take_if(|_| is_ready() || stage > Stage::Running) {
            context.events.normal(trace::REASON, trace.end(if is_ready() { "ready" } else { "ending" }));
        }
        let log = |(container, attempt, ended): (&str, u32, bool)| {
            let path = context.log_path(container, attempt);
            ContainerLog { container: container.to_owned(), attempt, path, ended }
        };
        let (uid, pod, source) = (context.bundle.uid().clone(), context.bundle.pod().clone(), context.source);
        let (removal, logs) = (self.planner.removal.clone(), self.planner.runs().into_iter().map(log).collect());
        context.deps.reports.publish(PodReport {
            uid,
            pod,
            source,
            status,
            stage,
            requests: self.planner.requests(),
            removal,
            logs,
        });
    }

    fn perform(&mut self, action: Action) {
        self.metrics.handle_action(&action);
        let context = self.context.clone();
        match action {
            Action::Relist(known) => self.begin(async move {
                Input::Listed(context.log_failure("list its containers", context.relist(known).await))
            }),
            Action::Prepare => self.begin(async move { context.prepare().await }),
            Action::RunSandbox { attempt } => self.begin(async move { context.run_sandbox(attempt).await }),
            Action::StopSandbox(id) => self.begin(async move { context.stop_sandbox(id).await }),
            Action::RemoveSandbox(id) => self.begin(async move { context.remove_sandbox(id).await }),
            Action::Create(new) => {
                self.begin(async move {
                    Input::Created { container: new.container.clone(), result: context.create_container(&new).await }
                });
            }
            Action::Start { container, id } => self.begin(async move { context.start(container, id).await }),
            Action::Resize { from, containers } => {
                self.begin(async move { Input::Resized(Box::new(context.resize(&from, containers).await)) })
            }
            Action::Discard(id) => self.begin(async move { context.discard(id).await }),
            Action::Release => self.begin(async move { context.release().await }),
            Action::CleanUp => self.begin(async move { context.clean_up().await }),
            Action::Pull { container } => {
                let key = (container.clone(), Operation::Pull);
                self.begin_operation(key, async move { context.pull(container).await });
            }
            Action::Stop { container, id, grace } => {
                self.begin_operation((container, Operation::Stop), async move { Some(context.stop(id, grace).await) });
            }
            Action::RunHook { container, id, hook } => {
                self.begin_operation((container.clone(), Operation::Hook), async move {
                    let succeeded = probes::run_hook(&context.probe_target(&container, &id)?, hook).await;
                    Some(Input::HookEnded { id, hook, succeeded })
                });
            }
            Action::Probe { container, id, state } => {
                let results = self.probe_results.clone();
                self.begin_operation((container.clone(), Operation::Probes), async move {
                    probes::run_probes(&context.probe_target(&container, &id)?, context.started, state, &results).await;
                    None
                });
            }
            Action::Cancel { container, operation } => self.cancel(&(container, operation)),
            Action::RecordEvent { container, severity, reason, message } => {
                let events = container.map_or(context.events.clone(), |name| context.events_of(&name));
                events.record(severity, reason, message);
            }
        }
    }

    /// Begins an action that always runs to its end.
    fn begin(&mut self, action: impl Future<Output = Input> + Send + 'static) {
        self.actions.push(self.metrics.track(action).map(Some).boxed());
    }

    /// Begins an action that can be cancelled. It cancels the container's previous operation of the same kind.
    fn begin_operation(&mut self, key: OperationKey, action: impl Future<Output = Option<Input>> + Send + 'static) {
        self.cancel(&key);
        let (action, handle) = abortable(action);
        let action = action.map(|result| result.ok().flatten());
        self.actions.push(if key.1 == Operation::Probes { action.boxed() } else { self.metrics.track(action).boxed() });
        self.operations.insert(key, handle);
    }

    fn cancel(&mut self, key: &OperationKey) {
        if let Some(running) = self.operations.remove(key) {
            running.abort();
        }
    }
}
