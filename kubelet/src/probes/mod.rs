//! Probes and lifecycle hooks: the ways in which the kubelet reaches into a container.
//!
//! - `schedule`: when each probe runs, and what a series of outcomes means.
//! - `check`: one try of a probe; `http` and `grpc` are two of its kinds.
//! - `hooks`: `postStart` and `preStop`.

mod check;
mod grpc;
mod hooks;
mod http;
mod schedule;

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Container;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_runtime::{ContainerId, Runtime};
use tokio_util::sync::CancellationToken;

pub(crate) use self::hooks::run as run_hook;
pub(crate) use self::schedule::watch;
use crate::events::EventRecorder;

/// The Kubernetes version that user agents name.
const VERSION: &str = "1.34";

/// One run of a container.
pub(crate) struct Subject<'a> {
    pub(crate) runtime: &'a dyn Runtime,
    pub(crate) id: &'a ContainerId,
    pub(crate) container: &'a Container,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) events: EventRecorder,
    /// Cancelled when the pod begins to stop. From then on only readiness is probed.
    pub(crate) stopping: &'a CancellationToken,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Outcome {
    Passed,
    /// Passed, with something to say.
    Warned(String),
    Failed(String),
    /// It could not be tried, which counts neither way.
    Errored(String),
}

impl Subject<'_> {
    /// As `host:port`.
    fn address(&self, host: Option<&str>, port: &IntOrString) -> Result<String, String> {
        let mut ports = self.container.ports.iter().flatten();
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => match ports.find(|port| port.name.as_ref() == Some(name)) {
                Some(port) => port.container_port,
                None => name.parse().map_err(|_| format!("the container has no port named {name:?}"))?,
            },
        };
        let port =
            u16::try_from(number).ok().filter(|port| *port > 0).ok_or(format!("invalid port number: {number}"))?;
        let host = host.filter(|host| !host.is_empty()).map(str::to_owned).or(self.ip.map(|ip| ip.to_string()));
        match host.ok_or("the pod has no address")? {
            host if host.contains(':') => Ok(format!("[{host}]:{port}")),
            host => Ok(format!("{host}:{port}")),
        }
    }
}
