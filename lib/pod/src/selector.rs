//! Label selectors and node selectors, in a form that can be compared and indexed, and the labels of every node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

pub type Labels = BTreeMap<String, String>;

/// The only field of a node that `matchFields` may name.
pub const NODE_NAME: &str = "metadata.name";

/// Every requirement must hold, so the default matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(Vec<(String, Requirement)>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Requirement {
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Exists,
    DoesNotExist,
    GreaterThan(i64),
    LessThan(i64),
}

impl Requirement {
    const NEVER: Self = Self::In(BTreeSet::new());

    fn new(operator: &str, values: Option<&[String]>) -> Self {
        let values = values.unwrap_or_default();
        let bound = || if let [only] = values { only.parse().ok() } else { None };
        match operator {
            "In" => Self::In(values.iter().cloned().collect()),
            "NotIn" => Self::NotIn(values.iter().cloned().collect()),
            "Exists" => Self::Exists,
            "DoesNotExist" => Self::DoesNotExist,
            "Gt" => bound().map_or(Self::NEVER, Self::GreaterThan),
            "Lt" => bound().map_or(Self::NEVER, Self::LessThan),
            _ => Self::NEVER,
        }
    }

    fn matches(&self, value: Option<&str>) -> bool {
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => value.is_some_and(|value| values.contains(value)),
            Self::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::GreaterThan(bound) => number().is_some_and(|number| number > *bound),
            Self::LessThan(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

impl Selector {
    /// An absent selector matches nothing, and an empty one everything.
    pub fn new(selector: Option<&LabelSelector>) -> Self {
        let Some(selector) = selector else { return Self(vec![(String::new(), Requirement::NEVER)]) };
        let mut all = Self::equal_to(selector.match_labels.iter().flatten());
        let expressions = selector.match_expressions.iter().flatten();
        all.0.extend(expressions.map(|it| (it.key.clone(), Requirement::new(&it.operator, it.values.as_deref()))));
        all
    }

    pub fn equal_to<'a>(labels: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key.clone(), Requirement::In([value.clone()].into()))).collect())
    }

    fn of_requirements(requirements: Option<&[NodeSelectorRequirement]>) -> Self {
        let each = requirements.unwrap_or_default().iter();
        Self(each.map(|it| (it.key.clone(), Requirement::new(&it.operator, it.values.as_deref()))).collect())
    }

    /// Applies `matchLabelKeys`, or `mismatchLabelKeys` if `same` is false. A key that the selector already has is
    /// skipped: the API server has applied it, with the pod's labels at creation.
    pub fn with_label_keys(mut self, keys: Option<&[String]>, own: &Labels, same: bool) -> Self {
        for (key, value) in keys.unwrap_or_default().iter().filter_map(|key| own.get_key_value(key)) {
            if self.0.iter().all(|(known, _)| known != key) {
                let values = [value.clone()].into();
                self.0.push((key.clone(), if same { Requirement::In(values) } else { Requirement::NotIn(values) }));
            }
        }
        self
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.matches_by(|key| labels.get(key).map(String::as_str))
    }

    /// Like [`Self::matches`], with a function that looks a label up.
    pub fn matches_by<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|(key, requirement)| requirement.matches(label(key)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The keys that every match must have, each with its allowed values. Any of them can serve as the key into an
    /// index.
    pub fn required_values(&self) -> impl Iterator<Item = (&str, &BTreeSet<String>)> {
        let requirements = self.0.iter();
        requirements.filter_map(|(key, it)| if let Requirement::In(set) = it { Some((&**key, set)) } else { None })
    }
}

/// As `kubectl --selector` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let join = |values: &BTreeSet<String>| Vec::from_iter(values.iter().map(String::as_str)).join(",");
        let each = self.0.iter().map(|(key, requirement)| match requirement {
            Requirement::In(values) if values.len() == 1 => format!("{key}={}", join(values)),
            Requirement::In(values) => format!("{key} in ({})", join(values)),
            Requirement::NotIn(values) => format!("{key} notin ({})", join(values)),
            Requirement::Exists => key.clone(),
            Requirement::DoesNotExist => format!("!{key}"),
            Requirement::GreaterThan(bound) => format!("{key}>{bound}"),
            Requirement::LessThan(bound) => format!("{key}<{bound}"),
        });
        f.write_str(&Vec::from_iter(each).join(","))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeTerm {
    pub labels: Selector,
    pub fields: Selector,
}

impl NodeTerm {
    pub fn new(term: &NodeSelectorTerm) -> Self {
        let labels = Selector::of_requirements(term.match_expressions.as_deref());
        let fields = Selector::of_requirements(term.match_fields.as_deref());
        // A term that asks for nothing matches no node.
        let labels = if labels.is_empty() && fields.is_empty() { Selector::new(None) } else { labels };
        Self { labels, fields }
    }

    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.matches_by(name, |key| labels.get(key).map(String::as_str))
    }

    /// Like [`Self::matches`], with a function that looks a label up.
    pub fn matches_by<'a>(&self, name: &str, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.labels.matches_by(label) && self.fields.matches_by(|key| (key == NODE_NAME).then_some(name))
    }
}

/// One of the terms must match.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeAffinity(pub Vec<NodeTerm>);

impl NodeAffinity {
    /// An absent selector matches every node.
    pub fn new(selector: Option<&NodeSelector>) -> Self {
        let Some(selector) = selector else { return Self(vec![NodeTerm::default()]) };
        Self(selector.node_selector_terms.iter().map(NodeTerm::new).collect())
    }

