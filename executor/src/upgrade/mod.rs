//! The child's part in an upgrade: it fetches the program, leaves a [`Change`] for the supervisor, and exits. The next
//! child takes the pods back as after a crash.

mod fetch;
mod plan;
#[cfg(test)]
mod tests;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use mesolet_contract::{Release, Standing, digest};
pub(crate) use plan::{Change, Condition};
use plan::{Plan, Verdict};
use tracing::{info, warn};

use crate::checkpoint::Checkpoint;
use crate::handover::Attempt;

/// In the sandbox, from which Mesos runs programs too.
pub(crate) const FETCHED: &str = "mesolet.upgrade";

pub(crate) enum Turn {
    /// The change is in the checkpoint.
    MakeWay,
    CameUp,
}

pub(crate) enum Done {
    Hashed(io::Result<String>),
    Fetched(Result<(), String>),
}

pub(crate) struct Upgrades {
    plan: Plan,
    target: PathBuf,
    /// This program's hash, which is worked out when it is first asked for.
    own: Option<String>,
    hashing: Option<BoxFuture<'static, Done>>,
    /// With its generation.
    fetching: Option<(u64, BoxFuture<'static, Done>)>,
    question: Option<(Release, bool)>,
}

impl Upgrades {
    pub(crate) fn new(sandbox: &Path, attempt: Option<Attempt>) -> Self {
        let args = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
        let (plan, target) = (Plan::new(args, attempt), sandbox.join(FETCHED));
        Self { plan, target, own: None, hashing: None, fetching: None, question: None }
    }

    pub(crate) fn on_trial(&self) -> bool {
        self.plan.on_trial()
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.plan.deadline()
    }

    /// The answer comes from [`Self::answer`].
    pub(crate) fn ask(&mut self, release: Release, begin: bool) {
        self.question = Some((release, begin));
        if self.own.is_none() && self.hashing.is_none() {
            self.hashing = Some(fetch::hash(Path::new(digest::THIS_PROGRAM)).map(Done::Hashed).boxed());
        }
    }

    pub(crate) fn answer(&mut self, now: Duration, condition: Condition) -> Option<Standing> {
        let own = self.own.as_deref()?;
        let (release, begin) = self.question.take()?;
        self.plan.asked(now, own, release, begin, condition)
    }

    pub(crate) fn advance(&mut self, now: Duration, condition: Condition, checkpoint: &Checkpoint) -> Option<Turn> {
        let wanted = self.plan.wanted();
        if wanted.map(|(generation, ..)| generation) != self.fetching.as_ref().map(|(generation, _)| *generation) {
            self.fetching = wanted.map(|(generation, origin, sha256)| {
                let fetch = fetch::fetch(origin.clone(), sha256.to_vec(), self.target.clone());
                (generation, fetch.map(Done::Fetched).boxed())
            });
        }
        let Verdict::MakeWay(change) = self.plan.advance(now, condition)? else { return Some(Turn::CameUp) };
        if let Err(error) = checkpoint.save_change(&change) {
            self.plan.block(error.to_string());
            return None;
        }
        info!("making way for a child with the scheduler's program and settings");
        Some(Turn::MakeWay)
    }

    /// Cancel-safe. The result is for [`Self::take`].
    pub(crate) async fn next(&mut self) -> Done {
        tokio::select! {
            Some(done) = OptionFuture::from(self.hashing.as_mut()) => done,
            Some(done) = OptionFuture::from(self.fetching.as_mut().map(|(_, fetch)| fetch)) => done,
            else => std::future::pending().await,
        }
    }

    pub(crate) fn take(&mut self, now: Duration, done: Done) {
        match done {
            Done::Hashed(own) => {
                self.hashing = None;
                self.own = own.inspect_err(|error| warn!("cannot read this program: {error}")).ok();
            }
            Done::Fetched(result) => {
                self.fetching = None;
                self.plan.fetched(now, result.inspect_err(|cause| warn!("{}", mesolet_pod::printable(cause))));
            }
        }
    }
}
