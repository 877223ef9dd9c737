//! Carries out the agent's actions: records first, then messages, directories and processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use mesolet_proto::v1::{ContainerId, Resource};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::container::{self, Container, Signals};
use super::core::{Action, Agent, ExecutorKey, Phase};
use super::fetch::Fetcher;
use super::process::Account;
use super::records::Records;
use super::sandbox::{self, Layout};
use crate::Error;
use crate::driver::{Driver, Shell, Time};
use crate::link::LinkMessage;
use crate::wire::Outlets;

/// What the agent's tasks and its owner wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Progress {
    Recovering,
    Unregistered,
    Registered,
    Leaving,
    /// It has left, or cannot keep its records.
    Ended,
}

struct Run {
    key: ExecutorKey,
    sandbox: PathBuf,
    signals: Signals,
    /// Whether volumes may be linked into the sandbox now.
    has_volumes: bool,
}

pub(super) struct AgentShell {
    pub core: Agent,
    pub outlets: Outlets,
    pub layout: Layout,
    pub progress: watch::Sender<Progress>,
    pub failure: Option<Error>,
    /// `None` when embedded.
    records: Option<Records>,
    environment: BTreeMap<String, String>,
    fetcher: Arc<Fetcher>,
    runs: BTreeMap<ContainerId, Run>,
    watchers: JoinSet<()>,
    driver: Weak<Driver<Self>>,
}

impl AgentShell {
    pub(super) fn start(
        core: Agent,
        layout: Layout,
        records: Option<Records>,
        environment: BTreeMap<String, String>,
    ) -> Arc<Driver<Self>> {
        let driver = Arc::new_cyclic(|driver| {
            Driver::new(Self {
                core,
                outlets: Outlets::default(),
                progress: watch::Sender::new(Progress::Recovering),
                failure: None,
                records,
                environment,
                fetcher: Arc::new(Fetcher::new(layout.0.join("fetch"))),
                layout,
                runs: BTreeMap::new(),
                watchers: JoinSet::new(),
                driver: driver.clone(),
            })
        });
        driver.with(|shell| {
            let recovered =
                shell.core.executors.iter().map(|(key, it)| (key.clone(), it.container.clone(), it.process.clone()));
            for (key, container, process) in recovered.collect::<Vec<_>>() {
                let signals = shell.add_run(&key, &container, true);
                shell.watch(key, container, async move { Ok(container::adopt(process, signals).await) });
            }
        });
        driver
    }

    /// Acts no more, unlocks the directory, and hands over the tasks that watch executors.
    pub(super) fn stop(&mut self) -> JoinSet<()> {
        self.progress.send_replace(Progress::Ended);
        self.records = None;
        std::mem::take(&mut self.watchers)
    }

    fn add_run(&mut self, key: &ExecutorKey, container: &ContainerId, has_volumes: bool) -> Signals {
        let (sandbox, signals) = (self.layout.sandbox(&self.core.id(), key, container), Signals::default());
        self.runs.insert(container.clone(), Run { key: key.clone(), sandbox, signals: signals.clone(), has_volumes });
        signals
    }

    fn watch(
        &mut self,
        key: ExecutorKey,
        container: ContainerId,
        life: impl Future<Output = Result<i32, String>> + Send + 'static,
    ) {
        while self.watchers.try_join_next().is_some() {}
        let driver = self.driver.clone();
        self.watchers.spawn(async move {
            let outcome = life.await;
            let Some(driver) = driver.upgrade() else { return };
            driver.with(|shell| {
                shell.attach(&container, &[]);
                shell.runs.remove(&container);
                match outcome {
                    Ok(status) => shell.core.exited(&key, status),
                    Err(cause) => shell.core.launch_failed(&key, &cause),
                }
            });
        });
    }

