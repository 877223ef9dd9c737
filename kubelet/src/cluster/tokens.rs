//! A pod's service-account tokens. Each is bound to the pod, and replaced well before it expires.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{self as api, ServiceAccountTokenProjection as TokenProjection};
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use mesolet_pod::PodExt;
use tokio::time::Instant;

use super::retry_forbidden;
use crate::sync::lock;

const MAX_TOKEN_AGE: Duration = Duration::from_hours(24);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Tokens(Mutex<BTreeMap<TokenKey, Token>>);
/// The audience, and the requested lifetime in seconds.
type TokenKey = (Option<String>, i64);

#[derive(Clone)]
struct Token {
    text: String,
    renew_at: Instant,
    /// Whether [`Tokens::renewal_due`] has already returned for this `renew_at`.
    notified: bool,
    expires_at: Instant,
}

impl Tokens {
    pub(super) async fn get(
        &self,
        client: &Client,
        pod: &api::Pod,
        projection: &TokenProjection,
    ) -> kube::Result<String> {
        let audience = projection.audience.clone().filter(|name| !name.is_empty());
        let key = (audience, projection.expiration_seconds.unwrap_or(3600));
        let cached = lock(&self.0).remove(&key);
        let is_valid = |token: &Token| Instant::now() < token.expires_at;
        let token = match cached {
            Some(token) if Instant::now() < token.renew_at => token,
            cached => match (request_token(client, pod, &key).await, cached.filter(is_valid)) {
                (Ok(new), _) => new,
                (Err(_), Some(old)) => Token { renew_at: Instant::now() + RETRY_INTERVAL, notified: false, ..old },
                (Err(error), None) => return Err(error),
            },
        };
        lock(&self.0).insert(key, token.clone());
        Ok(token.text)
    }

    /// Waits until a token is due for renewal. It returns only once for each deadline.
    pub(super) async fn renewal_due(&self) {
        let next = lock(&self.0).values().filter(|token| !token.notified).map(|token| token.renew_at).min();
        let Some(next) = next else { return std::future::pending().await };
        tokio::time::sleep_until(next).await;
        lock(&self.0).values_mut().for_each(|token| token.notified |= token.renew_at <= next);
    }
}

async fn request_token(client: &Client, pod: &api::Pod, (audience, seconds): &TokenKey) -> kube::Result<Token> {
    let (api_version, kind, name) = (Some("v1".to_owned()), Some("Pod".to_owned()), pod.metadata.name.clone());
    let bound_object_ref = Some(BoundObjectReference { api_version, kind, name, uid: pod.uid() });
    let audiences = audience.iter().cloned().collect();
    let spec = TokenRequestSpec { audiences, expiration_seconds: Some(*seconds), bound_object_ref };
    let (request, params) = (TokenRequest { spec, ..<_>::default() }, PostParams::default());
    let accounts = Api::<api::ServiceAccount>::namespaced(client.clone(), &pod.full_name().namespace);
    let account = pod.pod_spec().service_account_name.as_deref().unwrap_or("default");
    let status = retry_forbidden(|| accounts.create_token_request(account, &params, &request)).await?.status;
    let status = status.ok_or_else(|| kube::Error::Service("the answer holds no token".into()))?;
    // The API server may grant less than was asked for.
    let granted =
        Duration::try_from(status.expiration_timestamp.0.duration_since(Timestamp::now())).unwrap_or_default();
    let lifetime = granted.min(Duration::from_secs(seconds.unsigned_abs())).max(RETRY_INTERVAL);
    let now = Instant::now();
    let renew_at = now + (lifetime * 4 / 5).min(MAX_TOKEN_AGE);
    Ok(Token { text: status.token, renew_at, notified: false, expires_at: now + lifetime })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use kube::client::Body;
    use serde_json::json;

    use super::*;

    /// The shortest token that an API server grants lasts ten minutes, so this test pauses the clock.
    #[tokio::test(start_paused = true)]
    async fn a_token_is_renewed_at_four_fifths_of_its_life_and_kept_while_that_fails() {
        let calls = Arc::new(AtomicU32::new(0));
        let respond = move |_: http::Request<Body>| {
            let call = calls.fetch_add(1, Ordering::Relaxed) + 1;
            let status = json!({"token": format!("t{call}"), "expirationTimestamp": "2999-01-01T00:00:00Z"});
            let body = Body::from(json!({"spec": {"audiences": []}, "status": status}).to_string().into_bytes());
            std::future::ready(if call == 2 { Err("away") } else { Ok(http::Response::new(body)) })
        };
        let (client, tokens, start) =
            (Client::new(tower::service_fn(respond), "default"), Tokens::default(), Instant::now());
        let projection = TokenProjection { expiration_seconds: Some(600), ..<_>::default() };
        let mut pod = api::Pod::default();
        pod.metadata.name = Some("p".to_owned());
        for (seconds, token) in [(0, "t1"), (480, "t1"), (490, "t3"), (970, "t4")] {
            assert_eq!(start.elapsed().as_secs(), seconds);
            for _ in 0..2 {
                assert_eq!(tokens.get(&client, &pod, &projection).await.unwrap(), token);
            }
            tokens.renewal_due().await;
        }
    }
}
