//! The nodes on which a pod can use its claims, and the binding of claims that wait for their first consumer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim, TopologySelectorTerm};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use mesolet_pod::selector::{NodeAffinity, Selector};
use mesolet_pod::{NamespacedName, Quantity};

use crate::index::Counter;
use crate::node::{Node, REGION, ZONE};
use crate::pod::ClaimRef;
use crate::reasons::{ClaimProblem, UnschedulableReason};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// Each deprecated label with its replacement.
const TOPOLOGY_LABELS: [[&str; 2]; 2] =
    [["failure-domain.beta.kubernetes.io/zone", ZONE], ["failure-domain.beta.kubernetes.io/region", REGION]];

/// An object to write back to the API server, whose controllers then finish the binding.
#[derive(Clone, Debug, PartialEq)]
pub enum VolumeBinding {
    /// A volume whose `claimRef` has been set.
    Volume(Box<PersistentVolume>),
    /// A claim that is annotated with the node on which to provision its volume.
    Claim(Box<PersistentVolumeClaim>),
}

/// The API server's storage objects, with the bindings that have been assumed.
#[derive(Default)]
pub struct StorageObjects {
    pub claims: BTreeMap<NamespacedName, PersistentVolumeClaim>,
    pub volumes: BTreeMap<String, PersistentVolume>,
    pub classes: BTreeMap<String, StorageClass>,
    /// How many pods use each claim.
    pub(crate) claim_users: Counter,
}

/// One pod's claims.
#[derive(Default)]
pub(crate) struct PodVolumes<'a> {
    bound: Vec<(&'a NamespacedName, VolumeInfo<'a>)>,
    /// The smallest request first.
    unbound: Vec<UnboundClaim<'a>>,
}

struct VolumeInfo<'a> {
    volume: &'a PersistentVolume,
    affinity: NodeAffinity,
}

/// A claim that waits for its first consumer.
struct UnboundClaim<'a> {
    name: &'a NamespacedName,
    claim: &'a PersistentVolumeClaim,
    class: &'a StorageClass,
    /// The available volumes that match it, the smallest first.
    volumes: Vec<VolumeInfo<'a>>,
}

impl StorageObjects {
    /// Stores the binding's object, and returns the version that it replaces.
    pub(crate) fn assume(&mut self, binding: VolumeBinding) -> Option<VolumeBinding> {
        match binding {
            VolumeBinding::Volume(volume) => {
                let name = volume.metadata.name.clone().unwrap_or_default();
                Some(VolumeBinding::Volume(self.volumes.insert(name, *volume)?.into()))
            }
            VolumeBinding::Claim(claim) => {
                let ObjectMeta { namespace, name, .. } = claim.metadata.clone();
                let name = NamespacedName { namespace: namespace.unwrap_or_default(), name: name.unwrap_or_default() };
                Some(VolumeBinding::Claim(self.claims.insert(name, *claim)?.into()))
            }
        }
    }
}

impl<'a> PodVolumes<'a> {
    /// Fails if a claim keeps the pod off every node.
    pub(crate) fn new(storage: &'a StorageObjects, claims: &'a [ClaimRef]) -> Result<Self, UnschedulableReason> {
        let mut volumes = Self::default();
        for (index, claim) in claims.iter().enumerate() {
            if claims[..index].iter().all(|earlier| earlier.name != claim.name) {
                let reason = |problem| UnschedulableReason::Claim { name: claim.name.name.clone(), problem };
                volumes.add(storage, claim).map_err(reason)?;
            }
        }
        volumes.unbound.sort_by_cached_key(|unbound| request(unbound.claim));
        Ok(volumes)
    }

