//! Which nodes a pod admits, and which admit it, whatever else runs there.

use k8s_openapi::api::core::v1::{self, PodSpec};
use mesolet_pod::selector::{Labels, NodeAffinity};

use super::Miss;
use super::node::{Effect, Node, Taint};

const CORDON: &str = "node.kubernetes.io/unschedulable";

/// `nodeSelector` and required node affinity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Selection {
    pub(super) labels: Labels,
    pub(super) affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tolerations(Vec<Toleration>);

/// An absent part matches anything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Toleration {
    key: Option<String>,
    value: Option<String>,
    effect: Option<Effect>,
}

/// By `nodeName`, `nodeSelector` and required node affinity.
pub(crate) fn admit(spec: &PodSpec, node: &Node) -> Result<(), Miss> {
    match spec.node_name.as_ref().filter(|name| !name.is_empty() && **name != node.name) {
        Some(name) => Err(Miss::Name(name.clone())),
        None => Selection::of(spec).check(node),
    }
}

impl Selection {
    pub(super) fn of(spec: &PodSpec) -> Self {
        Self { labels: spec.node_selector.clone().unwrap_or_default(), affinity: NodeAffinity::required_by(spec) }
    }

    pub(super) fn check(&self, node: &Node) -> Result<(), Miss> {
        if let Some((key, value)) = self.labels.iter().find(|(key, value)| node.labels.get(key) != Some(value.as_str()))
        {
            return Err(Miss::Label(format!("{key}={value}")));
        }
        node.meets_any(&self.affinity).then_some(()).ok_or(Miss::Affinity)
    }
}

impl Tolerations {
    pub(super) fn of(spec: &PodSpec) -> Self {
        let parse = |it: &v1::Toleration| Toleration {
            key: it.key.clone().filter(|key| !key.is_empty()),
            value: (it.operator.as_deref() != Some("Exists")).then(|| it.value.clone().unwrap_or_default()),
            effect: it.effect.as_deref().and_then(Effect::named),
        };
        Self(spec.tolerations.iter().flatten().map(parse).collect())
    }

    fn allow(&self, key: &str, value: &str, effect: Effect) -> bool {
        self.0.iter().any(|it| {
            it.key.as_ref().is_none_or(|own| own == key)
                && it.value.as_ref().is_none_or(|own| own == value)
                && it.effect.is_none_or(|own| own == effect)
        })
    }

    fn objections<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
        node.taints.iter().filter(|taint| !self.allow(&taint.key, &taint.value, taint.effect))
    }

    pub(super) fn check_cordon(&self, node: &Node) -> Result<(), Miss> {
        if node.cordoned && !self.allow(CORDON, "", Effect::NoSchedule) { Err(Miss::Cordoned) } else { Ok(()) }
    }

    pub(super) fn check_taints(&self, node: &Node) -> Result<(), Miss> {
        let taint = self.objections(node).find(|taint| taint.effect != Effect::PreferNoSchedule);
        taint.map_or(Ok(()), |taint| Err(Miss::Taint(taint.to_string())))
    }

    /// How many of the node's taints would rather not have the pod.
    pub(super) fn reluctance(&self, node: &Node) -> usize {
        self.objections(node).filter(|taint| taint.effect == Effect::PreferNoSchedule).count()
    }
}
