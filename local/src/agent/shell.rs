//! Carries out the agent's actions: checkpoints first, then messages, directories and processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use mesolet_proto::v1::{ContainerId, Resource};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::checkpoint::Checkpoints;
use super::container::{self, Container, ContainerError, KillSignals};
use super::core::{Action, AgentCore, AgentState, ExecutorKey};
use super::fetch::Fetcher;
use super::process::{OsUser, UserError};
use super::work_dir::{self, WorkDir};
use crate::Error;
use crate::driver::{Driver, Shell, Time};
use crate::link::LinkMessage;
use crate::streams::OpenStreams;

#[derive(Debug, thiserror::Error)]
enum SandboxError {
    #[error(transparent)]
    User(#[from] UserError),
    #[error("Failed to create the sandbox {}: {cause}", path.display())]
    Create { path: PathBuf, cause: std::io::Error },
}

/// The agent's state, as far as its owner and its connection loop wait for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lifecycle {
    Recovering,
    Unregistered,
    Registered,
    Terminating,
    /// The agent has shut down, or cannot write its checkpoints.
    Ended,
}

struct RunningContainer {
    key: ExecutorKey,
    sandbox: PathBuf,
    signals: KillSignals,
    /// Whether the sandbox may hold links to volumes.
    has_volumes: bool,
}

pub(super) struct AgentShell {
    pub core: AgentCore,
    pub streams: OpenStreams,
    pub work_dir: WorkDir,
    pub lifecycle: watch::Sender<Lifecycle>,
    pub failure: Option<Error>,
    /// `None` when embedded.
    checkpoints: Option<Checkpoints>,
    environment: BTreeMap<String, String>,
    fetcher: Arc<Fetcher>,
    containers: BTreeMap<ContainerId, RunningContainer>,
    watchers: JoinSet<()>,
    driver: Weak<Driver<Self>>,
}

impl AgentShell {
    pub(super) fn start(
        core: AgentCore,
        work_dir: WorkDir,
        checkpoints: Option<Checkpoints>,
        environment: BTreeMap<String, String>,
    ) -> Arc<Driver<Self>> {
        let driver = Arc::new_cyclic(|driver| {
            Driver::new(Self {
                core,
                streams: OpenStreams::default(),
                lifecycle: watch::Sender::new(Lifecycle::Recovering),
                failure: None,
                checkpoints,
                environment,
                fetcher: Arc::new(Fetcher::new(work_dir.0.join("fetch"))),
                work_dir,
                containers: BTreeMap::new(),
                watchers: JoinSet::new(),
                driver: driver.clone(),
            })
        });
        driver.with(|shell| {
            let recovered =
                shell.core.executors.iter().map(|(key, it)| (key.clone(), it.container.clone(), it.process.clone()));
            for (key, container, process) in recovered.collect::<Vec<_>>() {
                let signals = shell.add_container(&key, &container, true);
                shell.watch(key, container, async move { Ok(container::adopt(process, signals).await) });
            }
        });
        driver
    }

    /// Stops carrying out actions, unlocks the directory, and returns the tasks that watch executors.
    pub(super) fn stop(&mut self) -> JoinSet<()> {
        self.lifecycle.send_replace(Lifecycle::Ended);
        self.checkpoints = None;
        std::mem::take(&mut self.watchers)
    }

    fn add_container(&mut self, key: &ExecutorKey, container: &ContainerId, has_volumes: bool) -> KillSignals {
        let (sandbox, signals) = (self.work_dir.sandbox(&self.core.id(), key, container), KillSignals::default());
        let running = RunningContainer { key: key.clone(), sandbox, signals: signals.clone(), has_volumes };
        self.containers.insert(container.clone(), running);
        signals
    }

    fn watch(
        &mut self,
        key: ExecutorKey,
        container: ContainerId,
        exit: impl Future<Output = Result<i32, ContainerError>> + Send + 'static,
    ) {
        while self.watchers.try_join_next().is_some() {}
        let driver = self.driver.clone();
        self.watchers.spawn(async move {
            let outcome = exit.await;
            let Some(driver) = driver.upgrade() else { return };
            driver.with(|shell| {
                shell.attach(&container, &[]);
                shell.containers.remove(&container);
                match outcome {
                    Ok(status) => shell.core.handle_exited(&key, status),
                    Err(cause) => shell.core.handle_launch_failed(&key, &cause.to_string()),
                }
            });
        });
    }

