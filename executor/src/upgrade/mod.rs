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
pub(crate) use state::ChildStatus;
use state::{Decision, UpgradeMachine};
use tracing::{info, warn};

use crate::checkpoint::Checkpoint;
use crate::handover::UpgradeAttempt;

/// The new program's file name. It is in the sandbox, where Mesos too keeps programs, so execution is allowed there.
pub(crate) const FETCHED: &str = "mesolet.upgrade";

pub(crate) enum UpgradeOutcome {
    /// The child must exit. The upgrade is in the checkpoint.
    Exit,
    CameUp,
}

pub(crate) enum Completed {
    Hashed(io::Result<String>),
    Fetched(Result<(), fetch::FetchError>),
}

pub(crate) struct Upgrades {
    state: UpgradeMachine,
    target: PathBuf,
    /// This program's hash, which is worked out when it is first asked for.
    own_sha256: Option<String>,
    hashing: Option<BoxFuture<'static, Completed>>,
    /// The download in progress, with the generation of its release.
    fetching: Option<(u64, BoxFuture<'static, Completed>)>,
    request: Option<(Release, bool)>,
}

impl Upgrades {
    pub(crate) fn new(sandbox: &Path, attempt: Option<UpgradeAttempt>) -> Self {
        let args = std::env::args_os().skip(1).map(|message| message.to_string_lossy().into_owned()).collect();
        let (state, target) = (UpgradeMachine::new(args, attempt), sandbox.join(FETCHED));
        Self { state, target, own_sha256: None, hashing: None, fetching: None, request: None }
    }

    pub(crate) fn on_trial(&self) -> bool {
        self.state.on_trial()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.state.deadline()
    }

    /// The answer comes from [`Self::poll_answer`].
    pub(crate) fn handle_request(&mut self, release: Release, begin: bool) {
        self.request = Some((release, begin));
        if self.own_sha256.is_none() && self.hashing.is_none() {
            self.hashing = Some(fetch::hash(Path::new(digest::THIS_PROGRAM)).map(Completed::Hashed).boxed());
        }
    }

    pub(crate) fn poll_answer(&mut self, now: Duration, status: ChildStatus) -> Option<UpgradeStatus> {
        let own_sha256 = self.own_sha256.as_deref()?;
        let (release, begin) = self.request.take()?;
        self.state.handle_request(now, own_sha256, release, begin, status)
    }

    pub(crate) fn poll_outcome(
        &mut self,
        now: Duration,
        status: ChildStatus,
        checkpoint: &Checkpoint,
    ) -> Option<UpgradeOutcome> {
        let wanted = self.state.program_to_fetch();
        if wanted.map(|(generation, ..)| generation) != self.fetching.as_ref().map(|(generation, _)| *generation) {
            self.fetching = wanted.map(|(generation, origin, sha256)| {
                let fetch = fetch::fetch(origin.clone(), sha256.to_vec(), self.target.clone());
                (generation, fetch.map(Completed::Fetched).boxed())
            });
        }
        let Decision::Exit(upgrade) = self.state.poll_decision(now, status)? else {
            return Some(UpgradeOutcome::CameUp);
        };
        if let Err(error) = checkpoint.save_upgrade(&upgrade) {
            self.state.block(error.to_string());
            return None;
        }
        info!("exiting, to be replaced by a child with the scheduler's program and settings");
        Some(UpgradeOutcome::Exit)
    }

    /// Cancel-safe. The result is for [`Self::handle_completed`].
    pub(crate) async fn next(&mut self) -> Completed {
        tokio::select! {
            Some(done) = OptionFuture::from(self.hashing.as_mut()) => done,
            Some(done) = OptionFuture::from(self.fetching.as_mut().map(|(_, fetch)| fetch)) => done,
            else => std::future::pending().await,
        }
    }

    pub(crate) fn handle_completed(&mut self, now: Duration, done: Completed) {
        match done {
            Completed::Hashed(own_sha256) => {
                self.hashing = None;
                self.own_sha256 = own_sha256.inspect_err(|error| warn!("cannot read this program: {error}")).ok();
            }
            Completed::Fetched(result) => {
                self.fetching = None;
                self.state.handle_fetched(
                    now,
                    result.inspect_err(|cause| warn!("{}", mesolet_pod::printable(&cause.to_string()))),
                );
            }
        }
    }
}
