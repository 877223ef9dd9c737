//! The fault matrix, and churn under the same faults. A cell of the matrix is one fault, on one runtime.
//!
//! | module | job |
//! |---|---|
//! | `testbed` | The cluster, with its timeouts shortened, and the operations on it. |
//! | `workload`, `monitor` | The pods, and the threads that watch them and send them requests. |
//! | `held_launch` | Keeps a task between the agent and its executor. |
//! | `cells` | The faults. |
//! | `runner` | Runs one cell: holds pods in each stage of their life, injects the fault, and verifies the result. |
//! | `invariants`, `self_test` | What must hold, and a test that each violation is detected. |
//! | `symptoms` | The warnings and events that an operator would have seen. |
//! | `churn` | `make churn`. |

mod cells;
mod churn;
mod held_launch;
mod invariants;
mod monitor;
mod runner;
mod self_test;
mod symptoms;
mod testbed;
mod workload;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::{env, thread};

use mesolet_integration::{Machine, Runtime, mesos_installation, mesos_profile};

use self::cells::{Cell, Timing};
use self::testbed::Testbed;

const SAMPLE_CELLS: [&str; 4] = ["kill-child", "kill-agent-short", "scheduler-dies-before-bind", "kill-supervisor"];

#[test]
fn a_sample_of_the_matrix_passes_and_violations_are_detected() {
    let (machine, cells) = (Machine::without_runtime(), cells::all());
    let testbed = Testbed::start(&machine, Runtime::Cri, false);
    for name in SAMPLE_CELLS {
        machine.step(name);
        runner::run(&testbed, cells.iter().find(|cell| cell.name == name).unwrap());
    }
    machine.step("deliberate violations are detected");
    self_test::violations_are_detected(&testbed);
}

#[test]
#[ignore = "make faults"]
fn matrix() {
    let only = env::var("ONLY").unwrap_or_default();
    let mut cells = cells::all();
    cells.retain(|cell| only.split(',').any(|word| cell.name.contains(word)));
    assert!(!cells.is_empty(), "no cell's name contains any of ONLY={only}");
    if let Some(installation) = mesos_installation() {
        // A cut link or a held launch only delays what TCP carries, so no cell needs the local Mesos's rules.
        let (place, profile) = (installation.display(), mesos_profile().name());
        println!("on the Mesos in {place}, {profile}: {} cells, and none left out", cells.len());
    }
    let jobs = env::var("JOBS").map_or(2, |jobs| jobs.parse().expect("JOBS is a number"));
    let (total, queue, failed) = (cells.len(), Mutex::new(VecDeque::from(cells)), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..usize::max(jobs, 1) {
            scope.spawn(|| {
                while let Some(first) = take(&queue, |_| true) {
                    let outcome = on_one_cluster(first, &queue);
                    failed.lock().unwrap().extend(outcome.err());
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    println!("{} of {total} cells hold", total - failed.len());
    assert!(failed.is_empty(), "failed: ONLY={}", failed.join(","));
}

fn take(queue: &Mutex<VecDeque<Cell>>, fits: impl Fn(&Cell) -> bool) -> Option<Cell> {
    let mut queue = queue.lock().unwrap();
    let index = queue.iter().position(fits)?;
    queue.remove(index)
}

/// Runs cells from the queue until one fails, whose name is the error, or leaves the cluster unusable for another.
fn on_one_cluster(mut cell: Cell, queue: &Mutex<VecDeque<Cell>>) -> Result<(), String> {
    let run = || {
        let machine = Machine::without_runtime();
        let testbed = Testbed::start(&machine, cell.runtime, true);
        loop {
            runner::run(&testbed, &cell);
            match take(queue, |next| cell.timing != Timing::Last && next.runtime == cell.runtime) {
                Some(next) => cell = next,
                None => return,
            }
        }
    };
    let outcome = catch_unwind(AssertUnwindSafe(run));
    outcome.map_err(|_| cell.name).inspect_err(|name| println!("FAILED {name}"))
}
