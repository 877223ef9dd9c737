//! Accepts the console's connections. One port speaks both plain HTTP and TLS, so that health checks and scrapers
//! need no certificate.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use axum::{Extension, Router};
use futures::FutureExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mesolet_daemon::{LocalUsers, connections, tls};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::auth::PeerInfo;

const MAX_CONNECTIONS: usize = 256;
/// The time allowed for the first byte, for the handshake, and for each request's head.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The first byte of a TLS handshake. No HTTP method begins with it.
const TLS_HANDSHAKE_BYTE: u8 = 0x16;

pub(super) struct Certificate {
    files: (PathBuf, PathBuf),
    last_good: Mutex<Arc<ServerConfig>>,
}

impl Certificate {
    /// `files` are the certificate and its key.
    pub(super) fn open(files: (PathBuf, PathBuf)) -> Result<Self, tls::Error> {
        Ok(Self { last_good: Mutex::new(Arc::new(tls::server_config(&files.0, &files.1)?)), files })
    }

    /// The files are read for each handshake, so that a renewal needs no restart.
    fn acceptor(&self) -> TlsAcceptor {
        let mut config = self.last_good.lock().unwrap_or_else(PoisonError::into_inner);
        match tls::server_config(&self.files.0, &self.files.1) {
            Ok(fresh) => *config = Arc::new(fresh),
            Err(error) => tracing::warn!("the operator's port keeps the certificate that it has: {error}"),
        }
        config.clone().into()
    }
}

pub(super) struct Listener {
    pub(super) routes: Router,
    pub(super) users: LocalUsers,
    pub(super) certificate: Option<Certificate>,
}

impl Listener {
    pub(super) async fn run(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let handle = |stream| self.clone().handle_connection(stream).map(drop);
        connections::accept("--listen", listener, MAX_CONNECTIONS, handle).await
    }

    /// `None` if the connection failed, which needs no handling.
    async fn handle_connection(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        _ = stream.set_nodelay(true);
        let mut first = [0];
        timeout(READ_TIMEOUT, stream.peek(&mut first)).await.ok()?.ok()?;
        let (ip, tls) = (stream.peer_addr().ok()?.ip().to_canonical(), first == [TLS_HANDSHAKE_BYTE]);
        let peer = PeerInfo { ip, tls, is_local_user: self.users.opened(&stream) };
        if !tls {
            return self.serve_http(stream, peer).await;
        }
        let stream = timeout(READ_TIMEOUT, self.certificate.as_ref()?.acceptor().accept(stream)).await.ok()?.ok()?;
        self.serve_http(stream, peer).await
    }

    async fn serve_http(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: PeerInfo) -> Option<()> {
        let service = TowerToHyperService::new(self.routes.clone().layer(Extension(peer)));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(READ_TIMEOUT);
        server.serve_connection(TokioIo::new(stream), service).await.ok()
    }
}
