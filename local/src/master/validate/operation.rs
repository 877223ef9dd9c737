//! Reservations and volumes: whether an operation is sound, and what it turns into what.

use mesolet_proto::resources::{Resources, Scalar};
use mesolet_proto::v1::offer::Operation;
use mesolet_proto::v1::offer::operation::Type;
use mesolet_proto::v1::{Resource, volume};

use super::{Checked, normalize, require, resources, unique_volumes, within};

pub(in crate::master) struct Conversion {
    pub from: Resources,
    pub to: Resources,
}

/// `role` is the offer's, or `None` for an operator. `total` is all that the agent has.
pub(in crate::master) fn convert(
    operation: Operation,
    role: Option<&str>,
    total: &Resources,
) -> Result<Conversion, String> {
    let checked = |mut list: Vec<Resource>| {
        require(!list.is_empty(), "The operation names no resources")?;
        within("Invalid resources", normalize(&mut list, role).and_then(|()| resources(&list)))?;
        require(list.iter().all(|it| it.allocation_role() == role), "The resources are allocated to another role")?;
        Ok::<_, String>(Resources::from(list))
    };
    let kind = operation.r#type();
    let missing = || format!("A {} operation must have the field of that name set", kind.as_str_name());
    let (from, to) = match kind {
        Type::Reserve => {
            let reserve = operation.reserve.ok_or_else(missing)?;
            require(reserve.source.is_empty(), "Reservation updates are not implemented")?;
            let to = checked(reserve.resources)?;
            let own = |it: &Resource| role.is_none() || it.reserved_role() == role;
            require(to.iter().all(own), "A framework can reserve only for the role that it was offered resources in")?;
            (unreserved(&to)?, to)
        }
        Type::Unreserve => {
            let from = checked(operation.unreserve.ok_or_else(missing)?.resources)?;
            let message = "A persistent volume cannot be unreserved directly. Please destroy it first";
            require(from.iter().all(|it| it.persistence_id().is_none()), message)?;
            (from.clone(), unreserved(&from)?)
        }
        Type::Create => {
            let to = checked(operation.create.ok_or_else(missing)?.volumes)?;
            unique_volumes(total.iter().chain(to.iter()))?;
            (bare_disk(&to)?, to)
        }
        Type::Destroy => {
            let from = checked(operation.destroy.ok_or_else(missing)?.volumes)?;
            require(total.contains(&from.unallocated()), "Persistent volumes not found")?;
            (from.clone(), bare_disk(&from)?)
        }
        Type::GrowVolume => {
            let grow = operation.grow_volume.ok_or_else(missing)?;
            let (volume, addition) = (checked(vec![grow.volume])?, checked(vec![grow.addition])?);
            let disk = bare_disk(&volume)? + &addition;
            require(!addition.is_empty() && disk.iter().count() == 1, "The addition must be more of the same disk")?;
            (volume.clone() + addition, resized(&volume, disk.scalar("disk")))
        }
        Type::ShrinkVolume => {
            let shrink = operation.shrink_volume.ok_or_else(missing)?;
            let (volume, less) = (checked(vec![shrink.volume])?, Scalar::from_f64(shrink.subtract.value));
            let size = volume.scalar("disk");
            require(Scalar::ZERO < less && less < size, "'subtract' must be above zero and below the volume's size")?;
            (volume.clone(), resized(&volume, size - less) + resized(&bare_disk(&volume)?, less))
        }
        _ => return Err(format!("The local Mesos does not implement {}", kind.as_str_name())),
    };
    Ok(Conversion { from, to })
}

fn unreserved(reserved: &Resources) -> Result<Resources, String> {
    require(reserved.iter().all(Resource::is_dynamically_reserved), format!("{reserved} is not dynamically reserved"))?;
    Ok(reserved.map(|resource| _ = resource.reservations.pop()))
}

fn bare_disk(volumes: &Resources) -> Result<Resources, String> {
    within("Not a persistent volume", volumes.iter().try_for_each(writable_volume))?;
    Ok(volumes.map(|volume| volume.disk = None))
}

fn writable_volume(resource: &Resource) -> Checked {
    require(resource.persistence_id().is_some(), "'persistence' is not set in DiskInfo")?;
    let mode = resource.disk.as_ref().and_then(|disk| disk.volume.as_ref()).map(|volume| volume.mode());
    require(mode == Some(volume::Mode::Rw), "Read-only persistent volume not supported")
}

fn resized(disk: &Resources, size: Scalar) -> Resources {
    disk.map(|disk| disk.scalar.get_or_insert_default().value = size.to_f64())
}
