//! What follows a container's exit: its `restartPolicyRules`, else its own `restartPolicy`, else the pod's.

use k8s_openapi::api::core::v1::{Container, ContainerRestartRule};

/// Ordered from the policy that restarts most to the one that restarts least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RestartPolicy {
    Always,
    OnFailure,
    Never,
}

/// The action of a restart rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestartAction {
    Restart,
    RestartAllContainers,
}

impl RestartPolicy {
    pub(crate) fn parse(text: Option<&str>) -> Option<Self> {
        match text? {
            "Always" => Some(Self::Always),
            "OnFailure" => Some(Self::OnFailure),
            "Never" => Some(Self::Never),
            _ => None,
        }
    }

    /// The policy of a container in a pod with this policy.
    pub fn for_container(self, container: &Container) -> Self {
        Self::parse(container.restart_policy.as_deref()).unwrap_or(self)
    }
}

impl RestartAction {
    /// The action of the container's first rule that matches `exit_code`.
    pub fn for_exit(container: &Container, exit_code: i32) -> Option<Self> {
        let matches = |rule: &&ContainerRestartRule| {
            rule.exit_codes.as_ref().is_some_and(|codes| {
                let is_listed = codes.values.iter().flatten().any(|code| *code == exit_code);
                codes.operator == if is_listed { "In" } else { "NotIn" }
            })
        };
        Self::of(container.restart_policy_rules.iter().flatten().find(matches)?)
    }

    /// The actions of all of the container's rules.
    pub fn all(container: &Container) -> impl Iterator<Item = Self> {
        container.restart_policy_rules.iter().flatten().filter_map(Self::of)
    }

    fn of(rule: &ContainerRestartRule) -> Option<Self> {
        match rule.action.as_str() {
            "Restart" => Some(Self::Restart),
            "RestartAllContainers" => Some(Self::RestartAllContainers),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::RestartAction::{Restart, RestartAllContainers};
    use super::*;
    use crate::PodExt;

    #[test]
    fn the_first_rule_that_matches_decides() {
        let container = serde_json::from_value(json!({"restartPolicyRules": [
            {"action": "Restart", "exitCodes": {"operator": "In", "values": [42]}},
            {"action": "RestartAllContainers", "exitCodes": {"operator": "NotIn", "values": [0]}},
        ]}));
        let container = container.unwrap();
        let actions = [42, 1, 0].map(|code| RestartAction::for_exit(&container, code));
        assert_eq!(actions, [Some(Restart), Some(RestartAllContainers), None]);
    }

    #[test]
    fn a_pod_restarts_as_much_as_its_most_restarted_container() {
        let policy = |containers| {
            let pod = json!({"spec": {"restartPolicy": "Always", "containers": containers}});
            serde_json::from_value::<k8s_openapi::api::core::v1::Pod>(pod).unwrap().effective_restart_policy()
        };
        assert_eq!(policy(json!([{"restartPolicy": "Never"}, {}])), RestartPolicy::Always);
        assert_eq!(
            policy(json!([{"restartPolicy": "Never"}, {"restartPolicy": "OnFailure"}])),
            RestartPolicy::OnFailure
        );
    }
}
