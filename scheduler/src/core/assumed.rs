//! Assumed pods: pods that already count on an agent while their claims are being bound there.
//!
//! A volume cannot move. So the next pod must not get a volume on an agent where only one of the two can run.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_pod::PodUid;
use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};
use mesolet_proto::v1::AgentId;

/// A provisioner that never answers keeps other pods off the agent for no longer than this.
pub(super) const ASSUME_TIMEOUT: Duration = Duration::from_secs(120);

/// Each pod's agent, with the cpus and memory that it will take.
#[derive(Clone, Default)]
pub(super) struct AssumedPods(BTreeMap<PodUid, (AgentId, [Scalar; 2])>);

impl AssumedPods {
    pub(super) fn insert(&mut self, uid: &PodUid, agent: &AgentId, task: &Resources) {
        self.0.insert(uid.clone(), (agent.clone(), [CPUS, MEM].map(|name| task.scalar(name))));
    }

    pub(super) fn remove(&mut self, uid: &PodUid) -> bool {
        self.0.remove(uid).is_some()
    }

    pub(super) fn agent_of(&self, uid: &PodUid) -> Option<&AgentId> {
        self.0.get(uid).map(|(agent, _)| agent)
    }

    pub(super) fn any_on(&self, agent: &AgentId) -> bool {
        self.0.values().any(|(at, _)| at == agent)
    }

    /// Whether the agent's assumed pods fit in the `remainder` that pod `uid` leaves. Always, if it is one of them.
    pub(super) fn fit_in_remainder(&self, uid: &PodUid, agent: &AgentId, remainder: &Resources) -> bool {
        let here = || self.0.values().filter(|(at, _)| at == agent);
        self.agent_of(uid) == Some(agent)
            || (here().map(|(_, [cpus, _])| *cpus).sum::<Scalar>() <= remainder.scalar(CPUS)
                && here().map(|(_, [_, mem])| *mem).sum::<Scalar>() <= remainder.scalar(MEM))
    }
}
