//! The kubelet's part of the trace of a pod's start.

use k8s_openapi::api::core::v1::PodStatus;
use mesolet_kubeapi::trace;

use super::Worker;
use crate::Stage;
use crate::plan::Input;

impl Worker {
    pub(super) fn trace_input(&mut self, input: &Input) {
        let Some(trace) = &mut self.trace else { return };
        match input {
            Input::EarlySandboxStarted => trace.mark("bound"),
            Input::Admitted(Ok(())) => trace.mark("admitted"),
            Input::Prepared(true) => trace.mark("volumes"),
            Input::SandboxRan(Ok(_)) => trace.mark("sandbox"),
            Input::Pulled { container, result: Ok(_), .. } => trace.mark(&format!("image of {container}")),
            Input::Started { container, result: Ok(()), .. } => trace.mark(&format!("start of {container}")),
            _ => {}
        }
    }

    /// A trace ends when the pod is ready, or never will be.
    pub(super) fn trace_status(&mut self, status: &PodStatus) {
        let is_ready = || status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True");
        if let Some(trace) = self.trace.take_if(|_| is_ready() || self.planner.stage() > Stage::Running) {
            self.errand.events.normal(trace::REASON, trace.end(if is_ready() { "ready" } else { "ending" }));
        }
    }
}
