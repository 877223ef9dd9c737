//! The settings that `mesolet scheduler` and `mesolet run` have in common.

use mesolet_contract::NodeConfig;
use mesolet_proto::client;
use mesolet_proto::detect::Masters;

use crate::artifacts::ExecutorSource;
use crate::{Policy, RolloutPolicy};

/// The framework's settings: its identity, its masters, and the executors that it starts.
#[derive(Clone, Debug)]
pub struct Framework {
    pub name: String,
    pub masters: Masters,
    pub client: client::Settings,
    pub policy: Policy,
    pub executor_source: ExecutorSource,
    /// The settings of every executor and its kubelet.
    pub node_config: NodeConfig,
    /// `None` for a framework whose executors do not outlive it.
    pub rollout: Option<RolloutPolicy>,
}

impl Framework {
    pub(crate) fn uses_tls(&self) -> bool {
        self.client.uses_tls(&self.masters)
    }
}
