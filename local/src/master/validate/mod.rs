//! What the master refuses. The messages are Mesos's, or shortened from them.

pub(super) mod framework;
pub(super) mod operation;
pub(super) mod task;

use std::collections::BTreeSet;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::Resource;
use mesolet_proto::validate_id;

use crate::volumes::volume_id;

pub(super) type Checked = Result<(), String>;

fn require(holds: bool, otherwise: impl Into<String>) -> Checked {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn within<E: ToString>(context: &str, result: Result<(), E>) -> Checked {
    result.map_err(|cause| format!("{context}: {}", cause.to_string()))
}

/// Checks each resource by itself, and puts it into the one format that the master works in.
pub(super) fn normalize<'a>(resources: impl IntoIterator<Item = &'a mut Resource>, role: Option<&str>) -> Checked {
    for resource in resources {
        within(&format!("Resource '{}' is invalid", resource.name), resource.validate())?;
        resource.upgrade();
        if let Some(role) = role {
            resource.allocation_info.get_or_insert_default().role.get_or_insert_with(|| role.to_owned());
        }
    }
    Ok(())
}

fn resources(resources: &[Resource]) -> Checked {
    let gpus = Resources::from(resources).scalar("gpus");
    require(gpus.milli().is_multiple_of(1000), "The 'gpus' resource must be an unsigned integer")?;
    for resource in resources {
        require(resource.shared.is_none(), "The local Mesos does not implement shared volumes")?;
        let Some(disk) = &resource.disk else { continue };
        let Some(persistence) = &disk.persistence else {
            require(disk.volume.is_none(), "Non-persistent volume not supported")?;
            require(disk.source.is_some(), "DiskInfo is set but empty")?;
            continue;
        };
        require(resource.reserved_role().is_some(), "Persistent volumes cannot be created from unreserved resources")?;
        let volume = disk.volume.as_ref().ok_or("Expecting 'volume' to be set for persistent volume")?;
        require(volume.host_path.is_none(), "Expecting 'host_path' to be unset for persistent volume")?;
        within("Invalid persistence ID for persistent volume", validate_id(&persistence.id))?;
    }
    unique_volumes(resources)?;
    let roles: BTreeSet<_> = resources.iter().map(Resource::allocation_role).collect();
    require(roles.len() <= 1, "The resources have multiple allocation roles but only one is allowed")
}

fn unique_volumes<'a>(resources: impl IntoIterator<Item = &'a Resource>) -> Checked {
    let mut seen = BTreeSet::new();
    match resources.into_iter().filter_map(volume_id).find(|id| !seen.insert(*id)) {
        Some((_, id)) => Err(format!("Persistence ID '{id}' is not unique")),
        None => Ok(()),
    }
}
