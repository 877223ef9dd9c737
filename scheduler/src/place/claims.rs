//! Where a pod's claims let it run, and what to bind those to that wait for their first consumer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim, TopologySelectorTerm};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mesolet_pod::selector::{NodeAffinity, Selector};
use mesolet_pod::{PodName, Quantity};

use super::index::Tally;
use super::node::{REGION, ZONE};
use super::profile::ClaimUse;
use super::{Miss, Node};
use crate::storage::{SELECTED_NODE, bound_to};

const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const OLD_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Each old spelling with the new one.
const TOPOLOGY_LABELS: [[&str; 2]; 2] =
    [["failure-domain.beta.kubernetes.io/zone", ZONE], ["failure-domain.beta.kubernetes.io/region", REGION]];

/// An object to write back to the API server, whose controllers then finish the binding.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Binding {
    /// It now names its claim.
    Volume(Box<PersistentVolume>),
    /// It now names the node to provision a volume for.
    Claim(Box<PersistentVolumeClaim>),
}

#[derive(Default)]
pub(super) struct Storage {
    pub(super) claims: BTreeMap<PodName, PersistentVolumeClaim>,
    pub(super) volumes: BTreeMap<String, PersistentVolume>,
    pub(super) classes: BTreeMap<String, StorageClass>,
}

/// One pod's claims.
#[derive(Default)]
pub(super) struct Wants<'a> {
    pub(super) bound: Vec<(&'a PodName, Located<'a>)>,
    /// The smallest request first.
    waiting: Vec<Waiting<'a>>,
}

pub(super) struct Located<'a> {
    volume: &'a PersistentVolume,
    pub(super) affinity: NodeAffinity,
}

struct Waiting<'a> {
    name: &'a PodName,
    claim: &'a PersistentVolumeClaim,
    class: &'a StorageClass,
    /// The free volumes that would do, the smallest first.
    volumes: Vec<Located<'a>>,
}

impl Storage {
    /// Fails if a claim keeps the pod off every node. `in_use` counts the pods that use each claim.
    pub(super) fn wants<'a>(&'a self, uses: &'a [ClaimUse], in_use: &Tally) -> Result<Wants<'a>, Miss> {
        let mut wants = Wants::default();
        for (position, ClaimUse { name, owner }) in uses.iter().enumerate() {
            if uses[..position].iter().any(|earlier| earlier.name == *name) {
                continue;
            }
            let miss = |state: &'static str| Miss::Claim { name: name.name.clone(), state };
            let claim = self.claims.get(name).ok_or_else(|| miss("does not exist"))?;
            let mut owners = claim.metadata.owner_references.iter().flatten().filter(|it| it.controller == Some(true));
            let volume_name = bound_to(claim);
            if claim.metadata.deletion_timestamp.is_some() {
                return Err(miss("is being deleted"));
            } else if claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Lost")) {
                return Err(miss("has lost its volume"));
            } else if owner.as_ref().is_some_and(|pod| !owners.any(|it| it.uid == *pod)) {
                return Err(miss("belongs to another pod"));
            } else if access_modes(claim).any(|mode| mode == "ReadWriteOncePod") && in_use.get(&name.to_string()) > 0 {
                return Err(miss("is ReadWriteOncePod, and another pod uses it"));
            }
            if let Some(volume) = volume_name.filter(|_| annotation(&claim.metadata, BIND_COMPLETED).is_some()) {
                wants
                    .bound
                    .push((name, Located::new(self.volumes.get(volume).ok_or_else(|| miss("has lost its volume"))?)));
                continue;
            }
            let class = self
                .classes
                .get(class_of(&claim.metadata, claim.spec.as_ref().and_then(|it| it.storage_class_name.as_ref())));
            let waits = class.filter(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
            let class = waits.filter(|_| volume_name.is_none()).ok_or_else(|| miss("is not bound to a volume"))?;
            let is_promised = |volume: &PersistentVolume| {
                let holder = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
                holder.is_some_and(|it| names(it, &claim.metadata)) && capacity(volume) >= request(claim)
            };
            if annotation(&claim.metadata, SELECTED_NODE).is_some() {
                return Err(miss("waits for its volume to be provisioned"));
            } else if self.volumes.values().any(is_promised) {
                return Err(miss("is being bound"));
            }
            let selector =
                claim.spec.as_ref().and_then(|spec| spec.selector.as_ref()).map(|it| Selector::new(Some(it)));
            let mut volumes: Vec<_> =
                self.volumes.values().filter(|it| suits(it, claim, class, selector.as_ref())).collect();
            volumes.sort_by_cached_key(|volume| capacity(volume));
            wants.waiting.push(Waiting {
                name,
                claim,
                class,
                volumes: volumes.into_iter().map(Located::new).collect(),
            });
        }
        wants.waiting.sort_by_cached_key(|waiting| request(waiting.claim));
        Ok(wants)
    }

