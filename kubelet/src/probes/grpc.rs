//! The gRPC health checking protocol.

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::{ProbeResult, VERSION, tcp};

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

pub(super) async fn check(address: &str, service: String) -> ProbeResult {
    let connect = async {
        let endpoint =
            Endpoint::from_shared(format!("http://{address}"))?.user_agent(format!("kube-probe/{VERSION}"))?;
        let address = address.to_owned();
        let connector = tower::service_fn(move |_| {
            let address = address.clone();
            async move { tcp::dial(&address).await.map(TokioIo::new) }
        });
        let channel = endpoint.connect_with_connector(connector).await?;
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(10 * 1024);
        client.ready().await?;
        Ok::<_, tonic::transport::Error>(client)
    };
    let mut client = match connect.await {
        Ok(client) => client,
        Err(error) => return ProbeResult::Failure(format!("failed to connect service {address:?}: {error}")),
    };
    let (request, path) = (HealthCheckRequest { service }, PathAndQuery::from_static("/grpc.health.v1.Health/Check"));
    let response = client.unary::<_, HealthCheckResponse, _>(tonic::Request::new(request), path, ProstCodec::default());
    let status = match response.await.map(|response| response.into_inner().status) {
        Ok(1) => return ProbeResult::Success,
        Ok(2) => "NOT_SERVING",
        Ok(3) => "SERVICE_UNKNOWN",
        Ok(_) => "UNKNOWN",
        Err(status) if status.code() == Code::Unimplemented => {
            let cause = "this server does not implement the grpc health protocol (grpc.health.v1.Health)";
            return ProbeResult::Failure(format!("error: {cause}: {}", status.message()));
        }
        Err(status) => {
            let (code, message) = (status.code(), status.message());
            return ProbeResult::Failure(format!("error: health rpc probe failed: {code:?}: {message}"));
        }
    };
    ProbeResult::Failure(format!("service unhealthy (responded with {status:?})"))
}
