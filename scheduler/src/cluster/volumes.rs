//! Carries out the plans of [`crate::storage`].
//!
//! It works through the master's operator API, which says at once whether an operation took effect and needs no offer.
//! A node is chosen for a claim only when an offer from it has the room, so the framework still takes only its share.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::{About, Event, Recorder};
use mesolet_kubeapi::{Watched, explain, status_code, watch};
use mesolet_pod::PodName;
use mesolet_proto::client::{MasterClient, Settings};
use mesolet_proto::detect::Masters;
use mesolet_proto::v1::master::Call;
use mesolet_proto::v1::master::call::{self, Type};
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::record::{Record, VOLUMES};
use crate::Framework;
use crate::storage::{Disk, FINALIZER, Owner, SELECTED_NODE, Step, Storage, Unpublished, bound_to, is_mesos_volume};

/// Each round lists the master's agents. They follow one another closely only while they get somewhere.
const ROUNDS: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(30));
const AT_ONCE: usize = 8;

/// With whom, and for whom, disk is reserved.
#[derive(Clone)]
pub struct VolumeOptions {
    masters: Masters,
    settings: Settings,
    role: String,
}

impl VolumeOptions {
    pub fn of(framework: &Framework) -> Self {
        Self {
            masters: framework.masters.clone(),
            settings: framework.client.clone(),
            role: framework.policy.role.clone(),
        }
    }

    /// Serves claims until it is dropped.
    pub(super) async fn serve(
        self,
        framework: String,
        client: Client,
        recorder: Recorder,
        (config_map, unpublished): (Record, Unpublished),
    ) {
        let principal = self.settings.principal().map(str::to_owned);
        let owner = Owner { role: self.role, principal, framework };
        match MasterClient::new(self.masters, &self.settings) {
            Ok(master) => Provisioner { client, master, recorder, owner, config_map, saved: unpublished }.run().await,
            Err(error) => warn!("no claim will get a volume: {error}"),
        }
    }
}

struct Provisioner {
    client: Client,
    master: MasterClient,
    recorder: Recorder,
    owner: Owner,
    config_map: Record,
    saved: Unpublished,
}

/// What the API server has for a volume that is on record as unpublished.
enum Found {
    Published,
    WaitingClaim,
    Nothing,
}

impl Provisioner {
    async fn run(mut self) {
        let mut claims = watch(Api::all(self.client.clone()), "");
        let mut volumes = watch(Api::all(self.client.clone()), "");
        let mut classes = watch(Api::all(self.client.clone()), "");
        let (mut storage, mut listed, mut refused) = (Storage::new(self.saved.clone()), [false; 3], BTreeSet::new());
        // The first round undoes what an earlier scheduler left half done.
        let (mut rounds, mut due, mut unsure) = (ROUNDS, Instant::now(), self.owner.role != "*");
        loop {
            let ready = listed == [true; 3];
            let changed = tokio::select! {
                Some(seen) = claims.next() => {
                    let key = |claim: &PersistentVolumeClaim| claim.uid().unwrap_or_default();
                    follow(&mut storage.claims, &mut listed[0], seen, key, |claim| bound_to(claim).is_none())
                }
                Some(seen) = volumes.next() => follow(&mut storage.volumes, &mut listed[1], seen, ResourceExt::name_any, is_mesos_volume),
                Some(seen) = classes.next() => follow(&mut storage.classes, &mut listed[2], seen, ResourceExt::name_any, |_| true),
                () = sleep_until(due), if ready && (unsure || storage.has_work(&self.owner)) => {
                    let (took_effect, all_done) = self.round(&mut storage).await;
                    if took_effect {
                        rounds.reset();
                    }
                    (due, unsure) = (Instant::now() + rounds.next_jittered(), !all_done);
                    false
                }
            };
            if changed {
                storage.forget_published();
                self.save(&storage).await;
                rounds.reset();
                due = due.min(Instant::now() + rounds.next_delay());
                let earlier = std::mem::take(&mut refused);
                for step in storage.refusals(&self.owner) {
                    let Step::Refuse(claim, cause) = &step else { continue };
                    let key = (claim.uid(), *cause);
                    if !earlier.contains(&key) {
                        self.take(step).await;
                    }
                    refused.insert(key);
                }
            }
        }
    }

