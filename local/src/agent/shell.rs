//! The agent's I/O: its endpoints feed the state machine, whose actions are carried out in order: checkpoints first,
//! then messages, directories and processes.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use axum::Router;
use axum::extract::{Extension, State};
use axum::response::{IntoResponse, Response, Result};
use axum::routing::post;
use bytes::Bytes;
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use http::{HeaderMap, StatusCode};
use mesolet_proto::v1::{ContainerId, Resource, agent, executor};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::cgroups::CgroupsRoot;
use super::checkpoint;
use super::container::{self, Container};
use super::core::{Action, AgentCore, AgentState, ExecutorKey};
use super::fetch::Fetcher;
use super::process::{self, KillSignals, OsUser, SpawnOptions};
use super::work_dir::{self, WorkDir};
use crate::Error;
use crate::auth::{Approver, Principal, Realm};
use crate::driver::{ConnectionId, Driver, OpenStreams, Shell, Time};
use crate::faults::Peer;
use crate::link::LinkMessage;
use crate::store::RecordStore;
use crate::wire::{self, required};

const ALWAYS_PRESENT: &wire::AlwaysPresentLists = &[
    ("get_executors", &["executors", "completed_executors"]),
    ("get_frameworks", &["frameworks", "completed_frameworks"]),
    ("get_tasks", &["pending_tasks", "queued_tasks", "launched_tasks", "terminated_tasks", "completed_tasks"]),
];

pub(super) type AgentDriver = Arc<Driver<AgentShell>>;

struct RunningContainer {
    key: ExecutorKey,
    sandbox: PathBuf,
    signals: KillSignals,
    /// Whether the sandbox may hold links to volumes.
    has_volumes: bool,
}

pub(super) struct AgentShell {
    pub core: AgentCore,
    pub work_dir: WorkDir,
    /// The core's state, or `None` once the agent has shut down or cannot write its checkpoints.
    pub state: watch::Sender<Option<AgentState>>,
    pub failure: Option<Error>,
    /// `None` when embedded.
    checkpoints: Option<RecordStore>,
    fetcher: Arc<Fetcher>,
    /// `None` unless an isolator needs them.
    cgroups: Option<CgroupsRoot>,
    containers: BTreeMap<ContainerId, RunningContainer>,
    watchers: JoinSet<()>,
    driver: Weak<Driver<Self>>,
}

impl AgentShell {
    pub(super) fn start(
        core: AgentCore,
        work_dir: WorkDir,
        cgroups: Option<CgroupsRoot>,
        checkpoints: Option<RecordStore>,
    ) -> AgentDriver {
        let shell = |driver: &Weak<_>| Self {
            state: watch::Sender::new(Some(core.state)),
            core,
            failure: None,
            checkpoints,
            fetcher: Arc::new(Fetcher::new(work_dir.0.join("fetch"))),
            work_dir,
            cgroups,
            containers: BTreeMap::new(),
            watchers: JoinSet::new(),
            driver: driver.clone(),
        };
        let driver = Arc::new_cyclic(|it| Driver::new(shell(it), &[Peer::Master, Peer::Executor, Peer::Operator]));
        driver.with(Self::adopt_executors);
        driver
    }

    fn adopt_executors(&mut self) {
        let recovered = self.core.executors.values().map(|it| (it.key(), it.container.clone(), it.process.clone()));
        for (key, container, identity) in recovered.collect::<Vec<_>>() {
            let signals = self.add_container(&key, &container, true);
            self.watch(container, async move { Ok(process::adopt(identity, signals).await) });
        }
    }

    /// Stops carrying out actions, unlocks the directory, and returns the tasks that watch executors.
    pub(super) fn stop(&mut self) -> JoinSet<()> {
        self.state.send_replace(None);
        self.checkpoints = None;
        std::mem::take(&mut self.watchers)
    }

    fn add_container(&mut self, key: &ExecutorKey, container: &ContainerId, has_volumes: bool) -> KillSignals {
        let (sandbox, signals) = (self.work_dir.sandbox(&self.core.id(), key, container), KillSignals::default());
        let running = RunningContainer { key: key.clone(), sandbox, signals: signals.clone(), has_volumes };
        self.containers.insert(container.clone(), running);
        signals
    }

