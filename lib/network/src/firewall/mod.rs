//! The node's firewall for its pods. One loop makes all of its tables, applies them in one transaction, and only then
//! lets a new pod start a container. The tables outlive the process, and the next one replaces them once it knows as
//! much as this one did.
//!
//! - `gate`: the local pods, which the kubelet lists and waits for; `view`: the watches of the API server.
//! - `enforcer`: the table for NetworkPolicies; `baseline`: the tables that hold for every pod.

mod baseline;
mod enforcer;
mod gate;
mod view;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::panic::resume_unwind;
use std::path::Path;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use ipnet::IpNet;
use kube::Client;
use mesolet_config::Endpoints;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::{Event, Recorder};
use mesolet_pod::selector::Labels;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use self::baseline::BoundPorts;
use self::enforcer::{OpenPods, PolicySnapshot};
use self::gate::{Applied, AppliedPolicies, LocalPods, SandboxNumber};
pub use self::gate::{LocalPod, NotOpen, PodGate};
use self::view::{StoredPolicy, WatchedMap};
use crate::bridge_ports::has_bridge_netfilter;
use crate::changes::Changes;
use crate::location::PodLocation;
use crate::nft::{self, Table, Tables};
use crate::policy::{PodRecord, ruleset};
use crate::protected::{self, Protection};
use crate::{Readiness, conntrack, spoofing};

const PURPOSES: &[&str] = &[ruleset::PURPOSE, spoofing::PURPOSE, protected::rules::PURPOSE];
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// The longest pause between two updates. Without one, a busy cluster would keep a core of every node busy.
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// The key in [`Readiness`].
const PART: &str = "firewall";
const NO_PORT: &str = "no port of the node's bridge leads to the pod's address";
const NO_RECORD: &str = "there are NetworkPolicies, and the scheduler has not yet published the pod's address to the \
                         other nodes; check that it is running";

/// What [`run`] needs.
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

struct Firewall<'a> {
    inputs: FirewallInputs<'a>,
    tables: Tables,
    namespaces: Option<WatchedMap<String, Labels>>,
    policies: Option<WatchedMap<(String, String), StoredPolicy>>,
    /// Watched only while there is a policy, since every pod's start and end is an event for every node.
    records: Option<WatchedMap<IpAddr, PodRecord>>,
    protected: Option<WatchedMap<(), Endpoints>>,
    /// `None` unless there are rules for pods on mesolet's bridge.
    ports: Option<BoundPorts>,
    baseline: Vec<Table>,
    open: BTreeSet<SandboxNumber>,
    /// The events about policies that still hold.
    reported: BTreeSet<Event>,
    has_applied: bool,
    /// nft has refused the policies' rules, so the table only isolates pods.
    is_refused: bool,
}

#[derive(Debug, thiserror::Error)]
enum UpdateError {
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

pub(crate) async fn run(inputs: FirewallInputs<'_>) -> Infallible {
    let (gate, readiness, tables) = (inputs.gate, inputs.readiness, Tables::new(inputs.tag, PURPOSES));
    let (namespaces, policies, records, open, reported, has_applied, is_refused) = Default::default();
    let (protected, ports, baseline) = Default::default();
    let mut firewall = Firewall {
        inputs,
        tables,
        namespaces,
        policies,
        records,
        protected,
        ports,
        baseline,
        open,
        reported,
        has_applied,
        is_refused,
    };
    let (mut pods, mut backoff, mut last_error) = (gate.pods.subscribe(), RETRY_BACKOFF, None);
    loop {
        let (began, local_pods) = (Instant::now(), pods.borrow_and_update().clone());
        let result = firewall.update(&local_pods).await;
        drop(local_pods);
        if let Err(error) = &result {
            gate.applied.send_modify(|applied| applied.obstacle = Some(error.to_string()));
        }
        let error = result.err().filter(|error| !matches!(error, UpdateError::NotKnown(_))).map(|it| it.to_string());
        // No event tells of the end of a link that still has a new pod's address.
        let lacks_port = firewall.ports.as_ref().is_some_and(|ports| ports.is_incomplete);
        let retry = (error.is_some() || firewall.is_refused || lacks_port).then(|| backoff.next_delay());
        if retry.is_none() {
            backoff.reset();
        }
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            warn!("{error}");
        }
        // One failure may be a race with a pod that was just removed.
        readiness.set(PART, error.clone().filter(|_| last_error.is_some()));
        last_error = error;

        let is_pod_waiting = pods.borrow().by_uid.values().any(|(number, _)| !firewall.open.contains(number));
        let pause = if is_pod_waiting { Duration::ZERO } else { MAX_PAUSE.min(began.elapsed() * 2) };
        let next_change = async {
            sleep(pause).await;
            firewall.next_change().await;
        };
        tokio::select! {
            () = next_change => {}
            Ok(()) = pods.changed() => {}
            Some(()) = OptionFuture::from(retry.map(sleep)) => {}
        }
        firewall.take_ready_changes();
    }
}

