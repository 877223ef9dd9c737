//! The `postStart` and `preStop` hooks. They have no timeout here: the planner cancels a hook that takes too long.

use std::time::Duration;

use k8s_openapi::api::core::v1::{HTTPGetAction, LifecycleHandler};

use super::error::HandlerError;
use super::{ProbeTarget, http};
use crate::plan::Hook;

/// In effect no timeout, but the runtime's `exec` requires one.
const EXEC_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);

/// Returns whether the hook succeeded. A container with no such hook counts as a success.
pub(crate) async fn run(target: &ProbeTarget<'_>, hook: Hook) -> bool {
    let Some(handler) = hook.of(target.container) else { return true };
    let result = run_handler(target, handler).await;
    // As upstream, the cause goes to the log and not to the pod's event, because a hook may contain secrets.
    result.inspect_err(|error| tracing::warn!(container = target.container.name, "{hook:?} failed: {error}")).is_ok()
}

async fn run_handler(target: &ProbeTarget<'_>, handler: &LifecycleHandler) -> Result<(), HandlerError> {
    if let Some(exec) = &handler.exec {
        let command = exec.command.as_deref().unwrap_or_default();
        match target.runtime.exec(target.id, command, EXEC_TIMEOUT).await?.code {
            0 => Ok(()),
            code => Err(HandlerError::ExitCode(code)),
        }
    } else if let Some(action) = &handler.http_get {
        http_get(target, action).await
    } else if let Some(sleep) = &handler.sleep {
        tokio::time::sleep(Duration::from_secs(u64::try_from(sleep.seconds).unwrap_or_default())).await;
        Ok(())
    } else {
        Err(HandlerError::NoHookHandler)
    }
}

/// Any response is a success, whatever its status.
async fn http_get(target: &ProbeTarget<'_>, action: &HTTPGetAction) -> Result<(), HandlerError> {
    let address = target.address(action.host.as_deref(), &action.port)?;
    match http::HttpGet::new(action, &address, "lifecycle")?.send().await {
        // Old kubelets ignored a hook's scheme, so upstream retries an HTTPS hook over HTTP, without credentials.
        Err(HandlerError::Get { cause, .. }) if cause.is_not_tls() => {
            let mut plain = HTTPGetAction { scheme: None, ..action.clone() };
            if let Some(headers) = &mut plain.http_headers {
                headers.retain(|header| !header.name.eq_ignore_ascii_case("authorization"));
            }
            http::HttpGet::new(&plain, &address, "lifecycle")?.send().await?;
            let message =
                format!("request to HTTPS lifecycle hook {address} got HTTP response, retry with HTTP succeeded");
            target.events.warning("LifecycleHTTPFallback", message);
            Ok(())
        }
        response => response.map(drop),
    }
}
