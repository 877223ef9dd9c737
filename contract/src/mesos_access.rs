//! Which pods may connect to Mesos. Whoever can do so can, by Mesos's defaults, run a task as root on any agent.

use mesolet_config::{Ports, settings};

/// On a Namespace, with the value `true`: its pods may.
pub const LABEL: &str = "k8s.mesosphere.io/mesos-access";
/// In which the scheduler publishes the addresses of Mesos, next to its records of pods.
pub const CONFIG_MAP: &str = "mesos";

settings! {
    #![heading = "Pods' access to Mesos"]
    pub struct MesosAccessOptions {
        /// Refuse pods' connections to Mesos's masters, agents and ZooKeeper
        #[flag(allows_separate_value)]
        close_mesos: bool = true,
        /// Ports that are closed at every address but a pod's; others are closed only where Mesos is known to use them
        mesos_ports: Ports = Ports([5050, 5051].into()),
        /// Namespaces whose pods may connect, as may those of a Namespace labelled k8s.mesosphere.io/mesos-access=true
        #[flag(value_name = "NAME,...", is_comma_separated)]
        mesos_access_namespaces: Vec<String>,
    }
}
