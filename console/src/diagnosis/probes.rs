//! Diagnoses a container that a probe kills or keeps unready.

use k8s_openapi::api::core::v1::{Container, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_contract::{ContainerState, ContainerSummary, Role};

use super::observation::PodObservation;
use super::with_detail;
use crate::report::{Diagnosis, PodHealth, TimelineEntry};

#[derive(Clone, Copy)]
pub(super) enum ProbeKind {
    Liveness,
    Readiness,
    Startup,
}

impl ProbeKind {
    pub(super) fn of(self, spec: &Container) -> Option<&Probe> {
        match self {
            Self::Liveness => spec.liveness_probe.as_ref(),
            Self::Readiness => spec.readiness_probe.as_ref(),
            Self::Startup => spec.startup_probe.as_ref(),
        }
    }
}

impl std::fmt::Display for ProbeKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Liveness => "liveness",
            Self::Readiness => "readiness",
            Self::Startup => "startup",
        })
    }
}

impl PodObservation<'_> {
    pub(super) fn unready_by_probe(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let is_unready = container.state == ContainerState::Running && !container.ready && container.role != Role::Init;
        let spec = self.spec(container).filter(|_| is_unready)?;
        let mut kinds = [ProbeKind::Readiness, ProbeKind::Startup].into_iter().filter(|kind| kind.of(spec).is_some());
        let (kind, verb) = match self.events {
            Some(_) => (kinds.find(|kind| self.probe_failure(container, *kind).is_some())?, "fails"),
            None => (kinds.next()?, "has not passed"),
        };
        let message = format!("container {} runs, but {verb} its {kind} probe", container.name);
        Some(self.add_probe_details(container, kind, Diagnosis::new(PodHealth::Unready, "probe-failing", message)))
    }

    /// The output of the probe's latest failure.
    fn probe_failure(&self, container: &ContainerSummary, kind: ProbeKind) -> Option<&str> {
        let is_failure =
            |it: &TimelineEntry| it.reason == "Unhealthy" && it.message.to_lowercase().starts_with(&kind.to_string());
        let message = &self.recent_event(Some(&container.name), is_failure)?.message;
        Some(message.split_once(':').map_or(message, |(_, output)| output))
    }

    /// Adds the probe's output to the message, and the fixes.
    pub(super) fn add_probe_details(
        &self,
        container: &ContainerSummary,
        kind: ProbeKind,
        diagnosis: Diagnosis,
    ) -> Diagnosis {
        let target = self.spec(container).and_then(|spec| kind.of(spec)).map(describe).unwrap_or_default();
        let message = with_detail(diagnosis.message.clone(), self.probe_failure(container, kind).unwrap_or_default());
        let fix_if_slow = match kind {
            ProbeKind::Liveness => {
                "If it is only slow, raise the probe's timeoutSeconds or failureThreshold, or add a startupProbe."
            }
            _ => "If it is only slow, raise the probe's timeoutSeconds or failureThreshold.",
        };
        let logs = if self.has_logs { format!(" See {}.", self.logs(container)) } else { String::new() };
        Diagnosis { message, ..diagnosis }
            .fix(format!("Make the program pass its {kind}Probe{target}, or correct the probe.{logs}"))
            .fix(fix_if_slow)
    }
}

/// Leaves out the probe's command, query and headers, which may hold secrets.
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
