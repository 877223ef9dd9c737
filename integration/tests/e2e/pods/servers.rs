//! What the test image cannot serve: HTTPS, gRPC and manifests. Each server ends when it is dropped.

use std::net::TcpListener;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Response};
use axum::routing::{get, post};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsAcceptor;

pub(super) fn manifests(listener: TcpListener, text: &'static str) -> Runtime {
    serve(listener, Router::new().route("/", get(text)), None)
}

/// With a self-signed certificate for another name. Only `/ok` exists.
pub(super) fn https(listener: TcpListener) -> Runtime {
    let made = rcgen::generate_simple_self_signed(["other.test".to_owned()]).unwrap();
    let key = made.signing_key.serialize_der().try_into().unwrap();
    let config = rustls::ServerConfig::builder_with_provider(mesolet_daemon::tls::insecure().crypto_provider().clone());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let mut config = config.with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    serve(listener, Router::new().route("/ok", get("ok")), Some(Arc::new(config).into()))
}

/// The health service, for which only the service `down` is not serving.
pub(super) fn grpc(listener: TcpListener) -> Runtime {
    let check = async |request: Bytes| {
        let status = if request.ends_with(b"\x0a\x04down") { 2 } else { 1 };
        let ok = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), HeaderValue::from(0))]);
        let body = Full::new(Bytes::from(vec![0, 0, 0, 0, 2, 8, status])).with_trailers(async { Some(Ok(ok)) });
        Response::builder().header("content-type", "application/grpc").body(body).unwrap()
    };
    serve(listener, Router::new().route("/grpc.health.v1.Health/Check", post(check)), None)
}

fn serve(listener: TcpListener, routes: Router, tls: Option<TlsAcceptor>) -> Runtime {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    listener.set_nonblocking(true).unwrap();
    runtime.spawn(async move {
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            let (service, tls) = (TowerToHyperService::new(routes.clone()), tls.clone());
            tokio::spawn(async move {
                let server = auto::Builder::new(TokioExecutor::new());
                match tls {
                    Some(tls) => server.serve_connection(TokioIo::new(tls.accept(stream).await?), service).await,
                    None => server.serve_connection(TokioIo::new(stream), service).await,
                }
            });
        }
    });
    runtime
}
