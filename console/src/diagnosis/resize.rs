//! What keeps a running pod from the size that its spec asks for.

use k8s_openapi::api::core::v1::Pod;

use super::with_detail;
use crate::report::Diagnosis;

/// Adds a clause and fixes for each of the pod's conditions that reports an obstacle to its resize.
pub(super) fn with_unfinished_resize(mut diagnosis: Diagnosis, pod: &Pod, node: &str) -> Diagnosis {
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    for condition in conditions.filter(|it| it.type_.starts_with("PodResize")) {
        let Some(reason) = condition.reason.as_deref() else { continue };
        let detail = condition.message.as_deref().unwrap_or_default();
        let (verb, fixes) = verb_and_fixes(reason, detail, node);
        diagnosis.message = with_detail(format!("{}; its resize {verb} ({reason})", diagnosis.message), detail);
        diagnosis = fixes.into_iter().fold(diagnosis, Diagnosis::fix);
    }
    diagnosis
}

fn verb_and_fixes(reason: &str, detail: &str, node: &str) -> (&'static str, [String; 2]) {
    let replace = "Or replace the pod with one of the new size, which may go to another agent.".to_owned();
    let or_resize = "Or resize it back.".to_owned();
    match reason {
        "Infeasible" => {
            let resize = format!("Resize it back, or to requests that {node} can hold. Waiting does not help.");
            ("cannot be done on this node", [resize, "Or replace the pod, if another agent is large enough.".into()])
        }
        "Deferred" => {
            let wait = format!("Wait for tasks on {node} to end, or stop some. The pod then grows by itself.");
            ("is waiting for room", [wait, replace])
        }
        _ if detail.contains("below current usage") => {
            let lower = "Make it use less memory. The new limit is applied once the usage falls.".to_owned();
            ("has failed so far", [lower, "Or resize it to a memory limit above what it uses.".into()])
        }
        _ => ("has failed so far", [format!("Correct what is named on {node}. The resize is retried."), or_resize]),
    }
}
