//! One update of the firewall: makes its tables from what the node knows now, applies them, and tells the gate.

use std::collections::BTreeSet;
use std::future::pending;
use std::net::IpAddr;
use std::panic::resume_unwind;
use std::path::Path;
use std::time::Duration;

use futures::future::OptionFuture;
use ipnet::IpNet;
use kube::Client;
use mesolet_kubeapi::events::{Event, Recorder};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::baseline::{self, BoundPorts};
use super::enforcer::{CoveredPods, Refusal};
use super::gate::{Applied, AppliedPolicies, LocalPods, PodGate, SandboxNumber};
use super::view::{ClusterView, PolicySnapshot};
use crate::bridge_ports::load_bridge_netfilter;
use crate::changes::Changes;
use crate::location::PodLocation;
use crate::nft::{self, Table, Tables};
use crate::policy::ruleset::{self, Expiry, Size};
use crate::protected::{self, Protection};
use crate::{Readiness, conntrack, spoofing};

pub(super) const PURPOSES: &[&str] = &[ruleset::PURPOSE, spoofing::PURPOSE, protected::rules::PURPOSE];
/// The limits for each namespace that are tried in turn if nft refuses the table. With the last, pods are only isolated.
const REDUCED_LIMITS: [Size; 2] = [Size { rules: 500, elements: 25_000 }, Size { rules: 0, elements: 0 }];
/// How long the whole table is not tried again. An attempt may take nft's whole timeout, and holds up new pods.
const REFUSAL_PAUSE: Duration = Duration::from_secs(20);
/// How often the policy table's closing of unused addresses is renewed, and how long each renewal lasts.
const RENEWAL_PERIOD: Duration = Duration::from_secs(45);
const EXPIRY_SECONDS: u32 = 120;
const NO_PORT: &str = "no port of the node's bridge leads to the pod's address";
const NO_RECORD: &str = "there are NetworkPolicies, and the scheduler has not yet published the pod's address to the \
                         other nodes; check that it is running";

pub(crate) struct FirewallInputs<'a> {
    pub(crate) gate: &'a PodGate,
    pub(crate) tag: u16,
    pub(crate) state_dir: &'a Path,
    pub(crate) readiness: &'a Readiness,
    pub(crate) location: watch::Receiver<PodLocation>,
    pub(crate) cluster: Option<ClusterInputs>,
    pub(crate) protection: Option<Protection>,
}

pub(crate) struct ClusterInputs {
    pub(crate) client: Client,
    pub(crate) recorder: Recorder,
    /// Whether a scheduler publishes the pods' records.
    pub(crate) has_records: bool,
}

