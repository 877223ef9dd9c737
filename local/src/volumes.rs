//! Reading a resource as a persistent volume.

use mesolet_proto::v1::Resource;

/// The role and the persistence ID, which together name a volume on its agent.
pub(crate) fn volume_id(resource: &Resource) -> Option<(&str, &str)> {
    Some((resource.reservations.last()?.role(), &resource.disk.as_ref()?.persistence.as_ref()?.id))
}

pub(crate) fn container_path(resource: &Resource) -> &str {
    resource.disk.as_ref().and_then(|disk| disk.volume.as_ref()).map_or("", |volume| &volume.container_path)
}
