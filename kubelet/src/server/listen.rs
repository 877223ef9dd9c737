//! Accepts connections over TLS, limits their number, and closes those of silent clients.

use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mesolet_daemon::connections;
use nix::sys::socket::{setsockopt, sockopt};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tower::Layer;

use super::tls::ServerTls;

const MAX_CONNECTIONS: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also limits the idle time between two requests.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE_SECONDS: u32 = 60;

/// The client's certificate chain, not yet verified.
#[derive(Clone, Default)]
pub(super) struct PeerCertificates(pub(super) Arc<[CertificateDer<'static>]>);

/// Never returns. Dropping it closes every connection that was not upgraded.
pub(super) async fn accept(listener: TcpListener, tls: Option<watch::Receiver<ServerTls>>, router: Router) {
    let handle = |stream| {
        let acceptor = tls.as_ref().map(|tls| TlsAcceptor::from(tls.borrow().config.clone()));
        serve_connection(stream, acceptor, router.clone())
    };
    match connections::accept("the kubelet's server", listener, MAX_CONNECTIONS, handle).await {}
}

async fn serve_connection(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    _ = stream.set_nodelay(true);
    // A followed log may be silent for days, and only a keepalive would detect that the client's machine is gone.
    _ = setsockopt(&stream, sockopt::KeepAlive, &true);
    _ = setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS);
    let Some(tls) = tls else { return serve_http(stream, PeerCertificates::default(), router).await };
    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await;
    match handshake.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(stream) => {
            let peer = PeerCertificates(stream.get_ref().1.peer_certificates().unwrap_or_default().into());
            serve_http(stream, peer, router).await;
        }
        Err(error) => tracing::debug!("a TLS handshake with the kubelet's server failed: {error}"),
    }
}

async fn serve_http(io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, peer: PeerCertificates, router: Router) {
    let service = TowerToHyperService::new(Extension(peer).layer(router));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_READ_TIMEOUT);
    if let Err(error) = server.serve_connection(TokioIo::new(io), service).with_upgrades().await {
        tracing::debug!("a connection to the kubelet's server failed: {error}");
    }
}
