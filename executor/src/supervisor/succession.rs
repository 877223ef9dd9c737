//! Which program the supervisor starts: the one that it runs itself, or one that an upgrade has brought.

use std::fs::File;
use std::io;
use std::mem;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tracing::{error, info};

use crate::checkpoint::Checkpoint;
use crate::handover::{Attempt, Program, descriptor_path};
use crate::upgrade::FETCHED;

/// For this long after it has come up, a new child's crash loop ends in the old one's return, and not the pods' end.
const PROBATION: Duration = Duration::from_secs(600);
const LONGEST_TRIAL: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(super) struct Succession {
    current: Program,
    former: Option<Former>,
    setback: Option<Attempt>,
}

struct Former {
    program: Program,
    /// Of the release that took its place.
    generation: u64,
    /// The new child has yet to come up.
    on_trial: bool,
    /// The end of the trial, or of the probation after it.
    until: Instant,
}

impl Succession {
    pub(super) fn child(&self) -> &Program {
        &self.current
    }

    /// Never one that is on trial.
    pub(super) fn warden(&self) -> &Program {
        self.trial().map_or(&self.current, |former| &former.program)
    }

    /// What the next child is told.
    pub(super) fn attempt(&self) -> Option<Attempt> {
        let trial = self.trial().map(|former| Attempt { generation: Some(former.generation), failure: None });
        trial.or_else(|| self.setback.clone())
    }

    pub(super) fn trial_ends(&self) -> Option<Instant> {
        self.trial().map(|former| former.until)
    }

    fn trial(&self) -> Option<&Former> {
        self.former.as_ref().filter(|former| former.on_trial)
    }

    /// Takes up the change that the last child left in the checkpoint.
    pub(super) fn begin(&mut self, root: &Path, sandbox: &File) {
        let change = Checkpoint::change(root);
        let generation = change.as_ref().ok().map(|change| change.settings.generation);
        let begun = change.and_then(|change| {
            let fetched = || File::open(descriptor_path(sandbox.as_raw_fd()).join(FETCHED)).map(Rc::new);
            let file = change.fetched.then(fetched).transpose()?.or_else(|| self.current.file.clone());
            let patience = Duration::from_secs(change.patience_seconds).min(LONGEST_TRIAL);
            let next = Program { file, args: Some(change.args) };
            self.try_out(next, change.settings.generation, Instant::now() + patience);
            io::Result::Ok(())
        });
        if let Err(error) = begun {
            error!("the upgrade cannot begin: {error}");
            self.setback = Some(Attempt { generation, failure: Some(format!("could not be started: {error}")) });
        }
    }

    fn try_out(&mut self, next: Program, generation: u64, until: Instant) {
        let program = mem::replace(&mut self.current, next);
        (self.former, self.setback) = (Some(Former { program, generation, on_trial: true, until }), None);
    }

    /// Whether that ends a trial.
    pub(super) fn came_up(&mut self, now: Instant) -> bool {
        let Some(former) = self.former.as_mut().filter(|former| former.on_trial) else { return false };
        info!("the new child has come up");
        (former.on_trial, former.until) = (false, now + PROBATION);
        true
    }

    /// Whether there is anything to go back to. `failure` follows the words "the new child".
    pub(super) fn go_back(&mut self, now: Instant, failure: String) -> bool {
        let Some(former) = self.former.take().filter(|former| former.on_trial || now < former.until) else {
            return false;
        };
        error!("going back to the earlier child, because the new one {failure}");
        self.current = former.program;
        self.setback = Some(Attempt { generation: Some(former.generation), failure: Some(failure) });
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_trial(now: Instant) -> Succession {
        let mut succession = Succession::default();
        succession.try_out(Program { file: None, args: Some(vec!["new".into()]) }, 7, now + Duration::from_secs(60));
        succession
    }

    #[test]
    fn a_failed_trial_brings_the_old_program_back_once_and_tells_it_why() {
        let now = Instant::now();
        let mut succession = on_trial(now);
        assert!(succession.child().args.is_some() && succession.warden().args.is_none());
        assert!(succession.go_back(now + PROBATION * 2, "hung".into()));
        assert_eq!(succession.attempt(), Some(Attempt { generation: Some(7), failure: Some("hung".into()) }));
        assert!(succession.child().args.is_none() && !succession.came_up(now));
        assert!(!succession.go_back(now, "crashed".into()));
    }

    #[test]
    fn a_child_that_came_up_can_be_gone_back_on_only_during_its_probation() {
        let now = Instant::now();
        for (later, expected) in [(PROBATION / 2, true), (PROBATION, false)] {
            let mut succession = on_trial(now);
            assert!(succession.came_up(now) && succession.warden().args.is_some());
            assert_eq!((succession.attempt(), succession.trial_ends()), (None, None));
            assert_eq!(succession.go_back(now + later, "crashed".into()), expected);
            assert_eq!(succession.child().args.is_none(), expected);
        }
    }
}
