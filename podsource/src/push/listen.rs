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
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

const MAX_CONNECTIONS: usize = 128;
/// For the handshake, and again for the request's head.
const GREETING: Duration = Duration::from_secs(5);
const WHOLE_REQUEST: Duration = Duration::from_secs(60);

pub(super) fn acceptor(certificate: &Path, key: &Path) -> io::Result<TlsAcceptor> {
    let unusable =
        |path: &Path, cause: &dyn std::error::Error| io::Error::other(format!("{}: {cause}", path.display()));
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|error| unusable(certificate, &error))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, &error))?;
    mesolet_daemon::tls::install_provider();
    let provider = CryptoProvider::get_default().ok_or_else(|| io::Error::other("no TLS provider is installed"))?;
    let config = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key));
    Ok(Arc::new(config.map_err(|error| unusable(certificate, &error))?).into())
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
