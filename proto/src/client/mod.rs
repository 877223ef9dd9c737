//! Clients of the scheduler, executor and operator APIs.
//!
//! `transport` makes one request, and `session` keeps a subscription up. The public clients add what is particular to
//! each API. `own_agent` has an executor's settings.

mod executor;
mod operator;
mod own_agent;
mod scheduler;
mod session;
mod transport;

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::time::Duration;

use http::StatusCode;

pub use self::executor::ExecutorClient;
pub use self::operator::{AgentClient, MasterClient, MasterEvents};
pub use self::own_agent::OwnAgent;
pub use self::scheduler::SchedulerClient;
use crate::Encoding;
use crate::acl::Acl;
use crate::detect::Masters;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub encoding: Encoding,
    /// For masters, and for an executor's own agent.
    pub auth: Option<Auth>,
    /// For agents' operator API. Any agent can read what it is sent, so it never gets `auth`.
    pub agent_auth: Option<Auth>,
    /// Whether a secret or a token may cross a network with no TLS.
    pub allow_plaintext: bool,
    /// For `https://` addresses. If any file is set, TLS is also used for masters found through ZooKeeper.
    pub tls: mesolet_daemon::tls::Files,
    /// Set for an executor, whose agent shares those files and is dialled by its IP address.
    pub local_server: Option<mesolet_daemon::tls::LocalServer>,
    /// Connect here instead of to the address: an agent's `MESOS_DOMAIN_SOCKET`.
    pub domain_socket: Option<PathBuf>,
}

impl Settings {
    /// Whether to use TLS for agents. Neither ZooKeeper nor an offer says so, so it follows from the masters' settings.
    pub fn uses_tls(&self, masters: &Masters) -> bool {
        masters.is_https() || self.tls != mesolet_daemon::tls::Files::default()
    }

    /// `None` with no credentials, and with a token whose principal was not named.
    pub fn principal(&self) -> Option<&str> {
        self.auth.as_ref()?.principal()
    }
}

#[derive(Clone)]
pub enum Auth {
    Basic {
        principal: String,
        secret: String,
    },
    Bearer(String),
    /// A bearer token that is read for each request, so that it can be replaced. Only Mesos can tell whose it is.
    TokenFile {
        path: PathBuf,
        principal: Option<String>,
    },
}

impl Auth {
    pub fn principal(&self) -> Option<&str> {
        match self {
            Self::Basic { principal, .. } => Some(principal),
            Self::TokenFile { principal, .. } => principal.as_deref(),
            Self::Bearer(_) => None,
        }
    }
}

impl fmt::Debug for Auth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Basic { principal, .. } => {
                f.debug_struct("Basic").field("principal", principal).finish_non_exhaustive()
            }
            Self::Bearer(_) => f.debug_tuple("Bearer").finish_non_exhaustive(),
            Self::TokenFile { path, principal } => {
                f.debug_struct("TokenFile").field("path", path).field("principal", principal).finish()
            }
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

type Result<T, E = Error> = std::result::Result<T, E>;

/// The one place where Mesos's HTTP answers are classified. `peer` is the address of the master or agent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tls(#[from] mesolet_daemon::tls::Error),
    #[error("cannot set up an HTTP client: {0}")]
    Setup(String),
    /// Not permanent, since the file may be in the middle of its replacement.
    #[error("cannot read the token in {}: {cause}", .path.display())]
    TokenFile { path: PathBuf, cause: std::io::Error },
    #[error("cannot reach Mesos at {peer}: {cause}{}", explain_handshake(.cause))]
    Unreachable { peer: String, cause: String },
    #[error("lost the connection to Mesos at {peer}: {cause}")]
    Lost { peer: String, cause: String },
    #[error("Mesos at {peer} has been silent for {limit:?}")]
    Silent { peer: String, limit: Duration },
    #[error("Mesos at {peer} answered {status}{}", explain(*.status, .body))]
    Status { peer: String, status: StatusCode, body: String },
    #[error("Mesos at {peer} answered 403 Forbidden; {}", .acl.advice())]
    Forbidden { peer: String, acl: Acl },
    #[error(
        "the secret would cross the network to {peer} unencrypted; use https://, or give --allow-plaintext-credentials"
    )]
    Plaintext { peer: String },
    #[error(
        "the agent at {peer} answered 401 Unauthorized; agents are not sent the framework's secret, so give \
         --agent-principal and --agent-secret-file from its --http_credentials, or --agent-token-file"
    )]
    AgentCredentials { peer: String },
    #[error("{peer} does not speak the Mesos v1 API: {cause}")]
    Protocol { peer: String, cause: String },
    #[error("Mesos takes calls too slowly: {0} are waiting")]
    Backlog(usize),
}

