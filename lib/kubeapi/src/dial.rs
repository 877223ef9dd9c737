//! The connections to an API server. A watch only listens, so it would never learn by itself that its peer has gone.

use std::time::Duration;

use http::{Request, Response};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::retry::RetryPolicy;
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tower::retry::Policy;
use tower::{BoxError, ServiceBuilder};

/// A connection whose peer is silent ends after 30 s, and one that its peer has forgotten after 15 s.
const IDLE_BEFORE_PROBES: Duration = Duration::from_secs(15);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 3;

/// Repeats a call that an overloaded API server turned away. An eviction is never repeated: there a 429 is the answer
/// of a disruption budget.
#[derive(Clone)]
struct Retry(RetryPolicy);

impl<B> Policy<Request<Body>, Response<B>, BoxError> for Retry {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Body>,
        result: &mut Result<Response<B>, BoxError>,
    ) -> Option<Self::Future> {
        if request.uri().path().ends_with("/eviction") { None } else { self.0.retry(request, result) }
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<B>, _>::clone_request(&mut self.0, request)
    }
}

/// As kube's own client, whose sockets cannot be given TCP keepalive.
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
        .retry(Retry(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, config.default_namespace))
}
