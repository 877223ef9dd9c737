//! Plans how the claims of mesolet's StorageClass become Mesos reservations and persistent volumes. It does no I/O.
//!
//! A plan is made from the current state of the API server and of Mesos, and takes each volume one step further:
//! reserve, create, publish (create its PersistentVolume); or destroy, unreserve, delete the PersistentVolume. So a
//! step that is lost or repeated does no harm, and neither does a change of scheduler.
//!
//! Data is destroyed only if its PersistentVolume says so, or if the volume is stored as unpublished and its claim is
//! gone. A volume that merely has no PersistentVolume stays: a restore of etcd or an operator may have removed that.

mod disk;
mod objects;
#[cfg(test)]
mod tests;
mod unconfirmed;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use mesolet_contract::volumes::{FRAMEWORK_LABEL, PROVISIONER, VOLUME_LABEL};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::{AgentId, Resource};

use self::disk::size;
pub(crate) use self::disk::{AgentDisk, ReservationOwner, is_reserved_for_volume, reservation_label, take_disk_space};
pub(crate) use self::objects::{FINALIZER, SELECTED_NODE, bound_volume, claim_size, class_name, is_mesos_volume};
use self::objects::{NODE, ReclaimAction, is_retained, persistent_volume};
use self::objects::{reclaim_action, unsupported_reason, volume_name};
pub(crate) use self::unconfirmed::{Reservation, UnconfirmedReservations};

/// The PersistentVolumes, by name, that do not exist in the API server yet for volumes requested from Mesos. Each is
/// stored in the ConfigMap before the request, so that a crash leaks no volume.
pub(crate) type Unpublished = BTreeMap<String, PersistentVolume>;

/// Unpublished volumes must fit the ConfigMap, so past this many, claims wait.
const MAX_UNPUBLISHED: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum VolumeStep {
    Reserve(AgentId, Resource, Box<Claim>),
    Create(AgentId, Resource, Box<Claim>),
    Publish(Box<PersistentVolume>, Box<Claim>),
    /// Publish the volume of a claim that is gone, so that the operator finds it.
    PublishOrphan(Box<PersistentVolume>),
    /// The selected Node cannot hold the volume, for this reason, so the pod must be placed again.
    Reselect(Box<Claim>, String),
    Destroy(AgentId, Resource),
    Unreserve(AgentId, Resource),
    /// Delete the PersistentVolume, and remove its finalizer.
    DeleteObject(Box<PersistentVolume>),
}

#[derive(Default)]
pub(crate) struct VolumePlanner {
    pub(crate) owner: ReservationOwner,
    /// The unbound claims, by UID.
    pub(crate) claims: BTreeMap<String, Claim>,
    /// The PersistentVolumes of mesolet's provisioner, by name.
    pub(crate) volumes: BTreeMap<String, PersistentVolume>,
    pub(crate) classes: BTreeMap<String, StorageClass>,
    pub(crate) unpublished: Unpublished,
    /// The unpublished volumes that this process requested. The others may come from a restored ConfigMap.
    requested_here: BTreeSet<String>,
}

impl VolumePlanner {
    pub(crate) fn new(owner: ReservationOwner, unpublished: Unpublished) -> Self {
        Self { owner, unpublished, ..Self::default() }
    }

    pub(crate) fn prune_published(&mut self) {
        self.unpublished.retain(|name, _| !self.volumes.contains_key(name));
        self.requested_here.retain(|name| self.unpublished.contains_key(name));
    }

    /// The unpublished volumes that no claim seems to wait for. The watches may lag, so the caller must confirm that.
    pub(crate) fn unclaimed(&self) -> Vec<PersistentVolume> {
        let wanted = BTreeSet::from_iter(self.waiting_claims().map(|(claim, _)| volume_name(claim)));
        self.unpublished.iter().filter(|(name, _)| !wanted.contains(*name)).map(|(_, volume)| volume.clone()).collect()
    }

    /// Whether a plan might have any step. Making one costs a list of the master's agents.
    pub(crate) fn has_work(&self) -> bool {
        self.supported_claims().any(|(claim, _)| claim.annotations().contains_key(SELECTED_NODE))
            || !self.unpublished.is_empty()
            || self.volumes.values().any(|volume| reclaim_action(volume) != ReclaimAction::Keep)
    }

    /// The waiting claims that a Mesos volume can satisfy.
    pub(crate) fn supported_claims(&self) -> impl Iterator<Item = (&Claim, &StorageClass)> {
        self.waiting_claims().filter(|(claim, class)| unsupported_reason(claim, class, &self.owner.role).is_none())
    }

    /// The claims of mesolet's provisioner that have no PersistentVolume.
    fn waiting_claims(&self) -> impl Iterator<Item = (&Claim, &StorageClass)> {
        let live = self.claims.values().filter(|claim| claim.metadata.deletion_timestamp.is_none());
        let unserved = live.filter(|claim| !self.volumes.contains_key(&volume_name(claim)));
        let with_class = unserved.filter_map(|claim| Some((claim, self.classes.get(class_name(claim)?)?)));
        with_class.filter(|(_, class)| class.provisioner == PROVISIONER)
    }

    /// The claims that no Mesos volume can satisfy, each with the reason.
    pub(crate) fn unsupported_claims(&self) -> Vec<(&Claim, &'static str)> {
        let reason = |(claim, class)| Some((claim, unsupported_reason(claim, class, &self.owner.role)?));
        self.waiting_claims().filter_map(reason).collect()
    }

