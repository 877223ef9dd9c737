//! Diagnoses a pod that the kubelet has reported on: from its containers' states, and its events if there are any.
//!
//! Kubernetes gives several kinds of Event the same reason (`Failed`, `Killing`, `Unhealthy`), and has no field for the
//! step or the probe. Those are told apart by their messages, which have the upstream kubelet's wording.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, Pod, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_contract::{ContainerRole, ContainerState, ContainerSummary, Phase, Redactor, StatusSummary, StatusUpdate};
use mesolet_pod::{PodExt, RestartPolicy};

use super::resize::with_unfinished_resize;
use super::{task, unsupported, with_detail};
use crate::report::PodHealth::{Failed, Failing, Running, Starting, Succeeded, Unready};
use crate::report::{Diagnosis, TimelineEntry};

/// A container that has run this long since its last exit counts as recovered.
const STABLE_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// An event that repeats is written at least every five minutes, and restarts are at most as far apart.
const MAX_EVENT_AGE: SignedDuration = SignedDuration::from_mins(11);
/// A pod that has had no sandbox for this long counts as failing.
const SANDBOX_OVERDUE_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// The exit codes after SIGKILL and SIGTERM.
const KILLED_CODES: [i32; 2] = [137, 143];
const KILLING_PROBES: [ProbeKind; 2] = [ProbeKind::Liveness, ProbeKind::Startup];

/// What the kubelet has reported about a pod, through its task's status or through the API server.
pub(crate) struct PodObservation<'a> {
    now: Timestamp,
    pod: &'a Pod,
    node: &'a str,
    summary: &'a StatusSummary,
    ready: Option<bool>,
    /// When any container last exited.
    pub(crate) last_exit: Option<Timestamp>,
    /// The pod's Events, sorted by time. `None` if they were not read from an API server.
    pub(crate) events: Option<&'a [TimelineEntry]>,
    /// Whether fixes may suggest `kubectl`.
    pub(crate) has_api_server: bool,
    /// False for a finished pod whose node has removed its logs.
    pub(crate) has_logs: bool,
}

impl<'a> PodObservation<'a> {
    /// `None` if the status says nothing of the containers. It starts with no events, an API server, and logs.
    pub(crate) fn new(now: Timestamp, pod: &'a Pod, node: &'a str, status: &'a StatusUpdate) -> Option<Self> {
        let (summary, ready, last_exit) = (status.summary.as_ref()?, status.healthy, last_exit(pod));
        Some(Self { now, pod, node, summary, ready, last_exit, events: None, has_api_server: true, has_logs: true })
    }

    pub(crate) fn diagnose(&self) -> Diagnosis {
        let Self { summary, node, .. } = self;
        if summary.phase == Phase::Succeeded {
            return Diagnosis::new(Succeeded, "completed", "its containers have completed");
        } else if let Some(reason) = &summary.reason {
            return self.pod_failure(reason);
        }
        let containers = || summary.containers.iter();
        match (containers().find_map(|it| self.cannot_create(it).or_else(|| self.exit_failure(it))), summary.phase) {
            (Some(failure), Phase::Failed) => Diagnosis { state: Failed, ..failure },
            (Some(failure), _) => failure,
            (None, Phase::Failed) => Diagnosis::new(Failed, "stopped", "its containers were stopped"),
            (None, _) if self.ready == Some(true) => {
                let restarts: u32 = containers().map(|it| it.restarts).sum();
                let restarts = if restarts > 0 { format!("; restarts so far: {restarts}") } else { String::new() };
                let running = Diagnosis::new(Running, "running", format!("it runs on {node}, and is ready{restarts}"));
                with_unfinished_resize(running, self.pod, node)
            }
            (None, _) => containers().find_map(|it| self.unready_by_probe(it)).unwrap_or_else(|| self.still_starting()),
        }
    }

