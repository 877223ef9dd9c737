//! Provisions and deletes persistent volumes, by executing the plans of [`crate::storage`].
//!
//! It uses the master's operator API, which needs no offer and says at once whether an operation took effect. It still
//! respects Mesos's allocation, since a Node is selected for a claim only when an offer from it has the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::{Event, InvolvedObject, Recorder};
use mesolet_kubeapi::{Watched, explain, is_conflict_or_not_found, watch};
use mesolet_proto::acl::{Acl, shows_reservations_of};
use mesolet_proto::client::{self, MasterClient};
use mesolet_proto::v1::master::Call;
use mesolet_proto::v1::master::call::{self, Type};
use serde_json::json;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::config_map::{FrameworkConfigMap, VOLUMES_KEY};
use super::object_cache::full_name;
use crate::storage::{AgentDisk, FINALIZER, ReservationOwner, SELECTED_NODE, Unpublished, VolumePlanner, VolumeStep};
use crate::storage::{Reservation, UnconfirmedReservations};
use crate::storage::{bound_volume, is_mesos_volume};
use crate::{Framework, MissingAcls, acls};

/// Between rounds. Each one lists the master's agents, so they are frequent only while they make progress.
const ROUND_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(30));
const MAX_CONCURRENT_STEPS: usize = 8;

/// The role and the principal that disk is reserved for.
#[derive(Clone)]
pub struct VolumeOptions {
    role: String,
    principal: Option<String>,
}

impl VolumeOptions {
    pub fn of(framework: &Framework) -> Self {
        Self { role: framework.policy.role.clone(), principal: framework.client.principal().map(str::to_owned) }
    }
}

#[derive(Debug, thiserror::Error)]
enum StepError {
    #[error("{}: {}", .0.as_str_name(), .1)]
    Mesos(Type, client::Error),
    #[error("{}", explain(.0))]
    Api(kube::Error),
}

pub(super) struct Provisioner {
    pub(super) client: Client,
    pub(super) master: MasterClient,
    pub(super) recorder: Recorder,
    pub(super) config_map: FrameworkConfigMap,
    pub(super) missing_acls: MissingAcls,
    /// As last stored in the ConfigMap.
    pub(super) saved: Unpublished,
}

/// The state in the API server of a volume that is stored as unpublished.
enum VolumeState {
    Published,
    ClaimPending,
    Abandoned,
}

impl Provisioner {
    /// Serves claims until it is dropped.
    pub(super) async fn run(mut self, VolumeOptions { role, principal }: VolumeOptions, framework: String) {
        let mut claims = watch(Api::all(self.client.clone()), "");
        let mut volumes = watch(Api::all(self.client.clone()), "");
        let mut classes = watch(Api::all(self.client.clone()), "");
        let mut planner = VolumePlanner::new(ReservationOwner { role, principal, framework }, self.saved.clone());
        let mut unconfirmed = UnconfirmedReservations::default();
        let (mut listed, mut reported) = ([false; 3], BTreeSet::new());
        let (mut backoff, mut next_round) = (ROUND_BACKOFF, Instant::now());
        // The first round undoes what an earlier scheduler left half done. The role `*` cannot have reserved anything.
        let mut needs_round = planner.owner.role != "*";
        loop {
            let ready = listed == [true; 3];
            let changed = tokio::select! {
                Some(event) = claims.next() => {
                    let key = |claim: &Claim| claim.uid().unwrap_or_default();
                    apply_watch(&mut planner.claims, &mut listed[0], event, key, |claim| bound_volume(claim).is_none())
                }
                Some(event) = volumes.next() => apply_watch(&mut planner.volumes, &mut listed[1], event, ResourceExt::name_any, is_mesos_volume),
                Some(event) = classes.next() => apply_watch(&mut planner.classes, &mut listed[2], event, ResourceExt::name_any, |_| true),
                () = sleep_until(next_round), if ready && (needs_round || planner.has_work()) => {
                    let effects = self.run_round(&mut planner, &mut unconfirmed).await;
                    if effects.as_ref().is_some_and(|effects| effects.contains(&true)) {
                        backoff.reset();
                    }
                    needs_round = effects.is_none_or(|effects| !effects.is_empty());
                    next_round = Instant::now() + backoff.next_jittered();
                    false
                }
            };
            if changed {
                planner.prune_published();
                self.save(&planner).await;
                backoff.reset();
                next_round = next_round.min(Instant::now() + backoff.next_delay());
                let reported_before = std::mem::take(&mut reported);
                for (claim, cause) in planner.unsupported_claims() {
                    let key = (claim.uid(), cause);
                    if !reported_before.contains(&key) {
                        self.report_failure(claim, cause.to_owned());
                    }
                    reported.insert(key);
                }
            }
        }
    }