    /// `abandoned` names the unpublished volumes whose claim and PersistentVolume are known not to exist.
    pub(crate) fn plan(&mut self, mut disks: Vec<AgentDisk>, abandoned: &BTreeSet<String>) -> Vec<VolumeStep> {
        let is_full = self.unpublished.len() >= MAX_UNPUBLISHED;
        self.unpublished.retain(|name, volume| {
            let disk = disks.iter().find(|disk| is_on(volume, disk));
            // An agent that is away may come back with it.
            !abandoned.contains(name) || disk.map_or(!is_full, |disk| holds(disk, name))
        });
        self.prune_published();
        let mut steps = self.plan_provisioning(&mut disks);
        steps.extend(self.plan_deletion(&disks, abandoned));
        steps
    }

    fn plan_provisioning(&mut self, disks: &mut [AgentDisk]) -> Vec<VolumeStep> {
        let (mut steps, mut requested) = (Vec::new(), Unpublished::new());
        for (claim, class) in self.supported_claims() {
            let (name, node) = (volume_name(claim), claim.annotations().get(SELECTED_NODE));
            let step = self.next_step(claim, class, disks);
            if let Some(VolumeStep::Reserve(_, space, _) | VolumeStep::Create(_, space, _)) = &step
                && let Some(node) = node
            {
                let is_full = self.unpublished.len() + requested.len() >= MAX_UNPUBLISHED;
                if is_full && !self.unpublished.contains_key(&name) {
                    continue;
                }
                requested.insert(name, persistent_volume(claim, class, node, size(space)));
            }
            steps.extend(step);
        }
        self.requested_here.extend(requested.keys().cloned());
        self.unpublished.extend(requested);
        steps
    }

    /// The next step towards a claim's volume.
    fn next_step(&self, claim: &Claim, class: &StorageClass, disks: &mut [AgentDisk]) -> Option<VolumeStep> {
        let (name, wanted, boxed) = (volume_name(claim), claim_size(claim), || Box::new(claim.clone()));
        if let Some((disk, volume)) = disks.iter().find_map(|disk| Some((disk, disk.volume(&name)?))) {
            let object = persistent_volume(claim, class, &disk.node, size(volume));
            return Some(VolumeStep::Publish(object.into(), boxed()));
        }
        let node = claim.annotations().get(SELECTED_NODE)?;
        let Some(disk) = disks.iter_mut().find(|disk| disk.node == *node) else {
            return Some(VolumeStep::Reselect(boxed(), format!("node {node} is not a connected Mesos agent")));
        };
        let reserved =
            disk.free.iter().find(|resource| reservation_label(resource, VOLUME_LABEL) == Some(&name)).cloned();
        disk.free -= Resources::from_iter(&reserved);
        Some(match reserved.or_else(|| take_disk_space(&mut disk.free, &self.owner.role, wanted)) {
            Some(space) if space.reserved_role().is_some() => {
                VolumeStep::Create(disk.agent.clone(), self.owner.volume(space, &name), boxed())
            }
            Some(space) => VolumeStep::Reserve(disk.agent.clone(), self.owner.reserve(space, &name), boxed()),
            None => VolumeStep::Reselect(boxed(), format!("node {node} no longer has {wanted} MiB of disk free")),
        })
    }

    fn plan_deletion(&self, disks: &[AgentDisk], abandoned: &BTreeSet<String>) -> Vec<VolumeStep> {
        let mut steps = Vec::new();
        let selected_node = |claim: &Claim| Some((volume_name(claim), claim.annotations().get(SELECTED_NODE)?.clone()));
        let selected_nodes = BTreeMap::from_iter(self.supported_claims().filter_map(|(claim, _)| selected_node(claim)));
        let abandoned_on = |name: &str, disk: &AgentDisk| {
            self.unpublished.get(name).filter(|volume| abandoned.contains(name) && is_on(volume, disk))
        };
        let should_destroy = |name: &str, disk: &AgentDisk| match self.volumes.get(name) {
            Some(volume) => reclaim_action(volume) == ReclaimAction::DestroyData,
            None => abandoned_on(name, disk)
                .is_some_and(|volume| self.requested_here.contains(name) || !is_retained(volume)),
        };
        for disk in disks {
            for resource in disk.free.iter() {
                if let Some(name) = resource.persistence_id() {
                    if should_destroy(name, disk) {
                        steps.push(VolumeStep::Destroy(disk.agent.clone(), resource.clone()));
                    } else if let Some(volume) = abandoned_on(name, disk) {
                        steps.push(VolumeStep::PublishOrphan(volume.clone().into()));
                    }
                } else if let Some(name) = reservation_label(resource, VOLUME_LABEL) {
                    // A reservation for a volume that is not created yet, or already destroyed.
                    let is_ours = reservation_label(resource, FRAMEWORK_LABEL) == Some(&self.owner.framework);
                    let is_needed = selected_nodes.get(name) == Some(&disk.node);
                    if (is_ours || should_destroy(name, disk)) && !is_needed {
                        steps.push(VolumeStep::Unreserve(disk.agent.clone(), resource.clone()));
                    }
                }
            }
        }
        for (name, volume) in &self.volumes {
            // An agent that is away may come back with the data.
            let agent_is_listed = disks.iter().any(|disk| is_on(volume, disk));
            let gone = agent_is_listed && !disks.iter().any(|disk| holds(disk, name));
            let action = reclaim_action(volume);
            if action == ReclaimAction::DeleteObjectOnly || (action == ReclaimAction::DestroyData && gone) {
                steps.push(VolumeStep::DeleteObject(volume.clone().into()));
            }
        }
        steps
    }
}

fn is_on(volume: &PersistentVolume, disk: &AgentDisk) -> bool {
    volume.annotations().get(NODE) == Some(&disk.node)
}

/// Whether the disk has the volume, or the reservation for it.
fn holds(disk: &AgentDisk, name: &str) -> bool {
    disk.volume(name).is_some()
        || disk.total.iter().any(|resource| reservation_label(resource, VOLUME_LABEL) == Some(name))
}
