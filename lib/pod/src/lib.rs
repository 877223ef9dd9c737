//! The pod, as pure data.