    /// Adds the fixes for something that the runtime lacks, if the diagnosis is about that, and else the `usual` one.
    fn with_fixes(&self, diagnosis: Diagnosis, usual: impl Into<String>) -> Diagnosis {
        match unsupported::fixes(&diagnosis.message, self.pod, self.node) {
            Some(fixes) => fixes.into_iter().fold(diagnosis, Diagnosis::fix),
            None => diagnosis.fix(usual),
        }
    }

    /// The pod has failed as a whole, for this `status.reason`.
    fn pod_failure(&self, reason: &str) -> Diagnosis {
        let detail = self.summary.message.as_deref().unwrap_or_default();
        let failed = |cause, what: String| Diagnosis::new(Failed, cause, with_detail(what, detail));
        match reason {
            "Evicted" => failed("evicted", format!("it was evicted from {}", self.node)).fix(
                "Request as much memory and ephemeral-storage as it uses: pods furthest over their request go first.",
            ),
            "Preempting" => failed("evicted", format!("it had to make room on {}", self.node))
                .fix("Leave room on the node for the critical pods that name it."),
            _ if reason.starts_with("OutOf") || matches!(reason, "NodeAffinity" | "NodePorts" | "TaintToleration") => {
                let refused = failed("refused", format!("it does not fit {} ({reason})", self.node));
                // A bound pod does not show whether it was created with its nodeName.
                match reason {
                    "NodePorts" if detail.contains("reserved for") => {
                        refused.fix("Choose another hostPort, or reach the pod through a Service.")
                    }
                    "NodePorts" => {
                        refused.fix(format!("Stop what holds the port on {}, or choose another hostPort.", self.node))
                    }
                    _ => refused
                        .fix("Change what is named in the pod, or free it on the node.")
                        .fix("Or, if its manifest has a nodeName, remove that."),
                }
            }
            "DeadlineExceeded" => {
                failed("deadline", "it ran for longer than allowed".to_owned()).fix("Raise activeDeadlineSeconds.")
            }
            // The scheduler wrote this status, since the task ended without one from the kubelet.
            _ if reason.starts_with("Task") => task::failed(detail),
            _ => self.with_fixes(
                failed("refused", format!("{} refused or ended it ({reason})", self.node)),
                "Change what is named in the pod, or the kubelet's flag that forbids it.",
            ),
        }
    }