    fn start_executor(&mut self, key: &ExecutorKey) -> Result<(), String> {
        let Some(executor) = self.core.executors.get(key) else { return Ok(()) };
        let (id, command) = (executor.container.clone(), executor.info.command.clone().unwrap_or_default());
        let account = Account::find(command.user.as_ref().unwrap_or(&executor.framework.user))?;
        let sandbox = self.layout.sandbox(&self.core.id(), key, &id);
        sandbox::create(&sandbox, account.as_ref())
            .map_err(|error| format!("Failed to create the sandbox {}: {error}", sandbox.display()))?;
        let container = Container {
            command,
            isolation: executor.info.container.clone(),
            environment: container::environment(&self.core, executor, &sandbox.to_string_lossy(), &self.environment),
            sandbox,
            account,
            dies_with_agent: self.records.is_none(),
        };
        let signals = self.add_run(key, &id, false);
        self.attach(&id, &self.core.volumes_of(key));
        let (fetcher, driver, started_key) = (self.fetcher.clone(), self.driver.clone(), key.clone());
        let started = move |identity| {
            if let Some(driver) = driver.upgrade() {
                driver.with(|shell| shell.core.started(&started_key, identity));
            }
        };
        self.watch(key.clone(), id, async move { container.run(&fetcher, signals, started).await });
        Ok(())
    }

    fn attach(&mut self, container: &ContainerId, volumes: &[Resource]) {
        let Some(run) = self.runs.get_mut(container).filter(|run| run.has_volumes || !volumes.is_empty()) else {
            return;
        };
        run.has_volumes = !volumes.is_empty();
        match self.layout.attach(&run.sandbox, volumes) {
            Err(error) if run.has_volumes => {
                self.core.update_failed(&run.key, format!("Failed to attach a persistent volume: {error}"));
            }
            _ => {}
        }
    }

    fn write_records(&mut self) -> Result<(), Error> {
        let changed = std::mem::take(&mut self.core.changed);
        let Some(records) = &self.records else { return Ok(()) };
        changed.iter().try_for_each(|changed| records.write(&self.core, changed))
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::ToMaster(link, message) => self.outlets.frame(link, message.frame()),
            Action::ToExecutor(stream, event) => self.outlets.event(stream, event.r#type().as_str_name(), &*event),
            Action::Close(connection) => self.outlets.close(connection),
            Action::Start(key) => {
                if let Err(message) = self.start_executor(&key) {
                    self.core.sandbox_failed(&key, message);
                }
            }
            Action::Attach(container, volumes) => self.attach(&container, &volumes),
            Action::Terminate(container) => {
                self.runs.get(&container).iter().for_each(|run| run.signals.terminate.cancel())
            }
            Action::Destroy(container) => self.runs.get(&container).iter().for_each(|run| run.signals.destroy.cancel()),
            Action::RemoveVolume(volume) => self.layout.remove_volume(&volume),
        }
    }
}

impl Shell for AgentShell {
    fn advance(&mut self, now: Time) {
        self.core.advance(now);
    }

    fn carry_out(&mut self) {
        if *self.progress.borrow() == Progress::Ended {
            return;
        }
        // Nothing is promised to anyone that is not on record: if the records fail, the agent stops, as Mesos does.
        while self.failure.is_none() {
            self.failure = self.write_records().err();
            match self.core.actions.pop_front() {
                Some(action) if self.failure.is_none() => self.act(action),
                _ => break,
            }
        }
        let progress = match self.core.phase {
            _ if self.failure.is_some() => Progress::Ended,
            Phase::Recovering(_) => Progress::Recovering,
            Phase::Disconnected | Phase::Registering(..) => Progress::Unregistered,
            Phase::Running(..) => Progress::Registered,
            Phase::Leaving if self.core.executors.is_empty() => Progress::Ended,
            Phase::Leaving => Progress::Leaving,
        };
        self.progress.send_if_modified(|current| std::mem::replace(current, progress) != progress);
    }

    fn deadline(&self) -> Option<Time> {
        self.core.deadline()
    }
}