impl Error {
    fn lost(server: &impl Display, cause: impl Display) -> Self {
        Self::Lost { peer: server.to_string(), cause: cause.to_string() }
    }

    fn protocol(server: &impl Display, cause: impl Display) -> Self {
        Self::Protocol { peer: server.to_string(), cause: cause.to_string() }
    }

    /// Turns a 403 into the error that names the ACL of the call.
    fn naming(self, acl: Option<Acl>) -> Self {
        match (self, acl) {
            // A refusal by an ACL gives no reason. Any other does, as when the local Mesos does not trust the caller.
            (Self::Status { peer, status: StatusCode::FORBIDDEN, body }, Some(acl))
                if is_bare(StatusCode::FORBIDDEN, &body) =>
            {
                Self::Forbidden { peer, acl }
            }
            (error, _) => error,
        }
    }

    /// Whether trying again is futile until somebody changes a setting.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Tls(_) | Self::Setup(_) | Self::Plaintext { .. } | Self::AgentCredentials { .. } => true,
            Self::Forbidden { .. } => true,
            // A master or agent that is starting answers 404 until its routes are in place.
            Self::Status { status, .. } => status.is_client_error() && !matches!(status.as_u16(), 404 | 408 | 429),
            _ => false,
        }
    }

    /// Whether Mesos rejected the credentials, or its ACLs do not allow the call.
    pub fn is_denied(&self) -> bool {
        matches!(self.status(), Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
    }

    /// Whether a call that failed like this means that the subscription is over. 403 is "not subscribed". A stale
    /// stream ID gets the same 400 as a malformed call, so only the text tells them apart.
    fn ends_subscription(&self) -> bool {
        match self {
            Self::Status { status: StatusCode::BAD_REQUEST, body, .. } => body.to_lowercase().contains("stream id"),
            Self::Status { status: StatusCode::FORBIDDEN, .. } => true,
            other => !other.is_permanent(),
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Status { status, .. } => Some(*status),
            Self::Forbidden { .. } => Some(StatusCode::FORBIDDEN),
            Self::AgentCredentials { .. } => Some(StatusCode::UNAUTHORIZED),
            _ => None,
        }
    }
}

/// Mesos's default ciphers all lack authenticated encryption, and TLS 1.3 is off.
fn explain_handshake(cause: &str) -> &'static str {
    let advice = "; Mesos's default ciphers are too old: add ECDHE+AESGCM to its LIBPROCESS_SSL_CIPHERS";
    if cause.contains("HandshakeFailure") { advice } else { "" }
}

/// With nothing to say, Mesos repeats the status as the body: `403 Forbidden.`
fn is_bare(status: StatusCode, body: &str) -> bool {
    body.is_empty() || body.strip_suffix('.') == Some(&status.to_string())
}

fn explain(status: StatusCode, body: &str) -> String {
    let hint = if status == StatusCode::UNAUTHORIZED {
        "; give a principal and secret, or a token, that it accepts"
    } else {
        ""
    };
    if is_bare(status, body) { hint.to_owned() } else { format!(": {body}{hint}") }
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
