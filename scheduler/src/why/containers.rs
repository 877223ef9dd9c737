//! A pod that the kubelet has: what its containers' states say, and its events if there are any.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Container, Pod};
use mesolet_contract::{ContainerState, ContainerSummary, Phase, Role, Summary};
use mesolet_pod::{PodExt, RestartPolicy};

use super::with;
use crate::operator::{Diagnosis, Entry, State};

/// A container that has run this long since its last exit is taken to be well again.
const STEADY: SignedDuration = SignedDuration::from_secs(60);
/// An event that repeats is written at least every five minutes, and restarts are at most as far apart.
const EVENT_LIFE: SignedDuration = SignedDuration::from_mins(11);
/// By SIGKILL and by SIGTERM.
const KILLED: [i32; 2] = [137, 143];

pub(crate) struct Evidence<'a> {
    pub(crate) now: Timestamp,
    pub(crate) pod: &'a Pod,
    pub(crate) node: &'a str,
    pub(crate) summary: &'a Summary,
    pub(crate) ready: Option<bool>,
    /// When any container last exited.
    pub(crate) last_exit: Option<Timestamp>,
    /// By time. Only an API server has them.
    pub(crate) events: Option<&'a [Entry]>,
    pub(crate) has_kubectl: bool,
    /// False for a finished pod whose node has let it go.
    pub(crate) has_logs: bool,
}

pub(crate) fn diagnose(evidence: &Evidence) -> Diagnosis {
    let Evidence { summary, node, .. } = evidence;
    if summary.phase == Phase::Succeeded {
        return Diagnosis::new(State::Succeeded, "completed", "its containers have completed");
    } else if let Some(reason) = &summary.reason {
        return evidence.ended_whole(reason);
    }
    let all = || summary.containers.iter();
    let trouble = all().find_map(|it| evidence.blocked(it).or_else(|| evidence.exited(it)));
    match (trouble, summary.phase) {
        (Some(trouble), Phase::Failed) => Diagnosis { state: State::Failed, ..trouble },
        (Some(trouble), _) => trouble,
        (None, Phase::Failed) => Diagnosis::new(State::Failed, "stopped", "its containers were stopped"),
        (None, _) if evidence.ready == Some(true) => match all().map(|it| it.restarts).sum::<u32>() {
            0 => Diagnosis::new(State::Running, "running", format!("it runs on {node}, and is ready")),
            restarts => {
                let message = format!("it runs on {node}, and is ready; restarts so far: {restarts}");
                Diagnosis::new(State::Running, "running", message)
            }
        },
        (None, _) => all().find_map(|it| evidence.unready(it)).unwrap_or_else(|| evidence.under_way()),
    }
}

