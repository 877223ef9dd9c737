//! Why a source of manifests cannot be opened.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use mesolet_daemon::tls;
use mesolet_daemon::token::BearerToken;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{}: {cause}; remove it to start without the source's last good pods", path.display())]
    UnusableStore { path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync> },
    #[error(transparent)]
    Tls(#[from] tls::Error),
    #[error(transparent)]
    Client(#[from] reqwest::Error),
    #[error("it must be a URL that starts with http:// or https://")]
    ManifestUrl,
    #[error("etcd server {0:?}: write it as http://host:port or https://host:port")]
    EtcdUrl(String),
    #[error("etcd server {0:?}: certificates are given, but plain HTTP would not use them; write https://")]
    UnusedCertificates(String),
    #[error(
        "{}: the token must be one word of at least {} characters; try `openssl rand -hex 32`",
        .0.display(),
        BearerToken::MIN_LENGTH
    )]
    WeakToken(PathBuf),
    #[error(
        "beyond loopback the token, which is worth root on this node, would cross the network unencrypted; \
         give --push-cert-file and --push-key-file"
    )]
    PlaintextToken,
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
}

impl OpenError {
    /// For `map_err`: adds the path to an I/O error.
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }
}
