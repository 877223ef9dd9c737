//! What a pod's claims on the Mesos StorageClass take from an offer.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use mesolet_contract::volumes::PROVISIONER;
use mesolet_pod::PodName;
use mesolet_proto::resources::{DISK, Resources, Scalar};

use super::claims::Storage;
use super::profile::ClaimUse;
use super::{Claim, Miss};
use crate::storage::{bound_to, class_name, is_mesos_volume, request, take_room};

#[derive(Default)]
pub(super) struct Disks<'a> {
    /// Each claim with the name of its volume.
    volumes: Vec<(&'a PodName, &'a String)>,
    /// The sizes of those still to be made.
    wanted: Vec<Scalar>,
}

impl<'a> Disks<'a> {
    pub(super) fn of(storage: &'a Storage, uses: &[ClaimUse]) -> Self {
        let mut disks = Self::default();
        let claims: BTreeMap<_, _> = uses.iter().filter_map(|used| storage.claims.get_key_value(&used.name)).collect();
        for (name, claim) in claims {
            let class = class_name(claim);
            let is_spare = |volume: &PersistentVolume| {
                volume
                    .spec
                    .as_ref()
                    .is_some_and(|spec| spec.claim_ref.is_none() && spec.storage_class_name.as_ref() == class)
            };
            if let Some(volume) = bound_to(claim) {
                disks
                    .volumes
                    .extend(storage.volumes.get(volume).is_some_and(is_mesos_volume).then_some((name, volume)));
            } else if class
                .and_then(|class| storage.classes.get(class))
                .is_some_and(|class| class.provisioner == PROVISIONER)
                && !storage.volumes.values().any(is_spare)
            {
                disks.wanted.push(request(claim));
            }
        }
        disks
    }

    /// Moves the volumes into the task, so that Mesos gives them to no other, and checks that there is room for new ones.
    pub(super) fn take(&self, mut claim: Claim) -> Result<Claim, Miss> {
        for (name, id) in &self.volumes {
            let volume = claim.rest.filter(|resource| resource.persistence_id() == Some(id));
            if volume.is_empty() {
                return Err(Miss::Claim {
                    name: name.name.clone(),
                    state: "has a Mesos volume that is in use, not offered, or destroyed",
                });
            }
            claim.rest -= &volume;
            claim.task += volume;
        }
        if !self.wanted.is_empty() {
            let mut room: Resources = claim.rest.filter(|resource| resource.persistence_id().is_none());
            let role = claim.task.iter().find_map(|resource| resource.allocation_role()).unwrap_or_default();
            let offered = room.scalar(DISK);
            if !self.wanted.iter().all(|size| take_room(&mut room, role, *size).is_some()) {
                let need = self.wanted.iter().fold(Scalar::ZERO, |sum, size| sum + *size);
                return Err(Miss::Short { resource: DISK.to_owned(), need, offered });
            }
        }
        Ok(claim)
    }
}
