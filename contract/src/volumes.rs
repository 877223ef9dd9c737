//! PersistentVolumeClaims that are backed by Mesos's persistent volumes. A PersistentVolume's name is also its
//! persistence ID.

/// The `provisioner` of the StorageClass, and the `csi.driver` of its volumes. No CSI plugin is behind it.
pub const PROVISIONER: &str = "k8s.mesosphere.io";
/// The `container_path` of a task's volumes. Mesos mounts no volume whose path has a slash, and measures that path in
/// its place. So the task holds the volume, but an overfull one cannot make `disk/du` destroy the executor, and the
/// agent's file API does not show its data. Pods use the volume where it lies, in the agent's work directory.
pub const CONTAINER_PATH: &str = "/dev/null";
/// The label, on a reservation made for a claim, that holds the volume's name.
pub const VOLUME_LABEL: &str = "k8s.mesosphere.io/volume";
/// The label, on such a reservation, that holds the framework's ID.
pub const FRAMEWORK_LABEL: &str = "k8s.mesosphere.io/framework-id";
