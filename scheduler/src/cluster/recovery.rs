//! Finds the framework's ID in the annotations of its Nodes, when its ConfigMap has been deleted.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{Rate, retry_transient};
use mesolet_pod::printable;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::call::Type::GetFrameworks;
use mesolet_proto::v1::master::response::{self, get_frameworks::Framework};
use tracing::warn;

use super::ClusterOptions;
use super::config_map::FrameworkConfigMap;
use super::nodes::object::ObservedNode;
use super::selector::AgentSelector;
use crate::Error;
use crate::manifests::Journal;

/// Fills in the framework of a journal that has none, if some Node belongs to this scheduler.
pub(crate) async fn recover_framework(
    journal: &mut Journal,
    (options, config_map): (&ClusterOptions, &FrameworkConfigMap),
    master: &MasterClient,
    name: &str,
) -> Result<(), Error> {
    let (api, all) = (Api::<Node>::all(options.connection.client(Rate::UNLIMITED)), ListParams::default());
    let nodes = retry_transient("the Nodes", || api.list(&all)).await.map_err(|error| Error::Api(error.into()))?;
    let nodes =
        Vec::from_iter(nodes.iter().map(|node| *ObservedNode::of(node)).filter(|node| node.framework.is_some()));
    if nodes.is_empty() {
        return Ok(());
    }
    let frameworks = list_frameworks(master).await?;
    (journal.framework, journal.removed_frameworks) =
        choose_framework(&nodes, &frameworks, &options.agent_selector, (&config_map.full_name(), name));
    if let Some(id) = &journal.framework {
        warn!("{} names no framework; taking back {}, which made the Nodes", config_map.describe(), printable(id));
    }
    Ok(())
}

async fn list_frameworks(master: &MasterClient) -> Result<response::GetFrameworks, Error> {
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    loop {
        match master.call(GetFrameworks).await {
            Ok(answer) => return Ok(answer.get_frameworks.unwrap_or_default()),
            Err(error) if error.is_permanent() => return Err(error.into()),
            Err(error) => warn!("waiting for the master to list its frameworks: {error}"),
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

/// Of the frameworks that own this scheduler's Nodes: the live one with the most, and all that Mesos has removed.
fn choose_framework(
    nodes: &[ObservedNode],
    frameworks: &response::GetFrameworks,
    selector: &AgentSelector,
    (config_map, name): (&str, &str),
) -> (Option<String>, Vec<String>) {
    let mut counts = BTreeMap::<(bool, &String), usize>::new();
    for (node, id) in nodes.iter().filter_map(|node| Some((node, node.framework.as_ref()?))) {
        let has_id = |known: &&Framework| known.framework_info.id.as_ref().is_some_and(|known| known.value == *id);
        let removed = frameworks.completed_frameworks.iter().find(has_id);
        let admitted = selector.admits(&node.node.labels);
        // A Node of version 0.1 does not name its ConfigMap, and several frameworks may share a cluster.
        let is_ours = match (&node.config_map, frameworks.frameworks.iter().find(has_id).or(removed)) {
            (Some(named), _) => named == config_map,
            (None, Some(known)) => known.framework_info.name == name && (admitted || !known.connected),
            (None, None) => admitted,
        };
        if is_ours {
            *counts.entry((removed.is_some(), id)).or_default() += 1;
        }
    }
    let (removed, live): (Vec<_>, Vec<_>) = counts.into_iter().partition(|((removed, _), _)| *removed);
    let largest = live.into_iter().max_by_key(|(_, count)| *count).map(|((_, id), _)| id.clone());
    (largest, removed.into_iter().map(|((_, id), _)| id.clone()).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::super::nodes::object::{CONFIG_MAP, FRAMEWORK_ID};
    use super::*;

    /// For one Node with these annotations: whether its framework is taken back, and how many count as removed.
    fn chosen(id: &str, config_map: Option<&str>) -> (bool, usize) {
        let known = |id: &str, name: &str| {
            let info = json!({"id": {"value": id}, "name": name, "user": "root"});
            json!({"framework_info": info, "active": false, "connected": false, "recovered": false})
        };
        let (live, removed) = ([known("ours", "mesolet"), known("theirs", "batch")], [known("removed", "mesolet")]);
        let frameworks = from_value(json!({"frameworks": live, "completed_frameworks": removed})).unwrap();
        let mut annotations = json!({FRAMEWORK_ID: id});
        if let Some(name) = config_map {
            annotations[CONFIG_MAP] = json!(name);
        }
        let node = ObservedNode::of(&from_value(json!({"metadata": {"annotations": annotations}})).unwrap());
        let (live, removed) =
            choose_framework(&[*node], &frameworks, &AgentSelector::default(), ("ns/mesolet", "mesolet"));
        (live.is_some(), removed.len())
    }

    #[test]
    fn this_schedulers_framework_is_taken_back() {
        assert_eq!([chosen("ours", None), chosen("unknown", None), chosen("ours", Some("ns/mesolet"))], [(true, 0); 3]);
    }

    #[test]
    fn another_schedulers_framework_is_left_alone() {
        assert_eq!([chosen("theirs", None), chosen("ours", Some("other/mesolet"))], [(false, 0); 2]);
    }

    #[test]
    fn a_removed_framework_is_only_recorded_as_removed() {
        assert_eq!(chosen("removed", None), (false, 1));
    }
}
