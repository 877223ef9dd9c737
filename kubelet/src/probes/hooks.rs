//! `postStart` and `preStop`. Neither has a timeout of its own: the planner abandons a hook that takes too long.

use std::time::Duration;

use k8s_openapi::api::core::v1::{HTTPGetAction, LifecycleHandler};

use super::{Subject, http};
use crate::plan::Hook;

/// A runtime needs some limit.
const EXEC_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);

pub(crate) async fn run(subject: &Subject<'_>, hook: Hook) -> bool {
    let Some(handler) = hook.of(subject.container) else { return true };
    let result = perform(subject, handler).await;
    // As upstream's, the pod's event does not say why, since a hook may hold secrets.
    result.inspect_err(|error| tracing::warn!(container = subject.container.name, "{hook:?} failed: {error}")).is_ok()
}

async fn perform(subject: &Subject<'_>, handler: &LifecycleHandler) -> Result<(), String> {
    if let Some(exec) = &handler.exec {
        let command = exec.command.as_deref().unwrap_or_default();
        match subject.runtime.exec(subject.id, command, EXEC_TIMEOUT).await.map_err(|error| error.to_string())? {
            ended if ended.code == 0 => Ok(()),
            ended => Err(format!("its command exited with {}", ended.code)),
        }
    } else if let Some(action) = &handler.http_get {
        get(subject, action).await
    } else if let Some(sleep) = &handler.sleep {
        tokio::time::sleep(Duration::from_secs(u64::try_from(sleep.seconds).unwrap_or_default())).await;
        Ok(())
    } else {
        Err("a hook must be exec, httpGet or sleep".to_owned())
    }
}

/// Any answer will do, whatever its status.
async fn get(subject: &Subject<'_>, action: &HTTPGetAction) -> Result<(), String> {
    let address = subject.address(action.host.as_deref(), &action.port)?;
    match http::Get::new(action, &address, "lifecycle")?.send().await {
        // Hooks once ignored their scheme, so upstream still falls back, without credentials.
        Err(error) if error.contains("InvalidContentType") => {
            let mut plain = HTTPGetAction { scheme: None, ..action.clone() };
            plain.http_headers.iter_mut().for_each(|all| all.retain(|h| !h.name.eq_ignore_ascii_case("authorization")));
            http::Get::new(&plain, &address, "lifecycle")?.send().await?;
            let message =
                format!("request to HTTPS lifecycle hook {address} got HTTP response, retry with HTTP succeeded");
            subject.events.warning("LifecycleHTTPFallback", message);
            Ok(())
        }
        answer => answer.map(drop),
    }
}
