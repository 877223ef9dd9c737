//! The objects that placement only reads: namespaces, claims, volumes, storage classes and disruption budgets.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use mesolet_kubeapi::Watched;
use mesolet_placement::VolumeBinding;
use mesolet_pod::NamespacedName;

use crate::core::Core;

#[expect(clippy::large_enum_variant, reason = "it is boxed as a whole")]
pub(crate) enum ObjectEvent {
    Namespace(Watched<Namespace>),
    Claim(Watched<PersistentVolumeClaim>),
    Volume(Watched<PersistentVolume>),
    Class(Watched<StorageClass>),
    Budget(Watched<PodDisruptionBudget>),
}

type ByName<K> = BTreeMap<NamespacedName, K>;

/// The objects as the API server has them. The placer's copies are ahead of these while a claim is being bound.
#[derive(Default)]
pub(super) struct ObjectCache {
    namespaces: ByName<Namespace>,
    claims: ByName<PersistentVolumeClaim>,
    volumes: ByName<PersistentVolume>,
    classes: ByName<StorageClass>,
    budgets: ByName<PodDisruptionBudget>,
}

/// The namespace is empty for an object that has none.
pub(super) fn full_name(object: &impl Resource) -> NamespacedName {
    NamespacedName { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
}

/// Updates `known`, and calls `notify` for each object that has changed, with `None` for a deleted one.
fn apply<K: Resource>(known: &mut ByName<K>, watched: Watched<K>, mut notify: impl FnMut(&NamespacedName, Option<&K>)) {
    match watched {
        Watched::Listed(objects) => {
            let former =
                std::mem::replace(known, objects.into_iter().map(|object| (full_name(&object), object)).collect());
            let deleted = former.keys().filter(|name| !known.contains_key(name));
            deleted.chain(known.keys()).for_each(|name| notify(name, known.get(name)));
        }
        Watched::Applied(object) => {
            notify(&full_name(&object), Some(&object));
            known.insert(full_name(&object), object);
        }
        Watched::Deleted(object) => {
            notify(&full_name(&object), None);
            known.remove(&full_name(&object));
        }
        Watched::Failed(_) => {}
    }
}

impl ObjectCache {
    pub(super) fn handle_watch(&mut self, core: &mut Core, event: ObjectEvent) {
        use ObjectEvent::{Budget, Claim, Class, Namespace, Volume};
        let placer = core.placer();
        match event {
            Namespace(event) => apply(&mut self.namespaces, event, |key, new| placer.set_namespace(&key.name, new)),
            Claim(event) => apply(&mut self.claims, event, |key, new| placer.set_claim(key, new.cloned())),
            Volume(event) => apply(&mut self.volumes, event, |key, new| placer.set_volume(&key.name, new.cloned())),
            Class(event) => apply(&mut self.classes, event, |key, new| placer.set_class(&key.name, new.cloned())),
            Budget(event) => apply(&mut self.budgets, event, |key, new| core.set_budget(key, new)),
        }
    }

    /// Makes the placer stop assuming a binding that could not be written.
    pub(super) fn revert(&self, core: &mut Core, binding: &VolumeBinding) {
        match binding {
            VolumeBinding::Claim(claim) => {
                core.placer().set_claim(&full_name(&**claim), self.claims.get(&full_name(&**claim)).cloned())
            }
            VolumeBinding::Volume(volume) => {
                core.placer().set_volume(&volume.name_any(), self.volumes.get(&full_name(&**volume)).cloned())
            }
        }
    }
}
