//! Probes and lifecycle hooks.
//!
//! - `schedule`: when each probe runs, and how its thresholds turn results into a state.
//! - `check`: runs a probe once. `hooks`: runs `postStart` and `preStop`.
//! - `tcp`, `http`, `grpc`: the network handlers. `error`: why a handler failed.

mod check;
mod error;
mod grpc;
mod hooks;
mod http;
mod schedule;
mod tcp;

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Container;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_runtime::{ContainerId, Runtime};
use tokio_util::sync::CancellationToken;

use self::error::HandlerError;
pub(crate) use self::hooks::run as run_hook;
pub(crate) use self::schedule::watch;
use crate::events::EventRecorder;

/// The Kubernetes version in the user agent.
const VERSION: &str = "1.34";

/// The running container that a probe or hook acts on.
pub(crate) struct ProbeTarget<'a> {
    pub(crate) runtime: &'a dyn Runtime,
    pub(crate) id: &'a ContainerId,
    pub(crate) container: &'a Container,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) events: EventRecorder,
    /// Cancelled when the pod begins to stop. From then on only readiness is probed.
    pub(crate) stopping: &'a CancellationToken,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum ProbeResult {
    Success,
    /// A success that raises a warning event.
    Warning(String),
    Failure(String),
    /// The probe could not be run, which counts as neither a success nor a failure.
    Unknown(String),
}

impl ProbeTarget<'_> {
    /// Resolves a handler's host and port to `host:port`. The host defaults to the pod's address.
    fn address(&self, host: Option<&str>, port: &IntOrString) -> Result<String, HandlerError> {
        let mut ports = self.container.ports.iter().flatten();
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => match ports.find(|port| port.name.as_ref() == Some(name)) {
                Some(port) => port.container_port,
                None => name.parse().map_err(|_| HandlerError::UnknownPort(name.clone()))?,
            },
        };
        let port = u16::try_from(number).ok().filter(|port| *port > 0).ok_or(HandlerError::InvalidPort(number))?;
        let host = host.filter(|host| !host.is_empty()).map(str::to_owned).or(self.ip.map(|ip| ip.to_string()));
        match host.ok_or(HandlerError::NoAddress)? {
            host if host.contains(':') => Ok(format!("[{host}]:{port}")),
            host => Ok(format!("{host}:{port}")),
        }
    }
}

fn positive_or(field: Option<i32>, default: u64) -> u64 {
    field.and_then(|value| u64::try_from(value).ok()).filter(|value| *value > 0).unwrap_or(default)
}
