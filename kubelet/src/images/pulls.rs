//! Pulls in flight: shared between pods, and started no faster than the settings allow.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use mesolet_config::ImagePullConfig;
use mesolet_runtime::{Image, PullProgress, RegistryAuth};
use tokio::sync::watch;
use tokio::time::Instant;

use super::reference::Reference;
use crate::sync::lock;

type Work = BoxFuture<'static, Result<Pulled, String>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pulled {
    pub(super) image: Image,
    /// Without the wait for its turn.
    pub(super) took: Duration,
}

/// A pod joins only a pull with the very same credentials, so that it gains nothing from another's.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Request {
    pub(super) image: Reference,
    pub(super) of_pod: Vec<RegistryAuth>,
    pub(super) of_node: Vec<RegistryAuth>,
}

/// The pull is driven by those who wait for it, and cancelled when the last has left.
pub(super) struct Pull {
    pub(super) result: Shared<Work>,
    pub(super) progress: watch::Receiver<PullProgress>,
}

struct InFlight {
    request: Request,
    result: WeakShared<Work>,
    progress: watch::Receiver<PullProgress>,
}

#[derive(Default)]
pub(super) struct Pulls(Mutex<Vec<InFlight>>);

impl Pulls {
    pub(super) fn join(&self, request: Request, start: impl FnOnce(watch::Sender<PullProgress>) -> Work) -> Pull {
        let mut pulls = lock(&self.0);
        // The sender goes with the work, when that is done or cancelled.
        pulls.retain(|pull| pull.progress.has_changed().is_ok());
        let mut same = pulls.iter().filter(|pull| pull.request == request);
        if let Some((result, pull)) = same.find_map(|pull| Some((pull.result.upgrade()?, pull))) {
            return Pull { result, progress: pull.progress.clone() };
        }
        let (sender, progress) = watch::channel(PullProgress::default());
        let result = start(sender).shared();
        pulls.extend(result.downgrade().map(|result| InFlight { request, result, progress: progress.clone() }));
        Pull { result, progress }
    }
}

/// Gives pulls their turns, in the order in which they came.
#[derive(Default)]
pub(super) struct Turns {
    /// When all that was taken of the burst will be back.
    refilled: tokio::sync::Mutex<Option<Instant>>,
    running: Arc<watch::Sender<usize>>,
}

pub(super) struct Turn(Arc<watch::Sender<usize>>);

impl Turns {
    pub(super) async fn take(&self, settings: &ImagePullConfig) -> Turn {
        let mut refilled = self.refilled.lock().await;
        let most = settings.max_parallel_image_pulls;
        _ = self.running.subscribe().wait_for(|running| most == 0 || *running < most).await;
        if let Some(each) = Duration::from_secs(1).checked_div(settings.registry_qps) {
            let now = Instant::now();
            let owed = refilled.map_or(Duration::ZERO, |refilled| refilled - now) + each;
            let wait = owed.saturating_sub(each * settings.registry_burst.max(1));
            if !wait.is_zero() {
                tokio::time::sleep(wait).await;
            }
            *refilled = Some(now + owed);
        }
        self.running.send_modify(|running| *running += 1);
        Turn(self.running.clone())
    }
}

impl Drop for Turn {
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
        let (pulls, started) = (Pulls::default(), Cell::new(0));
        let join = |image: &str, user: &str| {
            let of_pod = vec![RegistryAuth { username: user.to_owned(), ..RegistryAuth::default() }];
            pulls.join(Request { image: image.parse().unwrap(), of_pod, of_node: Vec::new() }, |progress| {
                let number = started.replace(started.get() + 1);
                Box::pin(async move {
                    drop(progress);
                    Err(number.to_string())
                })
            })
        };
        let (first, same, stranger) = (join("a", "ann"), join("docker.io/library/a:latest", "ann"), join("a", "bob"));
        let lingering = same.result.clone();
        drop(first);
        assert_eq!(same.result.await.unwrap_err(), "0");
        assert_eq!(join("a", "ann").result.await.unwrap_err(), "2");
        drop((stranger, lingering));
        assert_eq!(join("a", "bob").result.await.unwrap_err(), "3");
    }

    #[tokio::test(start_paused = true)]
    async fn after_the_burst_pulls_start_at_the_rate() {
        let (turns, start) = (Turns::default(), Instant::now());
        let mut starts = Vec::new();
        for pause in [0, 0, 0, 0, 10, 0, 0] {
            tokio::time::advance(Duration::from_secs(pause)).await;
            turns.take(&settings(5, 2, 0)).await;
            starts.push(start.elapsed().as_millis());
        }
        assert_eq!(starts, [0, 0, 200, 400, 10_400, 10_400, 10_600]);
    }

    #[tokio::test]
    async fn a_pull_past_the_most_at_once_waits_for_another_to_end() {
        let (turns, settings) = (Turns::default(), settings(0, 0, 1));
        let first = turns.take(&settings).await;
        let mut second = Box::pin(turns.take(&settings));
        assert!(futures::poll!(&mut second).is_pending());
        drop(first);
        assert!(futures::poll!(&mut second).is_ready());
    }
}