impl Evidence<'_> {
    pub(super) fn spec(&self, container: &ContainerSummary) -> Option<&Container> {
        self.pod.all_containers().find(|spec| spec.name == container.name)
    }

    /// The latest that is recent.
    pub(super) fn event(&self, container: Option<&str>, is_it: impl Fn(&Entry) -> bool) -> Option<&Entry> {
        let mut recent = self.events?.iter().rev().take_while(|it| self.now.duration_since(it.time) < EVENT_LIFE);
        recent.find(|it| it.container.as_deref() == container && is_it(it))
    }

    pub(super) fn logs(&self, container: &ContainerSummary) -> String {
        let (pod, name) = (self.pod.full_name(), &container.name);
        if self.has_kubectl {
            let restarted = container.state == ContainerState::Running && container.restarts > 0;
            let previous = if restarted { " --previous" } else { "" };
            format!("`kubectl logs -n {} {} -c {name}{previous}`", pod.namespace, pod.name)
        } else {
            format!("the files in /var/log/pods/{}_{}*/{name} on {}", pod.namespace, pod.name, self.node)
        }
    }

    fn ended_whole(&self, reason: &str) -> Diagnosis {
        let detail = self.summary.message.as_deref().unwrap_or_default();
        let failed = |cause, what: String| Diagnosis::new(State::Failed, cause, with(what, detail));
        match reason {
            "Evicted" => failed("evicted", format!("it was evicted from {}", self.node)).fix(
                "Request as much memory and ephemeral-storage as it uses: pods furthest over their request go first.",
            ),
            "DeadlineExceeded" => {
                failed("deadline", "it ran for longer than allowed".to_owned()).fix("Raise activeDeadlineSeconds.")
            }
            // The scheduler wrote this status, since the task ended without one from the kubelet.
            _ if reason.starts_with("Task") => super::task::failed(detail),
            _ => failed("refused", format!("{} refused or ended it ({reason})", self.node))
                .fix("Change what is named in the pod, or the kubelet's flag that forbids it."),
        }
    }

    /// It cannot be made.
    fn blocked(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let ContainerState::Waiting { reason, message } = &container.state else { return None };
        let (name, node) = (&container.name, self.node);
        let image = self.spec(container).and_then(|spec| spec.image.as_deref()).unwrap_or_default();
        let failing = |cause, what: String, detail| Diagnosis::new(State::Failing, cause, with(what, detail));
        Some(match reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" | "ImageInspectError" | "RegistryUnavailable" => {
                let event = self.event(Some(name), |it| it.message.starts_with("Failed to pull"));
                let detail = event.map_or(message, |event| &event.message);
                failing("image-missing", format!("container {name} cannot get its image {image}"), detail)
                    .fix(format!("Check the image's name and tag, and that {node} reaches its registry."))
                    .fix("For a private registry, give the pod imagePullSecrets.")
                    .fix("For an image that was loaded onto the node, set imagePullPolicy: IfNotPresent.")
            }
            "ErrImageNeverPull" => failing(
                "image-missing",
                format!("{node} lacks the image {image}, and container {name} may not pull it"),
                "",
            )
            .fix("Load the image on the node; on a local cluster, with `mesolet local load`.")
            .fix("Or set imagePullPolicy: IfNotPresent."),
            "InvalidImageName" => failing("image-missing", format!("container {name} names no valid image"), message)
                .fix("Write the image as [REGISTRY/]NAME[:TAG], in lower case."),
            "CreateContainerConfigError" => {
                failing("configuration", format!("container {name} cannot be set up"), message)
                    .fix("Create the ConfigMap, Secret or key that it lacks, or correct its securityContext.")
            }
            "CreateContainerError" | "RunContainerError" => {
                failing("start-error", format!("the runtime cannot start container {name}"), message)
                    .fix("Check its command, mounts and user against the image.")
            }
            _ => return None,
        })
    }

    /// It has failed, or keeps ending.
    fn exited(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let (name, last) = (&container.name, container.last_exit.as_ref());
        let killing = |kind: &str| {
            let words = format!("failed {kind} probe");
            self.event(Some(name), |it| it.reason == "Killing" && it.message.contains(&words)).is_some()
        };
        let killer = ["liveness", "startup"].into_iter().find(|kind| killing(kind));
        let over = self.summary.phase == Phase::Failed;
        let (code, reason, detail) = match &container.state {
            ContainerState::Exited { .. } if over && container.role == Role::Sidecar => return None,
            ContainerState::Exited { code: 0, .. } if container.restarts == 0 || over => return None,
            ContainerState::Exited { code: 0, .. } if container.role == Role::Init || !self.restarts_always() => {
                return None;
            }
            ContainerState::Exited { code, reason, message } => (*code, reason.as_str(), message.as_str()),
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => (last?.code, &*last?.reason, ""),
            ContainerState::Waiting { .. } | ContainerState::Running => {
                let recent = self.last_exit.is_some_and(|time| self.now.duration_since(time) < STEADY);
                let telling = container.restarts > 1 || killer.is_some() || last?.reason == "OOMKilled";
                (recent && telling).then_some((last?.code, &*last?.reason, ""))?
            }
        };
        let restarts =
            if container.restarts > 0 { format!(" (restarts: {})", container.restarts) } else { String::new() };
        let failing =
            |cause, what: String| Diagnosis::new(State::Failing, cause, format!("container {name} {what}{restarts}"));
        let spec = self.spec(container);
        let guarded = spec.is_some_and(|spec| spec.liveness_probe.is_some() || spec.startup_probe.is_some());
        Some(match (reason, killer) {
            ("OOMKilled", _) => match spec.and_then(|spec| spec.resources.as_ref()?.limits.as_ref()?.get("memory")) {
                Some(limit) => failing("out-of-memory", format!("was killed at its memory limit of {}", limit.0))
                    .fix(format!("Raise resources.limits.memory of {name} above {}, or make it use less.", limit.0)),
                None => failing("out-of-memory", "was killed for lack of memory".to_owned()).fix(format!(
                    "Request the memory that {name} needs. It has no limit of its own, so it met the pod's, that of \
                     --contain-pods, or the node's."
                )),
            },
            ("StartError" | "ContainerCannotRun", _) => {
                let event = self.event(Some(name), |it| it.reason == "Failed").map(|event| event.message.as_str());
                failing("start-error", with("cannot be started", event.unwrap_or(detail)))
                    .fix("Check that its command exists in the image and can be run by its user.")
            }
            (_, Some(kind)) => {
                self.probe(container, kind, failing("probe-failing", format!("is killed by its {kind} probe")))
            }
            _ if guarded && self.events.is_none() && KILLED.contains(&code) => {
                let kind = if spec.is_some_and(|spec| spec.liveness_probe.is_some()) { "liveness" } else { "startup" };
                let what = format!("was killed with code {code}, most likely by its {kind} probe");
                self.probe(container, kind, failing("probe-failing", what))
            }
            _ if code == 0 => failing("crash-loop", "keeps exiting with code 0, and is restarted".to_owned())
                .fix("Keep its program in the foreground. For work that ends, use a Job or restartPolicy: OnFailure."),
            _ => {
                let looping = container.restarts > 0 && !over;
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

    fn restarts_always(&self) -> bool {
        self.pod.restart_policy() == RestartPolicy::Always
    }

    /// No container is at fault.
    fn under_way(&self) -> Diagnosis {
        let (node, all) = (self.node, &self.summary.containers);
        let begun = all.iter().any(|it| !matches!(it.state, ContainerState::Waiting { .. }));
        let obstacles = ["FailedMount", "FailedCreatePodSandBox", "FailedCreatePodContainer"];
        let obstacle = self.event(None, |it| obstacles.contains(&it.reason.as_str())).filter(|_| !begun);
        let initializing = all.iter().find(|it| it.role == Role::Init && it.state == ContainerState::Running);
        let gated = self.pod.pod_spec().readiness_gates.as_ref().is_some_and(|gates| !gates.is_empty());
        match (obstacle, initializing) {
            (Some(event), _) if event.reason == "FailedMount" => {
                Diagnosis::new(State::Failing, "volume", with("a volume cannot be set up", &event.message))
                    .fix("Create the ConfigMap, Secret or path that the volume names. The pod then starts by itself.")
            }
            (Some(event), _) => {
                Diagnosis::new(State::Failing, "sandbox", with("its sandbox cannot be made", &event.message)).fix(
                    format!("Run `mesolet doctor` on {node}, which checks its runtime, cgroups and network plugins."),
                )
            }
            (_, Some(init)) => Diagnosis::new(
                State::Starting,
                "starting",
                format!("its init container {} has not finished", init.name),
            )
            .fix(format!("If that lasts, read {}.", self.logs(init))),
            _ if self.summary.phase != Phase::Running => {
                let what = format!("{node} is setting up its volumes, sandbox and images");
                Diagnosis::new(
                    State::Starting,
                    "starting",
                    with(what, self.summary.message.as_deref().unwrap_or_default()),
                )
            }
            _ if gated && all.iter().all(|it| it.ready || it.role == Role::Init) => Diagnosis::new(
                State::Unready,
                "readiness-gate",
                "its containers are ready, but a readiness gate is not",
            )
            .fix("Look at the controller that sets the conditions in its readinessGates."),
            _ => Diagnosis::new(State::Unready, "starting", format!("it runs on {node}, and is not ready")),
        }
    }
}

/// When any of its containers last exited, by the status that its kubelet wrote.
pub(crate) fn last_exit(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?;
    let containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let ends = containers.filter_map(|it| it.last_state.as_ref()?.terminated.as_ref()?.finished_at.as_ref());
    ends.map(|time| time.0).max()
}
