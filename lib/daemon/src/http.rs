//! The one way to build an HTTP client.

use std::net::IpAddr;
use std::time::Duration;

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A builder that uses no proxy, sets `TCP_NODELAY` and trusts the system's CA certificates. Those are read only at the
/// first TLS handshake, so plain HTTP starts at once and needs no CA bundle.
pub fn client() -> reqwest::ClientBuilder {
    client_with(tls::system())
}

/// As [`client`], with other TLS settings. reqwest's own TLS options have no effect on it.
pub fn client_with(tls: rustls::ClientConfig) -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .tls_backend_preconfigured(tls)
        .no_proxy()
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("mesolet/", env!("CARGO_PKG_VERSION")))
}

/// Whether a request to `url` crosses a network with no TLS.
pub fn is_plaintext(url: &reqwest::Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let loopback = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback());
    url.scheme() != "https" && !loopback
}

/// The message of the innermost source. An HTTP client's own message says only that the request failed.
pub fn cause(error: &impl std::error::Error) -> String {
    let mut cause: &dyn std::error::Error = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}