    /// `Some` if the container cannot be created.
    fn cannot_create(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let ContainerState::Waiting { reason, message } = &container.state else { return None };
        let (name, node) = (&container.name, self.node);
        let image = self.spec(container).and_then(|spec| spec.image.as_deref()).unwrap_or_default();
        let failing = |cause, what: String, detail| Diagnosis::new(Failing, cause, with_detail(what, detail));
        Some(match reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" | "ImageInspectError" | "RegistryUnavailable" => {
                let event = self.recent_event(Some(name), |it| it.message.starts_with("Failed to pull"));
                let detail = event.map_or(message, |event| &event.message);
                failing("image-missing", format!("container {name} cannot get its image {image}"), detail)
                    .fix(format!("Check the image's name and tag, and that {node} reaches its registry."))
                    .fix("For a private registry, give the pod imagePullSecrets.")
                    .fix("For an image that was loaded onto the node, set imagePullPolicy: IfNotPresent.")
            }
            "ErrImageNeverPull" => {
                let what = format!("{node} lacks the image {image}, and container {name} may not pull it");
                failing("image-missing", what, "")
                    .fix("Load the image on the node; on a local cluster, with `mesolet local load`.")
                    .fix("Or set imagePullPolicy: IfNotPresent.")
            }
            "InvalidImageName" => failing("image-missing", format!("container {name} names no valid image"), message)
                .fix("Write the image as [REGISTRY/]NAME[:TAG], in lower case."),
            "CreateContainerConfigError" => self.with_fixes(
                failing("configuration", format!("container {name} cannot be set up"), message),
                "Create the ConfigMap, Secret or key that it lacks, or correct its securityContext.",
            ),
            "CreateContainerError" | "RunContainerError" => {
                failing("start-error", format!("the runtime cannot start container {name}"), message)
                    .fix("Check its command, mounts and user against the image.")
            }
            _ => return None,
        })
    }

    /// `Some` if the container has failed, or keeps exiting.
    fn exit_failure(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let (name, last) = (&container.name, container.last_exit.as_ref());
        let was_killed_by = |kind: ProbeKind| {
            let phrase = format!("failed {kind} probe");
            self.recent_event(Some(name), |it| it.reason == "Killing" && it.message.contains(&phrase)).is_some()
        };
        let killed_by = KILLING_PROBES.into_iter().find(|kind| was_killed_by(*kind));
        let pod_failed = self.summary.phase == Phase::Failed;
        let (policy, spec) = (self.pod.restart_policy(), self.pod.containers().iter().find(|it| it.name == *name));
        let policy = spec.map_or(policy, |spec| policy.for_container(spec));
        let may_end = container.role == ContainerRole::Init || policy != RestartPolicy::Always;
        let (code, reason, detail) = match &container.state {
            ContainerState::Exited { .. } if pod_failed && container.role == ContainerRole::Sidecar => return None,
            ContainerState::Exited { code: 0, .. } if container.restarts == 0 || pod_failed || may_end => return None,
            ContainerState::Exited { code, reason, message } => (*code, reason.as_str(), message.as_str()),
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => (last?.code, &*last?.reason, ""),
            ContainerState::Waiting { .. } | ContainerState::Running => {
                let recent = self.last_exit.is_some_and(|time| self.now.duration_since(time) < STABLE_AFTER);
                let significant = container.restarts > 1 || killed_by.is_some() || last?.reason == "OOMKilled";
                (recent && significant).then_some((last?.code, &*last?.reason, ""))?
            }
        };
        let restarts = container.restarts;
        let suffix = if restarts > 0 { format!(" (restarts: {restarts})") } else { String::new() };
        let failing = |cause, what: String| Diagnosis::new(Failing, cause, format!("container {name} {what}{suffix}"));
        let spec = self.spec(container);
        // With no events to say so, an exit by a signal is attributed to a probe that could have caused it.
        let suspect = spec.and_then(|spec| KILLING_PROBES.into_iter().find(|kind| kind.of(spec).is_some()));
        let suspect = suspect.filter(|_| self.events.is_none() && KILLED_CODES.contains(&code));
        Some(match (reason, killed_by, suspect) {
            ("OOMKilled", ..) => match spec.and_then(|spec| spec.resources.as_ref()?.limits.as_ref()?.get("memory")) {
                Some(limit) => failing("out-of-memory", format!("was killed at its memory limit of {}", limit.0))
                    .fix(format!("Raise resources.limits.memory of {name} above {}, or make it use less.", limit.0)),
                None => failing("out-of-memory", "was killed for lack of memory".to_owned()).fix(format!(
                    "Request the memory that {name} needs. It has no limit of its own, so it met the pod's, that of \
                     --contain-pods, or the node's."
                )),
            },
            ("StartError" | "ContainerCannotRun", ..) => {
                let event = self.recent_event(Some(name), |it| it.reason == "Failed");
                failing("start-error", with_detail("cannot be started", event.map_or(detail, |event| &event.message)))
                    .fix("Check that its command exists in the image and can be run by its user.")
            }
            (_, Some(kind), _) => {
                self.with_probe(container, kind, failing("probe-failing", format!("is killed by its {kind} probe")))
            }
            (.., Some(kind)) => {
                let what = format!("was killed with code {code}, most likely by its {kind} probe");
                self.with_probe(container, kind, failing("probe-failing", what))
            }
            _ if code == 0 => failing("crash-loop", "keeps exiting with code 0, and is restarted".to_owned())
                .fix("Keep its program in the foreground. For work that ends, use a Job or restartPolicy: OnFailure."),
            _ => {
                let looping = restarts > 0 && !pod_failed;
                let (cause, verb) =
                    if looping { ("crash-loop", "keeps exiting") } else { ("container-failed", "exited") };
                let diagnosis = failing(cause, format!("{verb} with code {code}")).fix(if self.has_logs {
                    format!("Fix what the program complains of: read {}.", self.logs(container))
                } else {
                    format!("Run it again to see what the program complains of: {} no longer has its logs.", self.node)
                });
                match code {
                    126 | 127 => diagnosis.fix("A shell gives that code for a command that it cannot find or run."),
                    _ => diagnosis,
                }
            }
        })
    }

    /// For a pod that is not ready, though no container has failed.
    fn still_starting(&self) -> Diagnosis {
        let (node, containers) = (self.node, &self.summary.containers);
        let any_started = containers.iter().any(|it| !matches!(it.state, ContainerState::Waiting { .. }));
        let setup_reasons = ["FailedMount", "FailedCreatePodSandBox", "FailedCreatePodContainer"];
        let setup_failure =
            self.recent_event(None, |it| setup_reasons.contains(&it.reason.as_str())).filter(|_| !any_started);
        let initializing =
            containers.iter().find(|it| it.role == ContainerRole::Init && it.state == ContainerState::Running);
        let gated = self.pod.pod_spec().readiness_gates.as_ref().is_some_and(|gates| !gates.is_empty());
        match (setup_failure, initializing) {
            (Some(event), _) if event.reason == "FailedMount" => {
                Diagnosis::new(Failing, "volume", with_detail("a volume cannot be set up", &event.message))
                    .fix("Create the ConfigMap, Secret or path that the volume names. The pod then starts by itself.")
            }
            (Some(event), _) => {
                let what = with_detail("its sandbox cannot be made", &event.message);
                self.with_fixes(Diagnosis::new(Failing, "sandbox", what), self.doctor_fix())
            }
            _ if !any_started && self.is_sandbox_overdue() => {
                let what = format!("{node} has not set up its volumes and sandbox in over a minute");
                let overdue = Diagnosis::new(Failing, "sandbox", what);
                let name = self.pod.full_name();
                overdue.fix(match self.events {
                    Some(_) => self.doctor_fix(),
                    None => format!("The pod's events say why: run `mesolet why {name}` with a kubeconfig."),
                })
            }
            (_, Some(init)) => {
                Diagnosis::new(Starting, "starting", format!("its init container {} has not finished", init.name))
                    .fix(format!("If that lasts, read {}.", self.logs(init)))
            }
            _ if self.summary.phase != Phase::Running => {
                let what = format!("{node} is setting up its volumes, sandbox and images");
                let detail = self.summary.message.as_deref().unwrap_or_default();
                Diagnosis::new(Starting, "starting", with_detail(what, detail))
            }
            _ if gated && containers.iter().all(|it| it.ready || it.role == ContainerRole::Init) => {
                Diagnosis::new(Unready, "readiness-gate", "its containers are ready, but a readiness gate is not")
                    .fix("Look at the controller that sets the conditions in its readinessGates.")
            }
            _ => Diagnosis::new(Unready, "starting", format!("it runs on {node}, and is not ready")),
        }
    }

    fn is_sandbox_overdue(&self) -> bool {
        let conditions = self.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let mut unmet = conditions.filter(|it| it.type_ == "PodReadyToStartContainers" && it.status == "False");
        let since = unmet.find_map(|it| it.last_transition_time.as_ref());
        since.is_some_and(|time| self.now.duration_since(time.0) > SANDBOX_OVERDUE_AFTER)
    }

    fn doctor_fix(&self) -> String {
        format!("Run `mesolet doctor` on {}, which checks its runtime, cgroups and network plugins.", self.node)
    }

    fn unready_by_probe(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let is_unready =
            container.state == ContainerState::Running && !container.ready && container.role != ContainerRole::Init;
        let spec = self.spec(container).filter(|_| is_unready)?;
        let mut kinds = [ProbeKind::Readiness, ProbeKind::Startup].into_iter().filter(|kind| kind.of(spec).is_some());
        let (kind, verb) = match self.events {
            Some(_) => (kinds.find(|kind| self.probe_failure(container, *kind).is_some())?, "fails"),
            None => (kinds.next()?, "has not passed"),
        };
        let message = format!("container {} runs, but {verb} its {kind} probe", container.name);
        Some(self.with_probe(container, kind, Diagnosis::new(Unready, "probe-failing", message)))
    }

    /// The output of the probe's latest failure.
    fn probe_failure(&self, container: &ContainerSummary, kind: ProbeKind) -> Option<&str> {
        let is_failure =
            |it: &TimelineEntry| it.reason == "Unhealthy" && it.message.to_lowercase().starts_with(&kind.to_string());
        let message = &self.recent_event(Some(&container.name), is_failure)?.message;
        Some(message.split_once(':').map_or(message, |(_, output)| output))
    }

    /// Adds the probe's output to the message, and the fixes.
    fn with_probe(&self, container: &ContainerSummary, kind: ProbeKind, diagnosis: Diagnosis) -> Diagnosis {
        let target = self.spec(container).and_then(|spec| kind.of(spec)).map(describe).unwrap_or_default();
        let message = with_detail(diagnosis.message.clone(), self.probe_failure(container, kind).unwrap_or_default());
        let or_startup = if matches!(kind, ProbeKind::Liveness) { ", or add a startupProbe" } else { "" };
        let logs = if self.has_logs { format!(" See {}.", self.logs(container)) } else { String::new() };
        Diagnosis { message, ..diagnosis }
            .fix(format!("Make the program pass its {kind}Probe{target}, or correct the probe.{logs}"))
            .fix(format!("If it is only slow, raise the probe's timeoutSeconds or failureThreshold{or_startup}."))
    }

    fn spec(&self, container: &ContainerSummary) -> Option<&Container> {
        self.pod.all_containers().find(|spec| spec.name == container.name)
    }

    /// The latest event about a container, or about the pod itself, that passes `test`, unless it is too old.
    fn recent_event(&self, container: Option<&str>, test: impl Fn(&TimelineEntry) -> bool) -> Option<&TimelineEntry> {
        let mut recent = self.events?.iter().rev().take_while(|it| self.now.duration_since(it.time) < MAX_EVENT_AGE);
        recent.find(|it| it.container.as_deref() == container && test(it))
    }

    /// Where a container's logs can be read, as a phrase for a fix.
    fn logs(&self, container: &ContainerSummary) -> String {
        let (pod, name) = (self.pod.full_name(), &container.name);
        if self.has_api_server {
            let restarted = container.state == ContainerState::Running && container.restarts > 0;
            let previous = if restarted { " --previous" } else { "" };
            format!("`kubectl logs -n {} {} -c {name}{previous}`", pod.namespace, pod.name)
        } else {
            format!("the files in /var/log/pods/{}_{}*/{name} on {}", pod.namespace, pod.name, self.node)
        }
    }
}

