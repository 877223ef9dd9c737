//! Refuses a change of `--role` that would put persistent volumes out of reach. Mesos offers a volume only to the role
//! that it is reserved for, and to the roles below that.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::retry_transient;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::call::Type::GetFrameworks;
use mesolet_proto::v1::master::response::get_agents::Agent;

use super::retry_master;
use crate::Error;
use crate::core::usable_roles;
use crate::manifests::Journal;
use crate::storage::is_mesos_volume;

pub(crate) async fn check(client: Client, master: &MasterClient, journal: &Journal, role: &str) -> Result<(), Error> {
    let loses_nothing = |former: &str| lost_roles(former, role).is_empty();
    let Some(framework) = journal.framework.as_ref().filter(|_| !journal.role.as_deref().is_some_and(loses_nothing))
    else {
        return Ok(());
    };
    let (api, all) = (Api::<PersistentVolume>::all(client), ListParams::default());
    let volumes = retry_transient("the PersistentVolumes", || api.list(&all)).await;
    let volumes = volumes.map_err(|error| Error::Api(error.into()))?;
    let names = Vec::from_iter(volumes.iter().filter(|volume| is_mesos_volume(volume)).map(ResourceExt::name_any));
    if names.is_empty() {
        return Ok(());
    }
    let former = match &journal.role {
        Some(stored) => Some(stored.clone()),
        None => registered_role(master, framework).await?,
    };
    let Some(former) = former.filter(|former| !loses_nothing(former)) else { return Ok(()) };
    let agents = retry_master("its agents", || master.agents()).await?.agents;
    let volumes = stranded(names, &agents, &lost_roles(&former, role));
    if volumes.is_empty() {
        return Ok(());
    }
    Err(Error::RoleChanged { former, role: role.to_owned(), volumes })
}

/// For a journal that has no role: one of release 0.2.0 or earlier, or one that was deleted.
async fn registered_role(master: &MasterClient, framework: &str) -> Result<Option<String>, Error> {
    let answer = retry_master("its frameworks", || master.call(GetFrameworks)).await?;
    let mut all = answer.get_frameworks.unwrap_or_default().frameworks.into_iter().map(|it| it.framework_info);
    Ok(all
        .find(|info| info.id.as_ref().is_some_and(|id| id.as_str() == framework))
        .and_then(|mut info| info.roles.pop()))
}

/// The roles whose reservations `former` may use, and `role` may not.
fn lost_roles(former: &str, role: &str) -> Vec<String> {
    let kept = usable_roles(role);
    usable_roles(former).into_iter().filter(|usable| !kept.contains(usable)).collect()
}

/// A volume that the master does not show may be on an agent that is away, or hidden by an ACL, so it counts.
fn stranded(mut names: Vec<String>, agents: &[Agent], lost_roles: &[String]) -> Vec<String> {
    let resources = agents.iter().flat_map(|agent| &agent.total_resources);
    let roles = BTreeMap::from_iter(resources.filter_map(|it| it.persistence_id().zip(it.reserved_role())));
    names.retain(|name| roles.get(name.as_str()).is_none_or(|role| lost_roles.iter().any(|lost| lost == role)));
    names
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_volume_that_is_seen_under_another_role_is_safe_to_leave() {
        let volume = |id: &str, role: &str| {
            json!({
                "name": "disk", "type": "SCALAR", "scalar": {"value": 1}, "disk": {"persistence": {"id": id}},
                "reservations": [{"type": "DYNAMIC", "role": role}],
            })
        };
        let total_resources = from_value(json!([volume("old", "a"), volume("new", "b")])).unwrap();
        let agents = [Agent { total_resources, ..Agent::default() }];
        for former in ["a", "a/child"] {
            let names = ["old", "new", "unseen"].map(str::to_owned).into();
            assert_eq!(stranded(names, &agents, &lost_roles(former, "b")), ["old", "unseen"]);
        }
    }

    #[test]
    fn a_role_loses_nothing_by_moving_down_its_tree() {
        assert_eq!([lost_roles("*", "a"), lost_roles("a", "a"), lost_roles("a", "a/b")], [[""; 0]; 3]);
    }
}
