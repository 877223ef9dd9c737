//! Named checks and steps within one test.
//!
//! nextest runs each test in a process of its own, so tests cannot share a cluster. Behaviours that share one are
//! therefore checks of a single test, and are reported here by name.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
enum CheckResult {
    Passed,
    Failed,
    Skipped,
}

pub(crate) struct Checks {
    test: String,
    filter: Option<String>,
    results: Mutex<Vec<(String, CheckResult)>>,
    current_step: Mutex<Option<String>>,
}

impl Checks {
    /// With a `filter`, only the checks whose names contain it are run.
    pub(crate) fn new(filter: Option<String>) -> Self {
        // libtest names a test's thread after the test.
        let test = thread::current().name().unwrap_or("TEST").to_owned();
        Self { test, filter, results: Mutex::default(), current_step: Mutex::default() }
    }

    pub(crate) fn check(&self, name: &str, body: impl FnOnce()) {
        let mut result = CheckResult::Skipped;
        if self.filter.as_ref().is_none_or(|filter| name.contains(filter)) {
            let start = Instant::now();
            let passed = catch_unwind(AssertUnwindSafe(body)).is_ok();
            eprintln!("check {name} ... {} ({:.1?})", if passed { "ok" } else { "FAILED" }, start.elapsed());
            result = if passed { CheckResult::Passed } else { CheckResult::Failed };
        }
        self.results.lock().unwrap().push((name.to_owned(), result));
    }

    pub(crate) fn step(&self, name: &str) {
        eprintln!("step {name}");
        *self.current_step.lock().unwrap() = Some(name.to_owned());
    }

    pub(crate) fn any_failed(&self) -> bool {
        !self.names(CheckResult::Failed).is_empty()
    }

    /// One entry for each reason why the test fails. `panicking` is whether it was cut short outside any check.
    pub(crate) fn failures(&self, panicking: bool) -> Vec<String> {
        let mut failures = Vec::new();
        for name in self.names(CheckResult::Failed) {
            let alone = format!("CHECK={name:?} make test-one TEST={}", self.test);
            failures.push(format!("FAILED check: {name}\n    to run it alone: {alone}"));
        }
        if panicking && let Some(step) = &*self.current_step.lock().unwrap() {
            failures.push(format!("FAILED step: {step}"));
        }
        let skipped = self.names(CheckResult::Skipped);
        if !panicking && !skipped.is_empty() && skipped.len() == self.results.lock().unwrap().len() {
            failures.push(format!("CHECK matches none of this test's checks: {skipped:#?}"));
        }
        failures
    }

    fn names(&self, wanted: CheckResult) -> Vec<String> {
        let results = self.results.lock().unwrap();
        results.iter().filter(|(_, result)| *result == wanted).map(|(name, _)| name.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Checks;

    #[test]
    fn a_failed_check_is_named_and_later_checks_still_run() {
        let (checks, mut later_ran) = (Checks::new(None), false);
        checks.check("first", || panic!("on purpose"));
        checks.check("second", || later_ran = true);
        assert!(later_ran && checks.any_failed());
        assert!(matches!(&checks.failures(false)[..], [only] if only.starts_with("FAILED check: first\n")));
    }

    #[test]
    fn a_filter_runs_only_the_checks_that_it_matches() {
        let (checks, mut ran) = (Checks::new(Some("sec".into())), Vec::new());
        for name in ["first", "second"] {
            checks.check(name, || ran.push(name));
        }
        assert_eq!((ran, checks.failures(false)), (vec!["second"], vec![]));
    }

    #[test]
    fn a_filter_that_matches_no_check_fails_the_test() {
        let checks = Checks::new(Some("misspelt".into()));
        checks.check("first", || {});
        assert!(checks.failures(false)[0].contains("matches none"));
    }

    #[test]
    fn a_panic_is_attributed_to_the_latest_step() {
        let checks = Checks::new(None);
        checks.step("first");
        checks.step("second");
        assert_eq!(checks.failures(false), [""; 0]);
        assert_eq!(checks.failures(true), ["FAILED step: second"]);
    }
}
