//! Finds the framework again when its ConfigMap is gone: its Nodes name it.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{Rate, explain};
use mesolet_pod::printable;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::call::Type::GetFrameworks;
use mesolet_proto::v1::master::response::{self, get_frameworks};
use tracing::warn;

use super::node_object::Seen;
use super::record::patiently;
use super::{AgentSelector, ClusterOptions, Record};
use crate::Error;
use crate::roster::Journal;

/// Fills in the framework of a journal that has none, unless the cluster has no Node of it.
pub(crate) async fn recover_framework(
    journal: &mut Journal,
    (options, record): (&ClusterOptions, &Record),
    master: &MasterClient,
    name: &str,
) -> Result<(), Error> {
    let (api, all) = (Api::<Node>::all(options.connection.client(Rate::UNLIMITED)), ListParams::default());
    let nodes = patiently("the Nodes", || api.list(&all)).await.map_err(|error| Error::Api(explain(&error)))?;
    let nodes = Vec::from_iter(nodes.iter().map(|node| *Seen::of(node)).filter(|node| node.framework.is_some()));
    if nodes.is_empty() {
        return Ok(());
    }
    let frameworks = frameworks(master).await?;
    (journal.framework, journal.removed_frameworks) =
        choose(&nodes, &frameworks, &options.agent_selector, (&record.full_name(), name));
    if let Some(id) = &journal.framework {
        warn!("{} names no framework; taking back {}, which made the Nodes", record.describe(), printable(id));
    }
    Ok(())
}

async fn frameworks(master: &MasterClient) -> Result<response::GetFrameworks, Error> {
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

/// The framework with the most of this scheduler's Nodes, and those with such Nodes that Mesos has removed.
fn choose(
    nodes: &[Seen],
    frameworks: &response::GetFrameworks,
    selector: &AgentSelector,
    (record, name): (&str, &str),
) -> (Option<String>, Vec<String>) {
    let mut counts = BTreeMap::<(bool, &String), usize>::new();
    for (node, id) in nodes.iter().filter_map(|node| Some((node, node.framework.as_ref()?))) {
        let is_it = |it: &&get_frameworks::Framework| it.framework_info.id.as_ref().is_some_and(|it| it.value == *id);
        let removed = frameworks.completed_frameworks.iter().find(is_it);
        let admitted = selector.admits(&node.node.labels);
        // A Node of version 0.1 does not name its ConfigMap, and several frameworks may share a cluster.
        let is_ours = match (&node.record, frameworks.frameworks.iter().find(is_it).or(removed)) {
            (Some(named), _) => named == record,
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

    use super::super::node_object::{FRAMEWORK_ID, RECORD};
    use super::*;

    #[test]
    fn only_this_schedulers_own_framework_is_taken_back_and_a_removed_one_is_not() {
        let known = |id: &str, name: &str| {
            let info = json!({"id": {"value": id}, "name": name, "user": "root"});
            json!({"framework_info": info, "active": false, "connected": false, "recovered": false})
        };
        let (live, removed) = ([known("ours", "mesolet"), known("theirs", "batch")], [known("removed", "mesolet")]);
        let frameworks = from_value(json!({"frameworks": live, "completed_frameworks": removed})).unwrap();
        let chosen = |id: &str, record: Option<&str>| {
            let mut annotations = json!({FRAMEWORK_ID: id});
            record.into_iter().for_each(|record| annotations[RECORD] = json!(record));
            let node = Seen::of(&from_value(json!({"metadata": {"annotations": annotations}})).unwrap());
            let (live, removed) = choose(&[*node], &frameworks, &AgentSelector::default(), ("ns/mesolet", "mesolet"));
            (live.is_some(), removed.len())
        };
        assert_eq!([chosen("ours", None), chosen("unknown", None), chosen("ours", Some("ns/mesolet"))], [(true, 0); 3]);
        assert_eq!([chosen("theirs", None), chosen("ours", Some("other/mesolet"))], [(false, 0); 2]);
        assert_eq!(chosen("removed", None), (false, 1));
    }
}
