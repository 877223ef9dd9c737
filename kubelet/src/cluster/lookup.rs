//! The errors and retries of reading a pod's objects from the API server. Pods' events quote the messages.

use std::time::Duration;

use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, status_code};

use super::cache::NotListed;
use crate::objects::ObjectError;

#[derive(Debug, thiserror::Error)]
pub(super) enum ApiReadError {
    #[error("services have not yet been read at least once: {0}")]
    Services(NotListed),
    #[error("failed to fetch token: {}", explain(.0))]
    Token(kube::Error),
    #[error("error processing PVC {namespace}/{name}: {}", explain(cause))]
    Claim { namespace: String, name: String, cause: kube::Error },
    #[error("PVC {0} is not bound")]
    UnboundClaim(String),
    #[error("the volume of PVC {0} is bound to another claim")]
    BoundToOtherClaim(String),
    #[error("cannot read the Node's labels: {}", explain(.0))]
    Node(kube::Error),
    #[error("NodeAffinity check failed: no matching NodeSelectorTerms")]
    NodeAffinity,
}

impl From<ApiReadError> for ObjectError {
    fn from(error: ApiReadError) -> Self {
        Self::lookup(error)
    }
}

/// Retries a call that gets a 403, because the Node authorizer sees a pod's binding slightly later than the node does.
pub(super) async fn retry_forbidden<T, F: Future<Output = kube::Result<T>>>(call: impl Fn() -> F) -> kube::Result<T> {
    let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
    for _ in 0..8 {
        match call().await {
            Err(error) if status_code(&error) == Some(403) => tokio::time::sleep(backoff.next_delay()).await,
            result => return result,
        }
    }
    call().await
}