    fn add(&mut self, storage: &'a StorageObjects, ClaimRef { name, owner }: &'a ClaimRef) -> Result<(), ClaimProblem> {
        let claim = storage.claims.get(name).ok_or(ClaimProblem::NotFound)?;
        let is_in_use = || storage.claim_users.get(&name.to_string()) > 0;
        let mut owners = claim.metadata.owner_references.iter().flatten().filter(|it| it.controller == Some(true));
        if claim.metadata.deletion_timestamp.is_some() {
            return Err(ClaimProblem::Terminating);
        } else if claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Lost")) {
            return Err(ClaimProblem::Lost);
        } else if owner.as_ref().is_some_and(|pod| !owners.any(|it| it.uid == *pod)) {
            return Err(ClaimProblem::NotOwned);
        } else if access_modes(claim).any(|mode| mode == "ReadWriteOncePod") && is_in_use() {
            return Err(ClaimProblem::InUse);
        }
        let spec = claim.spec.as_ref();
        if let Some(volume) = spec.and_then(|spec| spec.volume_name.as_ref()).filter(|name| !name.is_empty()) {
            annotation(&claim.metadata, BIND_COMPLETED).ok_or(ClaimProblem::Unbound)?;
            self.bound.push((name, VolumeInfo::new(storage.volumes.get(volume).ok_or(ClaimProblem::Lost)?)));
            return Ok(());
        }
        let class = storage.classes.get(class_of(&claim.metadata, spec.and_then(|it| it.storage_class_name.as_ref())));
        let class = class.filter(|class| class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer"));
        let class = class.ok_or(ClaimProblem::Unbound)?;
        let is_prebound = |volume: &PersistentVolume| {
            let claim_ref = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
            claim_ref.is_some_and(|it| refers_to(it, &claim.metadata)) && capacity(volume) >= request(claim)
        };
        if annotation(&claim.metadata, SELECTED_NODE).is_some() {
            return Err(ClaimProblem::Provisioning);
        } else if storage.volumes.values().any(is_prebound) {
            return Err(ClaimProblem::BeingBound);
        }
        let selector = spec.and_then(|spec| spec.selector.as_ref()).map(|it| Selector::new(Some(it)));
        let matching = storage.volumes.values().filter(|volume| {
            can_bind(volume, claim, class)
                && selector.as_ref().is_none_or(|it| it.matches(&volume.metadata.labels.clone().unwrap_or_default()))
        });
        let mut volumes: Vec<_> = matching.map(VolumeInfo::new).collect();
        volumes.sort_by_cached_key(|info| capacity(info.volume));
        self.unbound.push(UnboundClaim { name, claim, class, volumes });
        Ok(())
    }

    /// The node affinity of each bound volume.
    pub(crate) fn node_affinities(&self) -> impl Iterator<Item = &NodeAffinity> {
        self.bound.iter().map(|(_, volume)| &volume.affinity)
    }

    pub(crate) fn check(&self, node: &Node) -> Option<UnschedulableReason> {
        match self.bound.iter().find(|(_, info)| !node.matches_affinity(&info.affinity) || !info.is_in_zone_of(node)) {
            Some((name, _)) => Some(UnschedulableReason::VolumeNodeConflict(name.name.clone())),
            None => self.assign(node).err(),
        }
    }

    /// Picks a volume for each unbound claim, or `None` where one must be provisioned.
    fn assign(&self, node: &Node) -> Result<Vec<Option<&PersistentVolume>>, UnschedulableReason> {
        let mut chosen: Vec<Option<&PersistentVolume>> = Vec::new();
        for UnboundClaim { name, class, volumes, .. } in &self.unbound {
            let is_free = |info: &VolumeInfo| !chosen.iter().flatten().any(|taken| std::ptr::eq(*taken, info.volume));
            let volume = volumes.iter().find(|info| node.matches_affinity(&info.affinity) && is_free(info));
            if volume.is_none() && !can_provision(class, node) {
                return Err(UnschedulableReason::NoVolume(name.name.clone()));
            }
            chosen.push(volume.map(|info| info.volume));
        }
        Ok(chosen)
    }

