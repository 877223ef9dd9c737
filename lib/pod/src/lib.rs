//! The pod, as pure data. No I/O but reading manifests.
//!
//! - `ids`, `bundle`, `fingerprint`: what identifies a pod, and the objects that travel with it.
//! - `view`: reading a pod with its defaults filled in.
//! - `quantity`, `units`, [`requests`], `qos`: what a pod asks of a machine.
//! - [`selector`]: which pods and nodes a selector means.
//! - `node`: what pods may assume of any node.
//! - [`manifest`]: from files to pods.
//! - `defaults`, `validate`: what the API server does to a new pod.
//! - [`support`]: which fields mesolet carries out.
//! - `problem`, `field`: naming the field at fault.

mod bundle;
mod defaults;
mod field;
mod fingerprint;
mod ids;
pub mod manifest;
mod node;
mod problem;
mod qos;
mod quantity;
pub mod requests;
pub mod selector;
pub mod support;
mod units;
mod validate;
mod view;

pub use bundle::{Bundle, Companions};
pub(crate) use defaults::apply_defaults;
pub use fingerprint::stable_uid;
pub use ids::{InvalidUid, PodName, PodUid};
pub use node::{ARCHITECTURE, standard_node_labels};
pub use problem::{FieldPath, Problem, Problems, printable};
pub use qos::QosClass;
pub use quantity::{InvalidQuantity, Quantity};
pub use units::{Bytes, Mebibytes, Millicpus};
pub use validate::{validate, validate_companions};
pub use view::{PodExt, RestartPolicy, ephemeral_containers, is_sidecar};
