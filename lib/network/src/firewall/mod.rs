//! The node's firewall for its pods. One loop makes all of its tables, applies them in one transaction, and only then
//! lets a new pod start a container. The tables outlive the process. The next one replaces them only after it has
//! adopted the running pods and listed the policies.
//!
//! - `gate`: the local pods, which the kubelet lists and waits for.
//! - `view`, `watched_map`: the watches of the API server.
//! - `update`: one turn of the loop; `enforcer`: the table for NetworkPolicies; `baseline`: the tables for every pod.
//! - `support`: whether this machine can apply such tables.

mod baseline;
mod enforcer;
mod gate;
mod support;
#[cfg(test)]
mod tests;
mod update;
mod view;
mod watched_map;

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use futures::future::OptionFuture;
use mesolet_daemon::Backoff;
use tokio::time::{Instant, sleep};
use tracing::{debug, warn};

pub use self::gate::{LocalPod, NotCovered, PodGate, PoliciesSynced};
pub use self::support::check_firewall_support;
pub(crate) use self::update::{ClusterInputs, FirewallInputs};
use self::update::{Firewall, PURPOSES, UpdateError};
use crate::changes::Changes;
use crate::nft::Tables;

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// The longest pause between two updates. Without one, a busy cluster would keep a core of every node busy.
const MAX_PAUSE: Duration = Duration::from_millis(250);
const READINESS_KEY: &str = "firewall";

pub(crate) async fn run(inputs: FirewallInputs<'_>) -> Infallible {
    let (gate, readiness, mut firewall) = (inputs.gate, inputs.readiness, Firewall::new(inputs));
    let (mut pods, mut backoff, mut last_error) = (gate.pods.subscribe(), RETRY_BACKOFF, None);
    loop {
        let (began, local_pods) = (Instant::now(), pods.borrow_and_update().clone());
        let result = firewall.update(&local_pods).await;
        debug!("the firewall was updated in {:?}", began.elapsed());
        if let Err(error) = &result {
            gate.applied.send_modify(|applied| applied.wait_reason = Some(error.to_string()));
        }
        let error = result.err().filter(|error| !matches!(error, UpdateError::NotKnown(_))).map(|it| it.to_string());
        let retry = (error.is_some() || firewall.needs_retry()).then(|| backoff.next_delay());
        if retry.is_none() {
            backoff.reset();
        }
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            warn!("{error}");
        }
        // One failure may be a race with a pod that was just removed.
        readiness.set(READINESS_KEY, error.clone().filter(|_| last_error.is_some()));
        last_error = error;

        let pause =
            if firewall.has_waiting_pod(&local_pods) { Duration::ZERO } else { MAX_PAUSE.min(began.elapsed() * 2) };
        let changed = async {
            sleep(pause).await;
            firewall.changed().await;
        };
        tokio::select! {
            () = changed => {}
            Ok(()) = pods.changed() => {}
            Some(()) = OptionFuture::from(retry.map(sleep)) => {}
        }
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