    /// The pod's required node affinity, without its `nodeSelector`.
    pub fn required_by(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        Self::new(affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref()))
    }

    pub fn matches(&self, name: &str, labels: &Labels) -> bool {
        self.0.iter().any(|term| term.matches(name, labels))
    }
}

/// Whether a node has what the pod's `nodeSelector` and required node affinity ask for.
pub fn admits_node(spec: &PodSpec, name: &str, labels: &Labels) -> bool {
    Selector::equal_to(spec.node_selector.iter().flatten()).matches(labels)
        && NodeAffinity::required_by(spec).matches(name, labels)
}

/// This program's architecture, as Go's `GOARCH` names it.
pub const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    b"x86" => "386",
    b"powerpc64" => "ppc64le",
    _ => std::env::consts::ARCH,
};

pub fn standard_node_labels(node_name: &str) -> BTreeMap<String, String> {
    let labels = [("hostname", node_name), ("os", "linux"), ("arch", ARCHITECTURE)];
    labels.into_iter().map(|(name, value)| (format!("kubernetes.io/{name}"), value.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn labels() -> Labels {
        serde_json::from_value(json!({"rack": "a", "level": "3"})).unwrap()
    }

    fn admits(terms: Value) -> bool {
        let selector = serde_json::from_value(json!({"nodeSelectorTerms": terms})).unwrap();
        NodeAffinity::new(Some(&selector)).matches("big", &labels())
    }

    fn rule(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"key": key, "operator": operator, "values": values})
    }

    #[test]
    fn each_operator_has_the_meaning_that_kubernetes_gives_it() {
        for (key, operator, values, expected) in [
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
            let terms = json!([{"matchExpressions": [rule(key, operator, values)]}]);
            assert_eq!(admits(terms), expected, "{key} {operator} {values:?}");
        }
    }

    #[test]
    fn one_whole_term_must_match_and_an_empty_one_never_does() {
        let (yes, no) = (rule("rack", "Exists", &[]), rule("absent", "Exists", &[]));
        let named = rule(NODE_NAME, "In", &["big"]);
        assert!(!admits(json!([{"matchExpressions": [yes, no]}, {}])));
        assert!(admits(json!([{"matchExpressions": [no]}, {"matchExpressions": [yes], "matchFields": [named]}])));
    }

    #[test]
    fn an_absent_selector_matches_nothing_and_label_keys_narrow_an_empty_one() {
        assert!(!Selector::new(None).matches(&labels()));
        let keys = ["rack".to_owned(), "absent".to_owned()];
        let narrowed =
            |same| Selector::new(Some(&LabelSelector::default())).with_label_keys(Some(&keys), &labels(), same);
        assert!(narrowed(true).matches(&labels()) && !narrowed(true).matches(&Labels::new()));
        assert!(!narrowed(false).matches(&labels()));
    }
}
