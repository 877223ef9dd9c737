//! Who is asking, and whether they may. There is no anonymous access.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use mesolet_kubeapi::{Connection, Rate, explain};
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, watch};

use super::ServerTls;
use super::listen::Presented;
use super::lookup::Failure;
use super::state::ServerState;
use crate::sync::WatchExt;
use crate::sync::lock;

const MOST_CACHED: usize = 4096;
const REVIEW_RATE: Rate = Rate { per_second: 50.0, burst: 100 };
/// Anyone can send a token, so those that wait for a review must not take up every connection.
const MOST_TOKENS_IN_REVIEW: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct User {
    pub(super) name: String,
    pub(super) uid: Option<String>,
    pub(super) groups: Vec<String>,
    pub(super) extra: Option<BTreeMap<String, Vec<String>>>,
}

/// What a request needs: the verb, on any one of these subresources of the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Need {
    verb: &'static str,
    subresources: &'static [&'static str],
}

impl Need {
    fn of(method: &Method, path: &str) -> Self {
        let first = path.split('/').nth(1).unwrap_or_default();
        let verb = match *method {
            // A WebSocket opens with GET, and the right to read must not be the right to run commands.
            _ if matches!(first, "exec" | "attach" | "portForward" | "run") => "create",
            Method::GET | Method::HEAD => "get",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "create",
        };
        let subresources: &[&str] = match first {
            "stats" => &["stats"],
            "metrics" => &["metrics"],
            "logs" => &["log"],
            "pods" | "runningpods" => &["pods", "proxy"],
            "healthz" => &["healthz", "proxy"],
            "configz" => &["configz", "proxy"],
            "spec" => &["spec", "proxy"],
            _ => &["proxy"],
        };
        Self { verb, subresources }
    }
}

pub(super) struct Gate {
    state: Arc<ServerState>,
    tls: watch::Receiver<ServerTls>,
    /// With no API server to ask, a trusted certificate is enough. Tokens have a budget apart, so that a flood of
    /// false ones does not hold up the API server's own requests.
    clients: Option<[Client; 2]>,
    in_review: Semaphore,
    /// By the token's hash.
    tokens: Cache<[u8; 32], Option<User>>,
    verdicts: Cache<(User, &'static str, &'static str), bool>,
}

pub(super) async fn guard(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let presented = request.extensions().get::<Presented>().cloned().unwrap_or_default();
    let (need, token) = (Need::of(request.method(), request.uri().path()), bearer(request.headers()));
    let admitted = async { gate.authorize(gate.authenticate(&presented, token).await?, need).await };
    match admitted.await {
        Ok(()) => next.run(request).await,
        Err((status, text)) => (status, [(header::CONNECTION, "close")], text).into_response(),
    }
}

fn bearer(headers: &HeaderMap) -> Option<String> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim().to_owned())
}

impl Gate {
    pub(super) fn new(state: Arc<ServerState>, tls: watch::Receiver<ServerTls>, api: Option<&Connection>) -> Self {
        let clients = api.map(|api| [api.client(REVIEW_RATE), api.client(REVIEW_RATE)]);
        let in_review = Semaphore::new(MOST_TOKENS_IN_REVIEW);
        Self { state, tls, clients, in_review, tokens: Cache::new(), verdicts: Cache::new() }
    }

    async fn authenticate(&self, presented: &Presented, token: Option<String>) -> Result<User, Failure> {
        let unauthorized = |why: &str| (StatusCode::UNAUTHORIZED, format!("Unauthorized: {why}\n"));
        let by_certificate = self.tls.borrow().identify(&presented.0);
        let (token, client) = match (by_certificate, token, &self.clients) {
            (Ok(user), ..) => return Ok(user),
            (Err(why), None, _) => return Err(unauthorized(&format!("{why}, and no bearer token"))),
            (Err(_), Some(_), None) => return Err(unauthorized("this node has no API server to check a token with")),
            (Err(_), Some(token), Some([client, _])) => (token, client),
        };
        let key: [u8; 32] = Sha256::digest(&token).into();
        let user = match self.tokens.get(&key, Instant::now()) {
            Some(known) => known,
            None => {
                let busy = |_| (StatusCode::TOO_MANY_REQUESTS, "too many tokens are being checked\n".to_owned());
                let _turn = self.in_review.try_acquire().map_err(busy)?;
                let user = review_token(client, token).await.map_err(|error| {
                    tracing::warn!("cannot check a client's token: {}", explain(&error));
                    unauthorized("the API server could not check the token")
                })?;
                let ttl = self.state.settings.current().server.authentication_token_webhook_cache_ttl;
                self.tokens.put(key, user.clone(), Instant::now(), ttl);
                user
            }
        };
        user.ok_or_else(|| unauthorized("the API server does not accept the token"))
    }

