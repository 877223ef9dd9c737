//! Shares pulls in flight between pods, and limits their rate and concurrency.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use mesolet_config::ImagePullConfig;
use mesolet_runtime::reference::Reference;
use mesolet_runtime::{Image, PullProgress, RegistryAuth};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::sync::lock;

pub(super) type PullResult = Result<CompletedPull, PullError>;
pub(super) type ProgressSender = watch::Sender<PullProgress>;
type PullFuture = BoxFuture<'static, PullResult>;

/// It is `Clone` because every pod that shares a pull gets the result.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum PullError {
    #[error(transparent)]
    Runtime(#[from] mesolet_runtime::Error),
    #[error("{0}")]
    SaveIntent(Arc<io::Error>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CompletedPull {
    pub(super) image: Image,
    /// Excludes the wait for a [`PullPermit`].
    pub(super) took: Duration,
}

/// Pods share a pull only if their credentials are identical, so that none gains access through another's.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct PullRequest {
    pub(super) image: Reference,
    pub(super) pod_auth: Vec<RegistryAuth>,
    pub(super) node_auth: Vec<RegistryAuth>,
}

/// The pods that wait for the pull drive it. It is cancelled when the last of them drops its handle.
pub(super) struct PullHandle {
    pub(super) result: Shared<PullFuture>,
    pub(super) progress: watch::Receiver<PullProgress>,
}

struct InFlightPull {
    request: PullRequest,
    result: WeakShared<PullFuture>,
    progress: watch::Receiver<PullProgress>,
}

#[derive(Default)]
pub(super) struct InFlightPulls(Mutex<Vec<InFlightPull>>);

impl InFlightPulls {
    pub(super) fn join(&self, request: PullRequest, start: impl FnOnce(ProgressSender) -> PullFuture) -> PullHandle {
        let mut pulls = lock(&self.0);
        // The progress sender is dropped when the pull ends or is cancelled.
        pulls.retain(|pull| pull.progress.has_changed().is_ok());
        let mut same = pulls.iter().filter(|pull| pull.request == request);
        if let Some((result, pull)) = same.find_map(|pull| Some((pull.result.upgrade()?, pull))) {
            return PullHandle { result, progress: pull.progress.clone() };
        }
        let (sender, progress) = watch::channel(PullProgress::default());
        let result = start(sender).shared();
        pulls.extend(result.downgrade().map(|result| InFlightPull { request, result, progress: progress.clone() }));
        PullHandle { result, progress }
    }
}

/// Enforces `--registry-qps` and `--max-parallel-image-pulls`, first come, first served.
#[derive(Default)]
pub(super) struct PullLimiter {
    /// When the whole burst will be available again.
    refilled_at: tokio::sync::Mutex<Option<Instant>>,
    running: Arc<watch::Sender<usize>>,
}

pub(super) struct PullPermit(Arc<watch::Sender<usize>>);

impl PullLimiter {
    pub(super) async fn acquire(&self, settings: &ImagePullConfig) -> PullPermit {
        let mut refilled_at = self.refilled_at.lock().await;
        let max_parallel = settings.max_parallel_image_pulls;
        _ = self.running.subscribe().wait_for(|running| max_parallel == 0 || *running < max_parallel).await;
        if let Some(interval) = Duration::from_secs(1).checked_div(settings.registry_qps) {
            let now = Instant::now();
            let backlog = refilled_at.map_or(Duration::ZERO, |refilled_at| refilled_at - now) + interval;
            let wait = backlog.saturating_sub(interval * settings.registry_burst.max(1));
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
            *refilled_at = Some(now + backlog);
        }
        self.running.send_modify(|running| *running += 1);
        PullPermit(self.running.clone())
    }
}

impl Drop for PullPermit {
    fn drop(&mut self) {
        self.0.send_modify(|running| *running -= 1);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn settings(registry_qps: u32, registry_burst: u32, max_parallel_image_pulls: usize) -> ImagePullConfig {
        ImagePullConfig { registry_qps, registry_burst, max_parallel_image_pulls, docker_config: None }
    }

    #[tokio::test]
    async fn a_pull_is_shared_while_it_lasts_and_only_with_the_same_credentials() {
        let (pulls, started) = (InFlightPulls::default(), Cell::new(0));
        let join = |image: &str, user: &str| {
            let pod_auth = vec![RegistryAuth { username: user.to_owned(), ..RegistryAuth::default() }];
            pulls.join(PullRequest { image: image.parse().unwrap(), pod_auth, node_auth: Vec::new() }, |progress| {
                let number = started.replace(started.get() + 1);
                Box::pin(async move {
                    drop(progress);
                    Ok(CompletedPull {
                        image: Image { id: number.to_string(), ..Image::default() },
                        took: Duration::ZERO,
                    })
                })
            })
        };
        let (first, same, other_user) = (join("a", "ann"), join("docker.io/library/a:latest", "ann"), join("a", "bob"));
        let held = same.result.clone();
        drop(first);
        assert_eq!(same.result.await.unwrap().image.id, "0");
        assert_eq!(join("a", "ann").result.await.unwrap().image.id, "2");
        drop((other_user, held));
        assert_eq!(join("a", "bob").result.await.unwrap().image.id, "3");
    }

    #[tokio::test(start_paused = true)]
    async fn after_the_burst_pulls_start_at_the_rate() {
        let (limiter, start) = (PullLimiter::default(), Instant::now());
        let mut starts = Vec::new();
        for pause in [0, 0, 0, 0, 10, 0, 0] {
            tokio::time::advance(Duration::from_secs(pause)).await;
            limiter.acquire(&settings(5, 2, 0)).await;
            starts.push(start.elapsed().as_millis());
        }
        assert_eq!(starts, [0, 0, 200, 400, 10_400, 10_400, 10_600]);
    }

    #[tokio::test]
    async fn a_pull_beyond_the_parallel_limit_waits_for_another_to_end() {
        let (limiter, settings) = (PullLimiter::default(), settings(0, 0, 1));
        let first = limiter.acquire(&settings).await;
        let mut second = Box::pin(limiter.acquire(&settings));
        assert!(futures::poll!(&mut second).is_pending());
        drop(first);
        assert!(futures::poll!(&mut second).is_ready());
    }
}
