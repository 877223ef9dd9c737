//! Refuses a change of `--role` that would put persistent volumes out of reach. Mesos offers a volume only to the role
//! that it is reserved for, and to the roles below that.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::retry_transient;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::response::get_agents::Agent;

use super::retry_master;
use crate::Error;
use crate::core::usable_roles;
use crate::storage::is_mesos_volume;

pub(crate) async fn check(client: Client, master: &MasterClient, former: &str, role: &str) -> Result<(), Error> {
    if former == "*" || usable_roles(role).iter().any(|usable| usable == former) {
        return Ok(());
    }
    let (api, all) = (Api::<PersistentVolume>::all(client), ListParams::default());
    let volumes = retry_transient("the PersistentVolumes", || api.list(&all)).await;
    let volumes = volumes.map_err(|error| Error::Api(error.into()))?;
    let names = Vec::from_iter(volumes.iter().filter(|volume| is_mesos_volume(volume)).map(ResourceExt::name_any));
    if names.is_empty() {
        return Ok(());
    }
    let agents = retry_master("its agents", || master.agents()).await?.agents;
    let volumes = stranded(names, &agents, former);
    if volumes.is_empty() {
        return Ok(());
    }
    Err(Error::RoleChanged { former: former.to_owned(), role: role.to_owned(), volumes })
}

/// A volume that the master does not show may be on an agent that is away, or hidden by an ACL, so it counts.
fn stranded(mut names: Vec<String>, agents: &[Agent], former: &str) -> Vec<String> {
    let resources = agents.iter().flat_map(|agent| &agent.total_resources);
    let roles = BTreeMap::from_iter(resources.filter_map(|it| it.persistence_id().zip(it.reserved_role())));
    names.retain(|name| roles.get(name.as_str()).is_none_or(|role| *role == former));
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
        let names = ["old", "new", "unseen"].map(str::to_owned).into();
        assert_eq!(stranded(names, &[Agent { total_resources, ..Agent::default() }], "a"), ["old", "unseen"]);
    }
}
