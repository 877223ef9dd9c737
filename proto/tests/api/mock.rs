//! A server that hands each request to the test, which answers it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use mesolet_proto::{Encoding, Message, recordio};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

pub(crate) struct Mock {
    pub(crate) address: SocketAddr,
    requests: mpsc::Receiver<Request>,
    _server: JoinSet<()>,
}

pub(crate) struct Request {
    /// Counts the server's connections from 0.
    pub(crate) connection: usize,
    pub(crate) path: String,
    pub(crate) headers: HeaderMap,
    body: Bytes,
    answer: oneshot::Sender<Response>,
}

pub(crate) struct Subscription {
    chunks: mpsc::Sender<Bytes>,
    encoding: Encoding,
}

impl Mock {
    pub(crate) async fn start() -> Self {
        Self::start_with(None).await
    }

    pub(crate) async fn start_with(tls: Option<ServerConfig>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tls = tls.map(|config| TlsAcceptor::from(Arc::new(config)));
        Self::run(listener.local_addr().unwrap(), |requests| async move {
            let mut connections = JoinSet::new();
            for number in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                if let Some(tls) = &tls {
                    if let Ok(stream) = tls.accept(stream).await {
                        connections.spawn(serve(stream, number, requests.clone()));
                    }
                } else {
                    connections.spawn(serve(stream, number, requests.clone()));
                }
            }
        })
    }

    /// Its `address` is one where nothing listens.
    pub(crate) fn on_socket(listener: UnixListener) -> Self {
        Self::run(([127, 0, 0, 1], 0).into(), |requests| async move {
            let mut connections = JoinSet::new();
            for number in 0.. {
                connections.spawn(serve(listener.accept().await.unwrap().0, number, requests.clone()));
            }
        })
    }

    fn run<F: Future<Output = ()> + Send + 'static>(
        address: SocketAddr,
        server: impl FnOnce(mpsc::Sender<Request>) -> F,
    ) -> Self {
        let (sender, requests) = mpsc::channel(16);
        Self { address, requests, _server: JoinSet::from_iter([server(sender)]) }
    }

    pub(crate) async fn next(&mut self) -> Request {
        tokio::time::timeout(Duration::from_secs(60), self.requests.recv()).await.expect("no request came").unwrap()
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, connection: usize, requests: mpsc::Sender<Request>) {
    let service = hyper::service::service_fn(|request: http::Request<hyper::body::Incoming>| {
        let requests = requests.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = axum::body::to_bytes(Body::new(body), usize::MAX).await.unwrap();
            let (answer, answered) = oneshot::channel();
            let _ = requests
                .send(Request { connection, path: head.uri.path().to_owned(), headers: head.headers, body, answer })
                .await;
            // A request that the test drops closes the connection.
            answered.await
        }
    });
    let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
}

impl Request {
    fn encoding(&self) -> Encoding {
        assert_eq!(self.headers["accept"], self.headers["content-type"]);
        Encoding::from_media_type(self.headers["accept"].to_str().unwrap()).unwrap()
    }

    pub(crate) fn call<C: Message>(&self) -> C {
        self.encoding().decode(&self.body).unwrap()
    }

    pub(crate) fn answer(self, status: u16, body: &'static str) {
        self.respond((StatusCode::from_u16(status).unwrap(), body));
    }

    pub(crate) fn redirect(self, location: String) {
        self.respond((StatusCode::TEMPORARY_REDIRECT, [("location", location)]));
    }

    pub(crate) fn reply<M: Message + DeserializeOwned>(self, message: Value) {
        let body = self.encoding().encode(&serde_json::from_value::<M>(message).unwrap());
        self.respond(body);
    }

    pub(crate) fn open(self, stream_id: &'static str) -> Subscription {
        let (chunks, mut receiver) = mpsc::channel(16);
        let encoding = self.encoding();
        let body =
            futures::stream::poll_fn(move |cx| receiver.poll_recv(cx).map(|chunk| chunk.map(Ok::<_, Infallible>)));
        self.respond(([("mesos-stream-id", stream_id)], Body::from_stream(body)));
        Subscription { chunks, encoding }
    }

    fn respond(self, response: impl IntoResponse) {
        self.answer.send(response.into_response()).unwrap();
    }
}

impl Subscription {
    pub(crate) fn send<E: Message + DeserializeOwned>(&self, event: Value) {
        self.send_raw(recordio::encode(&self.encoding.encode(&serde_json::from_value::<E>(event).unwrap())));
    }

    pub(crate) fn send_raw(&self, bytes: impl Into<Bytes>) {
        self.chunks.try_send(bytes.into()).unwrap();
    }
}
