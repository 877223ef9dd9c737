//! Connections: so many at most, and none held by a client that says nothing.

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

use super::ServerTls;

const MOST_CONNECTIONS: usize = 512;
const HANDSHAKE: Duration = Duration::from_secs(10);
/// For a request's head, and so also between two requests.
const SILENCE: Duration = Duration::from_secs(30);
const KEEPALIVE_SECONDS: u32 = 60;

/// The certificates that the client showed, not yet verified.
#[derive(Clone, Default)]
pub(super) struct Presented(pub(super) Arc<[CertificateDer<'static>]>);

/// Never returns. Dropping it closes every connection that was not upgraded.
pub(super) async fn accept(listener: TcpListener, tls: Option<watch::Receiver<ServerTls>>, router: Router) {
    let answer = |stream| {
        let acceptor = tls.as_ref().map(|tls| TlsAcceptor::from(tls.borrow().config.clone()));
        greet(stream, acceptor, router.clone())
    };
    match connections::accept("the kubelet's server", listener, MOST_CONNECTIONS, answer).await {}
}

async fn greet(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    _ = stream.set_nodelay(true);
    // A followed log may be silent for days, and nothing else would tell that its reader's machine has gone.
    _ = setsockopt(&stream, sockopt::KeepAlive, &true);
    _ = setsockopt(&stream, sockopt::TcpKeepIdle, &KEEPALIVE_SECONDS);
    let Some(tls) = tls else { return answer(stream, Presented::default(), router).await };
    match tokio::time::timeout(HANDSHAKE, tls.accept(stream)).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(stream) => {
            let presented = Presented(stream.get_ref().1.peer_certificates().unwrap_or_default().into());
            answer(stream, presented, router).await;
        }
        Err(error) => tracing::debug!("a TLS handshake with the kubelet's server failed: {error}"),
    }
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, presented: Presented, router: Router) {
    let service = TowerToHyperService::new(Extension(presented).layer(router));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(SILENCE);
    if let Err(error) = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await {
        tracing::debug!("a connection to the kubelet's server failed: {error}");
    }
}