    fn start_executor(&mut self, key: &ExecutorKey) -> Result<(), SandboxError> {
        let Some(executor) = self.core.executors.get(key) else { return Ok(()) };
        let (id, command) = (executor.container.clone(), executor.info.command.clone().unwrap_or_default());
        let user = OsUser::find(command.user.as_ref().unwrap_or(&executor.framework.user))?;
        let sandbox = self.work_dir.sandbox(&self.core.id(), key, &id);
        work_dir::create_sandbox(&sandbox, user.as_ref())
            .map_err(|cause| SandboxError::Create { path: sandbox.clone(), cause })?;
        let container = Container {
            command,
            info: executor.info.container.clone(),
            environment: container::environment(&self.core, executor, &sandbox.to_string_lossy(), &self.environment),
            sandbox,
            user,
            dies_with_agent: self.checkpoints.is_none(),
        };
        let signals = self.add_container(key, &id, false);
        self.attach(&id, &self.core.volumes_of(key));
        let (fetcher, driver, started_key) = (self.fetcher.clone(), self.driver.clone(), key.clone());
        let started = move |identity| {
            if let Some(driver) = driver.upgrade() {
                driver.with(|shell| shell.core.handle_started(&started_key, identity));
            }
        };
        self.watch(key.clone(), id, async move { container.run(&fetcher, signals, started).await });
        Ok(())
    }

    fn attach(&mut self, container: &ContainerId, volumes: &[Resource]) {
        let Some(running) = self.containers.get_mut(container).filter(|it| it.has_volumes || !volumes.is_empty())
        else {
            return;
        };
        running.has_volumes = !volumes.is_empty();
        match self.work_dir.attach(&running.sandbox, volumes) {
            Err(error) if running.has_volumes => {
                self.core.handle_container_update_failed(
                    &running.key,
                    format!("Failed to attach a persistent volume: {error}"),
                );
            }
            _ => {}
        }
    }

    fn write_checkpoints(&mut self) -> Result<(), Error> {
        let dirty = self.core.poll_dirty_records();
        let Some(checkpoints) = &self.checkpoints else { return Ok(()) };
        dirty.iter().try_for_each(|record| checkpoints.write(&self.core, record))
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::ToMaster(link, message) => self.streams.send_frame(link, message.frame()),
            Action::ToExecutor(stream, event) => self.streams.send_event(stream, event.r#type().as_str_name(), &*event),
            Action::Close(connection) => self.streams.close(connection),
            Action::Start(key) => {
                if let Err(error) = self.start_executor(&key) {
                    self.core.handle_sandbox_failed(&key, error.to_string());
                }
            }
            Action::Attach(container, volumes) => self.attach(&container, &volumes),
            Action::Terminate(id) => self.containers.get(&id).iter().for_each(|it| it.signals.terminate.cancel()),
            Action::Destroy(id) => self.containers.get(&id).iter().for_each(|it| it.signals.destroy.cancel()),
            Action::RemoveVolume(volume) => self.work_dir.remove_volume(&volume),
        }
    }
}

impl Shell for AgentShell {
    fn handle_timeout(&mut self, now: Time) {
        self.core.handle_timeout(now);
    }

    fn perform_actions(&mut self) {
        if *self.lifecycle.borrow() == Lifecycle::Ended {
            return;
        }
        // No message may reveal a change that is not on disk, so if a write fails, the agent stops, as Mesos does.
        while self.failure.is_none() {
            self.failure = self.write_checkpoints().err();
            match self.core.poll_action() {
                Some(action) if self.failure.is_none() => self.perform(action),
                _ => break,
            }
        }
        let lifecycle = match self.core.state {
            _ if self.failure.is_some() => Lifecycle::Ended,
            AgentState::Recovering(_) => Lifecycle::Recovering,
            AgentState::Disconnected | AgentState::Registering(..) => Lifecycle::Unregistered,
            AgentState::Running(..) => Lifecycle::Registered,
            AgentState::Terminating if self.core.executors.is_empty() => Lifecycle::Ended,
            AgentState::Terminating => Lifecycle::Terminating,
        };
        self.lifecycle.send_if_modified(|current| std::mem::replace(current, lifecycle) != lifecycle);
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.core.poll_timeout()
    }
}
