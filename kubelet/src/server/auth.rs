//! Authenticates and authorizes each request. There is no anonymous access.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use mesolet_kubeapi::{Connection, Rate, explain};
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, watch};

use super::handler::{RequestError, RequestResult, ServerState};
use super::listen::PeerCertificates;
use super::tls::ServerTls;
use crate::sync::{WatchExt, lock};

const MAX_CACHE_ENTRIES: usize = 4096;
const REVIEW_RATE: Rate = Rate { per_second: 50.0, burst: 100 };
/// Anyone can send a token, so requests that wait for a TokenReview must not occupy every connection.
const MAX_CONCURRENT_TOKEN_REVIEWS: usize = 64;

fn unauthorized(cause: impl fmt::Display) -> RequestError {
    RequestError::new(StatusCode::UNAUTHORIZED, format!("Unauthorized: {cause}"))
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct UserInfo {
    name: String,
    uid: Option<String>,
    groups: Vec<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
}

/// The permission that a request needs: the verb, on any one of these subresources of the Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Permission {
    verb: &'static str,
    subresources: &'static [&'static str],
}

impl Permission {
    fn required_for(method: &Method, path: &str) -> Self {
        let first_segment = path.split('/').nth(1).unwrap_or_default();
        let verb = match *method {
            // A WebSocket opens with GET, but permission to read must not allow running commands.
            _ if matches!(first_segment, "exec" | "attach" | "portForward" | "run") => "create",
            Method::GET | Method::HEAD => "get",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ => "create",
        };
        let subresources: &[&str] = match first_segment {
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

pub(super) struct AuthState {
    state: Arc<ServerState>,
    tls: watch::Receiver<ServerTls>,
    /// Has a rate limit of its own, so that a flood of invalid tokens does not delay the API server's requests.
    token_client: Option<Client>,
    /// `None` with no API server. A trusted certificate is then enough.
    access_client: Option<Client>,
    token_reviews: Semaphore,
    /// By the token's hash.
    tokens: TtlCache<[u8; 32], Option<UserInfo>>,
    /// By user, verb and subresource.
    decisions: TtlCache<(UserInfo, &'static str, &'static str), bool>,
}

pub(super) async fn middleware(State(auth): State<Arc<AuthState>>, request: Request, next: Next) -> Response {
    let certificates = request.extensions().get::<PeerCertificates>().cloned().unwrap_or_default();
    let permission = Permission::required_for(request.method(), request.uri().path());
    let token = bearer_token(request.headers());
    let check = async { auth.authorize(auth.authenticate(&certificates, token).await?, permission).await };
    match check.await {
        Ok(()) => next.run(request).await,
        Err(error) => (error.status, [(header::CONNECTION, "close")], format!("{error}\n")).into_response(),
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<String> {
    Some(headers.typed_get::<Authorization<Bearer>>()?.token().to_owned())
}

impl AuthState {
    pub(super) fn new(state: Arc<ServerState>, tls: watch::Receiver<ServerTls>, api: Option<&Connection>) -> Self {
        let [token_client, access_client] = [api; 2].map(|api| api.map(|api| api.client(REVIEW_RATE)));
        let token_reviews = Semaphore::new(MAX_CONCURRENT_TOKEN_REVIEWS);
        let (tokens, decisions) = Default::default();
        Self { state, tls, token_client, access_client, token_reviews, tokens, decisions }
    }

    async fn authenticate(&self, peer: &PeerCertificates, token: Option<String>) -> RequestResult<UserInfo> {
        let by_certificate = self.tls.borrow().identify(&peer.0);
        let token = match by_certificate {
            Ok((name, mut groups)) => {
                groups.push("system:authenticated".to_owned());
                return Ok(UserInfo { name, uid: None, groups, extra: None });
            }
            Err(error) => token.ok_or_else(|| unauthorized(format!("{error}, and no bearer token")))?,
        };
        let no_api_server = || unauthorized("this node has no API server to check a token with");
        let client = self.token_client.as_ref().ok_or_else(no_api_server)?;
        let key: [u8; 32] = Sha256::digest(&token).into();
        let user = match self.tokens.get(&key, Instant::now()) {
            Some(cached) => cached,
            None => {
                let busy = |_| RequestError::new(StatusCode::TOO_MANY_REQUESTS, "too many tokens are being checked");
                let _permit = self.token_reviews.try_acquire().map_err(busy)?;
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

    async fn authorize(&self, user: UserInfo, Permission { verb, subresources }: Permission) -> RequestResult<()> {
        let Some(client) = &self.access_client else { return Ok(()) };
        let describe =
            || format!("user={}, verb={verb}, resource=nodes, subresource(s)=[{}]", user.name, subresources.join(" "));
        for subresource in subresources {
            let key = (user.clone(), verb, *subresource);
            let allowed = match self.decisions.get(&key, Instant::now()) {
                Some(cached) => cached,
                None => {
                    let allowed = review_access(client, &self.state.node.name, key.clone()).await.map_err(|cause| {
                        let message = format!("Authorization error ({}): {}", describe(), explain(&cause));
                        tracing::warn!("{message}");
                        RequestError::internal(message)
                    })?;
                    let settings = &self.state.settings.current().server;
                    let ttl = match allowed {
                        true => settings.authorization_webhook_cache_authorized_ttl,
                        false => settings.authorization_webhook_cache_unauthorized_ttl,
                    };
                    self.decisions.put(key, allowed, Instant::now(), ttl);
                    allowed
                }
            };
            if allowed {
                return Ok(());
            }
        }
        Err(RequestError::new(StatusCode::FORBIDDEN, format!("Forbidden ({})", describe())))
    }
}

async fn review_token(client: &Client, token: String) -> kube::Result<Option<UserInfo>> {
    let review = TokenReview { spec: TokenReviewSpec { token: Some(token), audiences: None }, ..Default::default() };
    let status = Api::all(client.clone()).create(&PostParams::default(), &review).await?.status.unwrap_or_default();
    let user = status.user.filter(|_| status.authenticated == Some(true)).unwrap_or_default();
    let groups = user.groups.unwrap_or_default();
    Ok(user.username.map(|name| UserInfo { name, uid: user.uid, groups, extra: user.extra }))
}

async fn review_access(client: &Client, node: &str, key: (UserInfo, &str, &str)) -> kube::Result<bool> {
    let (UserInfo { name: user, uid, groups, extra }, verb, subresource) = key;
    let [user, verb, version, resource, subresource, name] =
        [user.as_str(), verb, "v1", "nodes", subresource, node].map(|it| Some(it.to_owned()));
    let resource_attributes = Some(ResourceAttributes { verb, version, resource, subresource, name, ..<_>::default() });
    let groups = Some(groups);
    let spec = SubjectAccessReviewSpec { user, uid, groups, extra, resource_attributes, non_resource_attributes: None };
    let review = SubjectAccessReview { spec, ..Default::default() };
    let response = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok(response.status.is_some_and(|status| status.allowed))
}

#[derive(Default)]
struct TtlCache<K, V>(Mutex<BTreeMap<K, CacheEntry<V>>>);

struct CacheEntry<V> {
    value: V,
    inserted: Instant,
    ttl: Duration,
}

impl<K: Ord + Clone, V: Clone> TtlCache<K, V> {
    fn get(&self, key: &K, now: Instant) -> Option<V> {
        lock(&self.0).get(key).filter(|cached| now - cached.inserted < cached.ttl).map(|cached| cached.value.clone())
    }

    /// Evicts the oldest entry if the cache is full.
    fn put(&self, key: K, value: V, now: Instant, ttl: Duration) {
        let mut entries = lock(&self.0);
        entries.retain(|_, cached| now - cached.inserted < cached.ttl);
        if entries.len() >= MAX_CACHE_ENTRIES
            && let Some(oldest) = entries.iter().min_by_key(|(_, cached)| cached.inserted).map(|(key, _)| key.clone())
        {
            entries.remove(&oldest);
        }
        entries.insert(key, CacheEntry { value, inserted: now, ttl });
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
            assert_eq!(Permission::required_for(&method, path), Permission { verb, subresources }, "{path}");
        }
    }

    #[test]
    fn only_a_bearer_header_gives_a_token() {
        let token =
            |value: &[u8]| bearer_token(&HeaderMap::from_iter([(header::AUTHORIZATION, value.try_into().unwrap())]));
        for accepted in ["Bearer a.b", "bearer a.b", "BEARER   a.b"] {
            assert_eq!(token(accepted.as_bytes()).as_deref(), Some("a.b"), "{accepted}");
        }
        for refused in [&b""[..], b"Bearer", b"Bearera.b", b"Bearer\ta.b", b"Basic a.b", b"a.b", b"Bearer \xff"] {
            assert_eq!(token(refused), None, "{refused:?}");
        }
    }

    #[test]
    fn the_cache_evicts_by_age_and_by_size() {
        let (cache, start, ttl) = (TtlCache::default(), Instant::now(), Duration::from_secs(60));
        let full = (0..MAX_CACHE_ENTRIES)
            .map(|key| (key, CacheEntry { value: key, inserted: start + ttl / 8192 * key as u32, ttl }));
        lock(&cache.0).extend(full);
        let now = start + ttl / 2;
        cache.put(MAX_CACHE_ENTRIES, 7, now, ttl);
        assert_eq!([0, 1, MAX_CACHE_ENTRIES].map(|key| cache.get(&key, now)), [None, Some(1), Some(7)]);
        assert_eq!(cache.get(&MAX_CACHE_ENTRIES, now + ttl), None);
    }
}
