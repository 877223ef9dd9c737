//! `make churn`: pods come and go under random faults, and the cluster ends whole, with nothing grown.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use mesolet_integration::{Machine, Running, Runtime, wait_for};

use super::cells::{self, Scope};
use super::invariants::{self, name, settle};
use super::rig::{AGENTS, Rig};
use super::workload::{self, SERVE, STANDING, manifest};

const POD_PERIOD: Duration = Duration::from_secs(2);
const MOST_PODS: usize = 6;
const IMAGES: usize = 20;
/// In the first part any process may be replaced. From then on the measured ones live, and after the second part they
/// are as warm as they will get.
const PARTS: [f64; 3] = [0.3, 0.25, 0.45];
const MEASURED: [(&str, &str); 6] = [
    ("control", "scheduler"),
    (AGENTS[0], "child"),
    (AGENTS[0], "supervisor"),
    (AGENTS[1], "child"),
    (AGENTS[1], "supervisor"),
    (AGENTS[1], "warden"),
];
/// For the allocator's arenas, and for pooled connections.
const SLACK_KIB: usize = 1536;
const SLACK_DESCRIPTORS: usize = 2;

#[derive(Debug)]
struct Usage {
    process: Running,
    kib: usize,
    descriptors: usize,
}

#[test]
#[ignore = "make churn"]
fn pods_churn_under_random_faults() {
    let minutes: f64 = env::var("MINUTES").map_or(30.0, |it| it.parse().expect("MINUTES is a number"));
    let seed = env::var("SEED").map_or_else(|_| fastrand::u64(..), |it| it.parse().expect("SEED is a number"));
    println!("SEED={seed}");
    let machine = Machine::without_runtime();
    // A leader that loses its Lease exits, and would take its memory with it.
    let rig = &Rig::start(&machine, Runtime::Cri, false);
    let (mut random, began) = (Rng::with_seed(seed), Instant::now());
    let mut pods = Pods { random: random.fork(), live: VecDeque::new() };
    let (mut cells, mut faults, mut usages, mut end) = (cells::all(), 0, Vec::new(), began);
    cells.retain(|cell| cell.runtime == rig.runtime && matches!(cell.scope, Scope::Anywhere | Scope::Restarts));

    for share in PARTS {
        end += Duration::from_secs_f64(minutes * 60.0 * share);
        while Instant::now() < end {
            let cell = &cells[random.usize(..cells.len())];
            let pause = Duration::from_millis(random.u64(2000..10_000));
            println!("{:>5.0?} {}", began.elapsed(), cell.name);
            workload::cordon(rig, AGENTS[1], false);
            pods.churn_while(rig, || {
                thread::sleep(pause);
                (cell.fault)(rig);
                workload::come_home(rig);
            });
            assert_eq!(invariants::history(rig), [""; 0]);
            faults += 1;
        }
        cells.retain(|cell| cell.scope == Scope::Anywhere);
        pods.live.clear();
        for pod in settle(rig).iter().map(name).filter(|name| !STANDING.contains(name)) {
            wait_for("a deletion", || rig.api.delete(&format!("pods/{pod}"), None));
        }
        settle(rig);
        usages.push(MEASURED.map(|(host, role)| usage(rig, host, role)));
    }

    println!("{faults} faults and {} pods in {:.0?}", workload::starts(rig).len(), began.elapsed());
    for (index, (host, role)) in MEASURED.into_iter().enumerate() {
        let figures = Vec::from_iter(usages.iter().map(|all| (all[index].kib, all[index].descriptors)));
        println!("{role} on {host}: (KiB, descriptors) {figures:?}");
    }
    for ((host, role), warm) in MEASURED.into_iter().zip(&usages[1]) {
        wait_for(&format!("the {role} on {host} to be back at {warm:?}"), || {
            let last = usage(rig, host, role);
            assert_eq!(last.process.pid, warm.process.pid, "the {role} on {host} was replaced");
            let flat = last.kib <= warm.kib + SLACK_KIB && last.descriptors <= warm.descriptors + SLACK_DESCRIPTORS;
            flat.then_some(()).ok_or((last.kib, last.descriptors))
        });
    }
}

fn usage(rig: &Rig, host: &str, role: &str) -> Usage {
    let process = rig.process(host, role, None);
    let status = fs::read_to_string(format!("/proc/{}/status", process.pid)).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid)).unwrap().count();
    Usage { process, kib: kib.trim().trim_end_matches(" kB").parse().unwrap(), descriptors }
}

struct Pods {
    random: Rng,
    live: VecDeque<String>,
}

impl Pods {
    fn churn_while(&mut self, rig: &Rig, work: impl FnOnce()) {
        let (working, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(POD_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    self.step(rig);
                }
            });
            let _working = working;
            work();
        });
    }

    /// Makes a pod and deletes another, in whatever stage it is. While the API server is away, neither may work.
    fn step(&mut self, rig: &Rig) {
        let name = format!("churn-{}", rig.next_serial());
        let job =
            format!("trap 'exit 0' TERM; started; sleep {} & wait; exit {}", self.random.u8(..6), self.random.u8(..2));
        let is_job = self.random.bool();
        let mut pod = manifest(rig, &name, if is_job { &job } else { SERVE });
        pod["spec"]["restartPolicy"] = if is_job { "Never" } else { "Always" }.into();
        // A container that is still starting has no handler yet, and so does not hear SIGTERM.
        pod["spec"]["terminationGracePeriodSeconds"] = 5.into();
        if self.random.u8(..5) == 0 {
            let container = &mut pod["spec"]["containers"][0];
            container["image"] = rig.registry.push(&format!("churn:{}", self.random.usize(..IMAGES))).into();
            container["imagePullPolicy"] = "Always".into();
        }
        if self.live.len() < MOST_PODS {
            _ = rig.api.create("pods", &pod);
            self.live.push_back(name);
        }
        if self.live.len() == MOST_PODS {
            let (index, forced) = (self.random.usize(..MOST_PODS), self.random.u8(..8) == 0);
            if rig.api.delete(&format!("pods/{}", self.live[index]), forced.then_some(0)).is_ok() {
                self.live.remove(index);
            }
        }
    }
}
