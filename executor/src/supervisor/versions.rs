//! Which program the supervisor starts: its own, or one from an upgrade. A new child is on trial until it reports that
//! it has passed. If it fails before that, the supervisor rolls back to the previous program.

use std::fs::File;
use std::io;
use std::mem;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tracing::{error, info};

use super::spawn::Executable;
use crate::checkpoint::Checkpoint;
use crate::descriptors::descriptor_path;
use crate::handover::UpgradeAttempt;
use crate::upgrade::FETCHED_PROGRAM;

/// For this long after its trial, a new child's crash loop causes a rollback instead of ending the pods.
const ROLLBACK_WINDOW: Duration = Duration::from_secs(600);
const MAX_UPGRADE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(super) struct ProgramVersions {
    current: Executable,
    previous: Option<PreviousProgram>,
    failed_attempt: Option<UpgradeAttempt>,
}

struct PreviousProgram {
    program: Executable,
    /// The generation of the release that replaced this program.
    generation: u64,
    /// The new child has yet to pass its trial.
    on_trial: bool,
    /// The end of the trial, or of the rollback window after it.
    until: Instant,
}

impl ProgramVersions {
    pub(super) fn child(&self) -> &Executable {
        &self.current
    }

    /// A warden never runs a program that is still on trial.
    pub(super) fn warden(&self) -> &Executable {
        self.trial().map_or(&self.current, |previous| &previous.program)
    }

    /// The state of the upgrade, for the next child's handover.
    pub(super) fn attempt(&self) -> Option<UpgradeAttempt> {
        let trial = self.trial().map(|it| UpgradeAttempt { generation: Some(it.generation), failure: None });
        trial.or_else(|| self.failed_attempt.clone())
    }

    pub(super) fn trial_deadline(&self) -> Option<Instant> {
        self.trial().map(|previous| previous.until)
    }

    fn trial(&self) -> Option<&PreviousProgram> {
        self.previous.as_ref().filter(|previous| previous.on_trial)
    }

    /// Begins the upgrade that the last child wrote to the checkpoint.
    pub(super) fn begin_upgrade(&mut self, root: &Path, sandbox: &File) {
        let upgrade = Checkpoint::pending_upgrade(root);
        let generation = upgrade.as_ref().ok().map(|upgrade| upgrade.settings.generation);
        let begun = upgrade.and_then(|upgrade| {
            let fetched = || File::open(descriptor_path(sandbox.as_raw_fd()).join(FETCHED_PROGRAM)).map(Rc::new);
            let file = upgrade.fetched.then(fetched).transpose()?.or_else(|| self.current.file.clone());
            let timeout = Duration::from_secs(upgrade.timeout_seconds).min(MAX_UPGRADE_TIMEOUT);
            let next = Executable { file, args: Some(upgrade.args) };
            self.start_trial(next, upgrade.settings.generation, Instant::now() + timeout);
            io::Result::Ok(())
        });
        if let Err(error) = begun {
            error!("the upgrade cannot begin: {error}");
            self.failed_attempt =
                Some(UpgradeAttempt { generation, failure: Some(format!("could not be started: {error}")) });
        }
    }

    fn start_trial(&mut self, next: Executable, generation: u64, until: Instant) {
        let program = mem::replace(&mut self.current, next);
        (self.previous, self.failed_attempt) =
            (Some(PreviousProgram { program, generation, on_trial: true, until }), None);
    }

    /// Returns whether a trial was in progress.
    pub(super) fn handle_trial_passed(&mut self, now: Instant) -> bool {
        let Some(previous) = self.previous.as_mut().filter(|previous| previous.on_trial) else { return false };
        info!("the new child has come up");
        (previous.on_trial, previous.until) = (false, now + ROLLBACK_WINDOW);
        true
    }

    /// Returns whether there is a program to roll back to. `failure` follows the words "the new child".
    pub(super) fn roll_back(&mut self, now: Instant, failure: String) -> bool {
        let Some(previous) = self.previous.take().filter(|previous| previous.on_trial || now < previous.until) else {
            return false;
        };
        error!("rolling back to the earlier child, because the new one {failure}");
        self.current = previous.program;
        self.failed_attempt = Some(UpgradeAttempt { generation: Some(previous.generation), failure: Some(failure) });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_trial(now: Instant) -> ProgramVersions {
        let mut versions = ProgramVersions::default();
        versions.start_trial(
            Executable { file: None, args: Some(vec!["new".into()]) },
            7,
            now + Duration::from_secs(60),
        );
        versions
    }

    #[test]
    fn a_failed_trial_rolls_back_once_and_reports_why() {
        let now = Instant::now();
        let mut versions = on_trial(now);
        assert!(versions.child().args.is_some() && versions.warden().args.is_none());
        assert!(versions.roll_back(now + ROLLBACK_WINDOW * 2, "hung".into()));
        assert_eq!(versions.attempt(), Some(UpgradeAttempt { generation: Some(7), failure: Some("hung".into()) }));
        assert!(versions.child().args.is_none() && !versions.handle_trial_passed(now));
        assert!(!versions.roll_back(now, "crashed".into()));
    }

    #[test]
    fn a_child_that_passed_its_trial_is_rolled_back_only_within_the_window() {
        let now = Instant::now();
        for (later, expected) in [(ROLLBACK_WINDOW / 2, true), (ROLLBACK_WINDOW, false)] {
            let mut versions = on_trial(now);
            assert!(versions.handle_trial_passed(now) && versions.warden().args.is_some());
            assert_eq!((versions.attempt(), versions.trial_deadline()), (None, None));
            assert_eq!(versions.roll_back(now + later, "crashed".into()), expected);
            assert_eq!(versions.child().args.is_none(), expected);
        }
    }
}
