//! An agent as the master lists it.

use std::net::SocketAddr;

use crate::v1::master::response::get_agents::Agent;

impl Agent {
    /// From its libprocess ID, such as `slave(1)@10.0.0.1:5051`.
    pub fn address(&self) -> Option<SocketAddr> {
        self.pid.as_deref()?.rsplit_once('@')?.1.parse().ok()
    }

    /// In nanoseconds since 1970. It changes whenever the agent or the master has restarted.
    pub fn last_registered_at(&self) -> i64 {
        self.reregistered_time.or(self.registered_time).map_or(0, |time| time.nanoseconds)
    }
}
