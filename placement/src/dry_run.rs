//! Asks the placer about a cluster that differs a little from the real one, without copying it.

use std::collections::BTreeMap;
use std::sync::Arc;

use mesolet_pod::PodUid;

use crate::filter::Filters;
use crate::placer::{Fit, Placer};
use crate::pod::PodInfo;
use crate::volumes::{StorageObjects, VolumeBinding};

/// A placer with temporary changes, all of which are undone when this is dropped.
pub struct DryRun<'a, Id: Ord + Clone> {
    placer: &'a mut Placer<Id>,
    undo: Vec<Undo<Id>>,
}

/// An object as it was before a change.
enum Undo<Id> {
    Pod(PodUid, Option<(Id, Arc<PodInfo>)>),
    Binding(VolumeBinding),
}

impl<'a, Id: Ord + Clone> DryRun<'a, Id> {
    pub fn new(placer: &'a mut Placer<Id>) -> Self {
        Self { placer, undo: Vec::new() }
    }

    /// A dry run on top of this one, in which these pods are on no node.
    pub fn without<'p>(&mut self, pods: impl IntoIterator<Item = &'p PodUid>) -> DryRun<'_, Id> {
        let mut nested = DryRun::new(self.placer);
        for uid in pods {
            if let Some(before) = nested.placer.cache.remove_pod(uid) {
                nested.undo.push(Undo::Pod(uid.clone(), Some(before)));
            }
        }
        nested
    }

    /// Assumes a result of [`Self::find_node`], so that the next search takes the pod and its volumes into account.
    pub fn assume(&mut self, uid: &PodUid, pod: Arc<PodInfo>, agent: &Id, bindings: &[VolumeBinding]) {
        self.undo.push(Undo::Pod(uid.clone(), self.placer.cache.remove_pod(uid)));
        self.placer.cache.set_pod(uid, agent, pod);
        for binding in bindings {
            self.undo.extend(self.placer.storage.assume(binding.clone()).map(Undo::Binding));
        }
    }

    pub fn storage(&self) -> &StorageObjects {
        &self.placer.storage
    }

    pub fn filters<'p>(&'p mut self, pod: &'p PodInfo) -> Filters<'p, Id> {
        self.placer.filters(pod)
    }

    /// The best of the agents in `offers`, or only the one that the pod is `pinned_to`. For each agent that passes the
    /// filters, `fit` says whether its offer has the resources.
    ///
    /// If bindings come with the agent, the pod cannot start before they are written and its claims are bound.
    pub fn find_node<Offer>(
        &mut self,
        pod: &PodInfo,
        pinned_to: Option<&Id>,
        offers: &BTreeMap<Id, Offer>,
        fit: impl FnMut(&Id, &Offer) -> Option<Fit>,
    ) -> Option<(Id, Vec<VolumeBinding>)> {
        self.placer.find_node(pod, pinned_to, offers, fit)
    }
}

impl<Id: Ord + Clone> Drop for DryRun<'_, Id> {
    fn drop(&mut self) {
        while let Some(undo) = self.undo.pop() {
            match undo {
                Undo::Pod(uid, Some((agent, pod))) => _ = self.placer.cache.set_pod(&uid, &agent, pod),
                Undo::Pod(uid, None) => _ = self.placer.cache.remove_pod(&uid),
                Undo::Binding(before) => _ = self.placer.storage.assume(before),
            }
        }
    }
}
