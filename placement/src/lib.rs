//! Chooses an agent for a pod, or says why none fits.
