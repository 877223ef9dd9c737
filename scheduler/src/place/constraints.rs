//! Which nodes a pod admits: `nodeName`, `nodeSelector` and required node affinity.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};

use super::{Miss, Node};

pub(crate) fn admit(spec: &PodSpec, node: &Node) -> Result<(), Miss> {
    if let Some(name) = spec.node_name.as_ref().filter(|name| !name.is_empty() && **name != node.name) {
        return Err(Miss::Name(name.clone()));
    }
    let mut selector = spec.node_selector.iter().flatten();
    if let Some((key, value)) = selector.find(|(key, value)| node.labels.get(*key) != Some(value)) {
        return Err(Miss::Label(format!("{key}={value}")));
    }
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
    match affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref()) {
        Some(required) if !required.node_selector_terms.iter().any(|term| matches(term, node)) => Err(Miss::Affinity),
        _ => Ok(()),
    }
}

/// A term that asks for nothing matches no node.
fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term.match_expressions.as_deref().unwrap_or_default();
    let fields = term.match_fields.as_deref().unwrap_or_default();
    !(labels.is_empty() && fields.is_empty())
        && labels.iter().all(|rule| holds(rule, node.labels.get(&rule.key)))
        && fields.iter().all(|rule| holds(rule, (rule.key == "metadata.name").then_some(&node.name)))
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let numbers = || match values {
        [bound] => value?.parse::<i64>().ok().zip(bound.parse::<i64>().ok()),
        _ => None,
    };
    match rule.operator.as_str() {
        "In" => value.is_some_and(|value| values.contains(value)),
        "NotIn" => value.is_none_or(|value| !values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use mesolet_proto::resources::parse_attributes;
    use serde_json::{Value, json};

    use super::*;

    fn verdict(mut spec: Value) -> Result<(), Miss> {
        let node = Node::new("Big.Example", 5051, &parse_attributes("rack:a;level:3").unwrap(), None);
        spec["containers"] = json!([]);
        admit(&serde_json::from_value(spec).unwrap(), &node)
    }

    fn affinity(terms: Value) -> bool {
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
        verdict(json!({"affinity": {"nodeAffinity": required}})).is_ok()
    }

    fn rule(attribute: &str, operator: &str, values: &[&str]) -> Value {
        json!({"key": format!("k8s.mesosphere.io/attribute-{attribute}"), "operator": operator, "values": values})
    }

    #[test]
    fn the_name_and_the_selector_see_standard_labels_and_attributes() {
        let selector = json!({"kubernetes.io/os": "linux", "k8s.mesosphere.io/attribute-level": "3"});
        assert_eq!(verdict(json!({"nodeName": "big.example", "nodeSelector": selector})), Ok(()));
        assert_eq!(verdict(json!({"nodeName": "small"})), Err(Miss::Name("small".into())));
        assert_eq!(verdict(json!({"nodeSelector": {"gpu": "true"}})), Err(Miss::Label("gpu=true".into())));
    }

    #[test]
    fn each_operator_has_the_meaning_that_kubernetes_gives_it() {
        for (attribute, operator, values, expected) in [
            ("rack", "In", &["a", "b"][..], true),
            ("absent", "In", &["a"], false),
            ("rack", "NotIn", &["a"], false),
            ("absent", "NotIn", &["a"], true),
            ("rack", "Exists", &[], true),
            ("rack", "DoesNotExist", &[], false),
            ("level", "Gt", &["2"], true),
            ("level", "Lt", &["3"], false),
            ("rack", "Lt", &["3"], false),
        ] {
            let terms = json!([{"matchExpressions": [rule(attribute, operator, values)]}]);
            assert_eq!(affinity(terms), expected, "{attribute} {operator} {values:?}");
        }
    }

    #[test]
    fn one_whole_term_must_match_and_an_empty_one_never_does() {
        let (yes, no) = (rule("rack", "Exists", &[]), rule("absent", "Exists", &[]));
        let named = json!({"key": "metadata.name", "operator": "In", "values": ["big.example"]});
        assert!(!affinity(json!([{"matchExpressions": [yes, no]}, {}])));
        assert!(affinity(json!([{"matchExpressions": [no]}, {"matchExpressions": [yes], "matchFields": [named]}])));
    }
}
