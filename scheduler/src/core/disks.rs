//! What a pod's claims on the Mesos StorageClass take from an offer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use mesolet_contract::volumes::PROVISIONER;
use mesolet_placement::{ClaimProblem, PodInfo, StorageObjects, UnschedulableReason};
use mesolet_proto::resources::{DISK, Scalar};

use super::resources::{OfferAllocation, insufficient};
use crate::storage::{bound_to, class_name, is_mesos_volume, request, take_disk_space};

#[derive(Default)]
pub(super) struct DiskRequest {
    /// The name of each bound claim, with the persistence ID of its volume.
    existing: Vec<(String, String)>,
    /// The sizes of the volumes that have yet to be created.
    new: Vec<Scalar>,
}

impl DiskRequest {
    pub(super) fn new(storage: &StorageObjects, pod: &PodInfo) -> Self {
        let mut disks = Self::default();
        let claims: BTreeMap<_, _> = pod.claim_names().filter_map(|name| storage.claims.get_key_value(name)).collect();
        for (name, claim) in claims {
            let class = class_name(claim);
            let is_mesos_class =
                class.and_then(|name| storage.classes.get(name)).is_some_and(|it| it.provisioner == PROVISIONER);
            let is_unclaimed = |volume: &PersistentVolume| {
                volume.spec.as_ref().is_some_and(|it| it.claim_ref.is_none() && it.storage_class_name.as_ref() == class)
            };
            match bound_to(claim) {
                Some(volume) if storage.volumes.get(volume).is_some_and(is_mesos_volume) => {
                    disks.existing.push((name.name.clone(), volume.clone()));
                }
                None if is_mesos_class && !storage.volumes.values().any(is_unclaimed) => disks.new.push(request(claim)),
                _ => {}
            }
        }
        disks
    }

    pub(super) fn is_empty(&self) -> bool {
        self.existing.is_empty() && self.new.is_empty()
    }

    /// Adds the existing volumes to the task, so that Mesos gives them to no other, and checks that the new ones fit.
    pub(super) fn allocate(&self, mut allocation: OfferAllocation) -> Result<OfferAllocation, UnschedulableReason> {
        for (claim, id) in &self.existing {
            let volume = allocation.remainder.filter(|resource| resource.persistence_id() == Some(id));
            if volume.is_empty() {
                return Err(UnschedulableReason::Claim {
                    name: claim.clone(),
                    problem: ClaimProblem::VolumeNotOffered,
                });
            }
            allocation.remainder -= &volume;
            allocation.task += volume;
        }
        if !self.new.is_empty() {
            let mut free = allocation.remainder.filter(|resource| resource.persistence_id().is_none());
            let role = allocation.task.iter().find_map(|resource| resource.allocation_role()).unwrap_or_default();
            let offered = free.scalar(DISK);
            if !self.new.iter().all(|size| take_disk_space(&mut free, role, *size).is_some()) {
                return Err(insufficient(DISK, self.new.iter().copied().sum(), offered));
            }
        }
        Ok(allocation)
    }
}
