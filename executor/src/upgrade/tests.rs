use std::time::Duration;

use mesolet_contract::UpgradeState::{self, Blocked, Current, Outdated, RolledBack, Upgrading};
use mesolet_contract::{EncodedKubeletConfig, Origin, Release};

use super::fetch::FetchError;
use super::state::{ChildStatus, UpgradeDecision, UpgradeStateMachine};
use crate::handover::UpgradeAttempt;

struct Fixture {
    state: UpgradeStateMachine,
    now: Duration,
    not_ready_reason: Option<&'static str>,
    is_settled: bool,
    settings: EncodedKubeletConfig,
}

fn settings(generation: u64, max_pods: &str) -> EncodedKubeletConfig {
    EncodedKubeletConfig { generation, flags: [("max-pods".into(), max_pods.into())].into(), ..<_>::default() }
}

fn release(generation: u64, sha256: &str) -> Release {
    let (origin, settings) = (Origin::Path("/mesolet".into()), settings(generation, "9"));
    Release { origin, sha256: vec![sha256.into()], args: Vec::new(), settings, timeout_seconds: 60 }
}

impl Fixture {
    /// A child whose program has the hash "own".
    fn new(attempt: Option<UpgradeAttempt>) -> Self {
        let state = UpgradeStateMachine::new(vec!["executor".into()], attempt);
        let mut fixture =
            Self { state, now: Duration::ZERO, not_ready_reason: None, is_settled: true, settings: settings(1, "9") };
        assert_eq!(fixture.advance_by(0), None);
        fixture
    }

    fn ask(&mut self, release: Release, begin: bool) -> Option<UpgradeState> {
        let status = ChildStatus {
            not_ready_reason: self.not_ready_reason,
            is_settled: self.is_settled,
            settings: Some(&self.settings),
        };
        self.state.handle_request(self.now, "own", release, begin, status).map(|upgrade_status| upgrade_status.state)
    }

    fn advance_by(&mut self, seconds: u64) -> Option<UpgradeDecision> {
        self.now += Duration::from_secs(seconds);
        let status = ChildStatus {
            not_ready_reason: self.not_ready_reason,
            is_settled: self.is_settled,
            settings: Some(&self.settings),
        };
        let decision = self.state.poll_decision(self.now, status);
        assert!(self.state.deadline().is_none_or(|deadline| deadline > self.now), "it would spin");
        decision
    }
}

#[test]
fn nothing_begins_unless_something_differs_and_the_scheduler_says_so() {
    let mut fixture = Fixture::new(None);
    assert_eq!(fixture.ask(release(2, "own"), true), Some(Current));
    assert_eq!(fixture.ask(release(2, "new"), false), Some(Outdated));
    assert_eq!(
        fixture.ask(Release { args: vec!["--bind-timeout=1s".into()], ..release(2, "own") }, false),
        Some(Outdated)
    );
    assert_eq!((fixture.advance_by(100), fixture.state.program_to_fetch()), (None, None));
}

#[test]
fn a_child_with_the_new_program_exits_once_its_pods_settle_or_the_wait_times_out() {
    for (settles, waits) in [(true, 5), (false, 30)] {
        let mut fixture = Fixture::new(None);
        assert_eq!([true, true].map(|begin| fixture.ask(release(2, "new"), begin)), [Some(Upgrading); 2]);
        assert_eq!(fixture.advance_by(100), None);
        fixture.is_settled = false;
        fixture.state.handle_fetched(fixture.now, Ok(()));
        assert_eq!(fixture.advance_by(waits - 1), None);
        fixture.is_settled = settles;
        assert!(matches!(fixture.advance_by(1), Some(UpgradeDecision::Exit(upgrade)) if upgrade.fetched));
    }
}

#[test]
fn settings_from_a_task_still_cause_an_upgrade_and_the_initial_ones_are_kept_for_rollback() {
    let mut fixture = Fixture::new(None);
    fixture.settings = settings(2, "5");
    assert_eq!(fixture.ask(Release { settings: settings(2, "5"), ..release(2, "own") }, true), Some(Upgrading));
    let Some(UpgradeDecision::Exit(upgrade)) = fixture.advance_by(0) else { panic!("it stays") };
    assert_eq!(
        (upgrade.fetched, upgrade.settings, upgrade.former_settings),
        (false, settings(2, "5"), settings(2, "9"))
    );
}

#[test]
fn a_failed_fetch_or_an_unready_child_blocks_the_upgrade_and_allows_a_retry() {
    let mut fixture = Fixture::new(None);
    fixture.ask(release(2, "new"), true);
    fixture.state.handle_fetched(
        fixture.now,
        Err(FetchError { origin: "/mesolet".into(), error: std::io::Error::other("another hash") }),
    );
    assert_eq!((fixture.advance_by(100), fixture.ask(release(2, "new"), true)), (None, Some(Blocked)));
    assert_eq!(fixture.ask(release(2, "new"), true), Some(Upgrading));
    fixture.state.handle_fetched(fixture.now, Ok(()));
    fixture.not_ready_reason = Some("it is exiting");
    assert_eq!(fixture.advance_by(0), None);
    assert_eq!([true, true].map(|begin| fixture.ask(release(2, "new"), begin)), [Some(Blocked); 2]);
}

#[test]
fn a_later_scheduler_calls_off_what_an_earlier_one_began() {
    let mut fixture = Fixture::new(None);
    fixture.ask(release(2, "new"), true);
    assert_eq!(fixture.ask(release(3, "own"), false), Some(Current));
    fixture.state.handle_fetched(fixture.now, Ok(()));
    assert_eq!((fixture.ask(release(2, "new"), true), fixture.advance_by(100)), (None, None));
}

#[test]
fn a_new_child_passes_its_trial_only_after_being_ready_without_a_break() {
    let mut fixture = Fixture::new(Some(UpgradeAttempt { generation: Some(2), failure: None }));
    fixture.not_ready_reason = Some("its kubelet has not started");
    assert_eq!(fixture.advance_by(2), None);
    fixture.not_ready_reason = None;
    assert_eq!([fixture.advance_by(60), fixture.advance_by(2)], [None, None]);
    assert_eq!(fixture.ask(release(3, "other"), true), Some(Upgrading));
    assert_eq!([fixture.advance_by(1), fixture.advance_by(9)], [Some(UpgradeDecision::TrialPassed), None]);
    assert_eq!(fixture.ask(release(3, "own"), true), Some(Current));
}

#[test]
fn a_generation_that_failed_is_not_tried_again_and_the_next_one_is() {
    for generation in [Some(2), None] {
        let mut fixture = Fixture::new(Some(UpgradeAttempt { generation, failure: Some("crashed".into()) }));
        assert_eq!(fixture.ask(release(2, "new"), true), Some(RolledBack));
        assert_eq!(fixture.ask(release(3, "new"), true), Some(Upgrading));
    }
}
