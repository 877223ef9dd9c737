//! A small HTTP server that a slow or idle client cannot hold for long.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mesolet_daemon::{connections, tls};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

const MAX_CONNECTIONS: usize = 128;
/// For the TLS handshake, and again for the request's headers.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, tls::Error> {
    Ok(Arc::new(tls::server_config(certificate, key)?).into())
}

pub(super) async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) {
    let answer = |stream| {
        let request = timeout(REQUEST_TIMEOUT, serve_connection(stream, tls.clone(), router.clone()));
        async { request.await.unwrap_or_default() }
    };
    match connections::accept("the push source", listener, MAX_CONNECTIONS, answer).await {}
}

async fn serve_connection(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    let Some(tls) = tls else { return serve_http(stream, router).await };
    if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
        serve_http(stream, router).await;
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT).keep_alive(false);
    if let Err(error) = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await {
        tracing::debug!("a connection to the push source failed: {error}");
    }
}
