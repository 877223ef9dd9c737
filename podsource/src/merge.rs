//! Turns the updates of several sources into one sequence of changes.

use std::collections::{BTreeMap, BTreeSet};

use mesolet_config::Source;
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid};

use crate::{Removal, Update};

#[derive(Clone, Debug, PartialEq)]
pub enum PodChange {
    Upsert(Source, PodBundle),
    Remove(PodUid, Removal),
    /// The pod is held back until the other source gives the name up.
    NameConflict(NameConflict),
    /// Every source has sent a snapshot, so a pod that none of them listed is an orphan. Sent once.
    AllSourcesReady,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "pod {name} comes from both the {holder} source and the {claimant} source; the one from {holder} runs, so rename or remove the other"
)]
pub struct NameConflict {
    pub name: NamespacedName,
    pub uid: PodUid,
    pub holder: Source,
    pub claimant: Source,
}

/// The first source to name a pod holds the name. One source may use a name twice, as when a pod is replaced while the
/// old one still stops.
#[derive(Debug)]
pub struct SourceMerger {
    not_ready: BTreeSet<Source>,
    accepted: BTreeMap<PodUid, (Source, PodBundle)>,
    conflicting: BTreeMap<(Source, PodUid), PodBundle>,
    /// Names that, before a restart, belonged to sources that have not yet sent a snapshot.
    reserved: BTreeMap<NamespacedName, Source>,
}

impl SourceMerger {
    pub fn new(sources: impl IntoIterator<Item = Source>) -> Self {
        let not_ready = sources.into_iter().collect();
        Self { not_ready, accepted: BTreeMap::new(), conflicting: BTreeMap::new(), reserved: BTreeMap::new() }
    }

    /// Reserves a running pod's name until its source has sent a snapshot, in case another source reports first.
    pub fn reserve(&mut self, name: NamespacedName, holder: Source) {
        if self.not_ready.contains(&holder) {
            self.reserved.insert(name, holder);
        }
    }

    pub fn apply(&mut self, source: Source, update: Update) -> Vec<PodChange> {
        let mut changes = Vec::new();
        let first_snapshot = matches!(update, Update::Snapshot(_)) && self.not_ready.remove(&source);
        match update {
            Update::Upsert(bundle) => self.upsert(source, bundle, &mut changes),
            Update::Remove(uid, removal) => self.remove(source, uid, removal, &mut changes),
            Update::Snapshot(bundles) => self.replace(source, bundles, &mut changes),
        }
        self.reserved.retain(|_, holder| self.not_ready.contains(holder));
        // The update may have freed a name.
        for ((source, _), bundle) in self.conflicting.clone() {
            self.upsert(source, bundle, &mut changes);
        }
        if first_snapshot && self.not_ready.is_empty() {
            changes.push(PodChange::AllSourcesReady);
        }
        changes
    }

    fn replace(&mut self, source: Source, bundles: Vec<PodBundle>, changes: &mut Vec<PodChange>) {
        let listed: BTreeSet<_> = bundles.iter().map(PodBundle::uid).collect();
        let accepted = self.accepted.iter().map(|(uid, (from, _))| (from, uid));
        let known = accepted.chain(self.conflicting.keys().map(|(from, uid)| (from, uid)));
        let missing = known.filter(|(from, uid)| **from == source && !listed.contains(uid));
        for uid in Vec::from_iter(missing.map(|(_, uid)| uid.clone())) {
            let reason = format!("the {source} source no longer has it");
            self.remove(source, uid, Removal { grace: None, reason }, changes);
        }
        for bundle in bundles {
            self.upsert(source, bundle, changes);
        }
    }

    fn upsert(&mut self, source: Source, bundle: PodBundle, changes: &mut Vec<PodChange>) {
        let uid = bundle.uid().clone();
        if let Some(holder) = self.conflicting_source(source, &bundle) {
            let name = bundle.pod().full_name();
            if self.conflicting.insert((source, uid.clone()), bundle).is_none() {
                changes.push(PodChange::NameConflict(NameConflict { name, uid, holder, claimant: source }));
            }
        } else if self.accepted.get(&uid).is_none_or(|(_, known)| *known != bundle) {
            self.conflicting.remove(&(source, uid.clone()));
            self.accepted.insert(uid, (source, bundle.clone()));
            changes.push(PodChange::Upsert(source, bundle));
        }
    }

    fn remove(&mut self, source: Source, uid: PodUid, removal: Removal, changes: &mut Vec<PodChange>) {
        let conflicting = self.conflicting.remove(&(source, uid.clone())).is_some();
        if !conflicting && self.accepted.get(&uid).is_none_or(|(holder, _)| *holder == source) {
            self.accepted.remove(&uid);
            changes.push(PodChange::Remove(uid, removal));
        }
    }