    fn watch(&mut self, container: ContainerId, exit: impl Future<Output = io::Result<i32>> + Send + 'static) {
        while self.watchers.try_join_next().is_some() {}
        let driver = self.driver.clone();
        self.watchers.spawn(async move {
            let outcome = exit.await;
            let Some(driver) = driver.upgrade() else { return };
            driver.with(|shell| {
                shell.attach(&container, &[]);
                shell.cgroups.iter().for_each(|root| root.remove(&container));
                let Some(RunningContainer { key, .. }) = shell.containers.remove(&container) else { return };
                match outcome {
                    Ok(status) => shell.core.handle_exited(&key, status),
                    Err(cause) => shell.core.handle_launch_failed(&key, &cause.to_string()),
                }
            });
        });
    }

    fn start_executor(&mut self, key: &ExecutorKey) -> io::Result<()> {
        let Some(executor) = self.core.executors.get(key) else { return Ok(()) };
        let (id, command) = (executor.container.clone(), executor.info.command.clone().unwrap_or_default());
        let user = OsUser::find(command.user.as_ref().unwrap_or(&executor.framework.user))?;
        let sandbox = self.work_dir.sandbox(&self.core.id(), key, &id);
        let context = |cause| io::Error::other(format!("Failed to create the sandbox {}: {cause}", sandbox.display()));
        work_dir::create_sandbox(&sandbox, user.as_ref()).map_err(context)?;
        let environment = container::environment(&self.core, executor, &sandbox.to_string_lossy());
        let cgroup = self.cgroups.as_ref().map(|root| root.create(&id)).transpose()?.map(Arc::new);
        let options = SpawnOptions { environment, sandbox, user, cgroup, dies_with_agent: self.checkpoints.is_none() };
        let info = executor.info.container.clone();
        let container = Container { command, info, options, signals: self.add_container(key, &id, false) };
        self.attach(&id, &self.core.volumes_of(key));
        let (fetcher, driver, started_key) = (self.fetcher.clone(), self.driver.clone(), key.clone());
        let started = move |identity| {
            if let Some(driver) = driver.upgrade() {
                driver.with(|shell| shell.core.handle_started(&started_key, identity));
            }
        };
        self.watch(id, async move { container.run(&fetcher, started).await });
        Ok(())
    }

    fn attach(&mut self, container: &ContainerId, volumes: &[Resource]) {
        let running = self.containers.get_mut(container).filter(|it| it.has_volumes || !volumes.is_empty());
        let Some(running) = running else { return };
        running.has_volumes = !volumes.is_empty();
        if let Err(error) = self.work_dir.attach(&running.sandbox, volumes)
            && running.has_volumes
        {
            let message = format!("Failed to attach a persistent volume: {error}");
            self.core.handle_container_update_failed(&running.key, message);
        }
    }

    fn write_checkpoints(&mut self) -> Result<(), Error> {
        let dirty = self.core.poll_dirty_records();
        let Some(checkpoints) = &self.checkpoints else { return Ok(()) };
        dirty.iter().try_for_each(|record| checkpoint::write(checkpoints, &self.core, record))
    }

    fn perform(&mut self, action: Action, streams: &mut OpenStreams) {
        match action {
            Action::ToMaster(link, message) => streams.send_frame(link, message.frame()),
            Action::ToExecutor(to, event) => streams.send(to, event.r#type().as_str_name(), |it| it.encode(&*event)),
            Action::Close(connection) => streams.close(connection),
            Action::Start(key) => {
                if let Err(error) = self.start_executor(&key) {
                    self.core.handle_sandbox_failed(&key, error.to_string());
                }
            }
            Action::Attach(container, volumes) => self.attach(&container, &volumes),
            Action::Terminate(id) => self.containers.get(&id).iter().for_each(|it| it.signals.terminate.cancel()),
            Action::Destroy(id) => self.containers.get(&id).iter().for_each(|it| it.signals.destroy.cancel()),
            Action::CreateVolume(volume) => self.work_dir.create_volume(&volume),
            Action::RemoveVolume(volume) => self.work_dir.remove_volume(&volume),
        }
    }
}

impl Shell for AgentShell {
    fn handle_timeout(&mut self, now: Time) {
        self.core.handle_timeout(now);
    }

