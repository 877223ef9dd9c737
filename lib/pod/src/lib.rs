//! The pod, as pure data. No I/O but reading manifests.
//!
//! | module | job |
//! |---|---|
//! | `ids` | A pod's UID and name. |
//! | `fingerprint` | The UID of a pod that has no API server. |
//! | `bundle` | A pod with the ConfigMaps and Secrets that it refers to. |
//! | `pod_ext` | Accessors that apply Kubernetes's defaults. |
//! | `quantity` | Kubernetes quantities, and amounts that carry their unit. |
//! | [`requests`] | A pod's effective requests, limits, host ports and QoS class. |
//! | `restart` | Restart policies and rules. |
//! | [`selector`] | Label selectors, node affinity, and the labels that every node has. |
//! | [`toleration`] | Whether a toleration matches a taint. |
//! | [`admission`] | Whether a pod fits its node, and whom a critical pod preempts there. |
//! | [`manifest`] | Reads pods from YAML and JSON files. |
//! | `defaults`, `validate` | The API server's defaulting and validation of a new pod. |
//! | [`support`] | Which fields mesolet supports. |
//! | `problem`, `field` | Errors that name a field, and the cursor that collects them. |

pub mod admission;
mod bundle;
mod defaults;
mod field;
mod fingerprint;
mod ids;
pub mod manifest;
mod pod_ext;
mod problem;
mod quantity;
pub mod requests;
mod restart;
pub mod selector;
pub mod support;
pub mod toleration;
mod validate;

pub use bundle::{PodBundle, ReferencedObjects};
pub(crate) use defaults::apply_defaults;
pub use fingerprint::stable_uid;
pub use ids::{InvalidUid, NamespacedName, PodUid};
pub use pod_ext::{PodExt, ephemeral_containers, is_sidecar, runtime_handler};
pub use problem::{FieldPath, Problem, Problems, printable};
pub use quantity::{Bytes, InvalidQuantity, Mebibytes, Millicpus, Quantity};
pub use requests::QosClass;
pub use restart::{RestartAction, RestartPolicy};
pub use selector::{ARCHITECTURE, standard_node_labels};
pub use validate::{validate, validate_referenced_objects};
