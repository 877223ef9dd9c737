//! The StorageClass whose claims become Mesos reservations and persistent volumes. It does no I/O.
//!
//! A plan is made from what the API server and Mesos have now, and takes each volume one step on: reserve, create,
//! publish; or destroy, unreserve, forget. So a step that is lost or repeated, or a new scheduler, does no harm. Data
//! is destroyed only for a PersistentVolume that says so, or if its volume is on record as never published and the claim
//! is gone. A volume that merely has no PersistentVolume stays: a restore of etcd or an operator may have removed that.

mod disk;
mod objects;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;
use mesolet_contract::volumes::{FRAMEWORK_LABEL, PROVISIONER, VOLUME_LABEL};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::{AgentId, Resource};

use self::disk::size;
pub(crate) use self::disk::{Disk, Owner, is_earmarked, label, take_room};
pub(crate) use self::objects::{FINALIZER, SELECTED_NODE, bound_to, class_name, is_mesos_volume, request};
use self::objects::{Fate, NODE, fate, is_retained, objection, persistent_volume, volume_name};

type Claim = PersistentVolumeClaim;

/// By name, the PersistentVolumes of the volumes that Mesos was asked for, until each is seen in the API server. It is
/// stored before Mesos is asked.
pub(crate) type Unpublished = BTreeMap<String, PersistentVolume>;

/// Further claims wait.
const MAX_UNPUBLISHED: usize = 128;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Reserve(AgentId, Resource, Box<Claim>),
    Create(AgentId, Resource, Box<Claim>),
    Publish(Box<PersistentVolume>, Box<Claim>),
    /// Publish the volume of a claim that is gone, so that the operator finds it.
    Retain(Box<PersistentVolume>),
    /// The node that was chosen will not do, so the pod is to be placed again.
    Reselect(Box<Claim>, String),
    Refuse(Box<Claim>, &'static str),
    Destroy(AgentId, Resource),
    Unreserve(AgentId, Resource),
    /// Delete the object, and take the finalizer off.
    Forget(Box<PersistentVolume>),
}

#[derive(Default)]
pub(crate) struct Storage {
    /// Those that are not bound, by UID.
    pub(crate) claims: BTreeMap<String, Claim>,
    /// Those of the StorageClass, by name.
    pub(crate) volumes: BTreeMap<String, PersistentVolume>,
    pub(crate) classes: BTreeMap<String, StorageClass>,
    pub(crate) unpublished: Unpublished,
    /// Those of them that this process has asked for itself. The others may come from a restored ConfigMap.
    own: BTreeSet<String>,
}

impl Storage {
    pub(crate) fn new(unpublished: Unpublished) -> Self {
        Self { unpublished, ..Self::default() }
    }

    pub(crate) fn forget_published(&mut self) {
        self.unpublished.retain(|name, _| !self.volumes.contains_key(name));
        self.own.retain(|name| self.unpublished.contains_key(name));
    }

    /// The unpublished volumes that no claim seems to wait for. The watches may lag, so the caller has to make sure.
    pub(crate) fn unwanted(&self) -> Vec<PersistentVolume> {
        let wanted = BTreeSet::from_iter(self.waiting().map(|(claim, _)| volume_name(claim)));
        self.unpublished.iter().filter(|(name, _)| !wanted.contains(*name)).map(|(_, it)| it.clone()).collect()
    }

    /// Whether there is reason to ask Mesos about its agents.
    pub(crate) fn has_work(&self, owner: &Owner) -> bool {
        let due = |(claim, class): (&Claim, _)| {
            claim.annotations().contains_key(SELECTED_NODE) && objection(claim, class, &owner.role).is_none()
        };
        self.waiting().any(due)
            || !self.unpublished.is_empty()
            || self.volumes.values().any(|it| fate(it) != Fate::Kept)
    }

    fn waiting(&self) -> impl Iterator<Item = (&Claim, &StorageClass)> {
        let live = self.claims.values().filter(|claim| claim.metadata.deletion_timestamp.is_none());
        let unserved = live.filter(|claim| !self.volumes.contains_key(&volume_name(claim)));
        let classed = unserved.filter_map(|claim| Some((claim, self.classes.get(class_name(claim)?)?)));
        classed.filter(|(_, class)| class.provisioner == PROVISIONER)
    }

    /// The claims that nothing can be done for. Mesos has no say in that.
    pub(crate) fn refusals(&self, owner: &Owner) -> Vec<Step> {
        let refuse = |(claim, class): (&Claim, _)| {
            Some(Step::Refuse(claim.clone().into(), objection(claim, class, &owner.role)?))
        };
        self.waiting().filter_map(refuse).collect()
    }

