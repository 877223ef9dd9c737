//! Validation of operations on reservations and volumes, and the resources that they consume and produce.

use mesolet_proto::resources::{Resources, Scalar};
use mesolet_proto::v1::offer::Operation;
use mesolet_proto::v1::offer::operation::Type;
use mesolet_proto::v1::{Resource, volume};

use super::require;
use super::resources::{ResourceError, check_resources, check_unique_volumes, normalize};

#[derive(Debug, thiserror::Error)]
pub(in crate::master) enum OperationError {
    #[error("The operation names no resources")]
    NoResources,
    #[error("The resources are allocated to another role")]
    ForeignAllocation,
    #[error("Reservation updates are not implemented")]
    ReservationUpdate,
    #[error("A framework can reserve only for the role that it was offered resources in")]
    ForeignReservation,
    #[error("A persistent volume cannot be unreserved directly. Please destroy it first")]
    UnreservingVolume,
    #[error("Persistent volumes not found")]
    VolumeNotFound,
    #[error("The addition must be more of the same disk")]
    InvalidAddition,
    #[error("'subtract' must be above zero and below the volume's size")]
    InvalidSubtraction,
    #[error("Not a persistent volume: 'persistence' is not set in DiskInfo")]
    NotPersistent,
    #[error("Not a persistent volume: Read-only persistent volume not supported")]
    ReadOnlyVolume,
    #[error("Invalid resources: {0}")]
    Resources(ResourceError),
    #[error(transparent)]
    DuplicateVolume(ResourceError),
    #[error("A {} operation must have the field of that name set", .0.as_str_name())]
    MissingField(Type),
    #[error("The local Mesos does not implement {}", .0.as_str_name())]
    NotImplemented(Type),
    #[error("{0} is not dynamically reserved")]
    NotDynamicallyReserved(Resources),
    #[error("{available} does not contain {needed}")]
    Insufficient { available: Resources, needed: Resources },
}

pub(in crate::master) struct Conversion {
    pub from: Resources,
    pub to: Resources,
}

/// `role` is the offer's role, or `None` for an operator's call. `total` is all of the agent's resources.
pub(in crate::master) fn convert(
    operation: Operation,
    role: Option<&str>,
    total: &Resources,
) -> Result<Conversion, OperationError> {
    let checked = |mut list: Vec<Resource>| {
        require(!list.is_empty(), OperationError::NoResources)?;
        normalize(&mut list, role).and_then(|()| check_resources(&list)).map_err(OperationError::Resources)?;
        require(list.iter().all(|it| it.allocation_role() == role), OperationError::ForeignAllocation)?;
        Ok::<_, OperationError>(Resources::from(list))
    };
    let kind = operation.r#type();
    let missing = || OperationError::MissingField(kind);
    let (from, to) = match kind {
        Type::Reserve => {
            let reserve = operation.reserve.ok_or_else(missing)?;
            require(reserve.source.is_empty(), OperationError::ReservationUpdate)?;
            let to = checked(reserve.resources)?;
            let own = |it: &Resource| role.is_none() || it.reserved_role() == role;
            require(to.iter().all(own), OperationError::ForeignReservation)?;
            (unreserved(&to)?, to)
        }
        Type::Unreserve => {
            let from = checked(operation.unreserve.ok_or_else(missing)?.resources)?;
            require(from.iter().all(|it| it.persistence_id().is_none()), OperationError::UnreservingVolume)?;
            (from.clone(), unreserved(&from)?)
        }
        Type::Create => {
            let to = checked(operation.create.ok_or_else(missing)?.volumes)?;
            check_unique_volumes(total.iter().chain(to.iter())).map_err(OperationError::DuplicateVolume)?;
            (underlying_disk(&to)?, to)
        }
        Type::Destroy => {
            let from = checked(operation.destroy.ok_or_else(missing)?.volumes)?;
            require(total.contains(&from.unallocated()), OperationError::VolumeNotFound)?;
            (from.clone(), underlying_disk(&from)?)
        }
        Type::GrowVolume => {
            let grow = operation.grow_volume.ok_or_else(missing)?;
            let (volume, addition) = (checked(vec![grow.volume])?, checked(vec![grow.addition])?);
            let disk = underlying_disk(&volume)? + &addition;
            require(!addition.is_empty() && disk.iter().count() == 1, OperationError::InvalidAddition)?;
            (volume.clone() + addition, resized(&volume, disk.scalar("disk")))
        }
        Type::ShrinkVolume => {
            let shrink = operation.shrink_volume.ok_or_else(missing)?;
            let (volume, less) = (checked(vec![shrink.volume])?, Scalar::from_f64(shrink.subtract.value));
            let size = volume.scalar("disk");
            require(Scalar::ZERO < less && less < size, OperationError::InvalidSubtraction)?;
            (volume.clone(), resized(&volume, size - less) + resized(&underlying_disk(&volume)?, less))
        }
        _ => return Err(OperationError::NotImplemented(kind)),
    };
    Ok(Conversion { from, to })
}

fn unreserved(reserved: &Resources) -> Result<Resources, OperationError> {
    if !reserved.iter().all(Resource::is_dynamically_reserved) {
        return Err(OperationError::NotDynamicallyReserved(reserved.clone()));
    }
    Ok(reserved.map(|resource| _ = resource.reservations.pop()))
}

fn underlying_disk(volumes: &Resources) -> Result<Resources, OperationError> {
    volumes.iter().try_for_each(check_writable_volume)?;
    Ok(volumes.map(|volume| volume.disk = None))
}

fn check_writable_volume(resource: &Resource) -> Result<(), OperationError> {
    require(resource.persistence_id().is_some(), OperationError::NotPersistent)?;
    let mode = resource.disk.as_ref().and_then(|disk| disk.volume.as_ref()).map(|volume| volume.mode());
    require(mode == Some(volume::Mode::Rw), OperationError::ReadOnlyVolume)
}

fn resized(disk: &Resources, size: Scalar) -> Resources {
    disk.map(|disk| disk.scalar.get_or_insert_default().value = size.to_f64())
}