    /// Whether any step took effect, and whether there was none to take.
    async fn round(&mut self, storage: &mut Storage) -> (bool, bool) {
        let agents = match self.master.agents().await {
            Ok(listed) => listed.agents,
            Err(error) => {
                warn!("volumes wait, since the master does not list its agents: {error}");
                return (false, false);
            }
        };
        let mut abandoned = BTreeSet::new();
        for volume in storage.unwanted() {
            match self.look_up(&volume).await {
                Ok(Found::Nothing) => _ = abandoned.insert(volume.name_any()),
                Ok(Found::Published) => _ = storage.unpublished.remove(&volume.name_any()),
                Ok(Found::WaitingClaim) => {}
                Err(error) => warn!("cannot tell whether {} has a claim: {}", volume.name_any(), explain(&error)),
            }
        }
        let steps = storage.plan(&self.owner, agents.into_iter().filter_map(Disk::of).collect(), &abandoned);
        if !self.save(storage).await {
            return (false, false);
        }
        let effects: Vec<bool> =
            stream::iter(steps).map(|step| self.take(step)).buffer_unordered(AT_ONCE).collect().await;
        (effects.contains(&true), effects.is_empty())
    }

    /// Whether the unpublished volumes are on record.
    async fn save(&mut self, storage: &Storage) -> bool {
        if storage.unpublished != self.saved {
            if let Err(error) = self.config_map.save_key(VOLUMES, &storage.unpublished).await {
                warn!("volumes wait, since they cannot be recorded: {error}");
                return false;
            }
            self.saved.clone_from(&storage.unpublished);
        }
        true
    }

