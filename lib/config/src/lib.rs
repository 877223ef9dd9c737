//! A node's settings, as data.
