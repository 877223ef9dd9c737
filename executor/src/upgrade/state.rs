//! A pure state machine that decides when a child exits for an upgrade, and when a new child has passed its trial.
//! Times count from boot.

use std::time::Duration;

use mesolet_contract::{EncodedKubeletConfig, Origin, Release, UpgradeState, UpgradeStatus, UpgradedArgs};

use super::fetch::FetchError;
use crate::checkpoint::PendingUpgrade;
use crate::handover::UpgradeAttempt;

/// How long a child waits for a moment at which no pod is starting or stopping.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a new child must be ready without a break to pass its trial.
const MIN_READY: Duration = Duration::from_secs(3);

/// The child's state, as far as an upgrade depends on it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChildStatus<'a> {
    /// Why the child is not ready. An old child must be ready to begin an upgrade, and a new one to pass its trial.
    pub(crate) not_ready_reason: Option<&'static str>,
    /// No pod is starting or stopping.
    pub(crate) is_settled: bool,
    pub(crate) settings: Option<&'a EncodedKubeletConfig>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum UpgradeDecision {
    Exit(Box<PendingUpgrade>),
    TrialPassed,
}

#[derive(Debug)]
enum Phase {
    /// Lasts until the child has been ready for [`MIN_READY`].
    Trial { ready_since: Option<Duration> },
    /// Lasts until the scheduler says to begin.
    Idle,
    /// Lasts until the download succeeds or fails.
    Fetching { upgrade: PendingUpgrade, origin: Origin, sha256: Vec<String> },
    /// Lasts until no pod is starting or stopping, or until the deadline.
    Settling { upgrade: PendingUpgrade, deadline: Duration },
    /// Lasts until the scheduler has been sent this reason.
    Blocked(String),
}

pub(crate) struct UpgradeStateMachine {
    args: Vec<String>,
    /// The settings that the kubelet started with. Some are read only once, so a release is compared with these, and
    /// not with any that a task has brought since.
    startup_settings: Option<EncodedKubeletConfig>,
    failed_attempt: Option<UpgradeAttempt>,
    /// The newest generation that a scheduler has asked about.
    generation: u64,
    phase: Phase,
}

impl UpgradeStateMachine {
    pub(super) fn new(args: Vec<String>, attempt: Option<UpgradeAttempt>) -> Self {
        let on_trial = attempt.as_ref().is_some_and(UpgradeAttempt::is_trial);
        let phase = if on_trial { Phase::Trial { ready_since: None } } else { Phase::Idle };
        Self { args, startup_settings: None, failed_attempt: attempt.filter(|_| !on_trial), generation: 0, phase }
    }

    pub(crate) fn on_trial(&self) -> bool {
        matches!(self.phase, Phase::Trial { .. })
    }

    /// The release's generation, the program's origin, and the hashes that it may have.
    pub(super) fn program_to_fetch(&self) -> Option<(u64, &Origin, &[String])> {
        let Phase::Fetching { origin, sha256, .. } = &self.phase else { return None };
        Some((self.generation, origin, sha256))
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        match self.phase {
            Phase::Trial { ready_since } => ready_since.map(|since| since + MIN_READY),
            Phase::Settling { deadline, .. } => Some(deadline),
            _ => None,
        }
    }

