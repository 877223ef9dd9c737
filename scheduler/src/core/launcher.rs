//! Describes new executors, and makes the random parts of IDs.

use mesolet_contract::sweep;
use mesolet_proto::resources::{PORTS, Resources};
use mesolet_proto::v1::{ExecutorInfo, FrameworkId};

use super::resources::OfferAllocation;
use crate::policy::LaunchConfig;

const KUBELET_PORT_FLAG: &str = "--kubelet-port=";

/// The port on which a new executor's kubelet serves the API server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KubeletPort {
    /// There is no API server.
    None,
    Fixed(u16),
    FromOffer,
}

impl KubeletPort {
    pub(super) fn is_available_in(self, free: &Resources) -> bool {
        self != Self::FromOffer || !free.ranges(PORTS).is_empty()
    }

    /// Picks the port, and adds it to the executor's resources if the offer has it.
    pub(super) fn allocate(self, allocation: &mut OfferAllocation) -> Option<u64> {
        let port = match self {
            Self::None => return None,
            Self::Fixed(port) => port.into(),
            // Pods tend to ask for the low ports.
            Self::FromOffer => *allocation.remainder.ranges(PORTS).spans().last()?.end(),
        };
        allocation.executor += allocation.remainder.take_ranges(PORTS, &(port..=port).into()).unwrap_or_default();
        Some(port)
    }
}

pub(super) fn kubelet_port_of(executor: &ExecutorInfo) -> Option<u16> {
    executor.command.as_ref()?.arguments.iter().find_map(|arg| arg.strip_prefix(KUBELET_PORT_FLAG)?.parse().ok())
}

pub(super) enum ExecutorKind {
    Pods { kubelet_port: Option<u64> },
    Sweeper,
}

pub(super) struct Launcher {
    pub(super) config: LaunchConfig,
    pub(super) kubelet_port: KubeletPort,
    random_state: u64,
}

impl Launcher {
    pub(super) fn new(config: LaunchConfig, seed: u64) -> Self {
        Self { config, kubelet_port: KubeletPort::None, random_state: seed }
    }

    pub(super) fn executor_info(
        &self,
        framework: &FrameworkId,
        id: u64,
        kind: ExecutorKind,
        resources: &Resources,
        use_fetcher_cache: bool,
    ) -> ExecutorInfo {
        let mut spec = self.config.executor.clone();
        spec.program.set_cache(use_fetcher_cache);
        spec.args.extend(match kind {
            ExecutorKind::Pods { kubelet_port } => kubelet_port.map(|port| format!("{KUBELET_PORT_FLAG}{port}")),
            ExecutorKind::Sweeper => Some(sweep::FLAG.to_owned()),
        });
        spec.info(framework, id, resources.to_vec())
    }

    /// SplitMix64. IDs have to differ, not to be secret.
    pub(super) fn random(&mut self) -> u64 {
        self.random_state = self.random_state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random_state ^ (self.random_state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}
