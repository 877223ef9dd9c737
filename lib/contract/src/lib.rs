//! What scheduler and executor agree on.