    /// Asks the API server itself. The scheduler may list these objects, but not get them.
    async fn look_up(&self, volume: &PersistentVolume) -> kube::Result<Found> {
        let named = |name: &str| ListParams::default().fields(&format!("metadata.name={name}"));
        let (name, of) = (volume.name_any(), volume.spec.clone().and_then(|spec| spec.claim_ref).unwrap_or_default());
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), &of.namespace.unwrap_or_default());
        let claim = claims.list(&named(&of.name.unwrap_or_default())).await?.into_iter().find(|it| it.uid() == of.uid);
        let has_object = !Api::<PersistentVolume>::all(self.client.clone()).list(&named(&name)).await?.items.is_empty();
        Ok(match claim {
            _ if has_object => Found::Published,
            Some(claim) if bound_to(&claim) == Some(&name) => Found::Published,
            Some(claim) if bound_to(&claim).is_none() && claim.metadata.deletion_timestamp.is_none() => {
                Found::WaitingClaim
            }
            _ => Found::Nothing,
        })
    }

    /// Whether it took effect.
    async fn take(&self, step: Step) -> bool {
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        let (result, claim) = match step {
            Step::Reserve(agent_id, resource, claim) => {
                let reserve_resources =
                    Some(call::ReserveResources { agent_id, resources: vec![resource], source: vec![] });
                (self.ask(Type::ReserveResources, Call { reserve_resources, ..Call::default() }).await, Some(claim))
            }
            Step::Create(agent_id, volume, claim) => {
                let create_volumes = Some(call::CreateVolumes { agent_id, volumes: vec![volume] });
                (self.ask(Type::CreateVolumes, Call { create_volumes, ..Call::default() }).await, Some(claim))
            }
            Step::Destroy(agent_id, volume) => {
                info!("destroying the volume {} on agent {agent_id}", volume.persistence_id().unwrap_or_default());
                let destroy_volumes = Some(call::DestroyVolumes { agent_id, volumes: vec![volume] });
                (self.ask(Type::DestroyVolumes, Call { destroy_volumes, ..Call::default() }).await, None)
            }
            Step::Unreserve(agent_id, resource) => {
                let unreserve_resources = Some(call::UnreserveResources { agent_id, resources: vec![resource] });
                (self.ask(Type::UnreserveResources, Call { unreserve_resources, ..Call::default() }).await, None)
            }
            Step::Publish(volume, claim) => {
                let created = effect(volumes.create(&PostParams::default(), &volume).await);
                if created == Ok(true) {
                    self.record(
                        &claim,
                        false,
                        "ProvisioningSucceeded",
                        format!("Successfully provisioned volume {}", volume.name_any()),
                    );
                }
                (created, Some(claim))
            }
            Step::Retain(volume) => (effect(volumes.create(&PostParams::default(), &volume).await), None),
            Step::Reselect(claim, cause) => {
                let claims = Api::<PersistentVolumeClaim>::namespaced(
                    self.client.clone(),
                    &claim.namespace().unwrap_or_default(),
                );
                let metadata =
                    json!({"resourceVersion": claim.resource_version(), "annotations": {SELECTED_NODE: null}});
                let patch = Patch::Merge(json!({"metadata": metadata}));
                let patched = effect(claims.patch(&claim.name_any(), &PatchParams::default(), &patch).await);
                if patched == Ok(true) {
                    self.record(&claim, true, "ProvisioningFailed", format!("{cause}, so another is chosen"));
                }
                (patched, Some(claim))
            }
            Step::Refuse(claim, cause) => (Err(cause.to_owned()), Some(claim)),
            Step::Forget(volume) => (effect(forget(&volumes, &volume).await), None),
        };
        result.unwrap_or_else(|cause| {
            match claim {
                Some(claim) => {
                    warn!("claim {} gets no volume: {cause}", name_of(&claim));
                    self.record(&claim, true, "ProvisioningFailed", cause);
                }
                None => warn!("cannot free a volume, and will try again: {cause}"),
            }
            false
        })
    }

    async fn ask(&self, kind: Type, call: Call) -> Result<bool, String> {
        let answer = self.master.call(Call { r#type: Some(kind.into()), ..call }).await;
        answer.map(|_| true).map_err(|error| format!("{}: {error}", kind.as_str_name()))
    }

    fn record(&self, claim: &PersistentVolumeClaim, warning: bool, reason: &'static str, message: String) {
        let about = About::Claim { name: name_of(claim), uid: claim.uid().unwrap_or_default() };
        self.recorder.record(Event { about, warning, reason, message });
    }
}

/// Deleted first: an object that had lost its finalizer and stayed would never be looked at again.
async fn forget(volumes: &Api<PersistentVolume>, volume: &PersistentVolume) -> kube::Result<PersistentVolume> {
    let preconditions = Some(Preconditions { uid: volume.uid(), resource_version: None });
    volumes.delete(&volume.name_any(), &DeleteParams { preconditions, ..DeleteParams::default() }).await?;
    let patch = json!({"metadata": {"uid": volume.uid(), "$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
    volumes.patch(&volume.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await
}

/// An object that has changed or gone meanwhile is routine: the watch brings the news.
fn effect<T>(result: kube::Result<T>) -> Result<bool, String> {
    match result {
        Ok(_) => Ok(true),
        Err(error) if matches!(status_code(&error), Some(404 | 409)) => Ok(false),
        Err(error) => Err(explain(&error)),
    }
}

fn name_of(claim: &PersistentVolumeClaim) -> PodName {
    PodName { namespace: claim.namespace().unwrap_or_default(), name: claim.name_any() }
}

/// Keeps the objects that `matter` in `known`, and returns whether that may have changed.
fn follow<K>(
    known: &mut BTreeMap<String, K>,
    listed: &mut bool,
    seen: Watched<K>,
    key: fn(&K) -> String,
    matter: fn(&K) -> bool,
) -> bool {
    match seen {
        Watched::Listed(all) => {
            (*known, *listed) = (all.into_iter().filter(matter).map(|object| (key(&object), object)).collect(), true);
            true
        }
        Watched::Applied(object) if matter(&object) => {
            known.insert(key(&object), object);
            true
        }
        Watched::Applied(object) | Watched::Deleted(object) => known.remove(&key(&object)).is_some(),
        Watched::Failed(_) => false,
    }
}