    /// With `begin`, also starts the upgrade. An older generation is from a replaced scheduler, and gets no answer.
    pub(super) fn handle_request(
        &mut self,
        now: Duration,
        own_sha256: &str,
        release: Release,
        begin: bool,
        status: ChildStatus,
    ) -> Option<UpgradeStatus> {
        let generation = release.settings.generation;
        if generation < self.generation.max(status.settings.map_or(0, |settings| settings.generation)) {
            return None;
        }
        if std::mem::replace(&mut self.generation, generation) < generation && !self.on_trial() {
            self.phase = Phase::Idle;
        }
        let response = |state, detail: Option<&str>| {
            let (version, sha256) = (env!("CARGO_PKG_VERSION").to_owned(), own_sha256.to_owned());
            Some(UpgradeStatus {
                generation,
                version,
                sha256,
                state,
                detail: detail.map(str::to_owned),
                serves_load_balancers: true,
            })
        };
        let upgrading = |detail| response(UpgradeState::Upgrading, Some(detail));
        match &self.phase {
            Phase::Trial { .. } => return upgrading(status.not_ready_reason.unwrap_or("the new child is on trial")),
            Phase::Fetching { .. } => return upgrading("it is fetching the program"),
            Phase::Settling { .. } => return upgrading("it waits until no pod is starting or stopping"),
            Phase::Blocked(cause) => {
                let blocked = response(UpgradeState::Blocked, Some(cause));
                self.phase = Phase::Idle;
                return blocked;
            }
            Phase::Idle => {}
        }
        if let Some(UpgradeAttempt { generation: failed, failure: Some(failure) }) = &mut self.failed_attempt
            && *failed.get_or_insert(generation) == generation
        {
            let detail = format!("the new child {failure}; see stderr in the executor's sandbox");
            return response(UpgradeState::RolledBack, Some(&detail));
        }
        let Release { origin, sha256, args, settings, timeout_seconds } = release;
        let (flags, needs_fetch) = (UpgradedArgs::new(&self.args, &args), !sha256.iter().any(|it| it == own_sha256));
        let startup_flags = self.startup_settings.as_ref().unwrap_or(&settings).flags.clone();
        if !needs_fetch && !flags.differ && startup_flags == settings.flags {
            return response(UpgradeState::Current, None);
        } else if !begin {
            return response(UpgradeState::Outdated, None);
        } else if status.not_ready_reason.is_some() {
            return response(UpgradeState::Blocked, status.not_ready_reason);
        }
        let former_settings = EncodedKubeletConfig { generation, flags: startup_flags, ..settings.clone() };
        let upgrade =
            PendingUpgrade { fetched: needs_fetch, args: flags.args, timeout_seconds, settings, former_settings };
        self.phase = match needs_fetch {
            true => Phase::Fetching { upgrade, origin, sha256 },
            false => Phase::Settling { upgrade, deadline: now + SETTLE_TIMEOUT },
        };
        upgrading("it has begun")
    }

    pub(super) fn handle_fetched(&mut self, now: Duration, result: Result<(), FetchError>) {
        if let Phase::Fetching { upgrade, .. } = &self.phase {
            let ready = |()| Phase::Settling { upgrade: upgrade.clone(), deadline: now + SETTLE_TIMEOUT };
            self.phase = result.map_or_else(|error| Phase::Blocked(error.to_string()), ready);
        }
    }

    /// After a [`UpgradeDecision::Exit`] that could not be carried out.
    pub(super) fn block(&mut self, cause: String) {
        self.phase = Phase::Blocked(cause);
    }

    pub(super) fn poll_decision(&mut self, now: Duration, status: ChildStatus) -> Option<UpgradeDecision> {
        if self.startup_settings.is_none() {
            self.startup_settings = status.settings.cloned();
        }
        let (next, decision) = match (&mut self.phase, status.not_ready_reason) {
            (Phase::Trial { ready_since }, not_ready_reason) => {
                *ready_since = not_ready_reason.is_none().then(|| ready_since.unwrap_or(now));
                ready_since.filter(|since| *since + MIN_READY <= now)?;
                (Phase::Idle, Some(UpgradeDecision::TrialPassed))
            }
            (Phase::Settling { .. }, Some(not_ready_reason)) => (Phase::Blocked(not_ready_reason.to_owned()), None),
            (Phase::Settling { upgrade, deadline }, None) if status.is_settled || *deadline <= now => {
                (Phase::Idle, Some(UpgradeDecision::Exit(Box::new(upgrade.clone()))))
            }
            _ => return None,
        };
        self.phase = next;
        decision
    }
}
