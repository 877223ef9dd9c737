//! When a child makes way for another, and when a new one has come up. It does no I/O. Times count from boot.

use std::time::Duration;

use mesolet_contract::{KubeletSettings, Origin, Release, Standing, UpgradeState, UpgradedArgs};
use serde::{Deserialize, Serialize};

use crate::handover::Attempt;

/// How long a child waits for a moment at which no pod is starting or stopping.
const WAIT_FOR_QUIET: Duration = Duration::from_secs(30);
/// How long a new child must have been at work.
const STEADY: Duration = Duration::from_secs(3);

/// What a child leaves in the checkpoint, for the supervisor and the children after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Change {
    /// A new program is in the sandbox.
    pub(crate) fetched: bool,
    pub(crate) args: Vec<String>,
    pub(crate) patience_seconds: u64,
    pub(crate) settings: KubeletSettings,
    /// Under the new generation, so that after going back no task brings the failed settings again.
    pub(crate) former_settings: KubeletSettings,
}

/// How the child is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Condition<'a> {
    /// Why it is not at work. The old child and the new are held to the same test.
    pub(crate) hindrance: Option<&'static str>,
    /// No pod is starting or stopping.
    pub(crate) quiet: bool,
    pub(crate) settings: Option<&'a KubeletSettings>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    MakeWay(Change),
    CameUp,
}

#[derive(Debug)]
enum Step {
    /// Left once the child has been at work for long enough.
    Trial {
        working_since: Option<Duration>,
    },
    Idle,
    /// Left with the program, or with the cause.
    Fetching {
        change: Change,
        origin: Origin,
        sha256: Vec<String>,
    },
    /// Left at a quiet moment, or when the time is up.
    Ready {
        change: Change,
        by: Duration,
    },
    /// Left when the scheduler has been told.
    Blocked(String),
}

pub(super) struct Plan {
    args: Vec<String>,
    /// Some settings are read only once, so these count, and not what a task has brought since.
    first_settings: Option<KubeletSettings>,
    setback: Option<Attempt>,
    /// The newest that was asked about.
    generation: u64,
    step: Step,
}

impl Plan {
    pub(super) fn new(args: Vec<String>, attempt: Option<Attempt>) -> Self {
        let on_trial = attempt.as_ref().is_some_and(Attempt::is_trial);
        let step = if on_trial { Step::Trial { working_since: None } } else { Step::Idle };
        Self { args, first_settings: None, setback: attempt.filter(|_| !on_trial), generation: 0, step }
    }

    pub(super) fn on_trial(&self) -> bool {
        matches!(self.step, Step::Trial { .. })
    }

    /// The generation whose program is wanted, where it is, and its hashes.
    pub(super) fn wanted(&self) -> Option<(u64, &Origin, &[String])> {
        let Step::Fetching { origin, sha256, .. } = &self.step else { return None };
        Some((self.generation, origin, sha256))
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        match self.step {
            Step::Trial { working_since } => working_since.map(|since| since + STEADY),
            Step::Ready { by, .. } => Some(by),
            _ => None,
        }
    }

    /// `own` is this program's hash. A scheduler that has been replaced gets no answer.
    pub(super) fn asked(
        &mut self,
        now: Duration,
        own: &str,
        release: Release,
        begin: bool,
        condition: Condition,
    ) -> Option<Standing> {
        let generation = release.settings.generation;
        if generation < self.generation.max(condition.settings.map_or(0, |settings| settings.generation)) {
            return None;
        }
        if std::mem::replace(&mut self.generation, generation) < generation && !self.on_trial() {
            self.step = Step::Idle;
        }
        let (state, detail) = self.judge(now, own, release, begin, condition);
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Some(Standing { generation, version, sha256: own.to_owned(), state, detail })
    }

    fn judge(
        &mut self,
        now: Duration,
        own: &str,
        release: Release,
        begin: bool,
        condition: Condition,
    ) -> (UpgradeState, Option<String>) {
        let Release { origin, sha256, args, settings, patience_seconds } = release;
        let upgrading = |detail: &str| (UpgradeState::Upgrading, Some(detail.to_owned()));
        match &self.step {
            Step::Trial { .. } => return upgrading(condition.hindrance.unwrap_or("the new child is on trial")),
            Step::Fetching { .. } => return upgrading("it is fetching the program"),
            Step::Ready { .. } => return upgrading("it waits until no pod is starting or stopping"),
            Step::Blocked(cause) => {
                let cause = cause.clone();
                self.step = Step::Idle;
                return (UpgradeState::Blocked, Some(cause));
            }
            Step::Idle => {}
        }
        if let Some(Attempt { generation, failure: Some(failure) }) = &mut self.setback
            && *generation.get_or_insert(settings.generation) == settings.generation
        {
            let detail = format!("the new child {failure}; see stderr in the executor's sandbox");
            return (UpgradeState::RolledBack, Some(detail));
        }
        let (flags, fetched) = (UpgradedArgs::new(&self.args, &args), !sha256.iter().any(|wanted| wanted == own));
        let former = self.first_settings.as_ref().unwrap_or(&settings).flags.clone();
        if !fetched && !flags.differ && former == settings.flags {
            let note = || format!("it keeps its own {} until it exits", flags.kept.join(", "));
            return (UpgradeState::Current, (!flags.kept.is_empty()).then(note));
        } else if !begin {
            return (UpgradeState::Outdated, None);
        } else if let Some(hindrance) = condition.hindrance {
            return (UpgradeState::Blocked, Some(hindrance.to_owned()));
        }
        let former_settings = KubeletSettings { generation: settings.generation, flags: former };
        let change = Change { fetched, args: flags.args, patience_seconds, settings, former_settings };
        self.step = match fetched {
            true => Step::Fetching { change, origin, sha256 },
            false => Step::Ready { change, by: now + WAIT_FOR_QUIET },
        };
        upgrading("it has begun")
    }

    pub(super) fn fetched(&mut self, now: Duration, result: Result<(), String>) {
        if let Step::Fetching { change, .. } = &self.step {
            let ready = |()| Step::Ready { change: change.clone(), by: now + WAIT_FOR_QUIET };
            self.step = result.map_or_else(Step::Blocked, ready);
        }
    }

    /// After a [`Verdict::MakeWay`] that could not be carried out.
    pub(super) fn block(&mut self, cause: String) {
        self.step = Step::Blocked(cause);
    }

    pub(super) fn advance(&mut self, now: Duration, condition: Condition) -> Option<Verdict> {
        if self.first_settings.is_none() {
            self.first_settings = condition.settings.cloned();
        }
        let (next, verdict) = match (&mut self.step, condition.hindrance) {
            (Step::Trial { working_since }, hindrance) => {
                *working_since = hindrance.is_none().then(|| working_since.unwrap_or(now));
                working_since.filter(|since| *since + STEADY <= now)?;
                (Step::Idle, Some(Verdict::CameUp))
            }
            (Step::Ready { .. }, Some(hindrance)) => (Step::Blocked(hindrance.to_owned()), None),
            (Step::Ready { change, by }, None) if condition.quiet || *by <= now => {
                (Step::Idle, Some(Verdict::MakeWay(change.clone())))
            }
            _ => return None,
        };
        self.step = next;
        verdict
    }
}