    /// Makes one plan and executes it. Returns whether each step took effect, or `None` if it could try none.
    async fn run_round(
        &mut self,
        planner: &mut VolumePlanner,
        unconfirmed: &mut UnconfirmedReservations,
    ) -> Option<Vec<bool>> {
        let disks = self.list_disks(planner, unconfirmed).await?;
        let mut abandoned = BTreeSet::new();
        for volume in planner.unclaimed() {
            match self.volume_state(&volume).await {
                Ok(VolumeState::Abandoned) => _ = abandoned.insert(volume.name_any()),
                Ok(VolumeState::Published) => _ = planner.unpublished.remove(&volume.name_any()),
                Ok(VolumeState::ClaimPending) => {}
                Err(error) => warn!("cannot tell whether {} has a claim: {}", volume.name_any(), explain(&error)),
            }
        }
        let steps = planner.plan(disks.clone(), &abandoned);
        if !self.save(planner).await {
            return None;
        }
        let reservations = Vec::from_iter(steps.iter().map(|step| Reservation::of(step, &disks)));
        let effects: Vec<_> =
            stream::iter(steps).map(|step| self.execute(step)).buffered(MAX_CONCURRENT_STEPS).collect().await;
        let accepted =
            reservations.into_iter().zip(&effects).filter_map(|(reservation, done)| reservation.filter(|_| *done));
        accepted.for_each(|reservation| unconfirmed.handle_accepted(reservation));
        Some(effects)
    }

    /// `None` unless the master shows the role's reservations. Without them every volume would look absent, and be
    /// reserved again or taken for destroyed.
    async fn list_disks(
        &self,
        planner: &VolumePlanner,
        unconfirmed: &mut UnconfirmedReservations,
    ) -> Option<Vec<AgentDisk>> {
        let answers = tokio::try_join!(self.master.agents(), self.master.roles()).inspect_err(|error| {
            warn!("cannot provision or delete volumes, since the master does not list its agents and roles: {error}");
        });
        let (agents, roles) = answers.ok()?;
        let disks = Vec::from_iter(agents.agents.into_iter().filter_map(AgentDisk::of));
        if unconfirmed.any_hidden(&disks) {
            self.missing_acls.insert(Acl::ViewRoles);
        } else if shows_reservations_of(&roles, &planner.owner.role) {
            return Some(disks);
        }
        // Otherwise the master may be a new one, which does not know the role until the framework has subscribed.
        if self.missing_acls.contains(Acl::ViewRoles) {
            for (claim, _) in planner.supported_claims() {
                self.emit_event(claim, true, "ProvisioningFailed", acls::describe(Acl::ViewRoles));
            }
        }
        None
    }

    /// Stores the unpublished volumes, and returns whether that succeeded.
    async fn save(&mut self, planner: &VolumePlanner) -> bool {
        if planner.unpublished != self.saved {
            if let Err(error) = self.config_map.save_key(VOLUMES_KEY, &planner.unpublished).await {
                warn!("cannot provision or delete volumes, since they cannot be recorded: {error}");
                return false;
            }
            self.saved.clone_from(&planner.unpublished);
        }
        true
    }

    /// Bypasses the watches, which may lag. It lists by name, since the scheduler has no permission to get these
    /// objects.
    async fn volume_state(&self, volume: &PersistentVolume) -> kube::Result<VolumeState> {
        let named = |name: &str| ListParams::default().fields(&format!("metadata.name={name}"));
        let name = volume.name_any();
        let claim_ref = volume.spec.clone().and_then(|spec| spec.claim_ref).unwrap_or_default();
        let claims: Api<Claim> = Api::namespaced(self.client.clone(), &claim_ref.namespace.unwrap_or_default());
        let same_name = claims.list(&named(&claim_ref.name.unwrap_or_default())).await?;
        let claim = same_name.into_iter().find(|claim| claim.uid() == claim_ref.uid);
        let has_object = !Api::<PersistentVolume>::all(self.client.clone()).list(&named(&name)).await?.items.is_empty();
        Ok(match claim.as_ref().map(|claim| (bound_volume(claim), &claim.metadata.deletion_timestamp)) {
            _ if has_object => VolumeState::Published,
            Some((Some(bound), _)) if *bound == name => VolumeState::Published,
            Some((None, None)) => VolumeState::ClaimPending,
            _ => VolumeState::Abandoned,
        })
    }

