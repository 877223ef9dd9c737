//! The Mesos side of a node.
