//! A Kubernetes control plane as data.
