//! Earlier paths to `mesolet_placement`, kept until their callers have moved to the present ones.

#![allow(dead_code, unused_imports)]

pub(crate) use mesolet_placement::{
    ATTRIBUTE_PREFIX, Explanation, Miss, Node, NodeLabels, Outlook, VolumeBinding as Binding, explain,
};
pub use mesolet_placement::{InvalidScoring as InvalidPlacement, Scoring as Placement, Strategy, Weights};

pub use crate::policy::{InvalidPorts, PortSet};

pub(crate) fn admit(spec: &k8s_openapi::api::core::v1::PodSpec, node: &Node) -> Result<(), ()> {
    mesolet_placement::matches_node(spec, node).then_some(()).ok_or(())
}
