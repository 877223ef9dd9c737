//! The console's paths: health, settings, metrics, profiles, and read-only views of the scheduler's state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use mesolet_pod::PodName;
use mesolet_scheduler::inspect::{ActivitySeries, Inspector, Unavailable};
use serde::{Deserialize, Serialize};

use super::auth::{self, AccessPolicy};
use super::dashboard;
use super::search::{Search, UnknownColumn};
use crate::report::{Overview, PodHealth, WhyReport};
use crate::reporter::{ReportError, Reporter};

const DEFAULT_PROFILE_SECONDS: u64 = 30;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Trusted Types make a browser refuse to turn any string into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(super) struct RouteState {
    pub(super) scheduler: Inspector,
    pub(super) reporter: Arc<Reporter>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) profiling: bool,
}

type Shared = State<Arc<RouteState>>;

#[derive(Debug, thiserror::Error)]
enum HttpError {
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error(transparent)]
    Report(#[from] ReportError),
    #[error("not subscribed to a Mesos master")]
    NotSubscribed,
    #[error(transparent)]
    Profile(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    UnknownColumn(#[from] UnknownColumn),
    #[error("profiling is off; start the scheduler with --profiling")]
    ProfilingOff,
    #[error(
        "below /api/v1 are status, state, agents, rollout, offers, tasks, pending, pods/NAMESPACE/NAME and search/LIST"
    )]
    UnknownView,
    #[error("below /api/v1/search are pods, pending and agents")]
    UnknownList,
    #[error("the scheduler knows no such pod")]
    UnknownPod,
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::UnknownColumn(_) => StatusCode::BAD_REQUEST,
            Self::ProfilingOff | Self::UnknownView | Self::UnknownList | Self::UnknownPod => StatusCode::NOT_FOUND,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, format!("{self}\n")).into_response()
    }
}

#[derive(Deserialize)]
struct ProfileQuery {
    seconds: Option<u64>,
}

/// Everything that the dashboard shows, so that it needs one request for each refresh.
#[derive(Serialize)]
struct SearchResponse<'a, P> {
    #[serde(flatten)]
    overview: &'a Overview,
    activity: &'a ActivitySeries,
    #[serde(flatten)]
    page: P,
}

pub(super) fn router(state: RouteState, access: AccessPolicy) -> Router {
    dashboard::routes()
        .route("/configz", get(async |State(state): Shared| Json(state.settings.clone())))
        .route("/debug/pprof/profile", get(profile))
        .route("/api/v1/{view}", get(view))
        .route("/api/v1/search/{list}", get(search))
        .route("/api/v1/pods/{namespace}/{name}", get(why))
        .layer(middleware::from_fn_with_state(Arc::new(access), auth::require_access))
        // These are open to all, for probes and scrapers. They name no pod and no agent.
        .route("/healthz", get(healthy))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .layer(middleware::map_response(add_security_headers))
        .with_state(Arc::new(state))
}

async fn add_security_headers(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// A leader must answer from its own loop, so that one that hangs is not healthy. A standby is always healthy.
async fn healthy(State(state): Shared) -> Result<&'static str, HttpError> {
    match state.scheduler.is_subscribed().await {
        Ok(_) | Err(Unavailable::NotLeading) => Ok("ok\n"),
        Err(error) => Err(error.into()),
    }
}

async fn ready(State(state): Shared) -> Result<&'static str, HttpError> {
    if state.scheduler.is_subscribed().await? { Ok("ok\n") } else { Err(HttpError::NotSubscribed) }
}

async fn metrics(State(state): Shared) -> Result<Response, HttpError> {
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], state.scheduler.metrics().await?).into_response())
}

async fn profile(State(state): Shared, Query(query): Query<ProfileQuery>) -> Result<Vec<u8>, HttpError> {
    if !state.profiling {
        return Err(HttpError::ProfilingOff);
    }
    let length = Duration::from_secs(query.seconds.unwrap_or(DEFAULT_PROFILE_SECONDS));
    mesolet_daemon::profile::cpu(length).await.map_err(|error| HttpError::Profile(error.into()))
}

async fn view(State(state): Shared, Path(view): Path<String>) -> Result<Response, HttpError> {
    let scheduler = &state.scheduler;
    Ok(match view.as_str() {
        "status" => Json(state.reporter.cluster().await?.status()).into_response(),
        "state" => Json(scheduler.dump_state().await?).into_response(),
        "agents" => Json(scheduler.dump_agents().await?).into_response(),
        "rollout" => Json(scheduler.dump_rollout().await?).into_response(),
        "offers" => Json(scheduler.dump_offers().await?).into_response(),
        "tasks" => Json(scheduler.dump_tasks().await?).into_response(),
        "pending" => Json(scheduler.dump_pending_pods().await?).into_response(),
        _ => return Err(HttpError::UnknownView),
    })
}

async fn search(
    State(state): Shared,
    Path(list): Path<String>,
    Query(search): Query<Search>,
) -> Result<Response, HttpError> {
    let cluster = state.reporter.cluster().await?;
    let (overview, activity) = (&cluster.overview, &cluster.activity);
    let pending = cluster.pods.iter().filter(|pod| pod.diagnosis.state == PodHealth::Pending);
    let page = match list.as_str() {
        "pods" => search.run(&cluster.pods, |pod| pod.diagnosis.state.to_string())?,
        "pending" => search.run(pending, |pod| pod.diagnosis.cause.clone())?,
        "agents" => {
            let page = search.run(&cluster.agents, |agent| agent.state.to_string())?;
            return Ok(Json(SearchResponse { overview, activity, page }).into_response());
        }
        _ => return Err(HttpError::UnknownList),
    };
    Ok(Json(SearchResponse { overview, activity, page }).into_response())
}

async fn why(State(state): Shared, Path(name): Path<PodName>) -> Result<Json<WhyReport>, HttpError> {
    state.reporter.why(name).await?.map(Json).ok_or(HttpError::UnknownPod)
}