    /// Until the API server says otherwise, so that no volume is promised twice.
    pub(super) fn assume(&mut self, binding: &Binding) {
        match binding {
            Binding::Volume(volume) => {
                _ = self.volumes.insert(volume.metadata.name.clone().unwrap_or_default(), (**volume).clone())
            }
            Binding::Claim(claim) => {
                let ObjectMeta { namespace, name, .. } = claim.metadata.clone();
                let name = PodName { namespace: namespace.unwrap_or_default(), name: name.unwrap_or_default() };
                self.claims.insert(name, (**claim).clone());
            }
        }
    }
}

impl Wants<'_> {
    pub(super) fn check(&self, node: &Node) -> Result<(), Miss> {
        match self.bound.iter().find(|(_, located)| !located.is_reachable_from(node) || !located.is_in_zone_of(node)) {
            Some((name, _)) => Err(Miss::VolumeElsewhere(name.name.clone())),
            None => self.assign(node).map(drop),
        }
    }

    /// For each waiting claim a volume, or none if one is to be provisioned.
    fn assign(&self, node: &Node) -> Result<Vec<Option<&PersistentVolume>>, Miss> {
        let mut chosen: Vec<Option<&PersistentVolume>> = Vec::new();
        for Waiting { name, class, volumes, .. } in &self.waiting {
            let is_free =
                |located: &Located| !chosen.iter().flatten().any(|taken| std::ptr::eq(*taken, located.volume));
            let volume = volumes.iter().find(|located| located.is_reachable_from(node) && is_free(located));
            if volume.is_none() && !provisions_on(class, node) {
                return Err(Miss::NoVolume(name.name.clone()));
            }
            chosen.push(volume.map(|located| located.volume));
        }
        Ok(chosen)
    }

    /// For a node that passed [`Self::check`].
    pub(super) fn bindings(&self, node: &Node) -> Vec<Binding> {
        let bind = |(Waiting { claim, .. }, volume): (&Waiting, Option<&PersistentVolume>)| {
            let Some(mut volume) = volume.cloned() else {
                let mut claim = (*claim).clone();
                claim.metadata.annotations.get_or_insert_default().insert(SELECTED_NODE.to_owned(), node.name.clone());
                return Binding::Claim(claim.into());
            };
            let ObjectMeta { namespace, name, uid, resource_version, .. } = claim.metadata.clone();
            let (api_version, kind) = (Some("v1".to_owned()), Some("PersistentVolumeClaim".to_owned()));
            let reference =
                ObjectReference { api_version, kind, namespace, name, uid, resource_version, field_path: None };
            volume.spec.get_or_insert_default().claim_ref = Some(reference);
            volume
                .metadata
                .annotations
                .get_or_insert_default()
                .insert(BOUND_BY_CONTROLLER.to_owned(), "yes".to_owned());
            Binding::Volume(volume.into())
        };
        self.waiting.iter().zip(self.assign(node).unwrap_or_default()).map(bind).collect()
    }
}

