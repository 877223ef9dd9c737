//! PersistentVolumeClaims that are backed by Mesos's persistent volumes. One name serves as the PersistentVolume's, the
//! persistence ID, and the path in the sandbox, which must be unique there and have no slash.

/// The `provisioner` of the StorageClass, and the `csi.driver` of its volumes. No CSI plugin is behind it.
pub const PROVISIONER: &str = "k8s.mesosphere.io";
/// The label, on a reservation made for a claim, that holds the volume's name.
pub const VOLUME_LABEL: &str = "k8s.mesosphere.io/volume";
/// The label, on such a reservation, that holds the framework's ID.
pub const FRAMEWORK_LABEL: &str = "k8s.mesosphere.io/framework-id";
