//! Why the handler of a probe or hook failed. Pods' events quote these messages, which follow upstream's.

use std::io;
use std::time::Duration;

use super::tcp::DialError;

#[derive(Debug, thiserror::Error)]
pub(super) enum HandlerError {
    #[error("the probe has no handler")]
    NoProbeHandler,
    #[error("a hook must be exec, httpGet or sleep")]
    NoHookHandler,
    #[error("the container has no port named {0:?}")]
    UnknownPort(String),
    #[error("invalid port number: {0}")]
    InvalidPort(i32),
    #[error("the pod has no address")]
    NoAddress,
    #[error("{address:?}: {cause}")]
    InvalidAddress { address: String, cause: url::ParseError },
    #[error("header {name:?}: {cause}")]
    InvalidHeader { name: String, cause: http::Error },
    #[error("Get \"{url}\": {cause}")]
    Get { url: String, cause: GetError },
    #[error(transparent)]
    Exec(#[from] mesolet_runtime::Error),
    #[error("its command exited with {0}")]
    ExitCode(i32),
}

#[derive(Debug, thiserror::Error)]
pub(super) enum GetError {
    #[error("the address has no host")]
    NoHost,
    #[error(transparent)]
    Request(#[from] http::Error),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    ServerName(#[from] rustls::pki_types::InvalidDnsNameError),
    #[error("tls: {0}")]
    Tls(io::Error),
    #[error(transparent)]
    Http(#[from] hyper::Error),
    #[error("stopped after {0} redirects")]
    TooManyRedirects(usize),
    #[error("context deadline exceeded (no answer within {0:?})")]
    Timeout(Duration),
}

impl GetError {
    /// Whether the server answered a TLS handshake with something other than TLS, as a plain HTTP server does.
    pub(super) fn is_not_tls(&self) -> bool {
        let Self::Tls(error) = self else { return false };
        let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
        matches!(cause, Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)))
    }
}
