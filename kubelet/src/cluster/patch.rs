//! From the status that a pod has here to the patch that gives it that status in the API server. What others write
//! there, such as the condition of a readiness gate, is left alone.

use k8s_openapi::api::core::v1::{Pod, PodCondition, PodStatus};
use serde_json::{Map, Value, json};

use crate::api_pod::is_terminal;

const OUTCOME: [&str; 3] = ["phase", "reason", "message"];
/// A refused pod has none of these, and loses none.
const DETAILS: [&str; 9] = [
    "containerStatuses",
    "ephemeralContainerStatuses",
    "hostIP",
    "hostIPs",
    "initContainerStatuses",
    "observedGeneration",
    "podIP",
    "podIPs",
    "startTime",
];
const RESIZE: &str = "PodResizePending";

/// A strategic merge patch of the status, or `None` if there is nothing to write.
pub(super) fn between(stored: &Pod, wanted: &PodStatus) -> Option<Value> {
    let ends = matches!(wanted.phase.as_deref(), Some("Succeeded" | "Failed"));
    if is_terminal(stored) && !ends {
        return None;
    }
    let (old, new) = (json!(stored.status), json!(wanted));
    let outcome = OUTCOME.iter().filter(|_| !is_terminal(stored));
    let mut patch = Map::new();
    for &field in outcome.chain(DETAILS.iter().filter(|&&field| !new[field].is_null())) {
        if old[field] != new[field] {
            let mut value = new[field].clone();
            // This list would be merged with the old one.
            if let ("podIPs", Some(list)) = (field, value.as_array_mut()) {
                list.push(json!({"$patch": "replace"}));
            }
            patch.insert(field.to_owned(), value);
        }
    }
    let stored_conditions = stored.status.as_ref().and_then(|status| status.conditions.as_deref());
    let (stored_conditions, wanted) =
        (stored_conditions.unwrap_or_default(), wanted.conditions.as_deref().unwrap_or_default());
    let changes = conditions(stored_conditions, wanted);
    if !changes.is_empty() {
        patch.insert("conditions".to_owned(), changes.into());
    }
    (!patch.is_empty()).then(|| patch.into())
}

fn conditions(stored: &[PodCondition], wanted: &[PodCondition]) -> Vec<Value> {
    let is_stored = |wanted: &PodCondition| {
        let scheduled = |stored: &PodCondition| stored.type_ == "PodScheduled" && stored.status == wanted.status;
        stored.iter().any(|stored| stored.type_ == wanted.type_ && (stored == wanted || scheduled(stored)))
    };
    let whole = |condition: &PodCondition| {
        let mut value = json!(condition);
        // A null removes what the condition said before.
        (value["reason"], value["message"]) = (json!(condition.reason), json!(condition.message));
        value
    };
    let has_resize = |conditions: &[PodCondition]| conditions.iter().any(|condition| condition.type_ == RESIZE);
    let undone = (has_resize(stored) && !has_resize(wanted)).then(|| json!({"type": RESIZE, "$patch": "delete"}));
    wanted.iter().filter(|wanted| !is_stored(wanted)).map(whole).chain(undone).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(stored: Value, wanted: Value) -> Option<Value> {
        between(&serde_json::from_value(json!({"status": stored})).unwrap(), &serde_json::from_value(wanted).unwrap())
    }

    #[test]
    fn only_what_differs_is_written_and_the_conditions_of_others_stay() {
        let condition = |name, status| json!({"type": name, "status": status});
        let mut unready = condition("Ready", "False");
        unready["reason"] = json!("ContainersNotReady");
        let stored = json!({"phase": "Running", "conditions": [unready, condition("a.io/gate", "True")]});
        assert_eq!(patch(stored.clone(), json!({"phase": "Running", "conditions": [unready]})), None);
        assert_eq!(
            patch(stored, json!({"phase": "Running", "conditions": [condition("Ready", "True")]})).unwrap(),
            json!({"conditions": [{"type": "Ready", "status": "True", "reason": null, "message": null}]})
        );
    }

    #[test]
    fn a_stored_outcome_stands_but_gains_its_details() {
        let stored = json!({"phase": "Failed", "reason": "Lost"});
        assert_eq!(patch(stored.clone(), json!({"phase": "Running", "podIP": "10.0.0.1"})), None);
        assert_eq!(
            patch(stored, json!({"phase": "Succeeded", "podIP": "10.0.0.1"})).unwrap(),
            json!({"podIP": "10.0.0.1"})
        );
    }
}
