//! The operator's port: health, and a read-only view of pods and tasks.

use std::io;
use std::net::SocketAddr;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::Error;
use crate::core::View;

const MAX_WAITING: usize = 16;

type Questions = mpsc::Sender<oneshot::Sender<View>>;
type Refusal = (StatusCode, &'static str);

pub(super) struct Api {
    questions: mpsc::Receiver<oneshot::Sender<View>>,
    _server: AbortOnDropHandle<io::Result<()>>,
}

impl Api {
    pub(super) async fn start(address: SocketAddr) -> Result<Self, Error> {
        let failed = |cause| Error::Listen { address, flag: "--listen", cause };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        tracing::info!("listening on {}", listener.local_addr().map_err(failed)?);
        let (ask, questions) = mpsc::channel(MAX_WAITING);
        let routes = Router::new()
            .route("/healthz", get(healthy))
            .route("/readyz", get(ready))
            .route("/api/v1/state", get(async |State(ask): State<Questions>| view(&ask).await.map(Json)))
            .with_state(ask);
        Ok(Self {
            questions,
            _server: AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future())),
        })
    }

    pub(super) async fn next_question(&mut self) -> Option<oneshot::Sender<View>> {
        self.questions.recv().await
    }
}

async fn view(ask: &Questions) -> Result<View, Refusal> {
    let (reply, answer) = oneshot::channel();
    ask.try_send(reply).or(Err((StatusCode::SERVICE_UNAVAILABLE, "the scheduler is not keeping up\n")))?;
    answer.await.or(Err((StatusCode::SERVICE_UNAVAILABLE, "the scheduler is stopping\n")))
}

/// The answer comes from the scheduler's own loop, so one that hangs is not healthy.
async fn healthy(State(ask): State<Questions>) -> Result<&'static str, Refusal> {
    view(&ask).await.map(|_| "ok\n")
}

async fn ready(State(ask): State<Questions>) -> Result<&'static str, Refusal> {
    let subscribed = view(&ask).await?.subscribed;
    subscribed.then_some("ok\n").ok_or((StatusCode::SERVICE_UNAVAILABLE, "not subscribed to a Mesos master\n"))
}
