//! One run of an executor: its environment, fetching its URIs, starting it, and waiting for its exit.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::v1::{CommandInfo, ContainerInfo, container_info};
use tokio_util::sync::CancellationToken;

use super::core::{AgentCore, Executor};
use super::fetch::{FetchFailed, Fetcher};
use super::process::{OsUser, Process, ProcessIdentity, SpawnOptions, UNKNOWN_STATUS, log_file};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The wait status of Mesos's launch helper when it cannot run the command.
const EXEC_FAILED: i32 = 1 << 8;

#[derive(Debug, thiserror::Error)]
pub(super) enum ContainerError {
    #[error("the local Mesos runs plain processes, and cannot provide {feature}")]
    Unsupported { feature: &'static str },
    #[error("no secret resolver for the variable '{0}'")]
    SecretReference(String),
    #[error("CommandInfo.value is not set")]
    NoCommand,
    #[error(transparent)]
    Fetch(#[from] FetchFailed),
}

#[derive(Clone, Default)]
pub(super) struct KillSignals {
    pub terminate: CancellationToken,
    pub destroy: CancellationToken,
}

pub(super) struct Container {
    pub command: CommandInfo,
    pub info: Option<ContainerInfo>,
    pub environment: BTreeMap<String, String>,
    pub sandbox: PathBuf,
    pub user: Option<OsUser>,
    pub dies_with_agent: bool,
}

/// The executor's whole environment. It inherits none of the agent's variables.
pub(super) fn environment(
    agent: &AgentCore,
    executor: &Executor,
    sandbox: &str,
    configured: &BTreeMap<String, String>,
) -> BTreeMap<String, String> {
    let (framework, executor_id) = executor.key();
    let (timeouts, checkpoint) = (&agent.timeouts, executor.framework.checkpoint());
    let grace_period = executor.grace_period(timeouts.executor_shutdown_grace_period);
    let mut environment = configured.clone();
    environment.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
    environment.entry("LIBPROCESS_IP".into()).or_insert_with(|| agent.address.ip().to_string());
    let always = [
        ("LIBPROCESS_PORT", "0".to_owned()),
        ("MESOS_FRAMEWORK_ID", framework.value),
        ("MESOS_EXECUTOR_ID", executor_id.value),
        ("MESOS_DIRECTORY", sandbox.to_owned()),
        ("MESOS_SANDBOX", sandbox.to_owned()),
        ("MESOS_SLAVE_ID", agent.id().value),
        ("MESOS_SLAVE_PID", format!("slave(1)@{}", agent.address)),
        ("MESOS_AGENT_ENDPOINT", agent.address.to_string()),
        ("MESOS_CHECKPOINT", u8::from(checkpoint).to_string()),
        ("MESOS_HTTP_COMMAND_EXECUTOR", "0".to_owned()),
        ("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", duration::format(grace_period)),
    ];
    let when_checkpointing = [
        ("MESOS_RECOVERY_TIMEOUT", duration::format(timeouts.recovery)),
        ("MESOS_SUBSCRIPTION_BACKOFF_MAX", duration::format(timeouts.executor_reregistration)),
    ];
    let variables = always.into_iter().chain(when_checkpointing.into_iter().filter(|_| checkpoint));
    environment.extend(variables.map(|(name, value)| (name.to_owned(), value)));
    environment
}

impl Container {
    /// Returns the wait status once no process is left. An error means that nothing was started.
    pub(super) async fn run(
        mut self,
        fetcher: &Fetcher,
        signals: KillSignals,
        started: impl FnOnce(ProcessIdentity),
    ) -> Result<i32, ContainerError> {
        let (path, arguments) = self.command_line()?;
        let fetching = async {
            for uri in &self.command.uris {
                fetcher.fetch(uri, &self.sandbox, self.user.as_ref()).await?;
            }
            Ok::<_, FetchFailed>(())
        };
        if signals.destroy.run_until_cancelled(fetching).await.transpose()?.is_none() {
            return Ok(UNKNOWN_STATUS);
        }
        match self.start(&path, &arguments).await {
            Ok(process) => {
                started(process.identity.clone());
                Ok(watch(process, signals).await)
            }
            Err(error) => {
                let log = log_file(&self.sandbox, "stderr");
                _ = log.and_then(|mut log| writeln!(log, "Failed to execute '{path}': {error}"));
                Ok(EXEC_FAILED)
            }
        }
    }

    fn command_line(&mut self) -> Result<(String, Vec<String>), ContainerError> {
        if let Some(feature) = self.info.as_ref().and_then(unsupported) {
            return Err(ContainerError::Unsupported { feature });
        }
        for variable in self.command.environment.iter().flat_map(|environment| &environment.variables) {
            let secret = variable.secret.as_ref().and_then(|secret| secret.value.as_ref());
            let value =
                variable.value.clone().or(secret.map(|value| String::from_utf8_lossy(&value.data).into_owned()));
            let value = value.ok_or_else(|| ContainerError::SecretReference(variable.name.clone()))?;
            self.environment.insert(variable.name.clone(), value);
        }
        let value = self.command.value.clone().ok_or(ContainerError::NoCommand)?;
        Ok(match self.command.shell() {
            true => ("/bin/sh".into(), vec!["sh".into(), "-c".into(), value]),
            false => (value, self.command.arguments.clone()),
        })
    }

    async fn start(&self, path: &str, arguments: &[String]) -> io::Result<Process> {
        let mut attempts = 1..100;
        loop {
            let (environment, sandbox, dies_with_agent) = (&self.environment, &*self.sandbox, self.dies_with_agent);
            let user = self.user.clone();
            match Process::start(SpawnOptions { path, arguments, environment, sandbox, user, dies_with_agent }) {
                // A child that another thread forked during the fetch holds the file open until its own exec.
                Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy && attempts.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                result => return result,
            }
        }
    }
}

fn unsupported(container: &ContainerInfo) -> Option<&'static str> {
    let image = container.mesos.as_ref().is_some_and(|mesos| mesos.image.is_some());
    let features = [
        (image || container.r#type() == container_info::Type::Docker, "a container image"),
        (!container.volumes.is_empty(), "ContainerInfo.volumes"),
        (container.network_infos.iter().any(|network| network.name.is_some()), "a named network"),
    ];
    features.into_iter().find_map(|(requested, what)| requested.then_some(what))
}

pub(super) async fn watch(mut process: Process, signals: KillSignals) -> i32 {
    let mut terminated = false;
    loop {
        tokio::select! {
            _ = process.exited() => break,
            () = signals.destroy.cancelled() => break,
            () = signals.terminate.cancelled(), if !terminated => {
                process.terminate();
                terminated = true;
            }
        }
    }
    process.destroy().await
}

/// Watches an executor that an earlier agent process started.
pub(super) async fn adopt(identity: Option<ProcessIdentity>, signals: KillSignals) -> i32 {
    let Some(identity) = identity else { return UNKNOWN_STATUS };
    match Process::adopt(&identity) {
        Some(process) => watch(process, signals).await,
        None => {
            identity.kill_survivors().await;
            UNKNOWN_STATUS
        }
    }
}
