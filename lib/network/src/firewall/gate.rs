//! Where the kubelet meets the firewall: it lists its pods, and waits until the rules cover each.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::explain;
use mesolet_pod::PodUid;
use tokio::sync::watch;
use tokio::time::timeout;

/// A policy may change again before the node has applied the version that was listed.
const RELIST_AFTER: Duration = Duration::from_millis(500);

/// The resource version of each policy in a namespace, by name.
pub(super) type PolicyVersions = BTreeMap<String, String>;

/// Clones share their state.
#[derive(Clone)]
pub struct PodGate {
    pub(super) pods: watch::Sender<LocalPods>,
    pub(super) applied: watch::Sender<Applied>,
    /// `None` if the node never enforces policies.
    pub(super) client: Option<Client>,
}

/// A pod's sandbox that has addresses on the pod network.
#[derive(Clone)]
pub struct LocalPod {
    pub pod: Arc<Pod>,
    pub addresses: Vec<IpAddr>,
    /// A container has been created in the sandbox, so it has already passed the gate.
    pub has_containers: bool,
    pub policies_synced: PoliciesSynced,
}

/// Whether the node has applied every policy that existed when a pod was created. Clones share it.
#[derive(Clone, Default)]
pub struct PoliciesSynced(pub(super) Arc<AtomicBool>);

impl PoliciesSynced {
    pub(super) fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Counts the sandboxes in the order in which they got their addresses.
pub(super) type SandboxNumber = u64;

#[derive(Clone, Default)]
pub(super) struct LocalPods {
    pub(super) by_uid: BTreeMap<PodUid, (SandboxNumber, LocalPod)>,
    last_number: SandboxNumber,
    /// Until this is set, new rules would cut off the running pods that are still missing.
    pub(super) is_complete: bool,
}

/// What the rules in the kernel cover.
#[derive(Default, PartialEq)]
pub(super) struct Applied {
    pub(super) covered: BTreeSet<SandboxNumber>,
    pub(super) policies: AppliedPolicies,
    /// Why the other sandboxes are not covered.
    pub(super) wait_reason: Option<String>,
    /// A new pod is not covered until the scheduler has published its record.
    pub(super) awaits_records: bool,
    /// The pods that may connect to protected endpoints.
    pub(super) exempt: BTreeSet<IpAddr>,
}

#[derive(Default, PartialEq)]
pub(super) enum AppliedPolicies {
    #[default]
    Unknown,
    NotEnforced,
    ByNamespace(BTreeMap<String, PolicyVersions>),
}

#[derive(Debug, thiserror::Error)]
#[error("network is not ready: {0}")]
pub struct NotCovered(String);

impl PodGate {
    /// With a client, the node enforces policies whenever its pods are on mesolet's bridge.
    pub fn new(client: Option<Client>) -> Self {
        Self { pods: <_>::default(), applied: <_>::default(), client }
    }

    /// `None` if the pod has no running sandbox on the pod network.
    pub fn set_pod(&self, uid: &PodUid, pod: Option<LocalPod>) {
        self.pods.send_if_modified(|LocalPods { by_uid, last_number, .. }| match (by_uid.get_mut(uid), pod) {
            (_, None) => by_uid.remove(uid).is_some(),
            (Some((_, known)), Some(pod)) if known.addresses == pod.addresses => {
                let changes_rules =
                    known.pod.labels() != pod.pod.labels() || known.has_containers != pod.has_containers;
                *known = pod;
                changes_rules
            }
            (_, Some(pod)) => {
                *last_number += 1;
                by_uid.insert(uid.clone(), (*last_number, pod));
                true
            }
        });
    }

    /// Says that [`Self::set_pod`] has been called for every pod that was running when this process started.
    pub fn set_complete(&self) {
        self.pods.send_if_modified(|pods| !std::mem::replace(&mut pods.is_complete, true));
    }

    /// Whether a new pod waits for its address to reach the scheduler, through its status.
    pub fn awaits_records(&self) -> bool {
        self.applied.borrow().awaits_records
    }

    /// Returns once the rules have the namespace's policies as they are now, or later. The watch of policies may lag
    /// behind that of pods, and a policy that was created just before its pod must still cover the first packet.
    /// Returns at once if that has been done for the pod, or if the node enforces no policy.
    pub async fn sync_policies(&self, namespace: &str, synced: &PoliciesSynced) -> Result<(), NotCovered> {
        let Some(client) = self.client.as_ref().filter(|_| !synced.get()) else { return Ok(()) };
        let (api, mut applied) =
            (Api::<NetworkPolicy>::namespaced(client.clone(), namespace), self.applied.subscribe());
        loop {
            let state = applied.wait_for(|applied| applied.policies != AppliedPolicies::Unknown).await;
            if state.is_ok_and(|applied| applied.policies == AppliedPolicies::NotEnforced) {
                return Ok(());
            }
            let listed = api.list_metadata(&ListParams::default()).await;
            let listed =
                listed.map_err(|error| NotCovered(format!("cannot list NetworkPolicies: {}", explain(&error))))?;
            let versions = listed.iter().map(|it| (it.name_any(), it.resource_version().unwrap_or_default()));
            let versions = Some(PolicyVersions::from_iter(versions)).filter(|versions| !versions.is_empty());
            let has_listed_versions = |applied: &Applied| match &applied.policies {
                AppliedPolicies::ByNamespace(all) => all.get(namespace) == versions.as_ref(),
                _ => false,
            };
            if timeout(RELIST_AFTER, applied.wait_for(has_listed_versions)).await.is_ok() {
                synced.0.store(true, Ordering::Relaxed);
                self.pods.send_if_modified(|pods| {
                    pods.by_uid.values().any(|(_, it)| Arc::ptr_eq(&it.policies_synced.0, &synced.0))
                });
                return Ok(());
            }
        }
    }

    /// Returns once the rules cover the pod's current sandbox.
    pub async fn covered(&self, uid: &PodUid) -> Result<(), NotCovered> {
        let known = self.pods.borrow().by_uid.get(uid).cloned();
        let (number, local) = known.ok_or_else(|| NotCovered("the pod's sandbox has no address".to_owned()))?;
        let needs_sync =
            |it: &Applied| matches!(it.policies, AppliedPolicies::ByNamespace(_)) && !local.policies_synced.get();
        _ = self.applied.subscribe().wait_for(|applied| applied.covered.contains(&number) || needs_sync(applied)).await;
        self.sync_policies(&local.pod.namespace().unwrap_or_default(), &local.policies_synced).await?;
        _ = self.applied.subscribe().wait_for(|applied| applied.covered.contains(&number)).await;
        Ok(())
    }

    /// Whether the pod with this address may connect to protected endpoints.
    pub fn is_exempt(&self, address: IpAddr) -> bool {
        self.applied.borrow().exempt.contains(&address)
    }

    /// Why a pod is still waiting, for a caller that has timed out.
    pub fn wait_reason(&self) -> NotCovered {
        let wait_reason = self.applied.borrow().wait_reason.clone();
        NotCovered(wait_reason.unwrap_or_else(|| "the node's firewall does not cover the pod yet".to_owned()))
    }
}

impl LocalPods {
    /// If two sandboxes claim an address, the older one has died and its pod has yet to notice.
    pub(super) fn by_address(&self) -> BTreeMap<IpAddr, (SandboxNumber, &LocalPod)> {
        let mut all = Vec::from_iter(self.by_uid.values());
        all.sort_by_key(|(number, _)| number);
        all.into_iter().flat_map(|(number, pod)| pod.addresses.iter().map(move |&it| (it, (*number, pod)))).collect()
    }
}
