//! The HTTP client under a connection. It has TCP keepalive: a watch only reads, and would never notice a dead peer.

use std::time::Duration;

use http::{Request, Response};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tokio::time::Sleep;
use tower::retry::Policy;
use tower::{BoxError, ServiceBuilder};

/// A connection whose peer is silent ends after 30 s, and one that its peer has forgotten after 15 s.
const IDLE_BEFORE_PROBES: Duration = Duration::from_secs(15);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 3;

/// Repeats a call that an overloaded API server rejected. An eviction is never repeated: there a 429 is the answer
/// of a disruption budget.
#[derive(Clone)]
struct RetryUnlessEviction(RetryPolicy);

impl<B> Policy<Request<Body>, Response<B>, BoxError> for RetryUnlessEviction {
    type Future = Sleep;

    fn retry(&mut self, request: &mut Request<Body>, result: &mut Result<Response<B>, BoxError>) -> Option<Sleep> {
        if request.uri().path().ends_with("/eviction") { None } else { self.0.retry(request, result) }
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<B>, _>::clone_request(&mut self.0, request)
    }
}

/// Builds the same stack as kube's own client, which has no setting for TCP keepalive.
pub(crate) fn client(mut config: Config) -> Result<Client, kube::Error> {
    if config.proxy_url.is_some() {
        // kube's own retries would repeat a refused eviction.
        config.default_retry = false;
        return Client::try_from(config);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // Otherwise a body that follows its headers waits for their delayed acknowledgement.
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(config.connect_timeout);
    tcp.set_keepalive(Some(IDLE_BEFORE_PROBES));
    tcp.set_keepalive_interval(Some(PROBE_INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    let pool: legacy::Client<_, Body> = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(RetryUnlessEviction(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, config.default_namespace))
}
