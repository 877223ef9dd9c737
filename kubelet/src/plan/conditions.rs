//! The conditions in a pod's status.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodCondition;
use mesolet_pod::PodExt;

use super::slot::{Role, Slot};
use super::status::{Phase, has_been_up, time};
use super::{Cause, Planner};
use crate::Stage;

#[derive(Clone, Default)]
struct Verdict {
    holds: bool,
    reason: Option<&'static str>,
    message: Option<String>,
}

impl Verdict {
    fn plain(holds: bool) -> Self {
        Self { holds, ..Self::default() }
    }

    fn because(holds: bool, reason: &'static str) -> Self {
        Self { holds, reason: Some(reason), message: None }
    }

    /// Holds if no container is `lacking`.
    fn unless<'a>(lacking: impl Iterator<Item = &'a Slot>, reason: &'static str, status: &str) -> Self {
        let names: Vec<_> = lacking.map(Slot::name).collect();
        if names.is_empty() {
            return Self::plain(true);
        }
        let message = Some(format!("containers with {status} status: [{}]", names.join(" ")));
        Self { holds: false, reason: Some(reason), message }
    }
}

impl Planner {
    pub(super) fn update_conditions(&mut self, phase: Phase, now: Timestamp) {
        let containers_ready = self.containers_ready(phase);
        let has_sandbox = self.sandbox().is_some() && self.shows_sandbox() && self.stage < Stage::Stopped;
        let mut verdicts = vec![
            ("PodReadyToStartContainers", Verdict::plain(has_sandbox)),
            ("Initialized", self.initialized(phase)),
            ("Ready", if containers_ready.holds { self.gates_open() } else { containers_ready.clone() }),
            ("ContainersReady", containers_ready),
            ("PodScheduled", Verdict::plain(true)),
        ];
        let disruption = match self.cause() {
            Some(Cause::Failed(failure)) if failure.disruption => Some(&failure.message),
            _ => self.removal.as_ref().filter(|_| phase == Phase::Failed && self.was_taken_away()).map(|it| &it.reason),
        };
        if let Some(message) = disruption.cloned() {
            let verdict = Verdict { message: Some(message), ..Verdict::because(true, "TerminationByKubelet") };
            verdicts.insert(0, ("DisruptionTarget", verdict));
        }
        if self.resize_asked {
            let message = Some("mesolet resizes no pod in place: a Mesos task cannot grow".to_owned());
            verdicts.push(("PodResizePending", Verdict { message, ..Verdict::because(true, "Infeasible") }));
        }
        self.conditions = verdicts.into_iter().map(|(name, verdict)| self.condition(name, verdict, now)).collect();
    }

    fn condition(&self, name: &str, verdict: Verdict, now: Timestamp) -> PodCondition {
        let status = if verdict.holds { "True" } else { "False" };
        let unchanged = self.conditions.iter().find(|known| known.type_ == name && known.status == status);
        PodCondition {
            type_: name.to_owned(),
            status: status.to_owned(),
            reason: verdict.reason.map(str::to_owned),
            message: verdict.message,
            last_transition_time: unchanged.map_or(Some(time(now)), |known| known.last_transition_time.clone()),
            last_probe_time: None,
            observed_generation: self.pod.metadata.generation,
        }
    }

    fn initialized(&self, phase: Phase) -> Verdict {
        if phase == Phase::Succeeded {
            return Verdict::because(true, "PodCompleted");
        }
        let under_way = self.slots.iter().any(|slot| slot.role == Role::Regular && has_been_up(slot));
        let incomplete = self.slots.iter().filter(|slot| match slot.role {
            Role::Init => !under_way && !slot.has_succeeded(),
            Role::Sidecar => !under_way && !slot.is_started(),
            Role::Regular | Role::Ephemeral => false,
        });
        Verdict::unless(incomplete, "ContainersNotInitialized", "incomplete")
    }

    fn containers_ready(&self, phase: Phase) -> Verdict {
        match phase {
            Phase::Succeeded => Verdict::because(false, "PodCompleted"),
            Phase::Failed => Verdict::because(false, "PodFailed"),
            Phase::Pending | Phase::Running => {
                let unready = self
                    .slots
                    .iter()
                    .filter(|slot| matches!(slot.role, Role::Sidecar | Role::Regular))
                    .filter(|slot| !slot.is_ready() || self.sandbox().is_none());
                Verdict::unless(unready, "ContainersNotReady", "unready")
            }
        }
    }

    fn gates_open(&self) -> Verdict {
        let given = self.pod.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        let gates = self.pod.pod_spec().readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
        let closed: Vec<_> = gates
            .filter_map(|gate| match given.iter().find(|condition| condition.type_ == *gate) {
                None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
                Some(condition) if condition.status == "True" => None,
                Some(PodCondition { status, .. }) => {
                    Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {status}"))
                }
            })
            .collect();
        if closed.is_empty() {
            return Verdict::plain(true);
        }
        Verdict { message: Some(closed.join(", ")), ..Verdict::because(false, "ReadinessGatesNotReady") }
    }
}
