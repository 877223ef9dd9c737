//! A node's allocatable resources, and a pod's requests in the same units: thousandths for `cpu`, and otherwise whole
//! units or bytes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;

use crate::requests::{CPU, EPHEMERAL_STORAGE, MEMORY, pod_request};
use crate::{PodExt, Quantity};

pub const PODS: &str = "pods";
const STANDARD: [&str; 4] = [PODS, CPU, MEMORY, EPHEMERAL_STORAGE];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allocatable {
    /// In the order of [`STANDARD`]. Most nodes have nothing else, and so need no map.
    standard: [Option<u64>; STANDARD.len()],
    others: BTreeMap<String, u64>,
    /// A kubelet has reported, so the node has no huge pages but those listed.
    pub lists_huge_pages: bool,
}

impl Allocatable {
    pub fn of(node: &Node) -> Self {
        let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
        let lists_huge_pages = info.is_some_and(|info| !info.kubelet_version.is_empty());
        let mut allocatable = Self { lists_huge_pages, ..Self::default() };
        for (resource, amount) in node.status.iter().flat_map(|status| status.allocatable.iter().flatten()) {
            allocatable.set(resource, in_units(resource, Quantity::try_from(amount).unwrap_or_default()));
        }
        allocatable
    }

    pub fn set(&mut self, resource: &str, amount: u64) {
        match STANDARD.iter().position(|name| *name == resource) {
            Some(index) => self.standard[index] = Some(amount),
            None if amount == 0 && is_huge_pages(resource) => _ = self.others.remove(resource),
            None => _ = self.others.insert(resource.to_owned(), amount),
        }
    }

    /// `None` if the node does not say.
    pub fn get(&self, resource: &str) -> Option<u64> {
        match STANDARD.iter().position(|name| *name == resource) {
            Some(index) => self.standard[index],
            None if is_huge_pages(resource) => {
                self.others.get(resource).copied().or(self.lists_huge_pages.then_some(0))
            }
            None => self.others.get(resource).copied(),
        }
    }
}

pub fn is_huge_pages(resource: &str) -> bool {
    resource.starts_with("hugepages-")
}

fn is_extended(resource: &str) -> bool {
    resource.contains('/')
}

fn in_units(resource: &str, quantity: Quantity) -> u64 {
    if resource == CPU { quantity.milli() } else { quantity.whole() }
}

/// The pod's effective request. Every pod takes one of [`PODS`].
pub fn requested(pod: &Pod, resource: &str) -> u64 {
    if resource == PODS { 1 } else { in_units(resource, pod_request(pod, resource)) }
}

/// The pod's requests for extended resources and huge pages, which Kubernetes calls scalar resources.
pub fn scalar_requests(pod: &Pod) -> BTreeMap<&str, u64> {
    let spec = pod.pod_spec();
    let requirements = pod.all_containers().filter_map(|container| container.resources.as_ref()).chain(&spec.resources);
    let lists = requirements.filter_map(|it| it.requests.as_ref()).chain(&spec.overhead);
    let names = lists.flat_map(BTreeMap::keys).filter(|name| is_extended(name) || is_huge_pages(name));
    names.map(|name| (name.as_str(), requested(pod, name))).filter(|(_, amount)| *amount > 0).collect()
}

/// The merge patch of `status.allocatable` that gives it the extended resources of `status.capacity`, and no others.
/// Empty if it has them.
pub fn allocatable_patch(node: &Node) -> BTreeMap<String, Option<ApiQuantity>> {
    let (status, none) = (node.status.as_ref(), BTreeMap::new());
    let capacity = status.and_then(|status| status.capacity.as_ref()).unwrap_or(&none);
    let allocatable = status.and_then(|status| status.allocatable.as_ref()).unwrap_or(&none);
    let names = capacity.keys().chain(allocatable.keys()).filter(|name| is_extended(name));
    let differing = names.filter(|name| capacity.get(*name) != allocatable.get(*name));
    differing.map(|name| (name.clone(), capacity.get(name).cloned())).collect()
}
