//! One agent's disk, and the resources that a volume is made of.

use mesolet_contract::volumes::{FRAMEWORK_LABEL, VOLUME_LABEL};
use mesolet_proto::resources::{DISK, Resources, Scalar};
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::resource::disk_info::Persistence;
use mesolet_proto::v1::resource::{DiskInfo, ReservationInfo, reservation_info};
use mesolet_proto::v1::{AgentId, Resource, Volume, volume};

/// The role, principal and framework that disk is reserved for.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReservationOwner {
    pub(crate) role: String,
    pub(crate) principal: Option<String>,
    pub(crate) framework: String,
}

#[derive(Clone, Debug)]
pub(crate) struct AgentDisk {
    pub(super) agent: AgentId,
    /// Volumes outlive an agent's ID, so they are found by the Node's name.
    pub(super) node: String,
    pub(super) registered_at: i64,
    pub(super) total: Resources,
    /// The part of `total` that no task uses.
    pub(super) free: Resources,
}

impl AgentDisk {
    /// `None` for an agent that is disconnected, and so accepts no operation.
    pub(crate) fn of(agent: get_agents::Agent) -> Option<Self> {
        let registered_at = agent.last_registered_at();
        let info = Some(agent.agent_info).filter(|_| agent.active)?;
        let disk = |all: Vec<Resource>| Resources::from(all).unallocated().filter(|resource| resource.name == DISK);
        let total = disk(agent.total_resources);
        let node = mesolet_contract::node_name(&info.hostname, info.port().try_into().ok()?);
        Some(Self {
            agent: info.id?,
            node,
            registered_at,
            free: total.clone() - disk(agent.allocated_resources),
            total,
        })
    }

    pub(super) fn volume(&self, name: &str) -> Option<&Resource> {
        self.total.iter().find(|resource| resource.persistence_id() == Some(name))
    }
}

pub(super) fn size(resource: &Resource) -> Scalar {
    Scalar::from_f64(resource.scalar.map_or(0.0, |scalar| scalar.value))
}

/// A label of the resource's innermost reservation.
pub(crate) fn reservation_label<'r>(resource: &'r Resource, key: &str) -> Option<&'r str> {
    resource.reservations.last()?.labels.as_ref()?.get(key)
}

/// Whether the resource was reserved to become a volume, and so must not be used for anything else.
pub(crate) fn is_reserved_for_volume(resource: &Resource) -> bool {
    reservation_label(resource, VOLUME_LABEL).is_some()
}

/// Takes the space for a volume from the agent's root disk: from the role's own reservations if one is large enough.
pub(crate) fn take_disk_space(free: &mut Resources, role: &str, wanted: Scalar) -> Option<Resource> {
    let is_root_disk = |disk: &&Resource| {
        disk.name == DISK && disk.disk.is_none() && disk.provider_id.is_none() && disk.revocable.is_none()
    };
    let fits = |disk: &&Resource| {
        size(disk) >= wanted && !is_reserved_for_volume(disk) && disk.reserved_role().is_none_or(|own| own == role)
    };
    let source = free.iter().filter(is_root_disk).filter(fits).max_by_key(|disk| disk.reservations.len())?;
    let space = Resource { scalar: Resource::new_scalar(DISK, wanted).scalar, ..source.clone() };
    *free -= Resources::from(vec![space.clone()]);
    Some(space)
}

impl ReservationOwner {
    pub(super) fn reserve(&self, space: Resource, name: &str) -> Resource {
        let reservation = ReservationInfo {
            r#type: Some(reservation_info::Type::Dynamic.into()),
            role: Some(self.role.clone()),
            principal: self.principal.clone(),
            labels: Some([(FRAMEWORK_LABEL, self.framework.as_str()), (VOLUME_LABEL, name)].into_iter().collect()),
        };
        Resource { reservations: vec![reservation], ..space }
    }

    pub(super) fn volume(&self, reserved: Resource, name: &str) -> Resource {
        let persistence = Some(Persistence { id: name.to_owned(), principal: self.principal.clone() });
        let volume = Some(Volume { container_path: name.to_owned(), mode: volume::Mode::Rw.into(), ..<_>::default() });
        Resource { disk: Some(DiskInfo { persistence, volume, source: None }), ..reserved }
    }
}
