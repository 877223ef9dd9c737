//! Diagnoses a pod from its containers' states, and from its events if there are any.

use jiff::SignedDuration;
use mesolet_contract::{ContainerState, ContainerSummary, Phase, Role};
use mesolet_pod::{PodExt, RestartPolicy};

use super::observation::PodObservation;
use super::probes::ProbeKind;
use super::{task, with_detail};
use crate::report::{Diagnosis, PodHealth};

/// A container that has run this long since its last exit counts as recovered.
const STABLE_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// The exit codes after SIGKILL and SIGTERM.
const KILLED_CODES: [i32; 2] = [137, 143];
const KILLING_PROBES: [ProbeKind; 2] = [ProbeKind::Liveness, ProbeKind::Startup];

pub(crate) fn diagnose(observed: &PodObservation) -> Diagnosis {
    let PodObservation { summary, node, .. } = observed;
    if summary.phase == Phase::Succeeded {
        return Diagnosis::new(PodHealth::Succeeded, "completed", "its containers have completed");
    } else if let Some(reason) = &summary.reason {
        return observed.pod_failure(reason);
    }
    let containers = || summary.containers.iter();
    let failure = containers().find_map(|it| observed.cannot_create(it).or_else(|| observed.exit_failure(it)));
    match (failure, summary.phase) {
        (Some(failure), Phase::Failed) => Diagnosis { state: PodHealth::Failed, ..failure },
        (Some(failure), _) => failure,
        (None, Phase::Failed) => Diagnosis::new(PodHealth::Failed, "stopped", "its containers were stopped"),
        (None, _) if observed.ready == Some(true) => match containers().map(|it| it.restarts).sum::<u32>() {
            0 => Diagnosis::new(PodHealth::Running, "running", format!("it runs on {node}, and is ready")),
            restarts => {
                let message = format!("it runs on {node}, and is ready; restarts so far: {restarts}");
                Diagnosis::new(PodHealth::Running, "running", message)
            }
        },
        (None, _) => {
            containers().find_map(|it| observed.unready_by_probe(it)).unwrap_or_else(|| observed.still_starting())
        }
    }
}

