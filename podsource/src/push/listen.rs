//! A small HTTP server that a slow or idle client cannot hold for long.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mesolet_daemon::connections;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

const MAX_CONNECTIONS: usize = 128;
/// For the handshake, and again for the request's head.
const GREETING: Duration = Duration::from_secs(5);
const WHOLE_REQUEST: Duration = Duration::from_secs(60);

pub(super) fn acceptor(certificate: &Path, key: &Path) -> io::Result<TlsAcceptor> {
    Ok(Arc::new(mesolet_daemon::tls::server_config(certificate, key).map_err(io::Error::other)?).into())
}

pub(super) async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) {
    let answer = |stream| {
        let request = timeout(WHOLE_REQUEST, greet(stream, tls.clone(), router.clone()));
        async { request.await.unwrap_or_default() }
    };
    match connections::accept("the push source", listener, MAX_CONNECTIONS, answer).await {}
}

async fn greet(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    let Some(tls) = tls else { return answer(stream, router).await };
    if let Ok(Ok(stream)) = timeout(GREETING, tls.accept(stream)).await {
        answer(stream, router).await;
    }
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(GREETING).keep_alive(false);
    if let Err(error) = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await {
        tracing::debug!("a connection to the push source failed: {error}");
    }
}
