//! The permissions that a framework's subscription, an agent's registration, a launch and an operation need. The
//! messages are those that a framework gets from Mesos, or shortened from them.

use std::collections::BTreeSet;

use mesolet_proto::v1::offer::operation::Type;
use mesolet_proto::v1::{FrameworkInfo, Resource, TaskInfo};

use super::MasterCore;
use crate::auth::{Approver, Permission, task_user};
use crate::link::Registration;
use crate::master::validate::{Conversion, creator, reserver, roles};
use crate::tasks::framework_id_of;
use crate::wire::{CallError, Result, forbidden};

/// Why the master ignores an agent's registration. The agent is told nothing, and keeps trying.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("it is not authenticated; give it a --credential that is among the master's --credentials")]
    Unauthenticated,
    #[error("the master's --acls do not give it {}", .0.list_name())]
    Unauthorized(Permission),
    #[error("it has a --domain, and the master has none")]
    Domain,
}

impl MasterCore {
    pub(super) fn authorize_framework(&self, info: &FrameworkInfo) -> Result {
        let roles = roles(info);
        if Approver::of_framework(&self.policy.acls, info).can_subscribe_with(&roles) {
            return Ok(());
        }
        let (id, roles) = (framework_id_of(info), Vec::from_iter(BTreeSet::from_iter(roles)).join(", "));
        Err(forbidden(&format!("Not authorized to register framework {id} with roles {{ {roles} }}")))
    }

    pub(super) fn authorize_agent(&self, Registration { info, credential, .. }: &Registration) -> Result<(), Refusal> {
        let policy = &self.policy;
        if !credential.as_ref().map_or(!policy.authenticate_agents, |it| policy.credentials.accepts(it)) {
            return Err(Refusal::Unauthenticated);
        }
        let approver = Approver::new(&policy.acls, credential.as_ref().map(|it| it.principal.clone()));
        if !approver.allows(Permission::RegisterAgents, None) {
            return Err(Refusal::Unauthorized(Permission::RegisterAgents));
        }
        // With any static reservation, Mesos asks about every resource, and so about the role `*` too.
        let may_reserve = |resource| approver.allows(Permission::ReserveResources, reservation_role(resource));
        if info.resources.iter().any(|it| it.reserved_role().is_some()) && !info.resources.iter().all(may_reserve) {
            return Err(Refusal::Unauthorized(Permission::ReserveResources));
        }
        if info.domain.is_some() && policy.domain.is_none() { Err(Refusal::Domain) } else { Ok(()) }
    }

    pub(super) fn authorize_launch(&self, framework: &FrameworkInfo, tasks: &[TaskInfo]) -> Result {
        let approver = Approver::of_framework(&self.policy.acls, framework);
        for task in tasks {
            let (task_id, id, user) = (&task.task_id, framework_id_of(framework), task_user(task, &framework.user));
            if !approver.allows(Permission::RunTasks, Some(user)) {
                return Err(denial(&approver, &format!("launch task {task_id} of framework {id} under user '{user}'")));
            }
        }
        Ok(())
    }
}

pub(super) fn authorize_operation(approver: &Approver, kind: Type, Conversion { from, to }: &Conversion) -> Result {
    let (permission, action, resources, object): (_, _, _, fn(&Resource) -> Option<&str>) = match kind {
        Type::Reserve => (Permission::ReserveResources, "RESERVE_RESOURCES", to, reservation_role),
        Type::Unreserve => (Permission::UnreserveResources, "UNRESERVE_RESOURCES", from, reserver),
        Type::Create => (Permission::CreateVolumes, "CREATE_VOLUME", to, reservation_role),
        // A volume with no principal counts as the empty principal's, and a reservation with none as everyone's.
        Type::Destroy => (Permission::DestroyVolumes, "DESTROY_VOLUME", from, |it| creator(it).or(Some(""))),
        // No other kind of operation has a conversion.
        _ => (Permission::ResizeVolumes, "RESIZE_VOLUME", from, reservation_role),
    };
    match resources.iter().all(|resource| approver.allows(permission, object(resource))) {
        true => Ok(()),
        false => Err(denial(approver, &format!("perform action {action} on object {resources}"))),
    }
}

fn reservation_role(resource: &Resource) -> Option<&str> {
    resource.reserved_role().or(Some("*"))
}

/// The spelling is Mesos's, so that a framework which looks for "not authorized" fails here too.
fn denial(approver: &Approver, what: &str) -> CallError {
    forbidden(&format!("Principal '{}' no authorized to {what}", approver.principal.as_deref().unwrap_or_default()))
}
