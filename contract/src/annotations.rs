//! The annotations that tie Kubernetes objects to Mesos.

/// On a bound pod: the one task that may run it.
pub const TASK_ID: &str = "k8s.mesosphere.io/task-id";
/// On a bound pod, and on a Node.
pub const AGENT_ID: &str = "k8s.mesosphere.io/agent-id";
/// Written by a pod's owner: the names of container ports, with commas between, that get a host port from the offer.
pub const OFFER_PORTS: &str = "k8s.mesosphere.io/offer-ports";
/// On a Node: the ID of its executor, while it has one.
pub const EXECUTOR_ID: &str = "k8s.mesosphere.io/executor-id";
/// On a Node, from `mesolet node restart`: the ID of an executor that the scheduler is to shut down.
pub const RESTART_EXECUTOR: &str = "k8s.mesosphere.io/restart-executor";
/// On a Node that `mesolet node restart` has cordoned, so that another run removes a cordon that a killed one has left.
pub const RESTART_CORDON: &str = "k8s.mesosphere.io/restart-cordon";
/// On a Node, from `mesolet node restart`. The scheduler removes it, which shows that one is running.
pub const RESTART_PING: &str = "k8s.mesosphere.io/restart-ping";
