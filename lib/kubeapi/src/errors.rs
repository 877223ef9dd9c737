//! Classifies the errors of API calls, and describes them for an operator.

use std::error::Error;
use std::time::Duration;

use kube::core::response::StatusCause;
use mesolet_daemon::Backoff;
use tokio::time::Instant;

pub(crate) const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));

/// An API server that is starting answers 403 until it has read its RBAC rules, so only a 403 that lasts this long is
/// final.
pub const FORBIDDEN_GRACE: Duration = Duration::from_secs(60);

/// A call that got no usable answer. Callers receive it inside [`kube::Error::Service`].
#[derive(Debug, thiserror::Error)]
#[error("{call}: {failure}")]
pub(crate) struct CallError {
    /// The method and the path.
    pub(crate) call: String,
    pub(crate) failure: CallFailure,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CallFailure {
    #[error("there are no credentials")]
    NoCredentials,
    #[error(
        "the API server at {server} does not accept the credentials: the certificate or token has expired, or belongs \
         to another cluster"
    )]
    Unauthorized { server: String },
    #[error("no answer from the API server at {server}: {}", explain(cause))]
    Transport { server: String, cause: kube::Error },
    #[error("no answer from the API server within {0:?}")]
    Timeout(Duration),
}

/// `None` if the API server gave no answer.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// The object has changed or been deleted since it was read. That is routine, and a watch will deliver the change.
pub fn is_conflict_or_not_found(error: &kube::Error) -> bool {
    matches!(status_code(error), Some(404 | 409))
}

/// The API server answered 401, or one side rejected the other's certificate.
pub fn is_credential_failure(error: &kube::Error) -> bool {
    let kube::Error::Service(error) = error else { return false };
    match error.downcast_ref::<CallError>().map(|error| &error.failure) {
        Some(CallFailure::Unauthorized { .. }) => true,
        // rustls's error is hidden in nested `io::Error`s, which show only its text.
        Some(CallFailure::Transport { cause, .. }) => explain(cause).to_lowercase().contains("certificate"),
        _ => false,
    }
}

pub(crate) fn is_transient(error: &kube::Error) -> bool {
    matches!(status_code(error), None | Some(429 | 500..))
}

/// Whether the details of the API server's refusal include such a cause.
pub(crate) fn has_cause(error: &kube::Error, matches: impl Fn(&StatusCause) -> bool) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.details.iter().flat_map(|details| &details.causes).any(matches)
}

/// Repeats a call while the API server is unreachable, starting, overloaded or failing. `what` names the object in
/// the log.
pub async fn retry_transient<T, F>(what: &str, call: impl Fn() -> F) -> kube::Result<T>
where
    F: Future<Output = kube::Result<T>>,
{
    let (mut backoff, mut forbidden_since) = (RETRY_BACKOFF, None);
    let mut is_transient = |error: &kube::Error| {
        if status_code(error) == Some(403) {
            return forbidden_since.get_or_insert_with(Instant::now).elapsed() < FORBIDDEN_GRACE;
        }
        forbidden_since = None;
        is_transient(error)
    };
    loop {
        match call().await {
            Err(error) if is_transient(&error) => tracing::warn!("waiting for {what}: {}", explain(&error)),
            result => return result,
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

/// The message for an operator. For a missing permission, the API server's message names the user, the verb and the
/// resource.
pub fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        kube::Error::Service(cause) => with_sources(cause.as_ref()),
        other => with_sources(other),
    }
}

/// The error and its sources, without repeats.
pub(crate) fn with_sources(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_403_is_final_only_if_it_lasts() {
        for (lasts, passes) in [(FORBIDDEN_GRACE / 2, true), (FORBIDDEN_GRACE * 2, false)] {
            let end = Instant::now() + lasts;
            let forbidden = || kube::Error::Api(Status { code: 403, ..Status::default() }.into());
            let call = || async { if Instant::now() < end { Err(forbidden()) } else { Ok(()) } };
            assert_eq!(retry_transient("it", call).await.is_ok(), passes);
        }
    }
}
