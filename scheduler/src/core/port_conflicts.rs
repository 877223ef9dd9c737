//! Host ports on which a node has found another program listening.
//!
//! Mesos knows nothing of such a program. Without this record, a controller would replace the rejected pod as fast as
//! it can, and each replacement might go to the same agent.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_placement::UnschedulableReason;
use mesolet_pod::requests::HostPort;
use mesolet_proto::v1::AgentId;

use super::outbox::{Outbox, Timer};

/// How long the ports count as taken, before a pod tries them again.
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(300));
/// An agent's backoff starts afresh after this long with no rejection.
const BACKOFF_LIFETIME: Duration = Duration::from_secs(600);
const MAX_PER_AGENT: usize = 16;

#[derive(Default)]
pub(super) struct PortConflicts(BTreeMap<AgentId, AgentConflicts>);

struct AgentConflicts {
    /// The host ports of each rejected pod, and the reason to give to a pod that wants them.
    rejected: Vec<(Vec<HostPort>, UnschedulableReason)>,
    backoff: Backoff,
}

impl PortConflicts {
    /// Only the node's `message` says which port is taken, and whether by a program or by a pod.
    pub(super) fn handle_rejected(
        &mut self,
        now: Instant,
        agent: &AgentId,
        ports: &[HostPort],
        message: &str,
        out: &mut Outbox,
    ) {
        let Some(first) = ports.first() else { return };
        let named = ports.iter().find(|it| message.contains(&format!("host port {}/", it.port)));
        let reason = match named {
            Some(named) if message.contains("another program") => UnschedulableReason::PortUsedByHost(named.port),
            _ => UnschedulableReason::PortTaken(named.unwrap_or(first).port),
        };
        let new = || AgentConflicts { rejected: Vec::new(), backoff: RETRY_BACKOFF };
        let conflicts = self.0.entry(agent.clone()).or_insert_with(new);
        if conflicts.rejected.is_empty() {
            out.timers.set(Timer::PortConflicts(agent.clone()), now + conflicts.backoff.next_delay());
        }
        conflicts.rejected.truncate(MAX_PER_AGENT - 1);
        conflicts.rejected.insert(0, (ports.to_vec(), reason));
    }

    /// Lets pods try the agent's ports again.
    pub(super) fn handle_timer(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) {
        match self.0.get_mut(agent) {
            Some(conflicts) if !conflicts.rejected.is_empty() => {
                conflicts.rejected.clear();
                out.timers.set(Timer::PortConflicts(agent.clone()), now + BACKOFF_LIFETIME);
            }
            _ => _ = self.0.remove(agent),
        }
    }

    /// Fails if the wanted ports include all those of a rejected pod.
    pub(super) fn check(&self, agent: &AgentId, wanted: &[HostPort]) -> Result<(), UnschedulableReason> {
        let is_wanted = |port: &HostPort| {
            wanted.iter().any(|own| own.conflicts_with(port) && (own.host_ip.is_none() || own.host_ip == port.host_ip))
        };
        let mut rejected = self.0.get(agent).into_iter().flat_map(|conflicts| &conflicts.rejected);
        let found = rejected.find(|(ports, _)| ports.iter().all(is_wanted));
        found.map_or(Ok(()), |(_, reason)| Err(reason.clone()))
    }
}