    async fn authorize(&self, user: User, Need { verb, subresources }: Need) -> Result<(), Failure> {
        let Some([_, client]) = &self.clients else { return Ok(()) };
        let asked = || {
            let (name, subresources) = (&user.name, subresources.join(" "));
            format!("(user={name}, verb={verb}, resource=nodes, subresource(s)=[{subresources}])")
        };
        for subresource in subresources {
            let key = (user.clone(), verb, *subresource);
            let allowed = match self.verdicts.get(&key, Instant::now()) {
                Some(known) => known,
                None => {
                    let allowed = review_access(client, &self.state.node.name, key.clone()).await.map_err(|error| {
                        let text = format!("Authorization error {}: {}", asked(), explain(&error));
                        tracing::warn!("{text}");
                        (StatusCode::INTERNAL_SERVER_ERROR, text + "\n")
                    })?;
                    let settings = &self.state.settings.current().server;
                    let ttl = match allowed {
                        true => settings.authorization_webhook_cache_authorized_ttl,
                        false => settings.authorization_webhook_cache_unauthorized_ttl,
                    };
                    self.verdicts.put(key, allowed, Instant::now(), ttl);
                    allowed
                }
            };
            if allowed {
                return Ok(());
            }
        }
        Err((StatusCode::FORBIDDEN, format!("Forbidden {}\n", asked())))
    }
}

async fn review_token(client: &Client, token: String) -> kube::Result<Option<User>> {
    let review = TokenReview { spec: TokenReviewSpec { token: Some(token), audiences: None }, ..Default::default() };
    let status = Api::all(client.clone()).create(&PostParams::default(), &review).await?.status.unwrap_or_default();
    let user = status.user.filter(|_| status.authenticated == Some(true));
    Ok(user.and_then(|user| {
        Some(User { name: user.username?, uid: user.uid, groups: user.groups.unwrap_or_default(), extra: user.extra })
    }))
}

async fn review_access(client: &Client, node: &str, (user, verb, part): (User, &str, &str)) -> kube::Result<bool> {
    let [verb, version, resource, subresource, name] = [verb, "v1", "nodes", part, node].map(|it| Some(it.to_owned()));
    let attributes = ResourceAttributes { verb, version, resource, subresource, name, ..Default::default() };
    let spec = SubjectAccessReviewSpec {
        user: Some(user.name),
        uid: user.uid,
        groups: Some(user.groups),
        extra: user.extra,
        resource_attributes: Some(attributes),
        non_resource_attributes: None,
    };
    let review = SubjectAccessReview { spec, ..Default::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}

struct Cache<K, V>(Mutex<BTreeMap<K, Cached<V>>>);

struct Cached<V> {
    value: V,
    since: Instant,
    ttl: Duration,
}

impl<K: Ord + Clone, V: Clone> Cache<K, V> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, key: &K, now: Instant) -> Option<V> {
        lock(&self.0).get(key).filter(|cached| now - cached.since < cached.ttl).map(|cached| cached.value.clone())
    }

    /// When it is full, the oldest entry goes.
    fn put(&self, key: K, value: V, now: Instant, ttl: Duration) {
        let mut entries = lock(&self.0);
        entries.retain(|_, cached| now - cached.since < cached.ttl);
        if entries.len() >= MOST_CACHED
            && let Some(oldest) = entries.iter().min_by_key(|(_, cached)| cached.since).map(|(key, _)| key.clone())
        {
            entries.remove(&oldest);
        }
        entries.insert(key, Cached { value, since: now, ttl });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_needs_its_own_subresource_and_running_a_command_needs_create() {
        for (method, path, verb, subresources) in [
            (Method::GET, "/metrics/resource", "get", &["metrics"][..]),
            (Method::GET, "/logs/", "get", &["log"]),
            (Method::GET, "/pods", "get", &["pods", "proxy"]),
            (Method::GET, "/containerLogs/a/b/c", "get", &["proxy"]),
            (Method::GET, "/metricsx", "get", &["proxy"]),
            (Method::GET, "/exec/a/b/c", "create", &["proxy"]),
            (Method::POST, "/stats/summary", "create", &["stats"]),
        ] {
            assert_eq!(Need::of(&method, path), Need { verb, subresources }, "{path}");
        }
    }

    #[test]
    fn the_cache_forgets_by_age_and_by_number() {
        let (cache, start, ttl) = (Cache::new(), Instant::now(), Duration::from_secs(60));
        let full =
            (0..MOST_CACHED).map(|key| (key, Cached { value: key, since: start + ttl / 8192 * key as u32, ttl }));
        lock(&cache.0).extend(full);
        let now = start + ttl / 2;
        cache.put(MOST_CACHED, 7, now, ttl);
        assert_eq!([0, 1, MOST_CACHED].map(|key| cache.get(&key, now)), [None, Some(1), Some(7)]);
        assert_eq!(cache.get(&MOST_CACHED, now + ttl), None);
    }
}
