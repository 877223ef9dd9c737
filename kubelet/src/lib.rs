//! Makes one machine run a set of pods.
