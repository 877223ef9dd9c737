//! The real core, roster, pods and nodes against models of Mesos and an API server, under seeded faults: lost, repeated
//! and late messages, rescinds, failovers, and the loss of executors and agents. The invariants are checked at every
//! step, and once the faults end everything must settle.
//!
//! `MESOLET_SEEDS=100000` runs more, and `MESOLET_SEEDS=7..8` replays one with a trace.

mod actors;
mod api;
mod checks;
mod mesos;
mod removals;
mod world;

use std::ops::Range;

use self::world::{Sabotage, World};

const STEPS: usize = 120;

fn run(seed: u64, sabotage: Sabotage, trace: bool) -> Result<(), String> {
    let mut world = World::new(seed, sabotage, trace);
    for _ in 0..STEPS {
        world.step()?;
    }
    world.settle()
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
        let outcome = std::panic::catch_unwind(|| run(seed, Sabotage::None, seeds.end - seeds.start == 1));
        if let Err(cause) = outcome.unwrap_or_else(|_| Err("it panicked".to_owned())) {
            panic!("seed {seed}: {cause}\nreplay it with MESOLET_SEEDS={seed}..{}", seed + 1);
        }
    }
}

#[test]
fn an_offer_that_crosses_a_lost_revival_does_not_leave_a_pod_waiting() {
    assert_eq!(run(31178, Sabotage::None, false), Ok(()));
}

#[test]
fn breaking_an_invariant_on_purpose_is_found_out() {
    for (sabotage, expected) in [
        (Sabotage::TakeSilenceForDeath, "runs in two places"),
        (Sabotage::AcknowledgeAtOnce, "before its end was stored"),
        (Sabotage::ForgetLaunches, "though it is wanted"),
    ] {
        let found = (0..1000).any(|seed| run(seed, sabotage, false).is_err_and(|cause| cause.contains(expected)));
        assert!(found, "no seed found {sabotage:?} out");
    }
}
