//! `make churn`: pods come and go under random faults, and no invariant is violated and no process leaks.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use fastrand::Rng;
use mesolet_integration::{Machine, ProcessInfo, Runtime, wait_for};

use super::cells::{self, Timing};
use super::invariants::{self, name, wait_until_stable};
use super::testbed::{AGENTS, Testbed};
use super::workload::{self, SERVE, SERVICE_PODS, manifest};

const POD_PERIOD: Duration = Duration::from_secs(2);
const MAX_PODS: usize = 6;
const IMAGES: usize = 20;
/// Shares of the run's length. In the first phase any process may be restarted. After it the measured processes are
/// not, and the second phase warms them up.
const PHASES: [f64; 3] = [0.3, 0.25, 0.45];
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
    process: ProcessInfo,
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
    // No leader election: a leader that loses its Lease exits, which would reset the memory use that is measured.
    let testbed = &Testbed::start(&machine, Runtime::Cri, false);
    let (mut random, began) = (Rng::with_seed(seed), Instant::now());
    let mut pods = Pods { random: random.fork(), live: VecDeque::new() };
    let (mut cells, mut faults, mut usages, mut end) = (cells::all(), 0, Vec::new(), began);
    cells.retain(|cell| {
        cell.runtime == testbed.runtime && matches!(cell.timing, Timing::AnyTime | Timing::AnyTimeWithRestart)
    });

    for share in PHASES {
        end += Duration::from_secs_f64(minutes * 60.0 * share);
        while Instant::now() < end {
            let cell = &cells[random.usize(..cells.len())];
            let pause = Duration::from_millis(random.u64(2000..10_000));
            println!("{:>5.0?} {}", began.elapsed(), cell.name);
            workload::cordon(testbed, AGENTS[1], false);
            pods.churn_while(testbed, || {
                thread::sleep(pause);
                (cell.fault)(testbed);
                workload::restore_service_pods(testbed);
            });
            assert_eq!(invariants::permanent_violations(testbed), [""; 0]);
            faults += 1;
        }
        cells.retain(|cell| cell.timing == Timing::AnyTime);
        pods.live.clear();
        for pod in wait_until_stable(testbed).iter().map(name).filter(|name| !SERVICE_PODS.contains(name)) {
            wait_for("a deletion", || testbed.api.delete(&format!("pods/{pod}"), None));
        }
        wait_until_stable(testbed);
        usages.push(MEASURED.map(|(host, role)| usage(testbed, host, role)));
    }

    println!("{faults} faults and {} pods in {:.0?}", workload::starts(testbed).len(), began.elapsed());
    for (index, (host, role)) in MEASURED.into_iter().enumerate() {
        let samples = Vec::from_iter(usages.iter().map(|all| (all[index].kib, all[index].descriptors)));
        println!("{role} on {host}: (KiB, descriptors) {samples:?}");
    }
    for ((host, role), warm) in MEASURED.into_iter().zip(&usages[1]) {
        wait_for(&format!("the {role} on {host} to be back at {warm:?}"), || {
            let last = usage(testbed, host, role);
            assert_eq!(last.process.pid, warm.process.pid, "the {role} on {host} was replaced");
            let flat = last.kib <= warm.kib + SLACK_KIB && last.descriptors <= warm.descriptors + SLACK_DESCRIPTORS;
            flat.then_some(()).ok_or((last.kib, last.descriptors))
        });
    }
}

fn usage(testbed: &Testbed, host: &str, role: &str) -> Usage {
    let process = testbed.process(host, role, None);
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
    fn churn_while(&mut self, testbed: &Testbed, work: impl FnOnce()) {
        let (working, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(POD_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    self.step(testbed);
                }
            });
            let _working = working;
            work();
        });
    }

    /// Makes a pod and deletes another, in whatever stage it is. While the API server is away, neither may work.
    fn step(&mut self, testbed: &Testbed) {
        let name = format!("churn-{}", testbed.next_serial());
        let job =
            format!("trap 'exit 0' TERM; started; sleep {} & wait; exit {}", self.random.u8(..6), self.random.u8(..2));
        let is_job = self.random.bool();
        let mut pod = manifest(testbed, &name, if is_job { &job } else { SERVE });
        pod["spec"]["restartPolicy"] = if is_job { "Never" } else { "Always" }.into();
        // A container that is still starting has no handler yet, and so ignores SIGTERM.
        pod["spec"]["terminationGracePeriodSeconds"] = 5.into();
        if self.random.u8(..5) == 0 {
            let container = &mut pod["spec"]["containers"][0];
            container["image"] = testbed.registry.push(&format!("churn:{}", self.random.usize(..IMAGES))).into();
            container["imagePullPolicy"] = "Always".into();
        }
        if self.live.len() < MAX_PODS {
            _ = testbed.api.create("pods", &pod);
            self.live.push_back(name);
        }
        if self.live.len() == MAX_PODS {
            let (index, forced) = (self.random.usize(..MAX_PODS), self.random.u8(..8) == 0);
            if testbed.api.delete(&format!("pods/{}", self.live[index]), forced.then_some(0)).is_ok() {
                self.live.remove(index);
            }
        }
    }
}
