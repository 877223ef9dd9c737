//! A probe in the gRPC health checking protocol.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use mesolet_daemon::{Backoff, duration};
use tokio_util::io::InspectReader;
use tonic::transport::Endpoint;
use tonic::{Code, Status};
use tonic_prost::ProstCodec;

use super::ProbeResult::{self, Failure, Success};
use super::{DialError, MAX_HTTP2_BYTES, VERSION, dial};

const MAX_MESSAGE_BYTES: usize = 10 * 1024;
const RECONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));

#[derive(Clone, PartialEq, prost::Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// As upstream, it keeps connecting until the server speaks HTTP/2 or `limit` has passed.
pub(super) async fn check(address: &str, service: &str, limit: Duration) -> ProbeResult {
    let has_answered = Arc::new(AtomicBool::new(false));
    let answer = async {
        let mut backoff = RECONNECT_BACKOFF;
        loop {
            if let Some(answer) = call(address, service, has_answered.clone()).await {
                return answer;
            }
            has_answered.store(false, Ordering::Relaxed);
            tokio::time::sleep(backoff.next_jittered()).await;
        }
    };
    let (answer, limit) = (tokio::time::timeout(limit, answer).await, duration::format(limit));
    let unhealthy = |status| format!("service unhealthy (responded with {status:?})");
    Failure(match answer {
        Ok(Ok(1)) => return Success,
        Ok(Ok(2)) => unhealthy("NOT_SERVING"),
        Ok(Ok(3)) => unhealthy("SERVICE_UNKNOWN"),
        Ok(Ok(_)) => unhealthy("UNKNOWN"),
        Ok(Err(status)) if status.code() == Code::Unimplemented => {
            let cause = "this server does not implement the grpc health protocol (grpc.health.v1.Health)";
            format!("error: {cause}: {}", status.message())
        }
        Ok(Err(status)) => {
            format!("error: health rpc probe failed: rpc error: code = {:?} desc = {}", status.code(), status.message())
        }
        Err(_) if has_answered.load(Ordering::Relaxed) => {
            format!("timeout: health rpc did not complete within {limit}")
        }
        Err(_) => format!("timeout: failed to connect service {address:?} within {limit}: context deadline exceeded"),
    })
}

/// The serving status or the server's error. `None` if the connection failed.
async fn call(address: &str, service: &str, has_answered: Arc<AtomicBool>) -> Option<Result<i32, Status>> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok()?;
    let endpoint = endpoint.user_agent(format!("kube-probe/{VERSION}")).ok()?;
    let address = address.to_owned();
    let connector = tower::service_fn(move |_| {
        let (address, has_answered) = (address.clone(), has_answered.clone());
        async move {
            let note = move |bytes: &[u8]| _ = has_answered.fetch_or(!bytes.is_empty(), Ordering::Relaxed);
            Ok::<_, DialError>(TokioIo::new(InspectReader::new(
                dial(&address, super::Dialer::Node, MAX_HTTP2_BYTES).await?,
                note,
            )))
        }
    });
    let channel = endpoint.connect_with_connector(connector).await.ok()?;
    let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
    client.ready().await.ok()?;
    let request = tonic::Request::new(HealthCheckRequest { service: service.to_owned() });
    let path = PathAndQuery::from_static("/grpc.health.v1.Health/Check");
    match client.unary::<_, HealthCheckResponse, _>(request, path, ProstCodec::default()).await {
        // A status that the server sent has no source.
        Err(status) if status.source().is_some() => None,
        answer => Some(answer.map(|response| response.into_inner().status)),
    }
}
