use std::time::Duration;

use mesolet_contract::UpgradeState::{self, Blocked, Current, Outdated, RolledBack, Upgrading};
use mesolet_contract::{KubeletSettings, Origin, Release};

use super::plan::{Condition, Plan, Verdict};
use crate::handover::Attempt;

struct Bench {
    plan: Plan,
    now: Duration,
    hindrance: Option<&'static str>,
    quiet: bool,
    settings: KubeletSettings,
}

fn settings(generation: u64, max_pods: &str) -> KubeletSettings {
    KubeletSettings { generation, flags: [("max-pods".into(), max_pods.into())].into() }
}

fn release(generation: u64, sha256: &str) -> Release {
    let (origin, settings) = (Origin::Path("/mesolet".into()), settings(generation, "9"));
    Release { origin, sha256: vec![sha256.into()], args: Vec::new(), settings, patience_seconds: 60 }
}

impl Bench {
    /// A child whose hash is `own`.
    fn new(attempt: Option<Attempt>) -> Self {
        let plan = Plan::new(vec!["executor".into()], attempt);
        let mut bench = Self { plan, now: Duration::ZERO, hindrance: None, quiet: true, settings: settings(1, "9") };
        assert_eq!(bench.pass(0), None);
        bench
    }

    fn ask(&mut self, release: Release, begin: bool) -> Option<UpgradeState> {
        let condition = Condition { hindrance: self.hindrance, quiet: self.quiet, settings: Some(&self.settings) };
        self.plan.asked(self.now, "own", release, begin, condition).map(|standing| standing.state)
    }

    fn pass(&mut self, seconds: u64) -> Option<Verdict> {
        self.now += Duration::from_secs(seconds);
        let condition = Condition { hindrance: self.hindrance, quiet: self.quiet, settings: Some(&self.settings) };
        let verdict = self.plan.advance(self.now, condition);
        assert!(self.plan.deadline().is_none_or(|deadline| deadline > self.now), "it would spin");
        verdict
    }
}

#[test]
fn nothing_begins_unless_something_differs_and_the_scheduler_says_so() {
    let mut bench = Bench::new(None);
    assert_eq!(bench.ask(release(2, "own"), true), Some(Current));
    assert_eq!(bench.ask(release(2, "new"), false), Some(Outdated));
    assert_eq!(
        bench.ask(Release { args: vec!["--bind-timeout=1s".into()], ..release(2, "own") }, false),
        Some(Outdated)
    );
    assert_eq!((bench.pass(100), bench.plan.wanted()), (None, None));
}

#[test]
fn a_child_makes_way_once_it_has_the_program_at_a_quiet_moment_or_when_it_has_waited_enough() {
    for (quiet_after, waits) in [(true, 5), (false, 30)] {
        let mut bench = Bench::new(None);
        assert_eq!([true, true].map(|begin| bench.ask(release(2, "new"), begin)), [Some(Upgrading); 2]);
        assert_eq!(bench.pass(100), None);
        bench.quiet = false;
        bench.plan.fetched(bench.now, Ok(()));
        assert_eq!(bench.pass(waits - 1), None);
        bench.quiet = quiet_after;
        assert!(matches!(bench.pass(1), Some(Verdict::MakeWay(change)) if change.fetched));
    }
}

#[test]
fn settings_that_a_task_has_brought_still_get_a_new_child_and_the_first_ones_are_kept_for_going_back() {
    let mut bench = Bench::new(None);
    bench.settings = settings(2, "5");
    assert_eq!(bench.ask(Release { settings: settings(2, "5"), ..release(2, "own") }, true), Some(Upgrading));
    let Some(Verdict::MakeWay(change)) = bench.pass(0) else { panic!("it stays") };
    assert_eq!((change.fetched, change.settings, change.former_settings), (false, settings(2, "5"), settings(2, "9")));
}

#[test]
fn a_failed_fetch_or_a_child_that_is_not_at_work_changes_nothing_and_may_be_told_again() {
    let mut bench = Bench::new(None);
    bench.ask(release(2, "new"), true);
    bench.plan.fetched(bench.now, Err("another hash".into()));
    assert_eq!((bench.pass(100), bench.ask(release(2, "new"), true)), (None, Some(Blocked)));
    assert_eq!(bench.ask(release(2, "new"), true), Some(Upgrading));
    bench.plan.fetched(bench.now, Ok(()));
    bench.hindrance = Some("it is exiting");
    assert_eq!(bench.pass(0), None);
    assert_eq!([true, true].map(|begin| bench.ask(release(2, "new"), begin)), [Some(Blocked); 2]);
}

#[test]
fn a_later_scheduler_calls_off_what_an_earlier_one_began() {
    let mut bench = Bench::new(None);
    bench.ask(release(2, "new"), true);
    assert_eq!(bench.ask(release(3, "own"), false), Some(Current));
    bench.plan.fetched(bench.now, Ok(()));
    assert_eq!((bench.ask(release(2, "new"), true), bench.pass(100)), (None, None));
}

#[test]
fn a_new_child_has_come_up_only_after_a_while_at_work_without_a_break() {
    let mut bench = Bench::new(Some(Attempt { generation: Some(2), failure: None }));
    bench.hindrance = Some("its kubelet has not started");
    assert_eq!(bench.pass(2), None);
    bench.hindrance = None;
    assert_eq!([bench.pass(60), bench.pass(2)], [None, None]);
    assert_eq!(bench.ask(release(3, "other"), true), Some(Upgrading));
    assert_eq!([bench.pass(1), bench.pass(9)], [Some(Verdict::CameUp), None]);
    assert_eq!(bench.ask(release(3, "own"), true), Some(Current));
}

#[test]
fn a_generation_that_failed_is_not_tried_again_and_the_next_one_is() {
    for generation in [Some(2), None] {
        let mut bench = Bench::new(Some(Attempt { generation, failure: Some("crashed".into()) }));
        assert_eq!(bench.ask(release(2, "new"), true), Some(RolledBack));
        assert_eq!(bench.ask(release(3, "new"), true), Some(Upgrading));
    }
}
