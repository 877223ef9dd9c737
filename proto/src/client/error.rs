//! The clients' errors, and the one place where Mesos's HTTP answers are classified.

use std::time::Duration;

use http::StatusCode;

/// `peer` is the address of the master or agent.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tls(#[from] mesolet_daemon::tls::Error),
    #[error("cannot set up an HTTP client: {0}")]
    Setup(String),
    #[error("cannot reach Mesos at {peer}: {cause}{}", explain_handshake(.cause))]
    Unreachable { peer: String, cause: String },
    #[error("lost the connection to Mesos at {peer}: {cause}")]
    Lost { peer: String, cause: String },
    #[error("Mesos at {peer} has been silent for {limit:?}")]
    Silent { peer: String, limit: Duration },
    #[error("Mesos at {peer} answered {status}{}", explain(*.status, .body))]
    Status { peer: String, status: StatusCode, body: String },
    #[error(
        "the secret would cross the network to {peer} unencrypted; use https://, or give --allow-plaintext-credentials"
    )]
    Plaintext { peer: String },
    #[error(
        "the agent at {peer} answered 401 Unauthorized; agents are not sent the framework's secret, so give \
         --agent-principal and --agent-secret-file from its --http_credentials"
    )]
    AgentCredentials { peer: String },
    #[error("{peer} does not speak the Mesos v1 API: {cause}")]
    Protocol { peer: String, cause: String },
    #[error("Mesos takes calls too slowly: {0} are waiting")]
    Backlog(usize),
}

impl Error {
    /// Whether trying again is futile until somebody changes a setting.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Tls(_) | Self::Setup(_) | Self::Plaintext { .. } | Self::AgentCredentials { .. } => true,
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
    pub(super) fn ends_subscription(&self) -> bool {
        match self {
            Self::Status { status: StatusCode::BAD_REQUEST, body, .. } => body.to_lowercase().contains("stream id"),
            Self::Status { status: StatusCode::FORBIDDEN, .. } => true,
            other => !other.is_permanent(),
        }
    }

    pub fn status(&self) -> Option<StatusCode> {
        match self {
            Self::Status { status, .. } => Some(*status),
            Self::AgentCredentials { .. } => Some(StatusCode::UNAUTHORIZED),
            _ => None,
        }
    }
}

/// Mesos's default ciphers all lack authenticated encryption, and TLS 1.3 is off.
fn explain_handshake(cause: &str) -> &'static str {
    match cause.contains("HandshakeFailure") {
        true => "; Mesos's default ciphers are too old: add ECDHE+AESGCM to its LIBPROCESS_SSL_CIPHERS",
        false => "",
    }
}

fn explain(status: StatusCode, body: &str) -> String {
    let hint = match status {
        StatusCode::UNAUTHORIZED => "; check the principal and secret, or the token",
        _ => "",
    };
    if body.is_empty() { hint.to_owned() } else { format!(": {body}{hint}") }
}
