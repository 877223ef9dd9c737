//! Copies of the Node settings that Mesos does not know, so that a deleted Node can be created again as it was.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Taint;
use serde::{Deserialize, Serialize};

/// The limit for the present Nodes, and separately for the absent ones. The ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 256 << 10;
const MIN_SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// What the operator and the controller manager have set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NodeSettings {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) pod_cidrs: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) unschedulable: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) taints: Vec<Taint>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) labels: BTreeMap<String, String>,
}

impl NodeSettings {
    pub(crate) fn pod_ranges(&self) -> Vec<IpNet> {
        self.pod_cidrs.iter().filter_map(|text| text.parse().ok()).map(|range: IpNet| range.trunc()).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedNode {
    pub(super) name: String,
    pub(super) uid: Option<String>,
    pub(super) agent: String,
    #[serde(flatten)]
    pub(super) settings: NodeSettings,
}

#[derive(Default)]
pub(super) struct SavedNodes {
    present: BTreeMap<String, SavedNode>,
    /// Deleted Nodes, the most recent first.
    absent: VecDeque<SavedNode>,
    /// The Nodes that have changed since the last save.
    unsaved: BTreeSet<String>,
    next_save: Option<Instant>,
}

impl SavedNode {
    fn is_cordoned_or_tainted(&self) -> bool {
        self.settings.unschedulable || !self.settings.taints.is_empty()
    }
}

impl SavedNodes {
    /// Each stored Node counts as absent until the watch shows it.
    pub(super) fn new(stored: Vec<SavedNode>) -> Self {
        Self { absent: stored.into(), ..Self::default() }
    }

    pub(super) fn get(&self, name: &str) -> Option<&SavedNode> {
        self.present.get(name).or_else(|| self.absent.iter().find(|node| node.name == name))
    }

    pub(super) fn absent(&self) -> impl Iterator<Item = &SavedNode> {
        self.absent.iter()
    }

    pub(super) fn set_present(&mut self, node: SavedNode) {
        let known = self.present.remove(&node.name).or_else(|| {
            let index = self.absent.iter().position(|known| known.name == node.name)?;
            self.absent.remove(index)
        });
        if known.as_ref() != Some(&node) {
            self.unsaved.insert(node.name.clone());
        }
        self.present.insert(node.name.clone(), node);
    }

    pub(super) fn set_absent(&mut self, name: &str) {
        if let Some(node) = self.present.remove(name) {
            self.unsaved.insert(node.name.clone());
            self.absent.push_front(node);
        }
    }

    /// Called after the scheduler has deleted a Node. Its copy is kept only if the operator has set something.
    pub(super) fn drop_unless_customized(&mut self, name: &str) {
        self.absent.retain(|it| it.name != name || it.is_cordoned_or_tainted() || !it.settings.labels.is_empty());
    }

    pub(super) fn is_saved(&self, name: &str) -> bool {
        !self.unsaved.contains(name)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_save.filter(|_| !self.unsaved.is_empty())
    }

    /// If a save is due: the Nodes to store, and the names of those that have changed.
    pub(super) fn take_unsaved(&mut self, now: Instant) -> Option<(Vec<SavedNode>, BTreeSet<String>)> {
        if self.unsaved.is_empty() || self.next_save.is_some_and(|time| now < time) {
            return None;
        }
        self.next_save = Some(now + MIN_SAVE_INTERVAL);
        self.absent = within_limit(self.absent.iter()).into();
        let stored = self.absent.iter().cloned().chain(within_limit(self.present.values())).collect();
        Some((stored, std::mem::take(&mut self.unsaved)))
    }
}

/// Cordoned and tainted Nodes are the last to be left out.
fn within_limit<'a>(nodes: impl Iterator<Item = &'a SavedNode>) -> Vec<SavedNode> {
    let (mut nodes, mut bytes_left) = (Vec::from_iter(nodes), MAX_BYTES);
    nodes.sort_by_key(|node| Reverse(node.is_cordoned_or_tainted()));
    nodes.retain(|node| {
        let left = serde_json::to_vec(node).ok().and_then(|bytes| bytes_left.checked_sub(bytes.len() + 1));
        bytes_left = left.unwrap_or(bytes_left);
        left.is_some()
    });
    nodes.into_iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written_back_unchanged() {
        let stored = concat!(
            r#"[{"name":"a","uid":"u","agent":"s0","pod_cidrs":["10.1.0.0/24"],"unschedulable":true,"#,
            r#""taints":[{"effect":"NoSchedule","key":"k"}],"labels":{"l":"v"}},{"name":"b","uid":null,"agent":"s1"}]"#
        );
        let nodes: Vec<SavedNode> = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_string(&nodes).unwrap(), stored);
    }

    #[test]
    fn over_the_limit_the_oldest_deleted_nodes_are_dropped_unless_cordoned() {
        let mut saved = SavedNodes::default();
        for number in 0..1000 {
            let settings = NodeSettings { unschedulable: number == 0, ..<_>::default() };
            saved.set_present(SavedNode { name: number.to_string(), uid: None, agent: "a".repeat(500), settings });
            saved.set_absent(&number.to_string());
        }
        let (stored, _) = saved.take_unsaved(Instant::now()).unwrap();
        assert!(serde_json::to_vec(&stored).unwrap().len() <= MAX_BYTES + 1);
        assert_eq!(["0", "1", "999"].map(|name| saved.get(name).is_some()), [true, false, true]);
    }
}
