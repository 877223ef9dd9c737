//! One run of an executor: its environment, fetching its URIs, starting it, and waiting for its exit.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::v1::environment::Variable;
use mesolet_proto::v1::{CommandInfo, ContainerInfo, container_info};

use super::core::{AgentCore, Executor};
use super::fetch::Fetcher;
use super::process::{KillSignals, Process, ProcessIdentity, SpawnOptions, UNKNOWN_STATUS, log_file};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The wait status of Mesos's launch helper when it cannot run the command.
const EXEC_FAILED: i32 = 1 << 8;

pub(super) struct Container {
    pub command: CommandInfo,
    pub info: Option<ContainerInfo>,
    pub options: SpawnOptions,
    pub signals: KillSignals,
}

/// The executor's whole environment. It inherits none of the agent's variables.
pub(super) fn environment(agent: &AgentCore, executor: &Executor, sandbox: &str) -> BTreeMap<String, String> {
    let (framework, executor_id) = executor.key();
    let (timeouts, checkpoint) = (&agent.timeouts, executor.framework.checkpoint());
    let grace_period = executor.grace_period(timeouts.executor_shutdown_grace_period);
    let mut environment = agent.executor_environment.clone();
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
    let token = agent.policy.token_key.as_ref().map(|key| key.token(&executor.container));
    environment.extend(token.map(|token| ("MESOS_EXECUTOR_AUTHENTICATION_TOKEN".to_owned(), token)));
    environment
}

impl Container {
    /// Returns the wait status once no process is left. An error means that nothing was started.
    pub(super) async fn run(mut self, fetcher: &Fetcher, started: impl FnOnce(ProcessIdentity)) -> io::Result<i32> {
        let (path, arguments) = self.command_line()?;
        let fetching = async {
            for uri in &self.command.uris {
                fetcher.fetch(uri, &self.options.sandbox, self.options.user.as_ref()).await?;
            }
            io::Result::Ok(())
        };
        if self.signals.destroy.run_until_cancelled(fetching).await.transpose()?.is_none() {
            return Ok(UNKNOWN_STATUS);
        }
        match self.start(&path, &arguments).await {
            Ok(process) => {
                started(process.identity.clone());
                Ok(process.watch(self.signals).await)
            }
            Err(error) => {
                let log = log_file(&self.options.sandbox, "stderr");
                _ = log.and_then(|mut log| writeln!(log, "Failed to execute '{path}': {error}"));
                Ok(EXEC_FAILED)
            }
        }
    }

    fn command_line(&mut self) -> io::Result<(String, Vec<String>)> {
        if let Some(feature) = self.info.as_ref().and_then(unsupported) {
            let message = format!("the local Mesos runs plain processes, and cannot provide {feature}");
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        for Variable { name, value, secret, .. } in self.command.environment.iter().flat_map(|it| &it.variables) {
            let secret = secret.as_ref().and_then(|secret| secret.value.as_ref());
            let value = value.clone().or(secret.map(|value| String::from_utf8_lossy(&value.data).into_owned()));
            let unresolved = || io::Error::other(format!("no secret resolver for the variable '{name}'"));
            self.options.environment.insert(name.clone(), value.ok_or_else(unresolved)?);
        }
        let value = self.command.value.clone().ok_or_else(|| io::Error::other("CommandInfo.value is not set"))?;
        Ok(match self.command.shell() {
            true => ("/bin/sh".into(), vec!["sh".into(), "-c".into(), value]),
            false => (value, self.command.arguments.clone()),
        })
    }

    async fn start(&self, path: &str, arguments: &[String]) -> io::Result<Process> {
        let mut attempts = 1..100;
        loop {
            match Process::start(path, arguments, &self.options) {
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