    /// The bindings of the unbound claims, on a node that has passed [`Self::check`].
    pub(crate) fn bindings(&self, node: &Node) -> Vec<VolumeBinding> {
        let bind = |(UnboundClaim { claim, .. }, volume): (&UnboundClaim, Option<&PersistentVolume>)| {
            let Some(mut volume) = volume.cloned() else {
                let mut claim = (*claim).clone();
                claim.metadata.annotations.get_or_insert_default().insert(SELECTED_NODE.to_owned(), node.name.clone());
                return VolumeBinding::Claim(claim.into());
            };
            let ObjectMeta { namespace, name, uid, resource_version, .. } = claim.metadata.clone();
            let (api_version, kind) = (Some("v1".to_owned()), Some("PersistentVolumeClaim".to_owned()));
            let claim_ref =
                ObjectReference { api_version, kind, namespace, name, uid, resource_version, field_path: None };
            volume.spec.get_or_insert_default().claim_ref = Some(claim_ref);
            volume.metadata.annotations.get_or_insert_default().insert(BOUND_BY_CONTROLLER.into(), "yes".into());
            VolumeBinding::Volume(volume.into())
        };
        self.unbound.iter().zip(self.assign(node).unwrap_or_default()).map(bind).collect()
    }
}

impl<'a> VolumeInfo<'a> {
    fn new(volume: &'a PersistentVolume) -> Self {
        let required = volume.spec.as_ref().and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref());
        Self { volume, affinity: NodeAffinity::new(required) }
    }

    /// A node with no topology labels passes, as in kube-scheduler: its cluster is taken to have one zone.
    fn is_in_zone_of(&self, node: &Node) -> bool {
        let allows = |key: &str, current: &str| {
            let zones = self.volume.metadata.labels.as_ref().and_then(|labels| labels.get(key));
            let own = node.labels.get(key).or_else(|| node.labels.get(current));
            zones.is_none_or(|zones| zones.split("__").any(|zone| Some(zone) == own))
        };
        TOPOLOGY_LABELS.as_flattened().iter().all(|key| !node.labels.contains_key(key))
            || TOPOLOGY_LABELS.iter().all(|[old, current]| allows(old, current) && allows(current, current))
    }
}

fn can_bind(volume: &PersistentVolume, claim: &PersistentVolumeClaim, class: &StorageClass) -> bool {
    let (Some(volume_spec), Some(claim_spec)) = (&volume.spec, &claim.spec) else { return false };
    let is_block = |mode: &Option<String>| mode.as_deref() == Some("Block");
    let attributes = |name: &Option<String>| name.clone().unwrap_or_default();
    volume_spec.claim_ref.is_none()
        && volume.metadata.deletion_timestamp.is_none()
        && volume.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Available"))
        && class.metadata.name.as_deref() == Some(class_of(&volume.metadata, volume_spec.storage_class_name.as_ref()))
        && capacity(volume) >= request(claim)
        && is_block(&volume_spec.volume_mode) == is_block(&claim_spec.volume_mode)
        && attributes(&volume_spec.volume_attributes_class_name) == attributes(&claim_spec.volume_attributes_class_name)
        && access_modes(claim).all(|mode| volume_spec.access_modes.iter().flatten().any(|offered| offered == mode))
}

fn can_provision(class: &StorageClass, node: &Node) -> bool {
    let allows = |term: &TopologySelectorTerm| {
        let rules = term.match_label_expressions.as_deref().unwrap_or_default();
        let has_label = |key: &str, value: &str| node.labels.get(key) == Some(value);
        !rules.is_empty() && rules.iter().all(|rule| rule.values.iter().any(|value| has_label(&rule.key, value)))
    };
    let terms = class.allowed_topologies.as_deref().unwrap_or_default();
    class.provisioner != NO_PROVISIONER && (terms.is_empty() || terms.iter().any(allows))
}

fn refers_to(reference: &ObjectReference, claim: &ObjectMeta) -> bool {
    (&reference.namespace, &reference.name) == (&claim.namespace, &claim.name)
        && (reference.uid.is_none() || reference.uid == claim.uid)
}

fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a String> {
    metadata.annotations.as_ref()?.get(key)
}

fn class_of<'a>(metadata: &'a ObjectMeta, field: Option<&'a String>) -> &'a str {
    annotation(metadata, BETA_CLASS).or(field).map_or("", String::as_str)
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