    /// Returns whether the step took effect.
    async fn execute(&self, step: VolumeStep) -> bool {
        let (volumes, post) = (Api::<PersistentVolume>::all(self.client.clone()), PostParams::default());
        let (result, claim) = match step {
            VolumeStep::Reserve(agent_id, resource, claim) => {
                let reserve = call::ReserveResources { agent_id, resources: vec![resource], source: vec![] };
                (self.call_master(reserve.into()).await, Some(claim))
            }
            VolumeStep::Create(agent_id, volume, claim) => {
                (self.call_master(call::CreateVolumes { agent_id, volumes: vec![volume] }.into()).await, Some(claim))
            }
            VolumeStep::Destroy(agent_id, volume) => {
                info!("destroying the volume {} on agent {agent_id}", volume.persistence_id().unwrap_or_default());
                (self.call_master(call::DestroyVolumes { agent_id, volumes: vec![volume] }.into()).await, None)
            }
            VolumeStep::Unreserve(agent_id, resource) => {
                (self.call_master(call::UnreserveResources { agent_id, resources: vec![resource] }.into()).await, None)
            }
            VolumeStep::Publish(volume, claim) => {
                let created = took_effect(volumes.create(&post, &volume).await);
                if let Ok(true) = created {
                    let message = format!("Successfully provisioned volume {}", volume.name_any());
                    self.emit_event(&claim, false, "ProvisioningSucceeded", message);
                }
                (created, Some(claim))
            }
            VolumeStep::PublishOrphan(volume) => (took_effect(volumes.create(&post, &volume).await), None),
            VolumeStep::Reselect(claim, cause) => {
                let claims = Api::<Claim>::namespaced(self.client.clone(), &claim.namespace().unwrap_or_default());
                let (version, annotations) = (claim.resource_version(), json!({SELECTED_NODE: null}));
                let patch = Patch::Merge(json!({"metadata": {"resourceVersion": version, "annotations": annotations}}));
                let patched = took_effect(claims.patch(&claim.name_any(), &PatchParams::default(), &patch).await);
                if let Ok(true) = patched {
                    self.emit_event(&claim, true, "ProvisioningFailed", format!("{cause}, so another is chosen"));
                }
                (patched, Some(claim))
            }
            VolumeStep::DeleteObject(volume) => (took_effect(delete_object(&volumes, &volume).await), None),
        };
        result.unwrap_or_else(|cause| {
            match claim {
                Some(claim) => self.report_failure(&claim, cause.to_string()),
                None => warn!("cannot free a volume, and will try again: {cause}"),
            }
            false
        })
    }

    async fn call_master(&self, call: Call) -> Result<bool, StepError> {
        let kind = call.r#type();
        let result = self.master.call(call).await.inspect_err(|error| self.missing_acls.insert_if_forbidden(error));
        result.map(|_| true).map_err(|error| StepError::Mesos(kind, error))
    }

    fn report_failure(&self, claim: &Claim, cause: String) {
        warn!("claim {} gets no volume: {cause}", full_name(claim));
        self.emit_event(claim, true, "ProvisioningFailed", cause);
    }

    fn emit_event(&self, claim: &Claim, warning: bool, reason: &'static str, message: String) {
        let about = InvolvedObject::Claim { name: full_name(claim), uid: claim.uid().unwrap_or_default() };
        self.recorder.record(Event { about, warning, reason: reason.into(), message });
    }
}

/// Deletes before it removes the finalizer: an object left with no finalizer would never be looked at again.
async fn delete_object(volumes: &Api<PersistentVolume>, volume: &PersistentVolume) -> kube::Result<PersistentVolume> {
    let preconditions = Some(Preconditions { uid: volume.uid(), resource_version: None });
    volumes.delete(&volume.name_any(), &DeleteParams { preconditions, ..DeleteParams::default() }).await?;
    let patch = json!({"metadata": {"uid": volume.uid(), "$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
    volumes.patch(&volume.name_any(), &PatchParams::default(), &Patch::Strategic(patch)).await
}

/// A write to an object that has changed or been deleted has no effect, but is no error: the watch delivers the change.
fn took_effect<T>(result: kube::Result<T>) -> Result<bool, StepError> {
    match result {
        Ok(_) => Ok(true),
        Err(error) if is_conflict_or_not_found(&error) => Ok(false),
        Err(error) => Err(StepError::Api(error)),
    }
}

/// Keeps the relevant objects in `known`, and returns whether `known` may have changed.
fn apply_watch<K>(
    known: &mut BTreeMap<String, K>,
    listed: &mut bool,
    event: Watched<K>,
    key: fn(&K) -> String,
    is_relevant: fn(&K) -> bool,
) -> bool {
    match event {
        Watched::Listed(all) => {
            *known = all.into_iter().filter(is_relevant).map(|object| (key(&object), object)).collect();
            *listed = true;
        }
        Watched::Applied(object) if is_relevant(&object) => _ = known.insert(key(&object), object),
        Watched::Applied(object) | Watched::Deleted(object) => return known.remove(&key(&object)).is_some(),
        Watched::Failed(_) => return false,
    }
    true
}