    /// `abandoned` names the unpublished volumes whose claim and PersistentVolume are known not to exist.
    pub(crate) fn plan(&mut self, owner: &Owner, mut disks: Vec<Disk>, abandoned: &BTreeSet<String>) -> Vec<Step> {
        let is_full = self.unpublished.len() >= MAX_UNPUBLISHED;
        self.unpublished.retain(|name, volume| {
            let disk = disks.iter().find(|disk| is_on(volume, disk));
            // An agent that is away may come back with it.
            !abandoned.contains(name) || disk.map_or(!is_full, |disk| holds(disk, name))
        });
        self.forget_published();

        let (mut steps, mut wanted, mut asked) = (Vec::new(), BTreeMap::new(), Unpublished::new());
        for (claim, class) in self.waiting().filter(|(claim, class)| objection(claim, class, &owner.role).is_none()) {
            let (name, node) = (volume_name(claim), claim.annotations().get(SELECTED_NODE));
            wanted.insert(name.clone(), node.cloned());
            let step = provide(owner, claim, class, node, &mut disks);
            if let (Some(Step::Reserve(_, room, _) | Step::Create(_, room, _)), Some(node)) = (&step, node) {
                if !self.unpublished.contains_key(&name) && self.unpublished.len() + asked.len() >= MAX_UNPUBLISHED {
                    continue;
                }
                asked.insert(name, persistent_volume(claim, class, node, size(room)));
            }
            steps.extend(step);
        }
        self.own.extend(asked.keys().cloned());
        self.unpublished.extend(asked);

        let abandoned_on = |name: &str, disk: &Disk| {
            self.unpublished.get(name).filter(|volume| abandoned.contains(name) && is_on(volume, disk))
        };
        let doomed = |name: &str, disk: &Disk| match self.volumes.get(name) {
            Some(volume) => fate(volume) == Fate::Destroyed,
            None => abandoned_on(name, disk).is_some_and(|volume| self.own.contains(name) || !is_retained(volume)),
        };
        for disk in &disks {
            for resource in disk.free.iter() {
                match (resource.persistence_id(), label(resource, VOLUME_LABEL)) {
                    (Some(name), _) if doomed(name, disk) => {
                        steps.push(Step::Destroy(disk.agent.clone(), resource.clone()));
                    }
                    (Some(name), _) => steps.extend(abandoned_on(name, disk).map(|it| Step::Retain(it.clone().into()))),
                    (None, Some(name)) => {
                        let ours = label(resource, FRAMEWORK_LABEL) == Some(&owner.framework) || doomed(name, disk);
                        let awaited = wanted.get(name).is_some_and(|node| node.as_ref() == Some(&disk.node));
                        steps.extend((ours && !awaited).then(|| Step::Unreserve(disk.agent.clone(), resource.clone())));
                    }
                    _ => {}
                }
            }
        }
        for (name, volume) in &self.volumes {
            // An agent that is away may come back with the data.
            let seen = disks.iter().any(|disk| is_on(volume, disk));
            let gone = seen && !disks.iter().any(|disk| holds(disk, name));
            if fate(volume) == Fate::Disowned || fate(volume) == Fate::Destroyed && gone {
                steps.push(Step::Forget(volume.clone().into()));
            }
        }
        steps
    }
}

fn is_on(volume: &PersistentVolume, disk: &Disk) -> bool {
    volume.annotations().get(NODE) == Some(&disk.node)
}

/// The volume, or the reservation for it.
fn holds(disk: &Disk, name: &str) -> bool {
    disk.volume(name).is_some() || disk.total.iter().any(|resource| label(resource, VOLUME_LABEL) == Some(name))
}

fn provide(
    owner: &Owner,
    claim: &Claim,
    class: &StorageClass,
    node: Option<&String>,
    disks: &mut [Disk],
) -> Option<Step> {
    let (name, wanted, boxed) = (volume_name(claim), request(claim), || Box::new(claim.clone()));
    if let Some((disk, volume)) = disks.iter().find_map(|disk| Some((disk, disk.volume(&name)?))) {
        return Some(Step::Publish(persistent_volume(claim, class, &disk.node, size(volume)).into(), boxed()));
    }
    let node = node?;
    let Some(disk) = disks.iter_mut().find(|disk| disk.node == *node) else {
        return Some(Step::Reselect(boxed(), format!("node {node} is not a connected Mesos agent")));
    };
    let earmarked = disk.free.iter().find(|resource| label(resource, VOLUME_LABEL) == Some(&name)).cloned();
    disk.free -= Resources::from_iter(&earmarked);
    Some(match earmarked.or_else(|| take_room(&mut disk.free, &owner.role, wanted)) {
        Some(room) if room.reserved_role().is_some() => {
            Step::Create(disk.agent.clone(), owner.volume(room, &name), boxed())
        }
        Some(room) => Step::Reserve(disk.agent.clone(), owner.reserve(room, &name), boxed()),
        None => Step::Reselect(boxed(), format!("node {node} no longer has {wanted} MiB of disk free")),
    })
}
