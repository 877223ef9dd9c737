//! The objects that placement only reads: namespaces, claims, volumes, storage classes and disruption budgets.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use mesolet_kubeapi::Watched;
use mesolet_placement::VolumeBinding;
use mesolet_pod::PodName;

use crate::core::Core;

#[expect(clippy::large_enum_variant, reason = "it is boxed as a whole")]
pub(crate) enum ObjectEvent {
    Namespace(Watched<Namespace>),
    Claim(Watched<PersistentVolumeClaim>),
    Volume(Watched<PersistentVolume>),
    Class(Watched<StorageClass>),
    Budget(Watched<PodDisruptionBudget>),
}

/// The objects as the API server has them. The placer's copies are ahead of these while a claim is being bound.
#[derive(Default)]
pub(super) struct ObjectCache {
    namespaces: BTreeMap<PodName, Namespace>,
    claims: BTreeMap<PodName, PersistentVolumeClaim>,
    volumes: BTreeMap<PodName, PersistentVolume>,
    classes: BTreeMap<PodName, StorageClass>,
    budgets: BTreeMap<PodName, PodDisruptionBudget>,
}

/// The namespace is empty for an object that has none.
fn key(object: &impl Resource) -> PodName {
    PodName { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
}

/// Updates `known`, and calls `notify` for each object that has changed, with `None` for a deleted one.
fn apply<K: Resource>(
    known: &mut BTreeMap<PodName, K>,
    watched: Watched<K>,
    mut notify: impl FnMut(&PodName, Option<&K>),
) {
    match watched {
        Watched::Listed(objects) => {
            let former = std::mem::replace(known, objects.into_iter().map(|object| (key(&object), object)).collect());
            let deleted = former.keys().filter(|name| !known.contains_key(name));
            deleted.chain(known.keys()).for_each(|name| notify(name, known.get(name)));
        }
        Watched::Applied(object) => {
            notify(&key(&object), Some(&object));
            known.insert(key(&object), object);
        }
        Watched::Deleted(object) => {
            notify(&key(&object), None);
            known.remove(&key(&object));
        }
        Watched::Failed(_) => {}
    }
}

impl ObjectCache {
    pub(super) fn handle_watch(&mut self, core: &mut Core, event: ObjectEvent) {
        match event {
            ObjectEvent::Namespace(event) => {
                apply(&mut self.namespaces, event, |key, object| core.placer().set_namespace(&key.name, object))
            }
            ObjectEvent::Claim(event) => {
                apply(&mut self.claims, event, |key, object| core.placer().set_claim(key, object.cloned()))
            }
            ObjectEvent::Volume(event) => {
                apply(&mut self.volumes, event, |key, object| core.placer().set_volume(&key.name, object.cloned()))
            }
            ObjectEvent::Class(event) => {
                apply(&mut self.classes, event, |key, object| core.placer().set_class(&key.name, object.cloned()))
            }
            ObjectEvent::Budget(event) => apply(&mut self.budgets, event, |key, object| core.set_budget(key, object)),
        }
    }

    /// Makes the placer stop assuming a binding that could not be written.
    pub(super) fn revert(&self, core: &mut Core, binding: &VolumeBinding) {
        match binding {
            VolumeBinding::Claim(claim) => {
                core.placer().set_claim(&key(&**claim), self.claims.get(&key(&**claim)).cloned())
            }
            VolumeBinding::Volume(volume) => {
                core.placer().set_volume(&volume.name_any(), self.volumes.get(&key(&**volume)).cloned())
            }
        }
    }
}
