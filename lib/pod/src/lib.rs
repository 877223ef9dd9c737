//! The pod, as pure data.

mod bundle;
mod ids;
mod qos;
mod quantity;
pub mod requests;
mod units;
mod view;

pub use bundle::{Bundle, Companions};
pub use ids::{InvalidUid, PodName, PodUid};
pub use qos::QosClass;
pub use quantity::{InvalidQuantity, Quantity};
pub use units::{Bytes, Mebibytes, Millicpus};
pub use view::{PodExt, RestartPolicy, is_sidecar};
