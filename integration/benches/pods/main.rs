//! `make bench-pods`: mesolet beside the upstream kube-scheduler and kubelet, and beside the runtime's bare calls.
//! `docs/reference/performance.md` has the method. This program only waits, so it needs no optimised build; `MESOLET_BIN` does.
//!
//! | module | job |
//! |---|---|
//! | `stacks` | Starts mesolet's programs, or upstream's, on a machine. |
//! | `trials` | What is timed on either, through `api`, and what `usage` its node takes. |
//! | `floor` | The same pods by bare calls. |
//! | `fleet` | The schedulers alone, at thousands of nodes. |
//! | `report`, `chart` | The table, its JSON and its picture. |

#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

mod api;
mod chart;
mod fleet;
mod floor;
mod report;
mod stacks;
mod trials;
mod usage;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, Scope};
use std::time::Duration;
use std::{env, fs};

use mesolet_integration::{Machine, Runtime};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Mesolet,
    Upstream,
    /// The runtime's calls alone: the least that any kubelet could take.
    Floor,
}

#[derive(Clone, Copy, Debug)]
enum Trial {
    /// One pod, from its creation to its removal.
    Lifecycle,
    Inits,
    Exit,
    Trace,
    /// With no executor on the agent.
    Cold,
    /// This many pods at once, and then what they cost while they idle.
    Batch(usize),
    Probes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Measure {
    Ready,
    ReadyAfterInits,
    Succeeded,
    Gone,
    ReadyWhenCold,
    AllReady(usize),
    Memory,
    IdleCpu,
    ProbingCpu,
    Requests,
    /// The node's CPU time for each pod, until this many are ready.
    StartingCpu(usize),
    /// The node's memory at the moment that this many pods are ready.
    MemoryAtOnce(usize),
    Stage(&'static str),
    ColdStage(&'static str),
    /// The scheduler's CPU time for each pod, with this many nodes.
    PlacingCpu(usize),
    SchedulerMemory(usize),
}

const BATCH: usize = 100;
const FLEETS: [usize; 2] = [500, 5000];
const INITS: usize = 3;
/// The script of every container on every side. It exits at once on SIGTERM.
const SERVER: &str = "trap exit TERM; httpd -f -p 80 -h /etc & wait";

type Samples = Vec<(Measure, f64)>;
type Results = BTreeMap<(Side, Measure), Vec<f64>>;

/// Runs the trials of one side. Each side needs its own thread, because a thread is inside one machine.
struct Worker {
    side: Side,
    trials: Sender<Trial>,
    samples: Receiver<Samples>,
}

impl Worker {
    /// Returns when the side has started, and has had a pod to warm up on.
    fn start<'s>(scope: &'s Scope<'s, '_>, side: Side, runtime: Runtime) -> Self {
        let ((trials, asked), (answers, samples)) = (channel(), channel());
        scope.spawn(move || {
            let machine = Machine::start(runtime);
            let serve = |run: &mut dyn FnMut(Trial) -> Samples| asked.iter().for_each(|it| _ = answers.send(run(it)));
            let mut floor = floor::Floor::new(&machine);
            // This also gives the runtime the one sandbox image that all sides use.
            floor.run(Trial::Lifecycle);
            if side == Side::Floor {
                return serve(&mut |trial| floor.run(trial));
            }
            drop(floor);
            let stack = stacks::Stack::start(&machine, side);
            let mut trials = trials::Trials::new(&machine, &stack);
            serve(&mut |trial| trials.run(trial));
        });
        let worker = Self { side, trials, samples };
        worker.run(Trial::Lifecycle);
        worker
    }

    fn run(&self, trial: Trial) -> Samples {
        self.trials.send(trial).unwrap();
        self.samples.recv().expect("the side failed; see above")
    }
}

fn number(name: &str, default: usize) -> usize {
    let given = env::var(name).ok().filter(|text| !text.is_empty());
    given.map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is a number, not {text:?}")))
}

fn main() {
    let (rounds, batches) = (number("ROUNDS", 21), number("CROWDS", 3));
    let (runtime, name, sides) = match env::var("RUNTIME").unwrap_or_default().as_str() {
        "" | "cri" => (Runtime::Cri, "cri", &[Side::Mesolet, Side::Upstream, Side::Floor][..]),
        // The upstream kubelet cannot drive Docker.
        "docker" => (Runtime::Docker, "docker", &[Side::Mesolet, Side::Floor][..]),
        other => panic!("RUNTIME is cri or docker, not {other:?}"),
    };
    // Without the other sides, mesolet is quicker to profile.
    let sides = if number("PEERS", 1) > 0 { sides } else { &sides[..1] };
    let mut plan = Vec::new();
    plan.extend([[Trial::Lifecycle, Trial::Inits, Trial::Exit, Trial::Trace]].repeat(rounds).concat());
    plan.extend([Trial::Cold].repeat(rounds.div_ceil(4)));
    plan.extend([Trial::Batch(BATCH)].repeat(batches));
    if runtime == Runtime::Cri && batches > 0 {
        plan.extend([Trial::Probes, Trial::Batch(25), Trial::Batch(250)]);
    }

    let mut results = Results::new();
    thread::scope(|scope| {
        let sides = if plan.is_empty() { &[] } else { sides };
        let mut workers = Vec::from_iter(sides.iter().map(|&side| Worker::start(scope, side, runtime)));
        let mut random = fastrand::Rng::with_seed(1);
        for (number, trial) in plan.iter().enumerate() {
            eprintln!("{}/{} {trial:?}", number + 1, plan.len());
            random.shuffle(&mut workers);
            for worker in &workers {
                // Upstream lists its containers once a second, and Mesos allocates as often: no phase is favoured.
                thread::sleep(Duration::from_millis(random.u64(..1000)));
                for (measure, sample) in worker.run(*trial) {
                    results.entry((worker.side, measure)).or_default().push(sample);
                }
            }
        }
    });

    if runtime == Runtime::Cri && number("FLEET", 1) > 0 {
        fleet::measure(&mut results);
    }

    let rows = report::rows(&results);
    let mesos = env::var_os("MESOLET_TEST_MESOS").map_or("the local Mesos (a stand-in)", |_| "Apache Mesos");
    println!("{name}, {mesos}, {} cpus", thread::available_parallelism().unwrap());
    print!("{}\n{}", report::table(&rows), report::stages(&results));
    let stem = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("pods-{name}"));
    fs::write(stem.with_extension("json"), format!("{:#}\n", report::json(&rows, &results))).unwrap();
    fs::write(stem.with_extension("svg"), chart::svg(&rows)).unwrap();
    println!("wrote {}.json and .svg", stem.display());
}
