//! The child's part in an upgrade: it fetches the program, writes the upgrade to the checkpoint for the supervisor, and
//! exits. The next child recovers the pods as after a crash.

mod fetch;
mod state;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use mesolet_contract::{Release, UpgradeStatus, digest};
use state::UpgradeStateMachine;
pub(crate) use state::{ChildStatus, UpgradeDecision};
use tracing::{info, warn};

use crate::checkpoint::Checkpoint;
use crate::handover::UpgradeAttempt;

/// The new program's file name in the sandbox, which cannot be `noexec`, since Mesos's fetcher puts programs there too.
pub(crate) const FETCHED_PROGRAM: &str = "mesolet.upgrade";

pub(crate) struct Upgrades {
    pub(crate) state: UpgradeStateMachine,
    target: PathBuf,
    /// This program's hash, which is worked out when it is first asked for.
    own_sha256: Option<String>,
    hashing: Option<BoxFuture<'static, io::Result<String>>>,
    /// The download in progress, with the generation of its release.
    fetching: Option<(u64, BoxFuture<'static, Result<(), fetch::FetchError>>)>,
    /// The unanswered request, and whether it says to begin. It waits for `own_sha256`.
    request: Option<(Release, bool)>,
}

impl Upgrades {
    pub(crate) fn new(sandbox: &Path, attempt: Option<UpgradeAttempt>) -> Self {
        let args = std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
        let (state, target) = (UpgradeStateMachine::new(args, attempt), sandbox.join(FETCHED_PROGRAM));
        Self { state, target, own_sha256: None, hashing: None, fetching: None, request: None }
    }

    /// The response comes from [`Self::poll_response`].
    pub(crate) fn handle_request(&mut self, release: Release, begin: bool) {
        self.request = Some((release, begin));
        if self.own_sha256.is_none() && self.hashing.is_none() {
            self.hashing = Some(fetch::hash(Path::new(digest::THIS_PROGRAM)).boxed());
        }
    }

    pub(crate) fn poll_response(&mut self, now: Duration, status: ChildStatus) -> Option<UpgradeStatus> {
        let own_sha256 = self.own_sha256.as_deref()?;
        let (release, begin) = self.request.take()?;
        self.state.handle_request(now, own_sha256, release, begin, status)
    }

    /// After [`UpgradeDecision::Exit`] the upgrade is in the checkpoint.
    pub(crate) fn poll_decision(
        &mut self,
        now: Duration,
        status: ChildStatus,
        checkpoint: &Checkpoint,
    ) -> Option<UpgradeDecision> {
        let wanted = self.state.program_to_fetch();
        if wanted.map(|(generation, ..)| generation) != self.fetching.as_ref().map(|(generation, _)| *generation) {
            self.fetching = wanted.map(|(generation, origin, sha256)| {
                (generation, fetch::fetch(origin.clone(), sha256.to_vec(), self.target.clone()).boxed())
            });
        }
        let decision = self.state.poll_decision(now, status)?;
        if let UpgradeDecision::Exit(upgrade) = &decision {
            checkpoint.save_upgrade(upgrade).inspect_err(|error| self.state.block(error.to_string())).ok()?;
            info!("exiting, to be replaced by a child with the scheduler's program and settings");
        }
        Some(decision)
    }

    /// Returns when the hash or the download is done. Cancel-safe.
    pub(crate) async fn wait_for_io(&mut self, now: impl Fn() -> Duration) {
        tokio::select! {
            Some(hash) = OptionFuture::from(self.hashing.as_mut()) => {
                self.hashing = None;
                self.own_sha256 = hash.inspect_err(|error| warn!("cannot read this program: {error}")).ok();
            }
            Some(result) = OptionFuture::from(self.fetching.as_mut().map(|(_, fetch)| fetch)) => {
                self.fetching = None;
                let result = result.inspect_err(|cause| warn!("{}", mesolet_pod::printable(&cause.to_string())));
                self.state.handle_fetched(now(), result);
            }
            else => std::future::pending().await,
        }
    }
}
