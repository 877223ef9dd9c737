//! A whole Kubernetes cluster on this machine.

mod control_plane;
mod pki;

pub use control_plane::ControlPlane;
