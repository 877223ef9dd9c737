//! The objects that placement only reads: namespaces, claims, volumes, storage classes and disruption budgets.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Resource, ResourceExt};
use mesolet_kubeapi::Watched;
use mesolet_pod::PodName;

use crate::core::Core;
use crate::place::Binding;

#[expect(clippy::large_enum_variant, reason = "it is boxed as a whole")]
pub(super) enum Fact {
    Namespace(Watched<Namespace>),
    Claim(Watched<PersistentVolumeClaim>),
    Volume(Watched<PersistentVolume>),
    Class(Watched<StorageClass>),
    Budget(Watched<PodDisruptionBudget>),
}

/// As the API server last said. The placer runs ahead of it while a claim is being bound.
#[derive(Default)]
pub(super) struct Facts {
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

fn apply<K: Resource>(
    known: &mut BTreeMap<PodName, K>,
    watched: Watched<K>,
    mut tell: impl FnMut(&PodName, Option<&K>),
) {
    match watched {
        Watched::Listed(objects) => {
            let former = std::mem::replace(known, objects.into_iter().map(|object| (key(&object), object)).collect());
            let vanished = former.keys().filter(|name| !known.contains_key(name));
            vanished.chain(known.keys()).for_each(|name| tell(name, known.get(name)));
        }
        Watched::Applied(object) => {
            tell(&key(&object), Some(&object));
            known.insert(key(&object), object);
        }
        Watched::Deleted(object) => {
            tell(&key(&object), None);
            known.remove(&key(&object));
        }
        Watched::Failed(_) => {}
    }
}

impl Facts {
    pub(super) fn learn(&mut self, core: &mut Core, fact: Fact) {
        match fact {
            Fact::Namespace(news) => {
                apply(&mut self.namespaces, news, |key, it| core.placer().set_namespace(&key.name, it))
            }
            Fact::Claim(news) => apply(&mut self.claims, news, |key, it| core.placer().set_claim(key, it.cloned())),
            Fact::Volume(news) => {
                apply(&mut self.volumes, news, |key, it| core.placer().set_volume(&key.name, it.cloned()))
            }
            Fact::Class(news) => {
                apply(&mut self.classes, news, |key, it| core.placer().set_class(&key.name, it.cloned()))
            }
            Fact::Budget(news) => apply(&mut self.budgets, news, |key, it| core.set_budget(key, it)),
        }
    }

    /// The binding could not be written, so the placer must stop assuming it.
    pub(super) fn retract(&self, core: &mut Core, binding: &Binding) {
        match binding {
            Binding::Claim(claim) => core.placer().set_claim(&key(&**claim), self.claims.get(&key(&**claim)).cloned()),
            Binding::Volume(volume) => {
                core.placer().set_volume(&volume.name_any(), self.volumes.get(&key(&**volume)).cloned())
            }
        }
    }
}
