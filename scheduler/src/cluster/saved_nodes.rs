//! What a Node has that Mesos cannot tell, kept so that the Node can be made again as it was. Pure.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Taint;
use serde::{Deserialize, Serialize};

/// For the present Nodes, and as much for the absent ones. The ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 256 << 10;
const SAVE_GAP: Duration = Duration::from_secs(1);

/// What the operator and the controller manager have set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct NodeSettings {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) pod_cidrs: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) unschedulable: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) taints: Vec<Taint>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedNode {
    pub(super) name: String,
    pub(super) uid: Option<String>,
    pub(super) agent: String,
    #[serde(flatten)]
    pub(super) settings: NodeSettings,
}

#[derive(Default)]
pub(super) struct SavedNodes {
    present: BTreeMap<String, SavedNode>,
    /// The latest to go comes first.
    absent: VecDeque<SavedNode>,
    unsaved: BTreeSet<String>,
    next_save: Option<Instant>,
}

impl SavedNode {
    fn is_quarantined(&self) -> bool {
        self.settings.unschedulable || !self.settings.taints.is_empty()
    }
}

impl SavedNodes {
    /// Each counts as absent until its Node is seen.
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

    /// Its agent has left with no pod, so only the operator's settings are worth keeping.
    pub(super) fn retire(&mut self, name: &str) {
        self.absent.retain(|node| node.name != name || node.is_quarantined() || !node.settings.labels.is_empty());
    }

    pub(super) fn is_saved(&self, name: &str) -> bool {
        !self.unsaved.contains(name)
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.next_save.filter(|_| !self.unsaved.is_empty())
    }

    /// What to store, if that is due, and the names of the Nodes that have changed.
    pub(super) fn take_unsaved(&mut self, now: Instant) -> Option<(Vec<SavedNode>, BTreeSet<String>)> {
        if self.unsaved.is_empty() || self.next_save.is_some_and(|time| now < time) {
            return None;
        }
        self.next_save = Some(now + SAVE_GAP);
        self.absent = within_limit(self.absent.iter()).into();
        let stored = self.absent.iter().cloned().chain(within_limit(self.present.values())).collect();
        Some((stored, std::mem::take(&mut self.unsaved)))
    }
}

/// Those with a cordon or a taint are the last to be left out.
fn within_limit<'a>(nodes: impl Iterator<Item = &'a SavedNode>) -> Vec<SavedNode> {
    let (mut nodes, mut room) = (Vec::from_iter(nodes), MAX_BYTES);
    nodes.sort_by_key(|node| Reverse(node.is_quarantined()));
    nodes.retain(|node| {
        let left = serde_json::to_vec(node).ok().and_then(|bytes| room.checked_sub(bytes.len() + 1));
        room = left.unwrap_or(room);
        left.is_some()
    });
    nodes.into_iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let stored = concat!(
            r#"[{"name":"a","uid":"u","agent":"s0","pod_cidrs":["10.1.0.0/24"],"unschedulable":true,"#,
            r#""taints":[{"effect":"NoSchedule","key":"k"}],"labels":{"l":"v"}},{"name":"b","uid":null,"agent":"s1"}]"#
        );
        let nodes: Vec<SavedNode> = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_string(&nodes).unwrap(), stored);
    }

    #[test]
    fn too_many_departed_nodes_lose_the_oldest_that_is_not_quarantined() {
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
