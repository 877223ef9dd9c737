//! Runs the real core and controllers against models of Mesos and an API server, under seeded faults: lost, repeated
//! and late messages, rescinds, failovers, and the loss of executors and agents. The invariants are checked at every
//! step, and once the faults end everything must settle.
//!
//! `MESOLET_SEEDS=100000` runs more, and `MESOLET_SEEDS=7..8` replays one with a trace.
//!
//! `world` connects the scheduler to the models in `mesos` and `api`. `actors` makes the random edits and faults, and
//! `checks` holds the invariants. `external_changes` has the scenarios in which others change the API server.

mod actors;
mod api;
mod checks;
mod external_changes;
mod mesos;
mod world;

use std::ops::Range;

use self::world::{InjectedBug, Simulation};

const STEPS: usize = 120;

fn run(seed: u64, bug: InjectedBug, trace: bool) -> Result<(), String> {
    let mut simulation = Simulation::new(seed, bug, trace);
    for _ in 0..STEPS {
        simulation.step()?;
    }
    simulation.settle()
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("MESOLET_SEEDS") else { return 0..1000 };
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn the_invariants_hold_under_every_seed() {
    let seeds = seeds();
    for seed in seeds.clone() {
        let outcome = std::panic::catch_unwind(|| run(seed, InjectedBug::None, seeds.end - seeds.start == 1));
        if let Err(cause) = outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) {
            panic!("seed {seed}: {cause}\nreplay it with MESOLET_SEEDS={seed}..{}", seed + 1);
        }
    }
}

#[test]
fn an_offer_that_races_with_a_lost_revive_does_not_leave_a_pod_pending() {
    assert_eq!(run(31178, InjectedBug::None, false), Ok(()));
}

#[test]
fn the_checks_detect_each_injected_bug() {
    for (bug, expected) in [
        (InjectedBug::TreatUnreachableAsDead, "runs in two places"),
        (InjectedBug::AcknowledgeBeforeStoring, "before its end was stored"),
        (InjectedBug::ForgetLaunches, "though it is wanted"),
    ] {
        let found = (0..1000).any(|seed| run(seed, bug, false).is_err_and(|cause| cause.contains(expected)));
        assert!(found, "no seed detects {bug:?}");
    }
}
