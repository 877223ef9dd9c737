//! The node's firewall for its pods. One loop makes all of its tables, applies them in one transaction, and only then
//! lets a new pod start a container. The tables outlive the process, and the next one replaces them once it knows as
//! much as this one did.
//!
//! - `gate`: the local pods, which the kubelet lists and waits for; `view`: the watches of the API server.
//! - `enforcer`: the table for NetworkPolicies.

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
use kube::Client;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::{Event, Recorder};
use mesolet_pod::selector::Labels;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

use self::enforcer::{OpenPods, PolicySnapshot};
use self::gate::{Applied, AppliedPolicies, LocalPods, SandboxNumber};
pub use self::gate::{LocalPod, NotOpen, PodGate};
use self::view::{StoredPolicy, WatchedMap};
use crate::changes::Changes;
use crate::location::PodLocation;
use crate::nft::{self, Table, Tables};
use crate::policy::{PodRecord, ruleset};
use crate::{Readiness, conntrack};

const PURPOSES: &[&str] = &[ruleset::PURPOSE];
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// The longest pause between two updates. Without one, a busy cluster would keep a core of every node busy.
const MAX_PAUSE: Duration = Duration::from_millis(250);
/// The key in [`Readiness`].
const PART: &str = "firewall";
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
}

pub(crate) async fn run(inputs: FirewallInputs<'_>) -> Infallible {
    let (gate, readiness, tables) = (inputs.gate, inputs.readiness, Tables::new(inputs.tag, PURPOSES));
    let (namespaces, policies, records, open, reported, has_applied, is_refused) = Default::default();
    let mut firewall =
        Firewall { inputs, tables, namespaces, policies, records, open, reported, has_applied, is_refused };
    let (mut pods, mut backoff, mut last_error) = (gate.pods.subscribe(), RETRY_BACKOFF, None);
    loop {
        let (began, local_pods) = (Instant::now(), pods.borrow_and_update().clone());
        let result = firewall.update(&local_pods).await;
        drop(local_pods);
        if let Err(error) = &result {
            gate.applied.send_modify(|applied| applied.obstacle = Some(error.to_string()));
        }
        let error = result.err().filter(|error| !matches!(error, UpdateError::NotKnown(_))).map(|it| it.to_string());
        let retry = (error.is_some() || firewall.is_refused).then(|| backoff.next_delay());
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

impl Firewall<'_> {
    /// Cancel-safe.
    async fn next_change(&mut self) {
        let location = &mut self.inputs.location;
        let relocated = async {
            if location.changed().await.is_err() {
                pending().await
            }
        };
        tokio::select! {
            () = relocated => {}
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
    }

    async fn update(&mut self, pods: &LocalPods) -> Result<(), UpdateError> {
        let location = *self.inputs.location.borrow_and_update();
        let snapshot = self.policy_snapshot(location).map_err(UpdateError::NotKnown)?;
        if !pods.is_complete {
            return Err(UpdateError::NotKnown("the kubelet is still adopting its pods".to_owned()));
        }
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
        debug!("the firewall was updated in {:?}", began.elapsed());
        let (open, obstacle) = (self.open.clone(), awaits_records.then(|| NO_RECORD.to_owned()));
        self.inputs.gate.applied.send_replace(Applied { open, policies, obstacle, awaits_records });
        result
    }

    /// Starts and stops the watches as needed. `None` if the node enforces no policy, and an error until it knows them.
    fn policy_snapshot(&mut self, location: PodLocation) -> Result<Option<PolicySnapshot>, String> {
        let Some(cluster) = self.inputs.cluster.as_ref().filter(|_| self.inputs.gate.client.is_some()) else {
            return Ok(None);
        };
        let pod_cidr = match location {
            PodLocation::Unknown => return Err("the node has no pod CIDR yet".to_owned()),
            PodLocation::Elsewhere => return Ok(None),
            PodLocation::OnBridge(pod_cidr) => pod_cidr,
        };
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
        let tables = Vec::from_iter(policy_table);
        if !tables.is_empty() {
            let recorded = Changes::update(self.inputs.state_dir, |changes| changes.tables = Some(self.inputs.tag));
            recorded.map_err(|cause| UpdateError::Io("record the change", cause))?;
        }
        self.tables.apply(tables).await?;
        self.has_applied = true;
        Ok(())
    }
}
