//! The fault matrix, and churn under the same faults. `docs/reliability.md` describes both.
//!
//! | module | job |
//! |---|---|
//! | `rig` | The cluster, with its timeouts shortened, and what can be done to it. |
//! | `workload`, `witness` | The pods, and the threads that watch them and send them requests. |
//! | `cells` | The faults. |
//! | `trial` | One cell: pods held in their stages, the fault, and the verdict. |
//! | `invariants`, `planted` | What must hold, and the proof that a breach is seen. |
//! | `signs` | What an operator would have seen. |
//! | `churn` | `make churn`. |

mod cells;
mod churn;
mod invariants;
mod planted;
mod rig;
mod signs;
mod trial;
mod witness;
mod workload;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::{env, thread};

use mesolet_integration::{Machine, Runtime};

use self::cells::{Cell, Scope};
use self::rig::Rig;

const FAST_CUT: [&str; 4] = ["kill-child", "kill-agent-short", "scheduler-dies-before-bind", "kill-supervisor"];

#[test]
fn a_cut_of_the_matrix_holds_and_a_planted_breach_is_seen() {
    let (machine, cells) = (Machine::without_runtime(), cells::all());
    let rig = Rig::start(&machine, Runtime::Cri, false);
    for name in FAST_CUT {
        trial::run(&rig, cells.iter().find(|cell| cell.name == name).unwrap());
    }
    planted::breaches_are_seen(&rig);
}

#[test]
#[ignore = "make faults"]
fn matrix() {
    let only = env::var("ONLY").unwrap_or_default();
    let mut cells = cells::all();
    cells.retain(|cell| only.split(',').any(|word| cell.name.contains(word)));
    assert!(!cells.is_empty(), "no cell's name holds any of ONLY={only}");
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

/// Goes on until a cell fails, which it names, or leaves the cluster unfit for another.
fn on_one_cluster(mut cell: Cell, queue: &Mutex<VecDeque<Cell>>) -> Result<(), String> {
    let run = || {
        let machine = Machine::without_runtime();
        let rig = Rig::start(&machine, cell.runtime, true);
        loop {
            trial::run(&rig, &cell);
            match take(queue, |next| cell.scope != Scope::Last && next.runtime == cell.runtime) {
                Some(next) => cell = next,
                None => return,
            }
        }
    };
    let outcome = catch_unwind(AssertUnwindSafe(run));
    outcome.map_err(|_| cell.name).inspect_err(|name| println!("FAILED {name}"))
}
