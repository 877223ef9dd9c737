//! The release that a scheduler wants its executors to run, and an executor's progress towards it.

use serde::{Deserialize, Serialize};

use crate::KubeletSettings;

/// The program, flags and settings that an upgrade can replace under running pods. Its settings' generation identifies
/// it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub origin: Origin,
    /// The program must have one of these, in lower-case hex.
    pub sha256: Vec<String>,
    /// The flags of `mesolet executor`. A running one keeps those that cannot change.
    pub args: Vec<String>,
    pub settings: KubeletSettings,
    /// How long the new child has to come up.
    #[serde(rename = "patience_seconds")]
    pub timeout_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Url(String),
    /// On the agent.
    Path(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpgradeStatus {
    /// The generation of the release that the scheduler asked about.
    pub generation: u64,
    /// The version of the program that the executor runs.
    pub version: String,
    pub sha256: String,
    pub state: UpgradeState,
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpgradeState {
    Current,
    /// It waits to be told to begin.
    Outdated,
    Upgrading,
    /// It could not begin, and has changed nothing. It may be told again.
    Blocked,
    /// The new child did not come up. The executor will not try this generation again.
    RolledBack,
    /// From a later version.
    #[serde(other)]
    Unknown,
}
