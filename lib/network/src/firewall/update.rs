//! One update of the firewall: makes its tables from what the node knows now, applies them, and opens the gate.

use std::collections::BTreeSet;
use std::future::pending;
use std::panic::resume_unwind;
use std::path::Path;

use futures::future::OptionFuture;
use ipnet::IpNet;
use kube::Client;
use mesolet_kubeapi::events::{Event, Recorder};
use tokio::sync::watch;
use tracing::warn;

use super::baseline::{self, BoundPorts};
use super::enforcer::OpenPods;
use super::gate::{Applied, AppliedPolicies, LocalPods, PodGate, SandboxNumber};
use super::view::{ClusterView, PolicySnapshot};
use crate::bridge_ports::has_bridge_netfilter;
use crate::changes::Changes;
use crate::location::PodLocation;
use crate::nft::{self, Table, Tables};
use crate::policy::ruleset;
use crate::protected::{self, Protection};
use crate::{Readiness, conntrack, spoofing};

pub(super) const PURPOSES: &[&str] = &[ruleset::PURPOSE, spoofing::PURPOSE, protected::rules::PURPOSE];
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
    /// `None` unless there are rules for pods on mesolet's bridge.
    ports: Option<BoundPorts>,
    open: BTreeSet<SandboxNumber>,
    /// The events about policies that still hold.
    reported: BTreeSet<Event>,
    /// nft has refused the policies' rules, so the table only isolates pods.
    is_refused: bool,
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
    #[error("traffic between the node's pods would bypass its firewall: load the kernel module br_netfilter")]
    NoBridgeNetfilter,
}

impl<'a> Firewall<'a> {
    pub(super) fn new(inputs: FirewallInputs<'a>) -> Self {
        let (view, ports, open, reported, is_refused) = Default::default();
        Self { tables: Tables::new(inputs.tag, PURPOSES), inputs, view, ports, open, reported, is_refused }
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
            () = self.tables.lost() => warn!("the node's firewall rules were removed, and will be restored"),
        }
    }

    /// Whether another update may do better, although no event will say so.
    pub(super) fn needs_retry(&self) -> bool {
        self.is_refused || self.ports.as_ref().is_some_and(|ports| ports.is_incomplete)
    }

    pub(super) fn keeps_waiting(&self, pods: &LocalPods) -> bool {
        pods.by_uid.values().any(|(number, _)| !self.open.contains(number))
    }

    pub(super) async fn update(&mut self, pods: &LocalPods) -> Result<(), UpdateError> {
        self.view.catch_up();
        let location = *self.inputs.location.borrow_and_update();
        // Both come before either error, so that all watches start together.
        let (snapshot, protected) = (self.policy_snapshot(location), self.protected_inputs(location, pods));
        let (snapshot, protected) =
            (snapshot.map_err(UpdateError::NotKnown)?, protected.map_err(UpdateError::NotKnown)?);
        if !pods.is_complete {
            return Err(UpdateError::NotKnown("the kubelet is still adopting its pods".to_owned()));
        }
        let (spoofing, bound) = self.bind_ports(location, pods, snapshot.as_ref()).await?.unzip();
        let baseline = Vec::from_iter(protected.iter().map(protected::rules::table).chain(spoofing));

        let policies =
            snapshot.as_ref().map_or(AppliedPolicies::NotEnforced, |it| AppliedPolicies::ByNamespace(it.versions()));
        let snapshot = snapshot.filter(|snapshot| !snapshot.policies.is_empty());
        let awaits_records = snapshot.is_some() && self.inputs.cluster.as_ref().is_some_and(|it| it.has_records);
        let (mut obstacle, mut result) = (awaits_records.then(|| NO_RECORD.to_owned()), Ok(()));
        self.is_refused = false;
        self.open = match snapshot {
            Some(snapshot) => {
                let mut open = snapshot.open_pods(pods, &self.open, awaits_records);
                result = forget_last_owners(pods, &self.open, &mut open).await;
                self.apply_with_policies(baseline, snapshot, &open).await?;
                open.values().map(|(number, _)| *number).collect()
            }
            None => {
                self.apply(baseline).await?;
                pods.by_uid.values().map(|(number, _)| *number).collect()
            }
        };
        if let Some(bound) = bound {
            if !has_bridge_netfilter().await {
                result = Err(UpdateError::NoBridgeNetfilter);
                self.open.clear();
            }
            if !self.open.is_subset(&bound) {
                obstacle = Some(NO_PORT.to_owned());
                self.open.retain(|number| bound.contains(number));
            }
        }
        let (open, exempt) = (self.open.clone(), protected.map(|inputs| inputs.exempt).unwrap_or_default());
        self.inputs.gate.applied.send_replace(Applied { open, policies, obstacle, awaits_records, exempt });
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

    /// The table against spoofing, and the sandboxes that it covers. `None` if no rule relies on a pod's address on the
    /// bridge.
    async fn bind_ports(
        &mut self,
        location: PodLocation,
        pods: &LocalPods,
        snapshot: Option<&PolicySnapshot>,
    ) -> Result<Option<(Table, BTreeSet<SandboxNumber>)>, UpdateError> {
        let PodLocation::OnBridge(pod_cidr) = location else { return Ok(None) };
        if snapshot.is_none() && self.inputs.protection.is_none() {
            return Ok(None);
        }
        self.ports.take_if(|ports| ports.pod_cidr != pod_cidr);
        let ports = self.ports.get_or_insert_with(|| BoundPorts::new(pod_cidr));
        let bound = ports.bind(pods).await.map_err(|cause| UpdateError::Io("read the bridge's ports", cause))?;
        Ok(Some((ports.table(pods, snapshot.map(|snapshot| &*snapshot.policies)), bound)))
    }

    /// If nft refuses the policies' rules, their pods are isolated with none.
    async fn apply_with_policies(
        &mut self,
        baseline: Vec<Table>,
        snapshot: PolicySnapshot,
        open: &OpenPods,
    ) -> Result<(), UpdateError> {
        let make_table = async |error: Option<String>| {
            let (snapshot, open) = (snapshot.clone(), open.clone());
            let made = tokio::task::spawn_blocking(move || snapshot.table(&open, error.as_deref())).await;
            made.unwrap_or_else(|error| resume_unwind(error.into_panic()))
        };
        let with_baseline = |table| baseline.iter().cloned().chain([table]).collect();
        let (table, mut events) = make_table(None).await;
        match self.apply(with_baseline(table)).await {
            Err(UpdateError::Nft(error @ (nft::Error::Refused(_) | nft::Error::TimedOut))) => {
                let closed;
                (closed, events) = make_table(Some(error.to_string())).await;
                self.apply(with_baseline(closed)).await?;
                self.is_refused = true;
            }
            result => result?,
        }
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

/// A connection that an address's last owner opened would let its other end send to the new owner. If those
/// cannot be deleted, the new pods stay closed.
async fn forget_last_owners(
    pods: &LocalPods,
    was_open: &BTreeSet<SandboxNumber>,
    open: &mut OpenPods,
) -> Result<(), UpdateError> {
    let by_address = pods.by_address().into_iter();
    let new = by_address.filter(|(_, (number, pod))| !pod.has_containers && !was_open.contains(number));
    let addresses = BTreeSet::from_iter(new.map(|(address, _)| address).filter(|it| open.contains_key(it)));
    if !addresses.is_empty()
        && let Err(cause) = conntrack::forget(&addresses).await
    {
        open.retain(|address, _| !addresses.contains(address));
        return Err(UpdateError::Io("delete tracked connections", cause));
    }
    Ok(())
}
