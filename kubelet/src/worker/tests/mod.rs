//! Pods on the fake runtime, through the real pod loop and workers. They need no root and no daemon.
//!
//! Time is paused, so it advances only when every task waits, and back-off or a grace period costs no real time.

mod admitting;
mod failing;
mod harness;
mod measuring;
mod probing;
mod recovering;
mod resizing;
mod starting;
mod stopping;
