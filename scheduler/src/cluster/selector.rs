//! Rules that select agents by their attributes and their Nodes' labels, as in `--agent-selector` and
//! `--load-balancer-selector`.

use std::str::FromStr;

use mesolet_placement::{ATTRIBUTE_PREFIX, NodeLabels};
use mesolet_proto::v1::scheduler::attribute_constraint::{self, Predicate, predicate};
use mesolet_proto::v1::scheduler::offer_constraints::{RoleConstraints, role_constraints};
use mesolet_proto::v1::scheduler::{AttributeConstraint, OfferConstraints};

use crate::core::agent_node;

/// Written as `rack=a,class!=db,ssd,!legacy`. A name with a slash is a Node label, any other an agent attribute.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Requirement {
    label: String,
    value: Option<String>,
    negated: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a rule; write them like rack=a,class!=db,ssd,!legacy")]
pub struct InvalidSelector(String);

impl FromStr for AgentSelector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, InvalidSelector> {
        let rule = |part: &str| {
            let (name, value, negated) = match (part.split_once("!="), part.split_once('='), part.strip_prefix('!')) {
                (Some((name, value)), ..) => (name, Some(value), true),
                (_, Some((name, value)), _) => (name, Some(value.strip_prefix('=').unwrap_or(value)), false),
                (.., Some(name)) => (name, None, true),
                _ => (part, None, false),
            };
            let is_valid =
                |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
            if !is_valid(name) || !value.is_none_or(is_valid) {
                return Err(InvalidSelector(part.to_owned()));
            }
            let label = if name.contains('/') { name.to_owned() } else { format!("{ATTRIBUTE_PREFIX}{name}") };
            Ok(Requirement { label, value: value.map(str::to_owned), negated })
        };
        text.split(',').map(str::trim).filter(|part| !part.is_empty()).map(rule).collect::<Result<_, _>>().map(Self)
    }
}

impl AgentSelector {
    pub fn admits_agent(&self, agent: &mesolet_proto::v1::AgentInfo) -> bool {
        let port = agent.port().try_into().unwrap_or_default();
        self.admits(&agent_node(&agent.hostname, port, &agent.attributes, agent.domain.as_ref()).labels)
    }

    pub(super) fn admits(&self, labels: &NodeLabels) -> bool {
        self.0.iter().all(|Requirement { label, value, negated }| {
            labels.get(label).is_some_and(|actual| value.as_ref().is_none_or(|value| value == actual)) != *negated
        })
    }

    /// Keeps Mesos from offering agents that would be declined. The constraints must never exclude an admitted agent,
    /// so `!name` is left out: it admits an agent whose attribute is a range, since a range does not become a label.
    pub(crate) fn offer_constraints(&self, role: &str) -> Option<OfferConstraints> {
        let constraint = |rule: &Requirement| {
            let name = rule.label.strip_prefix(ATTRIBUTE_PREFIX)?.to_owned();
            let mut predicate = Predicate::default();
            match (rule.value.clone(), rule.negated) {
                (Some(value), false) => predicate.text_equals = Some(predicate::TextEquals { value }),
                (Some(value), true) => predicate.text_not_equals = Some(predicate::TextNotEquals { value }),
                (None, false) => predicate.exists = Some(predicate::Exists {}),
                (None, true) => return None,
            }
            let selector = attribute_constraint::Selector { attribute_name: Some(name), pseudoattribute_type: None };
            Some(AttributeConstraint { selector, predicate })
        };
        let attribute_constraints: Vec<_> = self.0.iter().filter_map(constraint).collect();
        let any = !attribute_constraints.is_empty();
        let of_role = RoleConstraints { groups: vec![role_constraints::Group { attribute_constraints }] };
        any.then(|| OfferConstraints { role_constraints: [(role.to_owned(), of_role)].into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rule_must_hold_and_a_bare_name_is_an_attribute() {
        let labels = [("k8s.mesosphere.io/attribute-rack", "a"), ("kubernetes.io/os", "linux")];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        for (text, expected) in [
            ("", true),
            ("rack=a, kubernetes.io/os==linux,class!=db,rack,!legacy", true),
            ("rack=a,ssd", false),
            ("rack!=a", false),
            ("!rack", false),
        ] {
            assert_eq!(text.parse::<AgentSelector>().unwrap().admits(&NodeLabels::new(&labels)), expected, "{text}");
        }
    }

    #[test]
    fn a_malformed_rule_is_named() {
        assert!("rack in (a,b)".parse::<AgentSelector>().unwrap_err().to_string().contains("rack in (a"));
    }

    #[test]
    fn only_rules_that_mesos_reads_the_same_way_become_offer_constraints() {
        let constraints = |text: &str| text.parse::<AgentSelector>().unwrap().offer_constraints("web");
        assert_eq!(constraints("!legacy,kubernetes.io/os=linux"), None);
        let group = &constraints("rack=a,!legacy").unwrap().role_constraints["web"].groups[0];
        assert_eq!(group.attribute_constraints.len(), 1);
        assert_eq!(group.attribute_constraints[0].selector.attribute_name(), "rack");
    }
}