impl<'a> Located<'a> {
    fn new(volume: &'a PersistentVolume) -> Self {
        let required = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        Self { volume, affinity: NodeAffinity::new(required) }
    }

    fn is_reachable_from(&self, node: &Node) -> bool {
        node.meets_any(&self.affinity)
    }

    /// A node with no topology at all is taken to be in the only zone there is.
    fn is_in_zone_of(&self, node: &Node) -> bool {
        let agrees = |key: &str, current: &str| {
            let Some(zones) = self.volume.metadata.labels.as_ref().and_then(|labels| labels.get(key)) else {
                return true;
            };
            let own = node.labels.get(key).or_else(|| node.labels.get(current));
            own.is_some_and(|own| zones.split("__").any(|zone| zone == own))
        };
        TOPOLOGY_LABELS.as_flattened().iter().all(|key| !node.labels.contains_key(key))
            || TOPOLOGY_LABELS.iter().all(|[old, current]| agrees(old, current) && agrees(current, current))
    }
}

fn suits(
    volume: &PersistentVolume,
    claim: &PersistentVolumeClaim,
    class: &StorageClass,
    selector: Option<&Selector>,
) -> bool {
    let (Some(has), Some(wanted)) = (&volume.spec, &claim.spec) else { return false };
    let is_block = |mode: &Option<String>| mode.as_deref() == Some("Block");
    let attributes = |name: &Option<String>| name.clone().unwrap_or_default();
    has.claim_ref.is_none()
        && volume.metadata.deletion_timestamp.is_none()
        && volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Available"))
        && class.metadata.name.as_deref() == Some(class_of(&volume.metadata, has.storage_class_name.as_ref()))
        && capacity(volume) >= request(claim)
        && is_block(&has.volume_mode) == is_block(&wanted.volume_mode)
        && attributes(&has.volume_attributes_class_name) == attributes(&wanted.volume_attributes_class_name)
        && access_modes(claim).all(|mode| has.access_modes.iter().flatten().any(|offered| offered == mode))
        && selector.is_none_or(|selector| selector.matches(&volume.metadata.labels.clone().unwrap_or_default()))
}

fn provisions_on(class: &StorageClass, node: &Node) -> bool {
    let admits = |term: &TopologySelectorTerm| {
        let rules = term.match_label_expressions.as_deref().unwrap_or_default();
        !rules.is_empty()
            && rules
                .iter()
                .all(|rule| node.labels.get(&rule.key).is_some_and(|it| rule.values.iter().any(|value| value == it)))
    };
    let terms = class.allowed_topologies.as_deref().unwrap_or_default();
    class.provisioner != NO_PROVISIONER && (terms.is_empty() || terms.iter().any(admits))
}

fn names(reference: &ObjectReference, claim: &ObjectMeta) -> bool {
    (&reference.namespace, &reference.name) == (&claim.namespace, &claim.name)
        && (reference.uid.is_none() || reference.uid == claim.uid)
}

fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    metadata.annotations.as_ref()?.get(key)
}

fn class_of<'a>(metadata: &'a ObjectMeta, field: Option<&'a String>) -> &'a str {
    annotation(metadata, OLD_CLASS).or(field).map_or("", String::as_str)
}

fn access_modes(claim: &PersistentVolumeClaim) -> impl Iterator<Item = &String> {
    claim.spec.iter().flat_map(|spec| spec.access_modes.iter().flatten())
}

fn request(claim: &PersistentVolumeClaim) -> Option<Quantity> {
    claim.spec.as_ref()?.resources.as_ref()?.requests.as_ref()?.get("storage")?.try_into().ok()
}

fn capacity(volume: &PersistentVolume) -> Option<Quantity> {
    volume.spec.as_ref()?.capacity.as_ref()?.get("storage")?.try_into().ok()
}
