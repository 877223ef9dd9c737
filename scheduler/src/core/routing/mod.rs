//! `Core`'s handlers. Each takes an event to the parts that it concerns, and passes on what one part's answer means for
//! the others.

mod agents;
mod offers;
mod pods;
mod tasks;
