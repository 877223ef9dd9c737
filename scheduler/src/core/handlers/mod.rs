//! `Core`'s handlers. Each updates the parts of the core that an event concerns, such as the task table and the queue.
//! The parts themselves are in the modules of `core`, some under the same names as these.

mod admission;
mod agents;
mod drains;
mod growth;
mod offers;
mod pods;
mod readiness;
mod service_ports;
mod shared_ports;
mod starts;
mod sweeps;
mod tasks;