pub(super) struct Firewall<'a> {
    inputs: FirewallInputs<'a>,
    tables: Tables,
    view: ClusterView,
    /// `None` unless some rule relies on pods' addresses.
    ports: Option<BoundPorts>,
    covered: BTreeSet<SandboxNumber>,
    /// The events about policies that still hold.
    reported: BTreeSet<Event>,
    /// With the time at which to try the whole table again.
    refusal: Option<(Refusal, Instant)>,
    renewals: u64,
    /// `None` while there is no policy table.
    renew_at: Option<Instant>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum UpdateError {
    /// The tables stay as they are.
    #[error("{0}")]
    NotKnown(String),
    #[error("the node's firewall cannot be set: {0}")]
    Nft(#[from] nft::Error),
    #[error("the node's firewall cannot be set: cannot {0}: {1}")]
    Io(&'static str, std::io::Error),
    #[error("traffic between the node's pods would bypass NetworkPolicies: load the kernel module br_netfilter")]
    NoBridgeNetfilter,
}

impl<'a> Firewall<'a> {
    pub(super) fn new(inputs: FirewallInputs<'a>) -> Self {
        let (view, ports, covered, reported, refusal, renewals, renew_at) = Default::default();
        Self {
            tables: Tables::new(inputs.tag, PURPOSES),
            inputs,
            view,
            ports,
            covered,
            reported,
            refusal,
            renewals,
            renew_at,
        }
    }

    /// Waits for a reason to update, other than a change of the local pods. Cancel-safe.
    pub(super) async fn changed(&mut self) {
        let endpoints = OptionFuture::from(self.inputs.protection.as_mut().map(|it| it.endpoints.changed()));
        let relocated = async {
            if self.inputs.location.changed().await.is_err() {
                pending().await
            }
        };
        tokio::select! {
            () = relocated => {}
            Some(Ok(())) = endpoints => {}
            () = self.view.changed() => {}
            Some(()) = OptionFuture::from(self.renew_at.map(sleep_until)) => {}
            () = self.tables.lost() => warn!("the node's firewall rules were removed, and will be restored"),
        }
    }

    /// Whether another update may do better, although no event will say so.
    pub(super) fn needs_retry(&self) -> bool {
        self.refusal.is_some() || self.ports.as_ref().is_some_and(|ports| ports.is_incomplete)
    }

    pub(super) fn has_waiting_pod(&self, pods: &LocalPods) -> bool {
        pods.by_uid.values().any(|(number, _)| !self.covered.contains(number))
    }

    pub(super) async fn update(&mut self, pods: &LocalPods) -> Result<(), UpdateError> {
        if self.renew_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.renewals += 1;
        }
        let location = *self.inputs.location.borrow_and_update();
        // Both come before either error, so that all watches start together.
        let (snapshot, protected) = (self.policy_snapshot(location), self.protected_inputs(location, pods));
        let (snapshot, protected) =
            (snapshot.map_err(UpdateError::NotKnown)?, protected.map_err(UpdateError::NotKnown)?);
        if !pods.is_complete {
            return Err(UpdateError::NotKnown("the kubelet is still adopting its pods".to_owned()));
        }
        let (spoofing, bound) = self.bind_ports(location, pods, snapshot.as_ref(), protected.as_ref()).await?;
        let baseline = Vec::from_iter(protected.iter().map(protected::rules::table).chain(spoofing));

        let policies =
            snapshot.as_ref().map_or(AppliedPolicies::NotEnforced, |it| AppliedPolicies::ByNamespace(it.versions()));
        let has_policies = snapshot.as_ref().is_some_and(|snapshot| !snapshot.policies.is_empty());
        let awaits_records = has_policies && self.inputs.cluster.as_ref().is_some_and(|it| it.has_records);
        let (mut wait_reason, mut result) = (awaits_records.then(|| NO_RECORD.to_owned()), Ok(()));
        self.covered = match snapshot {
            // Even with no policy the table closes the unused addresses. Otherwise packets for one would wait in the
            // kernel's ARP queue, and reach a pod that is created just after the first policy.
            Some(snapshot) => {
                let mut covered = snapshot.pods_to_cover(pods, &self.covered, awaits_records);
                let new = new_addresses(pods, &self.covered, &covered);
                match conntrack::forget(&new).await {
                    Err(cause) if has_policies => {
                        covered.retain(|address, _| !new.contains(address));
                        result = Err(UpdateError::Io("delete tracked connections", cause));
                    }
                    Err(cause) => warn!("cannot delete the tracked connections of a new pod's address: {cause}"),
                    Ok(()) => {}
                }
                self.apply_with_policies(baseline, snapshot, &covered).await?;
                covered.values().map(|(number, _)| *number).collect()
            }
            None => {
                self.refusal = None;
                self.apply(baseline).await?;
                pods.by_uid.values().map(|(number, _)| *number).collect()
            }
        };
        if policies != AppliedPolicies::NotEnforced && !load_bridge_netfilter().await {
            result = Err(UpdateError::NoBridgeNetfilter);
            self.covered.clear();
        }
        if let Some(bound) = bound.filter(|bound| !self.covered.is_subset(bound)) {
            wait_reason = Some(NO_PORT.to_owned());
            self.covered.retain(|number| bound.contains(number));
        }
        let (covered, exempt) = (self.covered.clone(), protected.map(|inputs| inputs.exempt).unwrap_or_default());
        self.inputs.gate.applied.send_replace(Applied { covered, policies, wait_reason, awaits_records, exempt });
        result
    }

    /// `None` if the node enforces no policy.
    fn policy_snapshot(&mut self, location: PodLocation) -> Result<Option<PolicySnapshot>, String> {
        let Some(cluster) = self.inputs.cluster.as_ref().filter(|_| self.inputs.gate.client.is_some()) else {
            return Ok(None);
        };
        let snapshot = |pod_cidr| self.view.policy_snapshot(&cluster.client, pod_cidr, cluster.has_records);
        bridge_of(location)?.map(snapshot).transpose()
    }

    /// `None` if the node closes no endpoint to its pods.
    fn protected_inputs(
        &mut self,
        location: PodLocation,
        pods: &LocalPods,
    ) -> Result<Option<protected::rules::Inputs>, String> {
        let Some(protection) = &mut self.inputs.protection else { return Ok(None) };
        let (namespaces, published) = match &self.inputs.cluster {
            Some(ClusterInputs { client, .. }) => {
                (self.view.namespaces(client), self.view.protected_endpoints(client, protection.config_map))
            }
            None => (Ok(<_>::default()), Ok(None)),
        };
        let (bridge, namespaces, published) = (bridge_of(location)?, namespaces?, published?);
        Ok(Some(baseline::protection_inputs(protection, published.as_ref(), &namespaces, bridge, pods)))
    }

    /// The table against spoofing, if any rule relies on pods' addresses. On mesolet's bridge, where each pod must have
    /// a port, it also returns the sandboxes that have one.
    async fn bind_ports(
        &mut self,
        location: PodLocation,
        pods: &LocalPods,
        snapshot: Option<&PolicySnapshot>,
        protected: Option<&protected::rules::Inputs>,
    ) -> Result<(Option<Table>, Option<BTreeSet<SandboxNumber>>), UpdateError> {
        if snapshot.is_none() && protected.is_none() {
            return Ok((None, None));
        }
        let pod_cidr = bridge_of(location).map_err(UpdateError::NotKnown)?;
        self.ports.take_if(|ports| ports.pod_cidr != pod_cidr);
        let ports = self.ports.get_or_insert_with(|| BoundPorts::new(pod_cidr));
        let bound = ports.bind(pods).await.map_err(|cause| UpdateError::Io("read the bridge's ports", cause))?;
        Ok((ports.table(pods, snapshot.map(|snapshot| &*snapshot.policies), protected), pod_cidr.map(|_| bound)))
    }

    /// If nft refuses the table, the largest namespaces' policies lose their rules first, and only isolate their pods.
    async fn apply_with_policies(
        &mut self,
        baseline: Vec<Table>,
        snapshot: PolicySnapshot,
        pods: &CoveredPods,
    ) -> Result<(), UpdateError> {
        let mut refusal = self.refusal.clone().filter(|(_, retry_at)| *retry_at > Instant::now());
        let (mut reduced_limits, expiry) =
            (REDUCED_LIMITS.into_iter(), Expiry { renewals: self.renewals, seconds: EXPIRY_SECONDS });
        let events = loop {
            let (snapshot, pods, reduced) = (snapshot.clone(), pods.clone(), refusal.clone().map(|it| it.0));
            let made = tokio::task::spawn_blocking(move || snapshot.table(&pods, expiry, reduced.as_ref())).await;
            let (table, events) = made.unwrap_or_else(|error| resume_unwind(error.into_panic()));
            match (self.apply(baseline.iter().cloned().chain([table]).collect()).await, reduced_limits.next()) {
                (Err(UpdateError::Nft(error @ (nft::Error::Refused(_) | nft::Error::TimedOut))), Some(limits)) => {
                    refusal = Some((Refusal { cause: error.to_string(), limits }, Instant::now() + REFUSAL_PAUSE));
                }
                // If even the smallest table fails, size was not the cause, and the next update tries the whole one.
                (result, _) => break result.map(|()| events)?,
            }
        };
        self.refusal = refusal;
        self.renew_at.get_or_insert(Instant::now() + RENEWAL_PERIOD);
        if let Some(cluster) = &self.inputs.cluster {
            events.difference(&self.reported).for_each(|event| cluster.recorder.record(event.clone()));
        }
        self.reported = events;
        Ok(())
    }

    async fn apply(&mut self, tables: Vec<Table>) -> Result<(), UpdateError> {
        if !tables.is_empty() {
            let recorded = Changes::update(self.inputs.state_dir, |changes| changes.tables = Some(self.inputs.tag));
            recorded.map_err(|cause| UpdateError::Io("record the change", cause))?;
        }
        Ok(self.tables.apply(tables).await?)
    }
}

fn bridge_of(location: PodLocation) -> Result<Option<IpNet>, String> {
    match location {
        PodLocation::Unknown => Err("the node has no pod CIDR yet".to_owned()),
        PodLocation::Elsewhere => Ok(None),
        PodLocation::OnBridge(pod_cidr) => Ok(Some(pod_cidr)),
    }
}

/// The addresses of the pods that are about to be covered for the first time. Their tracked connections are a previous
/// owner's, and each would let its other end send to the new pod.
fn new_addresses(pods: &LocalPods, covered: &BTreeSet<SandboxNumber>, pods_to_cover: &CoveredPods) -> BTreeSet<IpAddr> {
    let new =
        pods.by_address().into_iter().filter(|(_, (number, pod))| !pod.has_containers && !covered.contains(number));
    new.map(|(address, _)| address).filter(|address| pods_to_cover.contains_key(address)).collect()
}
