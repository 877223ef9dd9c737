//! One run of an executor: its environment, the fetch, the start, and the wait for its end.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::v1::{CommandInfo, ContainerInfo, container_info};
use tokio_util::sync::CancellationToken;

use super::core::{Agent, Executor};
use super::fetch::Fetcher;
use super::process::{Account, Identity, Process, Program, UNKNOWN_STATUS, log_file};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The wait status of Mesos's launch helper when it cannot run the command.
const EXEC_FAILED: i32 = 1 << 8;

#[derive(Clone, Default)]
pub(super) struct Signals {
    pub terminate: CancellationToken,
    pub destroy: CancellationToken,
}

pub(super) struct Container {
    pub command: CommandInfo,
    pub isolation: Option<ContainerInfo>,
    pub environment: BTreeMap<String, String>,
    pub sandbox: PathBuf,
    pub account: Option<Account>,
    pub dies_with_agent: bool,
}

/// All that an executor is told. Nothing of the agent's own environment reaches it.
pub(super) fn environment(
    agent: &Agent,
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
    /// Returns the wait status once no process is left, or why nothing was started.
    pub(super) async fn run(
        mut self,
        fetcher: &Fetcher,
        signals: Signals,
        started: impl FnOnce(Identity),
    ) -> Result<i32, String> {
        let (path, arguments) = self.command_line()?;
        let fetching = async {
            for uri in &self.command.uris {
                fetcher.fetch(uri, &self.sandbox, self.account.as_ref()).await?;
            }
            Ok::<_, String>(())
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

    fn command_line(&mut self) -> Result<(String, Vec<String>), String> {
        if let Some(wish) = self.isolation.as_ref().and_then(unsupported) {
            return Err(format!("the local Mesos runs plain processes, and cannot provide {wish}"));
        }
        for variable in self.command.environment.iter().flat_map(|environment| &environment.variables) {
            let secret = variable.secret.as_ref().and_then(|secret| secret.value.as_ref());
            let value =
                variable.value.clone().or(secret.map(|value| String::from_utf8_lossy(&value.data).into_owned()));
            let value = value.ok_or_else(|| format!("no secret resolver for the variable '{}'", variable.name))?;
            self.environment.insert(variable.name.clone(), value);
        }
        let value = self.command.value.clone().ok_or("CommandInfo.value is not set")?;
        Ok(match self.command.shell() {
            true => ("/bin/sh".into(), vec!["sh".into(), "-c".into(), value]),
            false => (value, self.command.arguments.clone()),
        })
    }

    async fn start(&self, path: &str, arguments: &[String]) -> io::Result<Process> {
        let mut attempts = 1..100;
        loop {
            let (environment, sandbox, dies_with_agent) = (&self.environment, &*self.sandbox, self.dies_with_agent);
            let account = self.account.clone();
            match Process::start(Program { path, arguments, environment, sandbox, account, dies_with_agent }) {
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
    let wishes = [
        (image || container.r#type() == container_info::Type::Docker, "a container image"),
        (!container.volumes.is_empty(), "ContainerInfo.volumes"),
        (container.network_infos.iter().any(|network| network.name.is_some()), "a named network"),
    ];
    wishes.into_iter().find_map(|(wished, what)| wished.then_some(what))
}

pub(super) async fn watch(mut process: Process, signals: Signals) -> i32 {
    let mut asked = false;
    loop {
        tokio::select! {
            _ = process.exited() => break,
            () = signals.destroy.cancelled() => break,
            () = signals.terminate.cancelled(), if !asked => {
                process.terminate();
                asked = true;
            }
        }
    }
    process.destroy().await
}

/// Watches an executor that an earlier agent started.
pub(super) async fn adopt(identity: Option<Identity>, signals: Signals) -> i32 {
    let Some(identity) = identity else { return UNKNOWN_STATUS };
    match Process::adopt(&identity) {
        Some(process) => watch(process, signals).await,
        None => {
            identity.kill_survivors().await;
            UNKNOWN_STATUS
        }
    }
}
