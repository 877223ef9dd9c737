//! A container that a probe kills or keeps unready.

use k8s_openapi::api::core::v1::{Container, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_contract::{ContainerState, ContainerSummary, Role};

use super::containers::Evidence;
use super::with;
use crate::operator::{Diagnosis, Entry, State};

impl Evidence<'_> {
    pub(super) fn unready(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let waits = container.state == ContainerState::Running && !container.ready && container.role != Role::Init;
        let spec = self.spec(container).filter(|_| waits)?;
        let mut kinds = ["readiness", "startup"].into_iter().filter(|kind| probe_of(spec, kind).is_some());
        let (kind, verb) = match self.events {
            Some(_) => (kinds.find(|kind| self.probe_failure(container, kind).is_some())?, "fails"),
            None => (kinds.next()?, "has not passed"),
        };
        let message = format!("container {} runs, but {verb} its {kind} probe", container.name);
        Some(self.probe(container, kind, Diagnosis::new(State::Unready, "probe-failing", message)))
    }

    fn probe_failure(&self, container: &ContainerSummary, kind: &str) -> Option<&str> {
        let is_it = |it: &Entry| it.reason == "Unhealthy" && it.message.to_lowercase().starts_with(kind);
        let message = &self.event(Some(&container.name), is_it)?.message;
        Some(message.split_once(':').map_or(message, |(_, output)| output))
    }

    /// Adds what the probe said, and the fixes.
    pub(super) fn probe(&self, container: &ContainerSummary, kind: &str, diagnosis: Diagnosis) -> Diagnosis {
        let asks = self.spec(container).and_then(|spec| probe_of(spec, kind)).map(describe).unwrap_or_default();
        let message = with(diagnosis.message.clone(), self.probe_failure(container, kind).unwrap_or_default());
        let slow = match kind {
            "liveness" => {
                "If it is only slow, raise the probe's timeoutSeconds or failureThreshold, or add a startupProbe."
            }
            _ => "If it is only slow, raise the probe's timeoutSeconds or failureThreshold.",
        };
        let logs = if self.has_logs { format!(" See {}.", self.logs(container)) } else { String::new() };
        Diagnosis { message, ..diagnosis }
            .fix(format!("Make the program pass its {kind}Probe{asks}, or correct the probe.{logs}"))
            .fix(slow)
    }
}

fn probe_of<'a>(spec: &'a Container, kind: &str) -> Option<&'a Probe> {
    match kind {
        "liveness" => spec.liveness_probe.as_ref(),
        "startup" => spec.startup_probe.as_ref(),
        _ => spec.readiness_probe.as_ref(),
    }
}

/// Without its command, query or headers, which may hold secrets.
fn describe(probe: &Probe) -> String {
    let port = |port: &IntOrString| match port {
        IntOrString::Int(number) => number.to_string(),
        IntOrString::String(name) => name.clone(),
    };
    match (&probe.http_get, &probe.tcp_socket, &probe.grpc) {
        (Some(get), ..) => {
            let path = get.path.as_deref().and_then(|path| path.split('?').next()).unwrap_or("/");
            format!(" (GET {path} on port {})", port(&get.port))
        }
        (_, Some(socket), _) => format!(" (TCP port {})", port(&socket.port)),
        (.., Some(grpc)) => format!(" (gRPC on port {})", grpc.port),
        _ => String::new(),
    }
}
