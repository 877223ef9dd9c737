//! A node's settings, as typed values. Each is declared once, with its default, its help and its limits.
//!
//! | module | job |
//! |---|---|
//! | `kubelet` | [`KubeletConfig`]: the settings that a scheduler can change under running pods. |
//! | `node`, `network` | The options that an executor gets on its command line. |
//! | `endpoints`, `eviction`, `source` | Types of values: ports and addresses, eviction signals with their thresholds, and pod sources. |
//! | `flag` | [`settings!`], which declares a struct of settings, and [`Flag`], which describes one of its fields. |
//! | `value` | How each type is written as text. |
//!
//! To add a setting, add a field to one of the structs. The binary then has the flag, and a scheduler sends it to its
//! executors. The executor's own options are declared in the same way, in `contract/src/node_config.rs`.

mod endpoints;
mod eviction;
mod flag;
mod kubelet;
mod network;
mod node;
mod source;
mod value;

pub use endpoints::{Endpoints, Ports};
pub use eviction::{Amount, GracePeriods, MinimumReclaim, Signal, Thresholds};
pub use flag::{Flag, Settings};
pub use kubelet::{
    AdmissionConfig, ApiClientConfig, CgroupConfig, DnsConfig, EvictionConfig, GcConfig, ImagePullConfig,
    KubeletConfig, LogConfig, ServerConfig,
};
pub use network::{
    ClusterNetworkOptions, HairpinMode, NetworkOptions, NetworkPlugin, PodNetworkMode, ProxyMode, VxlanMode,
};
pub use node::{CgroupDriver, NodeOptions, RuntimeKind, RuntimeOptions};
pub use source::{Source, Sources};
pub use value::{Choice, InvalidValue, Value};
