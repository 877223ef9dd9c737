//! Who holds what on each agent. Offers show only what is free, so the master is asked, but only for a report.

use std::collections::BTreeMap;
use std::ops::Add;
use std::time::Duration;

use mesolet_contract::node_name;
use mesolet_proto::client::{self, MasterClient};
use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};
use mesolet_proto::v1::MasterInfo;
use mesolet_proto::v1::master::call::Type::GetMaster;
use mesolet_proto::v1::master::response::get_agents;

use crate::report::{AgentState, Allocation, Shares};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Amount {
    pub(super) cpus: Scalar,
    pub(super) mem: Scalar,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ListError {
    #[error("the scheduler is not subscribed to it")]
    NotSubscribed,
    #[error("no answer")]
    Timeout,
    #[error(transparent)]
    Mesos(#[from] client::Error),
}

/// The leading master, and its agents by ID.
pub(super) struct MasterListing {
    pub(super) master: Option<MasterInfo>,
    pub(super) agents: BTreeMap<String, ListedAgent>,
}

pub(super) struct ListedAgent {
    pub(super) node: String,
    pub(super) state: AgentState,
    pub(super) total: Amount,
    pub(super) offered: Amount,
    allocated: Amount,
    others: Option<Amount>,
}

/// One agent's resources, or the sum of several.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub(super) total: Amount,
    pub(super) ours: Amount,
    pub(super) others: Amount,
}

impl MasterListing {
    pub(super) async fn fetch(master: &MasterClient) -> Result<Self, ListError> {
        let both = async { tokio::try_join!(master.agents(), master.call(GetMaster)) };
        let (agents, leader) = tokio::time::timeout(TIMEOUT, both).await.or(Err(ListError::Timeout))??;
        let agents = agents.agents.into_iter().filter_map(ListedAgent::of).collect();
        Ok(Self { master: leader.get_master.and_then(|it| it.master_info), agents })
    }
}

impl ListedAgent {
    fn of(agent: get_agents::Agent) -> Option<(String, Self)> {
        let (info, amount) = (&agent.agent_info, |list: &[_]| Amount::of(&Resources::from_iter(list)));
        let listed = Self {
            node: node_name(&info.hostname, u16::try_from(info.port()).unwrap_or_default()),
            state: match (agent.drain_info.is_some(), agent.deactivated(), agent.active) {
                (true, ..) => AgentState::Draining,
                (_, true, _) => AgentState::Deactivated,
                (.., false) => AgentState::Disconnected,
                (.., true) => AgentState::Active,
            },
            total: amount(&agent.total_resources),
            offered: amount(&agent.offered_resources),
            allocated: amount(&agent.allocated_resources),
            others: None,
        };
        Some((info.id.as_ref()?.to_string(), listed))
    }

    /// Other frameworks' share is fixed at the first call, while the listing is as recent as `ours`. Otherwise the
    /// resources of a pod that ends while the listing is cached would count as another framework's.
    pub(super) fn usage(&mut self, ours: Amount) -> Usage {
        Usage { total: self.total, ours, others: *self.others.get_or_insert(self.allocated.saturating_sub(ours)) }
    }
}

impl Amount {
    pub(super) fn of(resources: &Resources) -> Self {
        Self { cpus: resources.scalar(CPUS), mem: resources.scalar(MEM) }
    }

    fn saturating_sub(self, other: Self) -> Self {
        Self { cpus: self.cpus - other.cpus, mem: self.mem - other.mem }
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { cpus: self.cpus + other.cpus, mem: self.mem + other.mem }
    }
}

impl Usage {
    pub(super) fn plus(self, other: Self) -> Self {
        Self { total: self.total + other.total, ours: self.ours + other.ours, others: self.others + other.others }
    }

    pub(super) fn free(self) -> Amount {
        self.total.saturating_sub(self.ours + self.others)
    }

    pub(super) fn report(self) -> Allocation {
        let shares = |part: fn(Amount) -> Scalar| {
            let [total, mesolet, others, free] =
                [self.total, self.ours, self.others, self.free()].map(|it| part(it).to_f64());
            Shares { total, mesolet, others, free }
        };
        Allocation { cpus: shares(|it| it.cpus), mem: shares(|it| it.mem) }
    }
}

/// Says whether any one agent has some amount free, without checking every agent.
pub(super) struct FreeCapacity(Vec<Amount>);

impl FreeCapacity {
    /// Keeps the Pareto front: the amounts that no other exceeds in both, by falling cpus and so by rising memory.
    pub(super) fn new(mut free: Vec<Amount>) -> Self {
        free.sort_by(|a, b| b.cmp(a));
        free.dedup_by(|later, kept| later.mem <= kept.mem);
        Self(free)
    }

    pub(super) fn fits(&self, need: Amount) -> bool {
        let with_the_cpus = &self.0[..self.0.partition_point(|free| free.cpus >= need.cpus)];
        with_the_cpus.last().is_some_and(|free| free.mem >= need.mem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn amount(cpus: u64, mem: u64) -> Amount {
        Amount { cpus: Scalar::from_whole(cpus), mem: Scalar::from_whole(mem) }
    }

    #[test]
    fn an_amount_fits_only_if_one_agent_has_all_of_it_free() {
        let mut random = fastrand::Rng::with_seed(1);
        for agents in (0..8).cycle().take(500) {
            let mut draw = || amount(random.u64(..6), random.u64(..6));
            let (need, free) = (draw(), Vec::from_iter((0..agents).map(|_| draw())));
            let expected = free.iter().any(|it| it.cpus >= need.cpus && it.mem >= need.mem);
            assert_eq!(FreeCapacity::new(free.clone()).fits(need), expected, "{need:?} in {free:?}");
        }
    }

    #[test]
    fn the_resources_of_an_ended_pod_count_as_free_and_not_as_another_frameworks() {
        let (total, allocated, offered) = (amount(8, 800), amount(5, 500), Amount::default());
        let mut listed =
            ListedAgent { node: "a".into(), state: AgentState::Active, total, offered, allocated, others: None };
        assert_eq!(listed.usage(amount(3, 300)).others, amount(2, 200));
        let expected = Shares { total: 8.0, mesolet: 1.0, others: 2.0, free: 5.0 };
        assert_eq!(listed.usage(amount(1, 100)).report().cpus, expected);
    }
}