    fn handle_closed(&mut self, connection: ConnectionId) {
        self.core.handle_closed(connection);
    }

    fn perform_actions(&mut self, streams: &mut OpenStreams) {
        if self.state.borrow().is_none() {
            return;
        }
        // No message may reveal a change that is not on disk, so if a write fails, the agent stops, as Mesos does.
        while self.failure.is_none() {
            self.failure = self.write_checkpoints().err();
            match self.core.poll_action() {
                Some(action) if self.failure.is_none() => self.perform(action, streams),
                _ => break,
            }
        }
        let has_shut_down = self.core.state == AgentState::Terminating && self.core.executors.is_empty();
        let state = (self.failure.is_none() && !has_shut_down).then_some(self.core.state);
        self.state.send_if_modified(|current| std::mem::replace(current, state) != state);
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.core.poll_timeout()
    }
}

pub(super) fn routes(driver: AgentDriver, operator_realm: Realm) -> Router {
    let operator = Router::new().route("/api/v1", post(operator_call)).route("/api/v1/{*rest}", post(operator_call));
    let api = operator_realm.guard(operator).route("/api/v1/executor", post(executor_call));
    api.clone().nest("/slave(1)", api).with_state(driver)
}

async fn executor_call(State(driver): State<AgentDriver>, headers: HeaderMap, body: Bytes) -> Result<Response> {
    let bearer = headers.typed_get::<Authorization<Bearer>>();
    let container = driver.with(|shell| shell.core.authenticate_executor(bearer.as_ref().map(|it| it.token())))?;
    let call: executor::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    driver.faults.intercept(Peer::Executor, call.r#type().as_str_name()).await?;
    let key = (call.framework_id.clone(), call.executor_id.clone());
    driver.with(|shell| shell.core.authorize_executor(&key, container.as_ref()))?;
    if call.r#type() != executor::call::Type::Subscribe {
        driver.with(|shell| shell.core.handle_call(call))?;
        return Ok(StatusCode::ACCEPTED.into_response());
    }
    let subscribe = required(call.subscribe, "subscribe")?;
    let (connection, events) = driver.subscribe(Peer::Executor, wire::response_encoding(&headers)?);
    driver.with(|shell| shell.core.handle_subscribe(&key, connection, subscribe))?;
    Ok(events)
}

async fn operator_call(
    State(driver): State<AgentDriver>,
    Extension(Principal(principal)): Extension<Principal>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response> {
    use agent::call::Type;
    driver.with(|shell| shell.core.check_recovered())?;
    let (id, work_dir) = driver.with(|shell| (shell.core.id(), shell.work_dir.clone()));
    let call: agent::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    let (kind, encoding) = (call.r#type(), wire::response_encoding(&headers)?);
    driver.faults.intercept(Peer::Operator, kind.as_str_name()).await?;
    let approver = driver.with(|shell| Approver::new(&shell.core.policy.acls, principal));
    let authorize = |key: &ExecutorKey| driver.with(|shell| shell.core.authorize_sandbox(&approver, key));
    let mut response = agent::Response::default();
    match kind {
        Type::ReadFile => {
            response.read_file = Some(work_dir.read_file(&id, &authorize, required(call.read_file, "read_file")?)?)
        }
        Type::ListFiles => {
            response.list_files =
                Some(work_dir.list_files(&id, &authorize, &required(call.list_files, "list_files")?.path)?);
        }
        _ => response = driver.with(|shell| shell.core.view(kind, &approver))?,
    }
    response.r#type = agent::response::Type::from_str_name(kind.as_str_name()).map(Into::into);
    Ok(wire::respond(encoding, &response, ALWAYS_PRESENT))
}
