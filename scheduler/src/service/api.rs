//! The paths of the operator's port: health, settings, metrics, profiles, and read-only views of the scheduler's state.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use mesolet_pod::PodName;
use serde::{Deserialize, Serialize};

use super::activity::Series;
use super::console::{Refusal, Shared, unavailable};
use super::dashboard;
use super::guard::{self, Guard};
use super::search::Search;
use crate::core::PodState;
use crate::operator::{self, Overview, Why};

const DEFAULT_PROFILE_SECONDS: u64 = 30;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Trusted Types make a browser refuse to turn any string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(Deserialize)]
struct ProfileQuery {
    seconds: Option<u64>,
}

/// All that the dashboard shows at once.
#[derive(Serialize)]
struct Found<'a, P> {
    #[serde(flatten)]
    overview: &'a Overview,
    activity: &'a Series,
    #[serde(flatten)]
    page: P,
}

pub(super) fn routes(shared: Arc<Shared>, guard: Guard) -> Router {
    dashboard::routes()
        .route("/configz", get(async |State(shared): State<Arc<Shared>>| Json(shared.settings.clone())))
        .route("/debug/pprof/profile", get(profile))
        .route("/api/v1/{part}", get(part))
        .route("/api/v1/search/{list}", get(search))
        .route("/api/v1/pods/{namespace}/{name}", get(why))
        .layer(middleware::from_fn_with_state(Arc::new(guard), guard::admit))
        // These name no pod and no agent, and are for probes and scrapers.
        .route("/healthz", get(healthy))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .layer(middleware::map_response(harden))
        .with_state(shared)
}

async fn harden(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

/// A leader's answer comes from its own loop, so one that hangs is not healthy.
async fn healthy(State(shared): State<Arc<Shared>>) -> Result<&'static str, Refusal> {
    if shared.leads() { shared.ask(|_| "ok\n").await } else { Ok("ok\n") }
}

async fn ready(State(shared): State<Arc<Shared>>) -> Result<&'static str, Refusal> {
    let subscribed = shared.ask(|inside| inside.roster.core.is_subscribed()).await?;
    subscribed.then_some("ok\n").ok_or_else(|| unavailable("not subscribed to a Mesos master"))
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<Response, Refusal> {
    let counts = if shared.leads() { Some(shared.ask(|inside| inside.roster.core.counts()).await?) } else { None };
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
    let view = || shared.ask(|inside| inside.roster.view());
    Ok(match part.as_str() {
        "status" => Json(shared.lookout()?.scene(&shared).await?.status()).into_response(),
        "state" => Json(view().await?).into_response(),
        "agents" => Json(shared.ask(|inside| inside.roster.core.agent_views()).await?).into_response(),
        "rollout" => Json(shared.ask(|inside| inside.roster.core.rollout_counts()).await?).into_response(),
        "offers" => Json(shared.ask(|inside| inside.roster.core.offer_views()).await?).into_response(),
        "tasks" => Json(view().await?.tasks).into_response(),
        "pending" => {
            let mut pods = view().await?.pods;
            pods.retain(|pod| pod.state == PodState::Pending);
            Json(pods).into_response()
        }
        _ => {
            return Err(not_found(
                "below /api/v1 are status, state, agents, rollout, offers, tasks, pending, pods/NAMESPACE/NAME and search/LIST",
            ));
        }
    })
}

async fn search(
    State(shared): State<Arc<Shared>>,
    Path(list): Path<String>,
    Query(search): Query<Search>,
) -> Result<Response, Refusal> {
    let scene = shared.lookout()?.scene(&shared).await?;
    let (overview, activity) = (&scene.overview, &scene.activity);
    let pending = scene.pods.iter().filter(|pod| pod.diagnosis.state == operator::State::Pending);
    let pods = |page| Json(Found { overview, activity, page }).into_response();
    let found = match list.as_str() {
        "pods" => search.run(&scene.pods, |pod| pod.diagnosis.state.to_string()).map(pods),
        "pending" => search.run(pending, |pod| pod.diagnosis.cause.clone()).map(pods),
        "agents" => search
            .run(&scene.agents, |agent| agent.state.to_string())
            .map(|page| Json(Found { overview, activity, page }).into_response()),
        _ => return Err(not_found("below /api/v1/search are pods, pending and agents")),
    };
    found.map_err(|cause| (StatusCode::BAD_REQUEST, format!("{cause}\n")))
}

async fn why(State(shared): State<Arc<Shared>>, Path(name): Path<PodName>) -> Result<Json<Why>, Refusal> {
    shared.lookout()?.why(&shared, name).await?.map(Json).ok_or_else(|| not_found("the scheduler knows no such pod"))
}

fn not_found(text: &str) -> Refusal {
    (StatusCode::NOT_FOUND, format!("{text}\n"))
}
