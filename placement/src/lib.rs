//! Chooses an agent for a pod, or says why none fits.

mod reasons;

/// The names of resources in a reason, and the type of their amounts. Import them from here.
pub use mesolet_proto::resources::{CPUS, DISK, MEM, Scalar as Amount};

pub use self::reasons::{Explanation, Miss, Outlook, explain};

/// An agent's attribute `NAME` is the node label with this prefix and that name.
pub const ATTRIBUTE_PREFIX: &str = "k8s.mesosphere.io/attribute-";
