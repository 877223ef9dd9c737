//! Validation of the resources in a task, an executor or an operation.

use std::collections::BTreeSet;

use mesolet_proto::resources::{InvalidResource, Resources};
use mesolet_proto::v1::Resource;
use mesolet_proto::{InvalidId, validate_id};

use super::require;
use crate::volumes::volume_id;

#[derive(Debug, thiserror::Error)]
pub(in crate::master) enum ResourceError {
    #[error("Resource '{name}' is invalid: {cause}")]
    Malformed { name: String, cause: InvalidResource },
    #[error("The 'gpus' resource must be an unsigned integer")]
    FractionalGpus,
    #[error("The local Mesos does not implement shared volumes")]
    Shared,
    #[error("Non-persistent volume not supported")]
    NonPersistentVolume,
    #[error("DiskInfo is set but empty")]
    EmptyDiskInfo,
    #[error("Persistent volumes cannot be created from unreserved resources")]
    UnreservedVolume,
    #[error("Expecting 'volume' to be set for persistent volume")]
    NoVolume,
    #[error("Expecting 'host_path' to be unset for persistent volume")]
    HostPath,
    #[error("Invalid persistence ID for persistent volume: {0}")]
    PersistenceId(#[from] InvalidId),
    #[error("Persistence ID '{0}' is not unique")]
    DuplicatePersistenceId(String),
    #[error("The resources have multiple allocation roles but only one is allowed")]
    MultipleRoles,
}

/// Validates each resource by itself, upgrades it to the reservation-refinement format, and allocates it to `role`
/// unless it names another.
pub(super) fn normalize<'a>(
    resources: impl IntoIterator<Item = &'a mut Resource>,
    role: Option<&str>,
) -> Result<(), ResourceError> {
    for resource in resources {
        resource.validate().map_err(|cause| ResourceError::Malformed { name: resource.name.clone(), cause })?;
        resource.upgrade();
        if let Some(role) = role {
            resource.allocation_info.get_or_insert_default().role.get_or_insert_with(|| role.to_owned());
        }
    }
    Ok(())
}

pub(super) fn check_resources(resources: &[Resource]) -> Result<(), ResourceError> {
    let gpus = Resources::from(resources).scalar("gpus");
    require(gpus.milli().is_multiple_of(1000), ResourceError::FractionalGpus)?;
    for resource in resources {
        require(resource.shared.is_none(), ResourceError::Shared)?;
        let Some(disk) = &resource.disk else { continue };
        let Some(persistence) = &disk.persistence else {
            require(disk.volume.is_none(), ResourceError::NonPersistentVolume)?;
            require(disk.source.is_some(), ResourceError::EmptyDiskInfo)?;
            continue;
        };
        require(resource.reserved_role().is_some(), ResourceError::UnreservedVolume)?;
        let volume = disk.volume.as_ref().ok_or(ResourceError::NoVolume)?;
        require(volume.host_path.is_none(), ResourceError::HostPath)?;
        validate_id(&persistence.id)?;
    }
    check_unique_volumes(resources)?;
    let roles: BTreeSet<_> = resources.iter().map(Resource::allocation_role).collect();
    require(roles.len() <= 1, ResourceError::MultipleRoles)
}

pub(super) fn check_unique_volumes<'a>(resources: impl IntoIterator<Item = &'a Resource>) -> Result<(), ResourceError> {
    let mut seen = BTreeSet::new();
    match resources.into_iter().filter_map(volume_id).find(|id| !seen.insert(*id)) {
        Some((_, id)) => Err(ResourceError::DuplicatePersistenceId(id.to_owned())),
        None => Ok(()),
    }
}
