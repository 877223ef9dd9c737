//! The gRPC health checking protocol.

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::{Outcome, VERSION, check};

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

pub(super) async fn check(address: &str, service: String) -> Outcome {
    let connect = async {
        let endpoint =
            Endpoint::from_shared(format!("http://{address}"))?.user_agent(format!("kube-probe/{VERSION}"))?;
        let address = address.to_owned();
        let connector = tower::service_fn(move |_| {
            let address = address.clone();
            async move { check::dial(&address).await.map(TokioIo::new) }
        });
        let channel = endpoint.connect_with_connector(connector).await?;
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(10 * 1024);
        client.ready().await?;
        Ok::<_, tonic::transport::Error>(client)
    };
    let mut client = match connect.await {
        Ok(client) => client,
        Err(error) => return Outcome::Failed(format!("failed to connect service {address:?}: {error}")),
    };
    let (request, path) = (HealthCheckRequest { service }, PathAndQuery::from_static("/grpc.health.v1.Health/Check"));
    let answer = client.unary::<_, HealthCheckResponse, _>(tonic::Request::new(request), path, ProstCodec::default());
    let status = match answer.await.map(|answer| answer.into_inner().status) {
        Ok(1) => return Outcome::Passed,
        Ok(2) => "NOT_SERVING",
        Ok(3) => "SERVICE_UNKNOWN",
        Ok(_) => "UNKNOWN",
        Err(status) if status.code() == Code::Unimplemented => {
            let cause = "this server does not implement the grpc health protocol (grpc.health.v1.Health)";
            return Outcome::Failed(format!("error: {cause}: {}", status.message()));
        }
        Err(status) => {
            return Outcome::Failed(format!(
                "error: health rpc probe failed: {:?}: {}",
                status.code(),
                status.message()
            ));
        }
    };
    Outcome::Failed(format!("service unhealthy (responded with {status:?})"))
}
