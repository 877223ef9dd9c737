//! Runs the handler of a probe, or of a `postStart` or `preStop` hook, once.

use std::time::Duration;

use k8s_openapi::api::core::v1::{HTTPGetAction, LifecycleHandler, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_daemon::duration;
use mesolet_runtime::Error;
use tokio::time::{Instant, timeout, timeout_at};

use super::ProbeResult::{self, Failure, Success, Warning};
use super::http::{HttpError, HttpGet, Purpose};
use super::{HandlerError, ProbeTarget, dial, grpc, positive_or};
use crate::plan::Hook;
use crate::spec;

/// In effect no timeout, but the calls require one.
const HOOK_TIMEOUT: Duration = Duration::from_hours(30 * 24);
/// As upstream, a probe whose response breaks off in its body is tried again at once.
const HTTP_ATTEMPTS: usize = 3;

pub(super) async fn run_probe(target: &ProbeTarget<'_>, probe: &Probe) -> Result<ProbeResult, HandlerError> {
    let limit = Duration::from_secs(positive_or(probe.timeout_seconds, 1));
    if let Some(exec) = &probe.exec {
        let command = spec::expand_probe_command(target.container, exec.command.as_deref().unwrap_or_default());
        Ok(match target.runtime.exec(target.id, &command, limit).await {
            Ok(exited) if exited.code == 0 => Success,
            Ok(exited) => Failure(String::from_utf8_lossy(&exited.output).into_owned()),
            Err(Error::ExecTimeout(_)) => Failure(format!(
                "command timed out: {:?} timed out after {}",
                command.join(" "),
                duration::format(limit)
            )),
            Err(error) => return Err(error.into()),
        })
    } else if let Some(get) = &probe.http_get {
        let address = target.address(get.host.as_deref(), &get.port)?;
        http_probe(&HttpGet::new(get, &address, target.dialer(get.host.as_deref()), Purpose::Probe)?, limit).await
    } else if let Some(socket) = &probe.tcp_socket {
        let address = target.address(socket.host.as_deref(), &socket.port)?;
        Ok(match timeout(limit, dial(&address, target.dialer(socket.host.as_deref()), 0)).await {
            Ok(Ok(_)) => Success,
            Ok(Err(error)) => Failure(error.to_string()),
            Err(_) => Failure(format!("dial tcp {address}: i/o timeout")),
        })
    } else if let Some(action) = &probe.grpc {
        let address = target.address(None, &IntOrString::Int(action.port))?;
        Ok(grpc::check(&address, action.service.as_deref().unwrap_or_default(), limit).await)
    } else {
        Err(HandlerError::NoProbeHandler)
    }
}

/// A body that cannot be read is an error, and so counts as neither a success nor a failure.
async fn http_probe(request: &HttpGet, limit: Duration) -> Result<ProbeResult, HandlerError> {
    let mut attempts = 0;
    loop {
        let deadline = Instant::now() + limit;
        let response = match request.send(deadline).await {
            Ok(response) => response,
            Err(error) => return Ok(Failure(error.to_string())),
        };
        attempts += 1;
        let body = timeout_at(deadline, response.body).await.unwrap_or(Err(HttpError::BodyTimeout));
        return Ok(match (response.status, body) {
            (_, Err(_)) if attempts < HTTP_ATTEMPTS => continue,
            (_, Err(error)) => return Err(HandlerError::Body(error)),
            (200..300, _) => Success,
            (300..400, Ok(body)) => {
                Warning(format!("Probe terminated redirects, Response body: {}", String::from_utf8_lossy(&body)))
            }
            (status, _) => Failure(format!("HTTP probe failed with statuscode: {status}")),
        });
    }
}

/// Returns whether the hook succeeded. A container with no such hook counts as a success. There is no timeout here: the
/// planner cancels a hook that takes too long.
pub(crate) async fn run_hook(target: &ProbeTarget<'_>, hook: Hook) -> bool {
    let Some(handler) = hook.of(target.container) else { return true };
    let Err(error) = run_hook_handler(target, handler).await else { return true };
    // As upstream, the cause goes to the log and not to the pod's event, because a hook may contain secrets.
    let cause = if target.events.redacts_log() { error.redacted() } else { error.to_string() };
    tracing::warn!(container = target.container.name, "{hook:?} failed: {cause}");
    false
}

async fn run_hook_handler(target: &ProbeTarget<'_>, handler: &LifecycleHandler) -> Result<(), HandlerError> {
    if let Some(exec) = &handler.exec {
        let command = exec.command.as_deref().unwrap_or_default();
        match target.runtime.exec(target.id, command, HOOK_TIMEOUT).await?.code {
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

/// Any response is a success, whatever its status and its body.
async fn http_hook(target: &ProbeTarget<'_>, action: &HTTPGetAction) -> Result<(), HandlerError> {
    let address = target.address(action.host.as_deref(), &action.port)?;
    let (request, deadline) = (
        HttpGet::new(action, &address, target.dialer(action.host.as_deref()), Purpose::Hook)?,
        Instant::now() + HOOK_TIMEOUT,
    );
    let response = match request.send(deadline).await {
        // Old kubelets ignored a hook's scheme, so upstream retries an HTTPS hook over HTTP, without credentials.
        Err(error) if matches!(error.cause, HttpError::NotTls) => {
            let response = request.without_tls().send(deadline).await?;
            let message =
                format!("request to HTTPS lifecycle hook {address} got HTTP response, retry with HTTP succeeded");
            target.events.warning("LifecycleHTTPFallback", message);
            response
        }
        response => response?,
    };
    _ = response.body.await;
    Ok(())
}
