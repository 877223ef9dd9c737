//! Reads claims and PersistentVolumes, and builds the PersistentVolume of a Mesos volume.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};
use k8s_openapi::api::storage::v1::StorageClass;
use k8s_openapi::apimachinery::pkg::api::resource;
use kube::{Resource, ResourceExt};
use mesolet_contract::volumes::PROVISIONER;
use mesolet_pod::{Bytes, Mebibytes, Quantity, standard_node_labels};
use mesolet_proto::resources::Scalar;
use serde_json::json;

pub(crate) const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// Keeps a PersistentVolume until Mesos's volume is gone.
pub(crate) const FINALIZER: &str = "k8s.mesosphere.io/volume";
pub(super) const NODE: &str = "k8s.mesosphere.io/node";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const HOSTNAME: &str = "kubernetes.io/hostname";

pub(crate) fn is_mesos_volume(volume: &PersistentVolume) -> bool {
    volume.spec.as_ref().and_then(|spec| spec.csi.as_ref()).is_some_and(|csi| csi.driver == PROVISIONER)
}

pub(crate) fn class_name(claim: &Claim) -> Option<&String> {
    let legacy = claim.annotations().get("volume.beta.kubernetes.io/storage-class");
    legacy.or(claim.spec.as_ref()?.storage_class_name.as_ref())
}

pub(crate) fn bound_volume(claim: &Claim) -> Option<&String> {
    claim.spec.as_ref()?.volume_name.as_ref().filter(|name| !name.is_empty())
}

/// The size that the claim requests, in MiB.
pub(crate) fn claim_size(claim: &Claim) -> Scalar {
    let quantity = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()?.get("storage"));
    let bytes = quantity.and_then(|quantity| Quantity::try_from(quantity).ok()).map_or(Bytes(0), Quantity::bytes);
    Scalar::from_whole(bytes.round_up().0.max(1))
}

pub(super) fn volume_name(claim: &Claim) -> String {
    format!("pvc-{}", claim.uid().unwrap_or_default())
}

/// Why no Mesos volume can satisfy the claim.
pub(super) fn unsupported_reason(claim: &Claim, class: &StorageClass, role: &str) -> Option<&'static str> {
    let spec = claim.spec.as_ref()?;
    let is_shared = |mode: &String| mode != "ReadWriteOnce" && mode != "ReadWriteOncePod";
    let immediate = class.volume_binding_mode.as_deref() != Some("WaitForFirstConsumer");
    let has_source = spec.data_source.is_some() || spec.data_source_ref.is_some();
    let reasons = [
        (role == "*", "Mesos keeps volumes only for a role; start the scheduler with --role"),
        (immediate, "a volume stays on one agent, so its StorageClass needs volumeBindingMode: WaitForFirstConsumer"),
        (class.parameters.iter().any(|all| !all.is_empty()), "its StorageClass has parameters, and takes none"),
        (class.mount_options.iter().any(|all| !all.is_empty()), "its StorageClass has mountOptions, and takes none"),
        (spec.access_modes.iter().flatten().any(is_shared), "accessModes must be ReadWriteOnce or ReadWriteOncePod"),
        (spec.volume_mode.as_deref() == Some("Block"), "volumeMode must be Filesystem"),
        (has_source, "a volume starts empty, so it takes no dataSource"),
        (spec.selector.is_some(), "a new volume has no labels for its selector to match"),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

pub(super) fn persistent_volume(claim: &Claim, class: &StorageClass, node: &str, size: Scalar) -> PersistentVolume {
    let (name, annotations) = (volume_name(claim), json!({PROVISIONED_BY: PROVISIONER, NODE: node}));
    let on_node = json!({"key": HOSTNAME, "operator": "In", "values": [standard_node_labels(node)[HOSTNAME]]});
    let capacity: resource::Quantity = Quantity::from_bytes(Bytes::from(Mebibytes(size.whole())).0).into();
    let volume = json!({
        "metadata": {"name": name, "annotations": annotations, "finalizers": [FINALIZER]},
        "spec": {
            "capacity": {"storage": capacity},
            "accessModes": claim.spec.as_ref().map(|spec| &spec.access_modes),
            "storageClassName": class.name_any(),
            "persistentVolumeReclaimPolicy": class.reclaim_policy.as_deref().unwrap_or("Delete"),
            "claimRef": claim.object_ref(&()),
            "csi": {"driver": PROVISIONER, "volumeHandle": name},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
        },
    });
    serde_json::from_value(volume).expect("it has the fields of a PersistentVolume")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReclaimAction {
    Keep,
    /// Destroy the Mesos volume, and then delete the object.
    DestroyData,
    /// Delete the object, and leave the data in Mesos.
    DeleteObjectOnly,
}

pub(super) fn is_retained(volume: &PersistentVolume) -> bool {
    volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()) != Some("Delete")
}

pub(super) fn reclaim_action(volume: &PersistentVolume) -> ReclaimAction {
    let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
    let deleted =
        volume.metadata.deletion_timestamp.is_some() && matches!(phase, Some("Available" | "Released" | "Failed"));
    match (is_retained(volume), deleted) {
        _ if !volume.finalizers().iter().any(|finalizer| finalizer == FINALIZER) => ReclaimAction::Keep,
        (false, _) if deleted || phase == Some("Released") => ReclaimAction::DestroyData,
        (_, true) => ReclaimAction::DeleteObjectOnly,
        _ => ReclaimAction::Keep,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_of_an_earlier_release_is_kept_while_bound_and_destroyed_once_released() {
        let mut stored: PersistentVolume =
            serde_json::from_str(include_str!("../../../integration/fixtures/df55a1e/api/persistent-volume.json"))
                .unwrap();
        assert!(is_mesos_volume(&stored) && stored.annotations().contains_key(NODE));
        assert!(matches!(reclaim_action(&stored), ReclaimAction::Keep));
        stored.status.as_mut().unwrap().phase = Some("Released".to_owned());
        assert!(matches!(reclaim_action(&stored), ReclaimAction::DestroyData));
    }
}
