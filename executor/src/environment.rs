//! The environment variables that the agent sets for an executor.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use mesolet_proto::client::{OwnAgent, Settings};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::{AgentId, ExecutorId, FrameworkId};

use crate::Error;

const DEFAULT_RECOVERY_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const DEFAULT_SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Environment {
    pub(crate) framework: FrameworkId,
    pub(crate) executor: ExecutorId,
    pub(crate) agent: AgentId,
    /// The ID of the Mesos container that the executor runs in.
    pub(crate) container: String,
    pub(crate) sandbox: PathBuf,
    pub(crate) agent_address: Option<SocketAddr>,
    pub(crate) endpoint: Endpoint,
    pub(crate) client: Settings,
    /// `None` if the framework does not checkpoint: the agent will then not let the executor resubscribe.
    pub(crate) recovery_timeout: Option<Duration>,
    pub(crate) shutdown_grace: Duration,
}

impl Environment {
    pub(crate) fn of_process() -> Result<Self, Error> {
        Self::read(|name| std::env::var(name).ok())
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Self, Error> {
        let optional = |name: &str| variable(name).filter(|value| !value.is_empty());
        let required = |name: &'static str| optional(name).ok_or(Error::NotUnderMesos(name));
        let on = |name| matches!(optional(name).as_deref(), Some("1" | "true"));
        let duration = |name: &'static str, default| match optional(name) {
            None => Ok(default),
            Some(text) => mesolet_proto::duration::parse(&text).map_err(|error| Error::Variable(name, error.into())),
        };
        let framework = required("MESOS_FRAMEWORK_ID")?.into();
        let sandbox = PathBuf::from(required("MESOS_DIRECTORY")?);
        let address = required("MESOS_AGENT_ENDPOINT")?;
        let OwnAgent { endpoint, settings } = OwnAgent::new(&address, &variable)
            .map_err(|error| Error::Variable("MESOS_AGENT_ENDPOINT", error.into()))?;
        let recovery_timeout = duration("MESOS_RECOVERY_TIMEOUT", DEFAULT_RECOVERY_TIMEOUT)?;
        Ok(Self {
            framework,
            executor: required("MESOS_EXECUTOR_ID")?.into(),
            agent: optional("MESOS_SLAVE_ID").unwrap_or_default().into(),
            // A sandbox is `…/runs/CONTAINER`.
            container: sandbox.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            sandbox,
            agent_address: address.parse().ok(),
            endpoint,
            client: settings,
            recovery_timeout: on("MESOS_CHECKPOINT").then_some(recovery_timeout),
            shutdown_grace: duration("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", DEFAULT_SHUTDOWN_GRACE)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(more: &[(&str, &str)]) -> Result<Environment, Error> {
        let base = [
            ("MESOS_FRAMEWORK_ID", "f"),
            ("MESOS_EXECUTOR_ID", "e"),
            ("MESOS_DIRECTORY", "/var/mesos/runs/c-1"),
            ("MESOS_AGENT_ENDPOINT", "10.0.0.1:5051"),
            ("MESOS_RECOVERY_TIMEOUT", "1.5mins"),
        ];
        Environment::read(|name| {
            more.iter().chain(&base).find(|(key, _)| *key == name).map(|(_, value)| (*value).into())
        })
    }

    #[test]
    fn only_a_checkpointing_executor_has_a_recovery_timeout() {
        assert_eq!(read(&[("MESOS_CHECKPOINT", "0")]).unwrap().recovery_timeout, None);
        let environment = read(&[("MESOS_CHECKPOINT", "1")]).unwrap();
        assert_eq!(
            (environment.recovery_timeout, environment.container.as_str()),
            (Some(Duration::from_secs(90)), "c-1")
        );
    }

    #[test]
    fn a_missing_or_bad_variable_is_named() {
        for (name, value) in [("MESOS_EXECUTOR_ID", ""), ("MESOS_RECOVERY_TIMEOUT", "soon")] {
            assert!(read(&[(name, value)]).unwrap_err().to_string().contains(name));
        }
    }
}
