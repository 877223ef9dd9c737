//! Clients of the scheduler, executor and operator APIs.
//!
//! `transport` makes one request, `events` reads one subscription, `calls` sends calls in order, and `session` keeps
//! a subscription up. The public clients add what is particular to each API.

mod calls;
mod error;
mod events;
mod executor;
mod operator;
mod scheduler;
mod session;
mod transport;

use std::fmt;
use std::path::PathBuf;

pub use error::Error;
pub use executor::ExecutorClient;
pub use operator::{AgentClient, MasterClient, MasterEvents};
pub use scheduler::SchedulerClient;

use crate::Encoding;
use crate::detect::Masters;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub encoding: Encoding,
    /// For masters, and for an executor's own agent.
    pub auth: Option<Auth>,
    /// For agents' operator API. Any agent can read what it is sent, so it never gets `auth`.
    pub agent_auth: Option<Auth>,
    /// Whether a principal's secret may cross a network with no TLS.
    pub allow_plaintext: bool,
    /// For `https://` addresses. If any file is set, TLS is also used for masters found through ZooKeeper.
    pub tls: mesolet_daemon::tls::Files,
    /// Connect here instead of to the address: an agent's `MESOS_DOMAIN_SOCKET`.
    pub domain_socket: Option<PathBuf>,
}

impl Settings {
    /// Whether to use TLS for agents. Neither ZooKeeper nor an offer says so, so it follows from the masters' settings.
    pub fn uses_tls(&self, masters: &Masters) -> bool {
        masters.is_https() || self.tls != mesolet_daemon::tls::Files::default()
    }

    /// `None` with a bearer token.
    pub fn principal(&self) -> Option<&str> {
        match &self.auth {
            Some(Auth::Basic { principal, .. }) => Some(principal),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub enum Auth {
    Basic { principal: String, secret: String },
    Bearer(String),
}

impl fmt::Debug for Auth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Basic { principal, .. } => {
                f.debug_struct("Basic").field("principal", principal).finish_non_exhaustive()
            }
            Self::Bearer(_) => f.debug_tuple("Bearer").finish_non_exhaustive(),
        }
    }
}

/// The result of polling a subscription.
#[derive(Debug)]
pub enum ClientEvent<Event, Call> {
    /// Heartbeats, and events of a type that this version does not know, are left out.
    Event(Event),
    /// The subscription ended, or an attempt at one failed. Calls not yet answered are dropped. Another attempt
    /// follows.
    Disconnected(Error),
    /// Mesos refused this one call. The subscription goes on.
    Rejected { call: Box<Call>, error: Error },
}

/// Implements `From<payload> for Call`, so that a call's type and its payload cannot disagree.
macro_rules! payloads {
    ($($payload:ident => $field:ident),* $(,)?) => {$(
        impl From<call::$payload> for Call {
            fn from(payload: call::$payload) -> Self {
                Self { r#type: Some(call::Type::$payload.into()), $field: Some(payload), ..Self::default() }
            }
        }
    )*};
}
use payloads;
