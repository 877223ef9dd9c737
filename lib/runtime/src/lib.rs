//! Containers, shaped like CRI.