/// The status that the kubelet wrote to the API server. `None` until that has containers, or a reason for having none.
pub(crate) fn stored_status(pod: &Pod, redactor: &Redactor) -> Option<StatusUpdate> {
    let status = StatusUpdate::of_pod(pod, pod.status.as_ref()?, redactor);
    let summary = status.summary.as_ref()?;
    (!summary.containers.is_empty() || summary.reason.is_some()).then_some(status)
}

pub(crate) fn total_restarts(status: &StatusUpdate) -> u32 {
    status.summary.iter().flat_map(|summary| &summary.containers).map(|container| container.restarts).sum()
}

fn last_exit(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?;
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let ends = containers.filter_map(|it| it.last_state.as_ref()?.terminated.as_ref()?.finished_at.as_ref());
    ends.map(|time| time.0).max()
}

#[derive(Clone, Copy, Debug)]
enum ProbeKind {
    Liveness,
    Readiness,
    Startup,
}

impl ProbeKind {
    fn of(self, spec: &Container) -> Option<&Probe> {
        match self {
            Self::Liveness => spec.liveness_probe.as_ref(),
            Self::Readiness => spec.readiness_probe.as_ref(),
            Self::Startup => spec.startup_probe.as_ref(),
        }
    }
}

impl fmt::Display for ProbeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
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
