//! Builds the patch that writes a pod's status to the API server. It leaves alone what others write there, such as the
//! condition of a readiness gate.

use k8s_openapi::api::core::v1::{Pod, PodCondition, PodStatus};
use serde_json::{Map, Value, json};

use crate::api_pod::is_terminal;

/// These never change once the stored phase is terminal.
const PHASE_FIELDS: [&str; 3] = ["phase", "reason", "message"];
/// Written only if set: a rejected pod has none of these, and keeps those that are stored.
const DETAIL_FIELDS: [&str; 9] = [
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
const RESIZE_PENDING: &str = "PodResizePending";

/// A strategic merge patch of the status, or `None` if there is nothing to write.
pub(super) fn status_patch(stored: &Pod, desired: &PodStatus) -> Option<Value> {
    let becomes_terminal = matches!(desired.phase.as_deref(), Some("Succeeded" | "Failed"));
    if is_terminal(stored) && !becomes_terminal {
        return None;
    }
    let (old, new) = (json!(stored.status), json!(desired));
    let phase_fields = PHASE_FIELDS.iter().filter(|_| !is_terminal(stored));
    let mut patch = Map::new();
    for &field in phase_fields.chain(DETAIL_FIELDS.iter().filter(|&&field| !new[field].is_null())) {
        if old[field] != new[field] {
            let mut value = new[field].clone();
            // A strategic merge would otherwise add to the old list.
            if let ("podIPs", Some(list)) = (field, value.as_array_mut()) {
                list.push(json!({"$patch": "replace"}));
            }
            patch.insert(field.to_owned(), value);
        }
    }
    let stored_conditions = stored.status.as_ref().and_then(|status| status.conditions.as_deref());
    let (stored_conditions, desired) =
        (stored_conditions.unwrap_or_default(), desired.conditions.as_deref().unwrap_or_default());
    let changes = conditions(stored_conditions, desired);
    if !changes.is_empty() {
        patch.insert("conditions".to_owned(), changes.into());
    }
    (!patch.is_empty()).then(|| patch.into())
}

fn conditions(stored: &[PodCondition], desired: &[PodCondition]) -> Vec<Value> {
    let is_stored = |desired: &PodCondition| {
        let scheduled = |stored: &PodCondition| stored.type_ == "PodScheduled" && stored.status == desired.status;
        stored.iter().any(|stored| stored.type_ == desired.type_ && (stored == desired || scheduled(stored)))
    };
    let with_nulls = |condition: &PodCondition| {
        let mut value = json!(condition);
        // A null removes the condition's previous reason or message.
        (value["reason"], value["message"]) = (json!(condition.reason), json!(condition.message));
        value
    };
    let has_resize = |conditions: &[PodCondition]| conditions.iter().any(|condition| condition.type_ == RESIZE_PENDING);
    let resize_removal =
        (has_resize(stored) && !has_resize(desired)).then(|| json!({"type": RESIZE_PENDING, "$patch": "delete"}));
    desired.iter().filter(|desired| !is_stored(desired)).map(with_nulls).chain(resize_removal).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(stored: Value, desired: Value) -> Option<Value> {
        status_patch(
            &serde_json::from_value(json!({"status": stored})).unwrap(),
            &serde_json::from_value(desired).unwrap(),
        )
    }

    #[test]
    fn only_changed_fields_and_conditions_are_patched() {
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
    fn a_terminal_phase_is_never_changed_but_details_are_added() {
        let stored = json!({"phase": "Failed", "reason": "Lost"});
        assert_eq!(patch(stored.clone(), json!({"phase": "Running", "podIP": "10.0.0.1"})), None);
        assert_eq!(
            patch(stored, json!({"phase": "Succeeded", "podIP": "10.0.0.1"})).unwrap(),
            json!({"podIP": "10.0.0.1"})
        );
    }
}
