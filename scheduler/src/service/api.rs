//! The operator's port: health, settings, metrics, profiles, and a read-only view of the scheduler's state.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use super::metrics::Metrics;
use crate::Error;
use crate::core::PodState;
use crate::roster::Roster;

const MAX_WAITING: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);
const DEFAULT_PROFILE_SECONDS: u64 = 30;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Run inside the scheduler's loop, which owns all state.
type Question = Box<dyn FnOnce(&Roster) + Send>;
type Refusal = (StatusCode, String);

/// It answers from the start, so that a scheduler that stands by can be seen to be healthy.
pub struct Console {
    address: SocketAddr,
    shared: Arc<Shared>,
    questions: mpsc::Receiver<Question>,
    _server: AbortOnDropHandle<io::Result<()>>,
}

struct Shared {
    ask: mpsc::Sender<Question>,
    leading: AtomicBool,
    settings: BTreeMap<String, String>,
    profiling: bool,
    metrics: Metrics,
}

#[derive(Deserialize)]
struct ProfileQuery {
    seconds: Option<u64>,
}

impl Console {
    /// `settings` are served as they are, so they must hold no secret.
    pub async fn start(
        address: SocketAddr,
        settings: BTreeMap<String, String>,
        profiling: bool,
    ) -> Result<Self, Error> {
        let failed = |cause| Error::Listen { address, flag: "--listen", cause };
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        tracing::info!("listening on {address}");
        let (ask, questions) = mpsc::channel(MAX_WAITING);
        let shared =
            Arc::new(Shared { ask, leading: AtomicBool::new(false), settings, profiling, metrics: Metrics::new() });
        let routes = Router::new()
            .route("/healthz", get(healthy))
            .route("/readyz", get(ready))
            .route("/configz", get(async |State(shared): State<Arc<Shared>>| Json(shared.settings.clone())))
            .route("/metrics", get(metrics))
            .route("/debug/pprof/profile", get(profile))
            .route("/api/v1/{part}", get(part))
            .with_state(shared.clone());
        let server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, routes).into_future()));
        Ok(Self { address, shared, questions, _server: server })
    }

    pub(super) fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    /// From the first call on, the scheduler counts as leading. Cancel-safe.
    pub(super) async fn next_question(&mut self) -> Option<Question> {
        self.shared.leading.store(true, Ordering::Relaxed);
        self.questions.recv().await
    }
}

impl Shared {
    fn leads(&self) -> bool {
        self.leading.load(Ordering::Relaxed)
    }

    async fn ask<T: Send + 'static>(&self, question: impl FnOnce(&Roster) -> T + Send + 'static) -> Result<T, Refusal> {
        if !self.leads() {
            return Err(unavailable("this scheduler is standing by, or still starting; ask the leader"));
        }
        let (reply, answer) = oneshot::channel();
        let asked = self.ask.try_send(Box::new(move |roster| drop(reply.send(question(roster)))));
        let answer = async { asked.ok().and(tokio::time::timeout(PATIENCE, answer).await.ok())?.ok() };
        answer.await.ok_or_else(|| unavailable("the scheduler is not keeping up"))
    }
}

fn unavailable(cause: &str) -> Refusal {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{cause}\n"))
}

/// A leader's answer comes from its own loop, so one that hangs is not healthy.
async fn healthy(State(shared): State<Arc<Shared>>) -> Result<&'static str, Refusal> {
    if shared.leads() { shared.ask(|_| "ok\n").await } else { Ok("ok\n") }
}

async fn ready(State(shared): State<Arc<Shared>>) -> Result<&'static str, Refusal> {
    let subscribed = shared.ask(|roster| roster.core.is_subscribed()).await?;
    subscribed.then_some("ok\n").ok_or_else(|| unavailable("not subscribed to a Mesos master"))
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<Response, Refusal> {
    let counts = if shared.leads() { Some(shared.ask(|roster| roster.core.counts()).await?) } else { None };
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], shared.metrics.encode(counts)).into_response())
}

async fn profile(State(shared): State<Arc<Shared>>, Query(query): Query<ProfileQuery>) -> Result<Vec<u8>, Refusal> {
    if !shared.profiling {
        return Err((StatusCode::NOT_FOUND, "profiling is off; start the scheduler with --profiling\n".to_owned()));
    }
    let length = Duration::from_secs(query.seconds.unwrap_or(DEFAULT_PROFILE_SECONDS));
    mesolet_daemon::profile::cpu(length).await.map_err(|error| unavailable(&error.to_string()))
}

async fn part(State(shared): State<Arc<Shared>>, Path(part): Path<String>) -> Result<Response, Refusal> {
    Ok(match part.as_str() {
        "state" => Json(shared.ask(Roster::view).await?).into_response(),
        "agents" => Json(shared.ask(|roster| roster.core.agent_views()).await?).into_response(),
        "offers" => Json(shared.ask(|roster| roster.core.offer_views()).await?).into_response(),
        "tasks" => Json(shared.ask(Roster::view).await?.tasks).into_response(),
        "pending" => {
            let mut pods = shared.ask(Roster::view).await?.pods;
            pods.retain(|pod| pod.state == PodState::Pending);
            Json(pods).into_response()
        }
        _ => (StatusCode::NOT_FOUND, "below /api/v1 are state, agents, offers, tasks and pending\n").into_response(),
    })
}
