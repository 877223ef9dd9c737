//! The console's paths: health, settings, metrics, profiles, and read-only views of the scheduler's state.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use mesolet_pod::NamespacedName;
use mesolet_scheduler::inspect::{ActivitySeries, Unavailable};
use serde::{Deserialize, Serialize};

use super::auth::{self, AccessPolicy};
use super::search::{Search, UnknownColumn};
use crate::report::{Overview, PodHealth, WhyReport};
use crate::reporter::{ClusterReport, Reporter};

const DEFAULT_PROFILE_SECONDS: u64 = 30;
const VIEWS: &str =
    "below /api/v1 are status, state, agents, rollout, offers, tasks, pending, pods/NAMESPACE/NAME and search/LIST";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Trusted Types make a browser refuse to turn any string into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
/// The path, type and text of the dashboard's files. They are served as they are: there is no build step.
const DASHBOARD: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("dashboard/index.html")),
    ("/ui/style.css", "text/css; charset=utf-8", include_str!("dashboard/style.css")),
    ("/ui/icon.svg", "image/svg+xml", include_str!("dashboard/icon.svg")),
    ("/ui/app.js", SCRIPT, include_str!("dashboard/app.js")),
    ("/ui/dom.js", SCRIPT, include_str!("dashboard/dom.js")),
    ("/ui/parts.js", SCRIPT, include_str!("dashboard/parts.js")),
    ("/ui/overview.js", SCRIPT, include_str!("dashboard/overview.js")),
    ("/ui/lists.js", SCRIPT, include_str!("dashboard/lists.js")),
    ("/ui/detail.js", SCRIPT, include_str!("dashboard/detail.js")),
];

pub(super) struct RouteState {
    pub(super) reporter: Arc<Reporter>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) profiling: bool,
}

type Shared = State<Arc<RouteState>>;

/// An answer other than 200, with its line of text. `?` turns any error into 503.
struct HttpError(StatusCode, String);

impl<E: Display> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, self.1 + "\n").into_response()
    }
}

fn not_found(text: &str) -> HttpError {
    HttpError(StatusCode::NOT_FOUND, text.to_owned())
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
    let mut routes = Router::new();
    for (path, kind, text) in DASHBOARD {
        routes = routes.route(path, get(move || async move { ([(header::CONTENT_TYPE, kind)], text) }));
    }
    routes
        .route("/configz", get(async |State(state): Shared| Json(state.settings.clone())))
        .route("/debug/pprof/profile", get(profile))
        .route("/api/v1/{view}", get(view))
        .route("/api/v1/search/{list}", get(search))
        .route("/api/v1/pods/{namespace}/{name}", get(why))
        .layer(middleware::from_fn_with_state(Arc::new(access), auth::authorize))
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
    match state.reporter.scheduler.is_subscribed().await {
        Ok(_) | Err(Unavailable::NotLeading) => Ok("ok\n"),
        Err(error) => Err(error.into()),
    }
}

async fn ready(State(state): Shared) -> Result<&'static str, HttpError> {
    let is_subscribed = state.reporter.scheduler.is_subscribed().await?;
    if is_subscribed { Ok("ok\n") } else { Err("not subscribed to a Mesos master".into()) }
}

async fn metrics(State(state): Shared) -> Result<Response, HttpError> {
    Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], state.reporter.scheduler.metrics().await?).into_response())
}

async fn profile(State(state): Shared, Query(query): Query<ProfileQuery>) -> Result<Vec<u8>, HttpError> {
    if !state.profiling {
        return Err(not_found("profiling is off; start the scheduler with --profiling"));
    }
    let length = Duration::from_secs(query.seconds.unwrap_or(DEFAULT_PROFILE_SECONDS));
    Ok(mesolet_daemon::profile::cpu(length).await?)
}

async fn view(State(state): Shared, Path(view): Path<String>) -> Result<Response, HttpError> {
    let scheduler = &state.reporter.scheduler;
    Ok(match view.as_str() {
        "status" => Json(state.reporter.cluster().await?.status()).into_response(),
        "state" => Json(scheduler.dump_state().await?).into_response(),
        "agents" => Json(scheduler.dump_agents().await?).into_response(),
        "rollout" => Json(scheduler.dump_rollout().await?).into_response(),
        "offers" => Json(scheduler.dump_offers().await?).into_response(),
        "tasks" => Json(scheduler.dump_tasks().await?).into_response(),
        "pending" => Json(scheduler.dump_pending_pods().await?).into_response(),
        _ => return Err(not_found(VIEWS)),
    })
}

async fn search(State(state): Shared, Path(list): Path<String>, search: Query<Search>) -> Result<Response, HttpError> {
    let cluster = state.reporter.cluster().await?;
    let pending = cluster.pods.iter().filter(|pod| pod.diagnosis.state == PodHealth::Pending);
    match list.as_str() {
        "pods" => with_overview(&cluster, search.run(&cluster.pods, |pod| pod.diagnosis.state.to_string())),
        "pending" => with_overview(&cluster, search.run(pending, |pod| pod.diagnosis.cause.clone())),
        "agents" => with_overview(&cluster, search.run(&cluster.agents, |agent| agent.state.to_string())),
        _ => Err(not_found("below /api/v1/search are pods, pending and agents")),
    }
}

fn with_overview(cluster: &ClusterReport, page: Result<impl Serialize, UnknownColumn>) -> Result<Response, HttpError> {
    let page = page.map_err(|error| HttpError(StatusCode::BAD_REQUEST, error.to_string()))?;
    Ok(Json(SearchResponse { overview: &cluster.overview, activity: &cluster.activity, page }).into_response())
}

async fn why(State(state): Shared, Path(name): Path<NamespacedName>) -> Result<Json<WhyReport>, HttpError> {
    state.reporter.why(name).await?.map(Json).ok_or_else(|| not_found("the scheduler knows no such pod"))
}