    /// The other source that holds this pod's name or UID.
    fn conflicting_source(&self, source: Source, bundle: &PodBundle) -> Option<Source> {
        let name = bundle.pod().full_name();
        let mut others = self.accepted.values().filter(|(holder, _)| *holder != source);
        let held = others.find(|(_, known)| known.uid() == bundle.uid() || known.pod().full_name() == name);
        held.map(|(holder, _)| holder).or(self.reserved.get(&name)).copied().filter(|holder| *holder != source)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn pod(name: &str, uid: &str) -> PodBundle {
        let mut pod = Pod::default();
        pod.metadata.name = Some(name.to_owned());
        PodBundle::new(PodUid::new(uid).unwrap(), pod, Default::default())
    }

    fn summary(changes: Vec<PodChange>) -> Vec<String> {
        let describe = |change| match change {
            PodChange::Upsert(source, bundle) => format!("+{} {source}", bundle.uid()),
            PodChange::Remove(uid, _) => format!("-{uid}"),
            PodChange::NameConflict(conflict) => format!("!{} {}", conflict.uid, conflict.holder),
            PodChange::AllSourcesReady => "ready".to_owned(),
        };
        changes.into_iter().map(describe).collect()
    }

    #[test]
    fn readiness_is_reported_once_after_a_snapshot_from_every_source() {
        let mut merge = SourceMerger::new([Source::File, Source::Url]);
        assert_eq!(summary(merge.apply(Source::File, Update::Snapshot(vec![pod("a", "1")]))), ["+1 file"]);
        assert_eq!(summary(merge.apply(Source::Url, Update::Upsert(pod("b", "2")))), ["+2 http"]);
        assert_eq!(summary(merge.apply(Source::Url, Update::Snapshot(vec![pod("b", "2")]))), ["ready"]);
        assert_eq!(summary(merge.apply(Source::Url, Update::Snapshot(vec![]))), ["-2"]);
    }

    #[test]
    fn a_snapshot_yields_only_what_differs_with_removals_first() {
        let mut merge = SourceMerger::new([]);
        merge.apply(Source::File, Update::Snapshot(vec![pod("a", "1"), pod("b", "2")]));
        merge.apply(Source::Url, Update::Snapshot(vec![pod("c", "3")]));
        let changes = merge.apply(Source::File, Update::Snapshot(vec![pod("a", "1"), pod("b", "4")]));
        assert_eq!(summary(changes), ["-2", "+4 file"]);
    }

    #[test]
    fn a_second_source_gets_a_name_only_when_the_first_gives_it_up() {
        let mut merge = SourceMerger::new([]);
        merge.apply(Source::File, Update::Upsert(pod("a", "1")));
        assert_eq!(summary(merge.apply(Source::Url, Update::Snapshot(vec![pod("a", "2")]))), ["!2 file"]);
        assert!(merge.apply(Source::Url, Update::Snapshot(vec![pod("a", "2")])).is_empty());
        assert_eq!(summary(merge.apply(Source::File, Update::Snapshot(vec![pod("a", "3")]))), ["-1", "+3 file"]);
        assert_eq!(summary(merge.apply(Source::File, Update::Snapshot(vec![]))), ["-3", "+2 http"]);
    }

    #[test]
    fn after_a_restart_a_name_waits_for_the_source_that_held_it() {
        for (still_there, then) in [(vec![pod("a", "1")], "+1 file"), (vec![], "+2 push")] {
            let mut merge = SourceMerger::new([Source::File, Source::Push]);
            merge.reserve(pod("a", "1").pod().full_name(), Source::File);
            assert_eq!(summary(merge.apply(Source::Push, Update::Snapshot(vec![pod("a", "2")]))), ["!2 file"]);
            assert_eq!(summary(merge.apply(Source::File, Update::Snapshot(still_there))), [then, "ready"]);
        }
    }

    #[test]
    fn a_source_cannot_remove_the_pod_of_another() {
        let mut merge = SourceMerger::new([]);
        let bundle = pod("a", "1");
        let remove = Update::Remove(bundle.uid().clone(), Removal::default());
        merge.apply(Source::File, Update::Upsert(bundle.clone()));
        assert_eq!(summary(merge.apply(Source::Push, Update::Upsert(bundle))), ["!1 file"]);
        assert!(merge.apply(Source::Push, remove.clone()).is_empty());
        assert!(merge.apply(Source::Push, remove.clone()).is_empty());
        assert_eq!(summary(merge.apply(Source::File, remove)), ["-1"]);
    }
}
