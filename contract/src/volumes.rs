//! PersistentVolumeClaims that are backed by Mesos's persistent volumes. A PersistentVolume's name is also its
//! persistence ID and its path in the sandbox, so it must be unique there and have no slash.

/// The `provisioner` of the StorageClass, and the `csi.driver` of its volumes. No CSI plugin is behind it.
pub const PROVISIONER: &str = "k8s.mesosphere.io";
/// The label, on a reservation made for a claim, that holds the volume's name.
pub const VOLUME_LABEL: &str = "k8s.mesosphere.io/volume";
/// The label, on such a reservation, that holds the framework's ID.
pub const FRAMEWORK_LABEL: &str = "k8s.mesosphere.io/framework-id";
