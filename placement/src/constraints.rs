//! A pod's constraints on the node itself: its node selector, required node affinity and tolerations.

use k8s_openapi::api::core::v1::{self, PodSpec};
use mesolet_pod::selector::{Labels, NodeAffinity};

use crate::node::{Node, Taint, TaintEffect};

/// `nodeSelector` and required node affinity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeSelection {
    pub(crate) labels: Labels,
    pub(crate) affinity: NodeAffinity,
}

impl NodeSelection {
    pub(crate) fn of(spec: &PodSpec) -> Self {
        Self { labels: spec.node_selector.clone().unwrap_or_default(), affinity: NodeAffinity::required_by(spec) }
    }

    /// The first label of the `nodeSelector` that the node does not have.
    pub(crate) fn missing_label(&self, node: &Node) -> Option<(&String, &String)> {
        self.labels.iter().find(|(key, value)| node.labels.get(key) != Some(value.as_str()))
    }

    pub(crate) fn matches(&self, node: &Node) -> bool {
        self.missing_label(node).is_none() && node.matches_affinity(&self.affinity)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tolerations(Vec<Toleration>);

/// An absent field matches anything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Toleration {
    key: Option<String>,
    value: Option<String>,
    effect: Option<TaintEffect>,
}

impl Tolerations {
    pub(crate) fn of(spec: &PodSpec) -> Self {
        let parse = |it: &v1::Toleration| Toleration {
            key: it.key.clone().filter(|key| !key.is_empty()),
            value: (it.operator.as_deref() != Some("Exists")).then(|| it.value.clone().unwrap_or_default()),
            effect: it.effect.as_deref().and_then(TaintEffect::parse),
        };
        Self(spec.tolerations.iter().flatten().map(parse).collect())
    }

    pub(crate) fn tolerate(&self, key: &str, value: &str, effect: TaintEffect) -> bool {
        self.0.iter().any(|it| {
            it.key.as_ref().is_none_or(|own| own == key)
                && it.value.as_ref().is_none_or(|own| own == value)
                && it.effect.is_none_or(|own| own == effect)
        })
    }

    pub(crate) fn untolerated<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
        node.taints.iter().filter(|taint| !self.tolerate(&taint.key, &taint.value, taint.effect))
    }

    /// The first taint that keeps the pod off the node.
    pub(crate) fn blocking_taint<'a>(&'a self, node: &'a Node) -> Option<&'a Taint> {
        self.untolerated(node).find(|taint| taint.effect != TaintEffect::PreferNoSchedule)
    }
}
