//! The conditions in a pod's status.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodCondition;
use mesolet_pod::PodExt;

use super::container::ContainerKind::{Ephemeral, Init, Regular, Sidecar};
use super::status::{Phase, has_run, time};
use super::{Cause, Planner};
use crate::Stage;

#[derive(Clone, Default)]
struct ConditionState {
    is_true: bool,
    reason: Option<&'static str>,
    message: Option<String>,
}

impl ConditionState {
    fn new(is_true: bool) -> Self {
        Self { is_true, ..Self::default() }
    }

    fn with_reason(is_true: bool, reason: &'static str) -> Self {
        Self { is_true, reason: Some(reason), message: None }
    }

    fn with_message(is_true: bool, reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_true, reason: Some(reason), message: Some(message.into()) }
    }

    /// True if there are no `containers`. Otherwise false, with a message that names them.
    fn true_if_none(containers: Vec<&str>, reason: &'static str, status: &str) -> Self {
        let message = format!("containers with {status} status: [{}]", containers.join(" "));
        if containers.is_empty() { Self::new(true) } else { Self::with_message(false, reason, message) }
    }
}

impl Planner {
    pub(super) fn update_conditions(&mut self, phase: Phase, now: Timestamp) {
        let containers_ready = self.containers_ready(phase);
        let has_sandbox = self.sandbox().is_some() && self.shows_sandbox() && self.stage < Stage::Stopped;
        let mut states = vec![
            ("PodReadyToStartContainers", ConditionState::new(has_sandbox)),
            ("Initialized", self.initialized(phase)),
            ("Ready", if containers_ready.is_true { self.readiness_gates() } else { containers_ready.clone() }),
            ("ContainersReady", containers_ready),
            ("PodScheduled", ConditionState::new(true)),
        ];
        let disruption = match self.cause() {
            Some(Cause::Failed(failure)) if failure.disruption => Some(&failure.message),
            _ => self.removal.as_ref().filter(|_| phase == Phase::Failed && self.was_disrupted()).map(|it| &it.reason),
        };
        if let Some(message) = disruption {
            states.insert(0, ("DisruptionTarget", ConditionState::with_message(true, "TerminationByKubelet", message)));
        }
        if self.resize_requested {
            let message = "mesolet resizes no pod in place: a Mesos task cannot grow";
            states.push(("PodResizePending", ConditionState::with_message(true, "Infeasible", message)));
        }
        self.conditions = states.into_iter().map(|(name, state)| self.condition(name, state, now)).collect();
    }

    fn condition(&self, name: &str, state: ConditionState, now: Timestamp) -> PodCondition {
        let status = if state.is_true { "True" } else { "False" };
        let unchanged = self.conditions.iter().find(|known| known.type_ == name && known.status == status);
        PodCondition {
            type_: name.to_owned(),
            status: status.to_owned(),
            reason: state.reason.map(str::to_owned),
            message: state.message,
            last_transition_time: unchanged.map_or(Some(time(now)), |known| known.last_transition_time.clone()),
            last_probe_time: None,
            observed_generation: self.pod.metadata.generation,
        }
    }

    fn initialized(&self, phase: Phase) -> ConditionState {
        if phase == Phase::Succeeded {
            return ConditionState::with_reason(true, "PodCompleted");
        }
        let regular_has_run = self.containers.iter().any(|it| it.kind == Regular && has_run(it));
        let incomplete = self.containers.iter().filter(|container| match container.kind {
            Init => !regular_has_run && !container.has_succeeded(),
            Sidecar => !regular_has_run && !container.is_started(),
            Regular | Ephemeral => false,
        });
        ConditionState::true_if_none(incomplete.map(|it| it.name()).collect(), "ContainersNotInitialized", "incomplete")
    }

    fn containers_ready(&self, phase: Phase) -> ConditionState {
        match phase {
            Phase::Succeeded => ConditionState::with_reason(false, "PodCompleted"),
            Phase::Failed => ConditionState::with_reason(false, "PodFailed"),
            Phase::Pending | Phase::Running => {
                let serving = self.containers.iter().filter(|it| matches!(it.kind, Sidecar | Regular));
                let unready = serving.filter(|it| !it.is_ready() || self.sandbox().is_none());
                ConditionState::true_if_none(unready.map(|it| it.name()).collect(), "ContainersNotReady", "unready")
            }
        }
    }

    fn readiness_gates(&self) -> ConditionState {
        let given = self.pod.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        let gates = self.pod.pod_spec().readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
        let unmet: Vec<_> = gates
            .filter_map(|gate| match given.iter().find(|condition| condition.type_ == *gate) {
                None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
                Some(condition) if condition.status == "True" => None,
                Some(PodCondition { status, .. }) => {
                    Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {status}"))
                }
            })
            .collect();
        if unmet.is_empty() {
            return ConditionState::new(true);
        }
        ConditionState::with_message(false, "ReadinessGatesNotReady", unmet.join(", "))
    }
}
