//! Runs the handler of a probe, or of a `postStart` or `preStop` hook, once.

use std::time::Duration;

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{HTTPGetAction, LifecycleHandler, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_runtime::Error;
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use super::ProbeResult::{self, Failure, Success, Warning};
use super::http::HttpGet;
use super::{HandlerError, ProbeTarget, VERSION, dial, positive_or};
use crate::plan::Hook;
use crate::spec;

/// In effect no timeout, but the runtime's `exec` requires one.
const HOOK_EXEC_TIMEOUT: Duration = Duration::from_hours(30 * 24);

pub(super) async fn run_probe(target: &ProbeTarget<'_>, probe: &Probe) -> Result<ProbeResult, HandlerError> {
    let limit = Duration::from_secs(positive_or(probe.timeout_seconds, 1));
    if let Some(exec) = &probe.exec {
        let command = spec::expand_probe_command(target.container, exec.command.as_deref().unwrap_or_default());
        Ok(match target.runtime.exec(target.id, &command, limit).await {
            Ok(exited) if exited.code == 0 => Success,
            Ok(exited) => Failure(String::from_utf8_lossy(&exited.output).into_owned()),
            Err(Error::ExecTimeout(_)) => {
                Failure(format!("command timed out: {:?} timed out after {limit:?}", command.join(" ")))
            }
            Err(error) => return Err(error.into()),
        })
    } else if let Some(get) = &probe.http_get {
        let request = HttpGet::new(get, &target.address(get.host.as_deref(), &get.port)?, "probe")?;
        Ok(match request.send_within(limit).await.map(|response| (response.status.as_u16(), response.body)) {
            Ok((200..300, _)) => Success,
            Ok((300..400, body)) => Warning(format!("Probe terminated redirects, Response body: {body}")),
            Ok((status, _)) => Failure(format!("HTTP probe failed with statuscode: {status}")),
            Err(error) => Failure(error.to_string()),
        })
    } else if let Some(socket) = &probe.tcp_socket {
        let address = target.address(socket.host.as_deref(), &socket.port)?;
        Ok(match timeout(limit, dial(&address)).await {
            Ok(Ok(_)) => Success,
            Ok(Err(error)) => Failure(error.to_string()),
            Err(_) => Failure(format!("dial tcp {address}: i/o timeout")),
        })
    } else if let Some(action) = &probe.grpc {
        let address = target.address(None, &IntOrString::Int(action.port))?;
        let timed_out = |_| Failure(format!("timeout: health rpc to {address:?} did not complete within {limit:?}"));
        let check = check_grpc(&address, action.service.clone().unwrap_or_default());
        Ok(timeout(limit, check).await.unwrap_or_else(timed_out))
    } else {
        Err(HandlerError::NoProbeHandler)
    }
}

/// Returns whether the hook succeeded. A container with no such hook counts as a success. There is no timeout here: the
/// planner cancels a hook that takes too long.
pub(crate) async fn run_hook(target: &ProbeTarget<'_>, hook: Hook) -> bool {
    let Some(handler) = hook.of(target.container) else { return true };
    let result = run_hook_handler(target, handler).await;
    // As upstream, the cause goes to the log and not to the pod's event, because a hook may contain secrets.
    result.inspect_err(|error| tracing::warn!(container = target.container.name, "{hook:?} failed: {error}")).is_ok()
}

async fn run_hook_handler(target: &ProbeTarget<'_>, handler: &LifecycleHandler) -> Result<(), HandlerError> {
    if let Some(exec) = &handler.exec {
        let command = exec.command.as_deref().unwrap_or_default();
        match target.runtime.exec(target.id, command, HOOK_EXEC_TIMEOUT).await?.code {
            0 => Ok(()),
            code => Err(HandlerError::ExitCode(code)),
        }
    } else if let Some(action) = &handler.http_get {
        http_hook(target, action).await
    } else if let Some(sleep) = &handler.sleep {
        tokio::time::sleep(Duration::from_secs(u64::try_from(sleep.seconds).unwrap_or_default())).await;
        Ok(())
    } else {
        Err(HandlerError::NoHookHandler)
    }
}

/// Any response is a success, whatever its status.
async fn http_hook(target: &ProbeTarget<'_>, action: &HTTPGetAction) -> Result<(), HandlerError> {
    let address = target.address(action.host.as_deref(), &action.port)?;
    match HttpGet::new(action, &address, "lifecycle")?.send().await {
        // Old kubelets ignored a hook's scheme, so upstream retries an HTTPS hook over HTTP, without credentials.
        Err(HandlerError::Get { cause, .. }) if cause.is_not_tls() => {
            let mut plain = HTTPGetAction { scheme: None, ..action.clone() };
            if let Some(headers) = &mut plain.http_headers {
                headers.retain(|header| !header.name.eq_ignore_ascii_case("authorization"));
            }
            HttpGet::new(&plain, &address, "lifecycle")?.send().await?;
            let message =
                format!("request to HTTPS lifecycle hook {address} got HTTP response, retry with HTTP succeeded");
            target.events.warning("LifecycleHTTPFallback", message);
            Ok(())
        }
        response => response.map(drop),
    }
}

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

/// The gRPC health checking protocol.
async fn check_grpc(address: &str, service: String) -> ProbeResult {
    let connect = async {
        let endpoint =
            Endpoint::from_shared(format!("http://{address}"))?.user_agent(format!("kube-probe/{VERSION}"))?;
        let address = address.to_owned();
        let connector = tower::service_fn(move |_| {
            let address = address.clone();
            async move { dial(&address).await.map(TokioIo::new) }
        });
        let channel = endpoint.connect_with_connector(connector).await?;
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(10 * 1024);
        client.ready().await?;
        Ok::<_, tonic::transport::Error>(client)
    };
    let mut client = match connect.await {
        Ok(client) => client,
        Err(error) => return Failure(format!("failed to connect service {address:?}: {error}")),
    };
    let (request, path) = (HealthCheckRequest { service }, PathAndQuery::from_static("/grpc.health.v1.Health/Check"));
    let response = client.unary::<_, HealthCheckResponse, _>(tonic::Request::new(request), path, ProstCodec::default());
    let status = match response.await.map(|response| response.into_inner().status) {
        Ok(1) => return Success,
        Ok(2) => "NOT_SERVING",
        Ok(3) => "SERVICE_UNKNOWN",
        Ok(_) => "UNKNOWN",
        Err(status) if status.code() == Code::Unimplemented => {
            let cause = "this server does not implement the grpc health protocol (grpc.health.v1.Health)";
            return Failure(format!("error: {cause}: {}", status.message()));
        }
        Err(status) => {
            return Failure(format!("error: health rpc probe failed: {:?}: {}", status.code(), status.message()));
        }
    };
    Failure(format!("service unhealthy (responded with {status:?})"))
}