/// Removes the tables that an earlier process made, for a node that now has no firewall.
pub async fn remove_firewall(state_dir: &Path) {
    if let Some(tag) = Changes::read(state_dir).and_then(|changes| changes.tables)
        && let Err(error) = Tables::new(tag, PURPOSES).apply(Vec::new()).await
    {
        warn!("cannot remove the node's firewall: {error}");
    }
}

fn bridge_of(location: PodLocation) -> Result<Option<IpNet>, String> {
    match location {
        PodLocation::Unknown => Err("the node has no pod CIDR yet".to_owned()),
        PodLocation::Elsewhere => Ok(None),
        PodLocation::OnBridge(pod_cidr) => Ok(Some(pod_cidr)),
    }
}

impl Firewall<'_> {
    /// Cancel-safe.
    async fn next_change(&mut self) {
        let location = &mut self.inputs.location;
        let relocated = async {
            if location.changed().await.is_err() {
                pending().await
            }
        };
        let endpoints = OptionFuture::from(self.inputs.protection.as_mut().map(|it| it.endpoints.changed()));
        tokio::select! {
            () = relocated => {}
            Some(Ok(())) = endpoints => {}
            () = WatchedMap::changed(&mut self.protected) => {}
            () = self.tables.lost() => warn!("the node's firewall rules were removed, and will be restored"),
            () = WatchedMap::changed(&mut self.namespaces) => {}
            () = WatchedMap::changed(&mut self.policies) => {}
            () = WatchedMap::changed(&mut self.records) => {}
        }
    }

    /// So that frequent changes of one kind delay no other.
    fn take_ready_changes(&mut self) {
        WatchedMap::changed(&mut self.namespaces).now_or_never();
        WatchedMap::changed(&mut self.policies).now_or_never();
        WatchedMap::changed(&mut self.records).now_or_never();
        WatchedMap::changed(&mut self.protected).now_or_never();
    }

    async fn update(&mut self, pods: &LocalPods) -> Result<(), UpdateError> {
        let location = *self.inputs.location.borrow_and_update();
        if let Some((cluster, protection)) = self.inputs.cluster.as_ref().zip(self.inputs.protection.as_ref()) {
            self.namespaces.get_or_insert_with(|| view::namespaces(&cluster.client));
            self.protected.get_or_insert_with(|| view::protected_endpoints(&cluster.client, protection.config_map));
        }
        let snapshot = self.policy_snapshot(location).map_err(UpdateError::NotKnown)?;
        if !pods.is_complete {
            return Err(UpdateError::NotKnown("the kubelet is still adopting its pods".to_owned()));
        }
        let exempt = self.protect(location, pods).map_err(UpdateError::NotKnown)?;
        let bound = self.bind_ports(location, pods, snapshot.as_ref()).await?;
        let policies =
            snapshot.as_ref().map_or(AppliedPolicies::NotEnforced, |it| AppliedPolicies::ByNamespace(it.versions()));
        let snapshot = snapshot.filter(|snapshot| !snapshot.policies.is_empty());
        let awaits_records = snapshot.is_some() && self.inputs.cluster.as_ref().is_some_and(|it| it.has_records);
        let (began, mut result) = (Instant::now(), Ok(()));
        self.is_refused = false;
        self.open = match snapshot {
            Some(snapshot) => {
                let mut open = snapshot.open_pods(pods, &self.open, awaits_records);
                result = self.forget_last_owners(pods, &mut open).await;
                self.apply_policies(snapshot, &open).await?;
                open.values().map(|(number, _)| *number).collect()
            }
            None => {
                self.apply(None).await?;
                pods.by_uid.values().map(|(number, _)| *number).collect()
            }
        };
        let mut obstacle = awaits_records.then(|| NO_RECORD.to_owned());
        if let Some(mut bound) = bound {
            if !has_bridge_netfilter().await {
                result = Err(UpdateError::NoBridgeNetfilter);
                bound.clear();
            }
            if self.open.extract_if(.., |number| !bound.contains(number)).count() > 0 {
                obstacle = Some(NO_PORT.to_owned());
            }
        }
        debug!("the firewall was updated in {:?}", began.elapsed());
        let open = self.open.clone();
        self.inputs.gate.applied.send_replace(Applied { open, policies, obstacle, awaits_records, exempt });
        result
    }

    /// Starts a new baseline with the table of protected endpoints. Returns the pods to which they are open.
    fn protect(&mut self, location: PodLocation, pods: &LocalPods) -> Result<BTreeSet<IpAddr>, String> {
        self.baseline.clear();
        let Some(protection) = &mut self.inputs.protection else { return Ok(BTreeSet::new()) };
        let bridge = bridge_of(location)?;
        let namespaces = self.namespaces.as_ref().map(WatchedMap::get).transpose()?.unwrap_or_default();
        let published = self.protected.as_ref().map(WatchedMap::get).transpose()?.unwrap_or_default();
        let inputs = baseline::protection_inputs(protection, published.get(&()), &namespaces, bridge, pods);
        self.baseline.push(protected::rules::table(&inputs));
        Ok(inputs.exempt)
    }

    /// Adds the table against spoofing to the baseline, if some rule relies on a pod's address on the bridge. Returns
    /// the sandboxes that it covers.
    async fn bind_ports(
        &mut self,
        location: PodLocation,
        pods: &LocalPods,
        snapshot: Option<&PolicySnapshot>,
    ) -> Result<Option<BTreeSet<SandboxNumber>>, UpdateError> {
        let PodLocation::OnBridge(pod_cidr) = location else { return Ok(None) };
        if snapshot.is_none() && self.inputs.protection.is_none() {
            return Ok(None);
        }
        self.ports.take_if(|ports| ports.pod_cidr != pod_cidr);
        let ports = self.ports.get_or_insert_with(|| BoundPorts::new(pod_cidr));
        let bound = ports.bind(pods).await.map_err(|cause| UpdateError::Io("read the bridge's ports", cause))?;
        self.baseline.push(ports.table(pods, snapshot.map(|snapshot| &*snapshot.policies)));
        Ok(Some(bound))
    }

    /// Starts and stops the watches as needed. `None` if the node enforces no policy, and an error until it knows them.
    fn policy_snapshot(&mut self, location: PodLocation) -> Result<Option<PolicySnapshot>, String> {
        let Some(cluster) = self.inputs.cluster.as_ref().filter(|_| self.inputs.gate.client.is_some()) else {
            return Ok(None);
        };
        let Some(pod_cidr) = bridge_of(location)? else { return Ok(None) };
        let namespaces = self.namespaces.get_or_insert_with(|| view::namespaces(&cluster.client)).get();
        let policies = self.policies.get_or_insert_with(|| view::policies(&cluster.client)).get()?;
        let records = if policies.is_empty() || !cluster.has_records {
            self.records = None;
            <_>::default()
        } else {
            let records = self.records.get_or_insert_with(|| view::records(&cluster.client));
            // The first policy must isolate its pods even if no other node's pod can be told from another.
            if records.failure.is_some() && self.has_applied { <_>::default() } else { records.get()? }
        };
        Ok(Some(PolicySnapshot { pod_cidr, policies, namespaces: namespaces?, records }))
    }

    /// A connection that an address's last owner opened would let its other end send to the new owner. If those
    /// cannot be deleted, the new pods stay closed.
    async fn forget_last_owners(&mut self, pods: &LocalPods, open: &mut OpenPods) -> Result<(), UpdateError> {
        let by_address = pods.by_address().into_iter();
        let new = by_address.filter(|(_, (number, pod))| !pod.has_containers && !self.open.contains(number));
        let addresses = BTreeSet::from_iter(new.map(|(address, _)| address).filter(|it| open.contains_key(it)));
        if !addresses.is_empty()
            && let Err(cause) = conntrack::forget(&addresses).await
        {
            open.retain(|address, _| !addresses.contains(address));
            return Err(UpdateError::Io("delete tracked connections", cause));
        }
        Ok(())
    }

    /// If nft refuses the policies' rules, their pods are isolated with none.
    async fn apply_policies(&mut self, snapshot: PolicySnapshot, open: &OpenPods) -> Result<(), UpdateError> {
        let make_table = async |error: Option<String>| {
            let (snapshot, open) = (snapshot.clone(), open.clone());
            let made = tokio::task::spawn_blocking(move || snapshot.table(&open, error.as_deref())).await;
            made.unwrap_or_else(|error| resume_unwind(error.into_panic()))
        };
        let (table, mut events) = make_table(None).await;
        match self.apply(Some(table)).await {
            Err(UpdateError::Nft(error @ (nft::Error::Refused(_) | nft::Error::TimedOut))) => {
                let closed;
                (closed, events) = make_table(Some(error.to_string())).await;
                self.apply(Some(closed)).await?;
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

    async fn apply(&mut self, policy_table: Option<Table>) -> Result<(), UpdateError> {
        let tables = Vec::from_iter(policy_table.into_iter().chain(self.baseline.iter().cloned()));
        if !tables.is_empty() {
            let recorded = Changes::update(self.inputs.state_dir, |changes| changes.tables = Some(self.inputs.tag));
            recorded.map_err(|cause| UpdateError::Io("record the change", cause))?;
        }
        self.tables.apply(tables).await?;
        self.has_applied = true;
        Ok(())
    }
}