impl PodObservation<'_> {
    /// The pod has failed as a whole, for this `status.reason`.
    fn pod_failure(&self, reason: &str) -> Diagnosis {
        let detail = self.summary.message.as_deref().unwrap_or_default();
        let failed = |cause, what: String| Diagnosis::new(PodHealth::Failed, cause, with_detail(what, detail));
        match reason {
            "Evicted" => failed("evicted", format!("it was evicted from {}", self.node)).fix(
                "Request as much memory and ephemeral-storage as it uses: pods furthest over their request go first.",
            ),
            "DeadlineExceeded" => {
                failed("deadline", "it ran for longer than allowed".to_owned()).fix("Raise activeDeadlineSeconds.")
            }
            // The scheduler wrote this status, since the task ended without one from the kubelet.
            _ if reason.starts_with("Task") => task::failed(detail),
            _ => failed("refused", format!("{} refused or ended it ({reason})", self.node))
                .fix("Change what is named in the pod, or the kubelet's flag that forbids it."),
        }
    }

    /// `Some` if the container cannot be created.
    fn cannot_create(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let ContainerState::Waiting { reason, message } = &container.state else { return None };
        let (name, node) = (&container.name, self.node);
        let image = self.spec(container).and_then(|spec| spec.image.as_deref()).unwrap_or_default();
        let failing =
            |cause, what: String, detail| Diagnosis::new(PodHealth::Failing, cause, with_detail(what, detail));
        Some(match reason.as_str() {
            "ErrImagePull" | "ImagePullBackOff" | "ImageInspectError" | "RegistryUnavailable" => {
                let event = self.recent_event(Some(name), |it| it.message.starts_with("Failed to pull"));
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

    /// `Some` if the container has failed, or keeps exiting.
    fn exit_failure(&self, container: &ContainerSummary) -> Option<Diagnosis> {
        let (name, last) = (&container.name, container.last_exit.as_ref());
        let was_killed_by = |kind: ProbeKind| {
            let phrase = format!("failed {kind} probe");
            self.recent_event(Some(name), |it| it.reason == "Killing" && it.message.contains(&phrase)).is_some()
        };
        let killed_by = KILLING_PROBES.into_iter().find(|kind| was_killed_by(*kind));
        let pod_failed = self.summary.phase == Phase::Failed;
        let restarts_always = self.pod.restart_policy() == RestartPolicy::Always;
        let (code, reason, detail) = match &container.state {
            ContainerState::Exited { .. } if pod_failed && container.role == Role::Sidecar => return None,
            ContainerState::Exited { code: 0, .. } if container.restarts == 0 || pod_failed => return None,
            ContainerState::Exited { code: 0, .. } if container.role == Role::Init || !restarts_always => {
                return None;
            }
            ContainerState::Exited { code, reason, message } => (*code, reason.as_str(), message.as_str()),
            ContainerState::Waiting { reason, .. } if reason == "CrashLoopBackOff" => (last?.code, &*last?.reason, ""),
            ContainerState::Waiting { .. } | ContainerState::Running => {
                let recent = self.last_exit.is_some_and(|time| self.now.duration_since(time) < STABLE_AFTER);
                let significant = container.restarts > 1 || killed_by.is_some() || last?.reason == "OOMKilled";
                (recent && significant).then_some((last?.code, &*last?.reason, ""))?
            }
        };
        let restarts =
            if container.restarts > 0 { format!(" (restarts: {})", container.restarts) } else { String::new() };
        let failing = |cause, what: String| {
            Diagnosis::new(PodHealth::Failing, cause, format!("container {name} {what}{restarts}"))
        };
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
                let event =
                    self.recent_event(Some(name), |it| it.reason == "Failed").map(|event| event.message.as_str());
                failing("start-error", with_detail("cannot be started", event.unwrap_or(detail)))
                    .fix("Check that its command exists in the image and can be run by its user.")
            }
            (_, Some(kind), _) => self.add_probe_details(
                container,
                kind,
                failing("probe-failing", format!("is killed by its {kind} probe")),
            ),
            (.., Some(kind)) => {
                let what = format!("was killed with code {code}, most likely by its {kind} probe");
                self.add_probe_details(container, kind, failing("probe-failing", what))
            }
            _ if code == 0 => failing("crash-loop", "keeps exiting with code 0, and is restarted".to_owned())
                .fix("Keep its program in the foreground. For work that ends, use a Job or restartPolicy: OnFailure."),
            _ => {
                let looping = container.restarts > 0 && !pod_failed;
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
        let initializing = containers.iter().find(|it| it.role == Role::Init && it.state == ContainerState::Running);
        let gated = self.pod.pod_spec().readiness_gates.as_ref().is_some_and(|gates| !gates.is_empty());
        match (setup_failure, initializing) {
            (Some(event), _) if event.reason == "FailedMount" => {
                Diagnosis::new(PodHealth::Failing, "volume", with_detail("a volume cannot be set up", &event.message))
                    .fix("Create the ConfigMap, Secret or path that the volume names. The pod then starts by itself.")
            }
            (Some(event), _) => {
                Diagnosis::new(PodHealth::Failing, "sandbox", with_detail("its sandbox cannot be made", &event.message))
                    .fix(format!(
                        "Run `mesolet doctor` on {node}, which checks its runtime, cgroups and network plugins."
                    ))
            }
            (_, Some(init)) => Diagnosis::new(
                PodHealth::Starting,
                "starting",
                format!("its init container {} has not finished", init.name),
            )
            .fix(format!("If that lasts, read {}.", self.logs(init))),
            _ if self.summary.phase != Phase::Running => {
                let what = format!("{node} is setting up its volumes, sandbox and images");
                Diagnosis::new(
                    PodHealth::Starting,
                    "starting",
                    with_detail(what, self.summary.message.as_deref().unwrap_or_default()),
                )
            }
            _ if gated && containers.iter().all(|it| it.ready || it.role == Role::Init) => Diagnosis::new(
                PodHealth::Unready,
                "readiness-gate",
                "its containers are ready, but a readiness gate is not",
            )
            .fix("Look at the controller that sets the conditions in its readinessGates."),
            _ => Diagnosis::new(PodHealth::Unready, "starting", format!("it runs on {node}, and is not ready")),
        }
    }
}
