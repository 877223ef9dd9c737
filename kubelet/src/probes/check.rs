//! Runs a probe once.

use std::time::Duration;

use k8s_openapi::api::core::v1::Probe;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_runtime::Error;
use tokio::time::timeout;

use super::error::HandlerError;
use super::{ProbeResult, ProbeTarget, grpc, http, positive_or, tcp};
use crate::spec;

pub(super) async fn run(target: &ProbeTarget<'_>, probe: &Probe) -> ProbeResult {
    let limit = Duration::from_secs(positive_or(probe.timeout_seconds, 1));
    if let Some(exec) = &probe.exec {
        let command = spec::expand_probe_command(target.container, exec.command.as_deref().unwrap_or_default());
        return match target.runtime.exec(target.id, &command, limit).await {
            Ok(exec_result) if exec_result.code == 0 => ProbeResult::Success,
            Ok(exec_result) => ProbeResult::Failure(String::from_utf8_lossy(&exec_result.output).into_owned()),
            Err(Error::ExecTimeout(_)) => {
                ProbeResult::Failure(format!("command timed out: {:?} timed out after {limit:?}", command.join(" ")))
            }
            Err(error) => ProbeResult::Unknown(error.to_string()),
        };
    }
    run_network_probe(target, probe, limit).await.unwrap_or_else(|error| ProbeResult::Unknown(error.to_string()))
}

async fn run_network_probe(
    target: &ProbeTarget<'_>,
    probe: &Probe,
    limit: Duration,
) -> Result<ProbeResult, HandlerError> {
    if let Some(get) = &probe.http_get {
        let request = http::HttpGet::new(get, &target.address(get.host.as_deref(), &get.port)?, "probe")?;
        Ok(match request.send_within(limit).await {
            Ok(response) if response.status.is_success() => ProbeResult::Success,
            Ok(response) if response.status.is_redirection() => {
                ProbeResult::Warning(format!("Probe terminated redirects, Response body: {}", response.body))
            }
            Ok(response) => {
                ProbeResult::Failure(format!("HTTP probe failed with statuscode: {}", response.status.as_u16()))
            }
            Err(error) => ProbeResult::Failure(error.to_string()),
        })
    } else if let Some(socket) = &probe.tcp_socket {
        let address = target.address(socket.host.as_deref(), &socket.port)?;
        Ok(match timeout(limit, tcp::dial(&address)).await {
            Ok(Ok(_)) => ProbeResult::Success,
            Ok(Err(error)) => ProbeResult::Failure(error.to_string()),
            Err(_) => ProbeResult::Failure(format!("dial tcp {address}: i/o timeout")),
        })
    } else if let Some(action) = &probe.grpc {
        let address = target.address(None, &IntOrString::Int(action.port))?;
        let result = timeout(limit, grpc::check(&address, action.service.clone().unwrap_or_default())).await;
        Ok(result.unwrap_or_else(|_| {
            ProbeResult::Failure(format!("timeout: health rpc to {address:?} did not complete within {limit:?}"))
        }))
    } else {
        Err(HandlerError::NoProbeHandler)
    }
}
