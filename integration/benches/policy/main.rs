//! `make bench-policy`: what NetworkPolicies cost on a node that knows thousands of pods.
//! `docs/reference/performance.md` has the method. The kernel does the measured work, so only `MESOLET_BIN` needs an
//! optimised build.
//!
//! | module | job |
//! |---|---|
//! | `workload` | The pods and policies. |
//! | `packets` | Throughput between two pods, and the moment at which a port opens or closes. |

#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

mod packets;
mod workload;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use mesolet_integration::{ClusterHost, Machine, Runtime, wait_for};
use serde_json::json;

use self::packets::{Endpoint, Probe, TRAFFIC};
use self::workload::{ADDED_PORT, CLOSED_PORT, LABELS_PORT, Shape, Workload};

const CHANGE_TARGET: Duration = Duration::from_secs(1);
const THROUGHPUT_TARGET: f64 = 0.9;
/// Of each kind of traffic, each time that the policies are added or removed.
const SAMPLES: usize = 3;

/// Opens a port, or closes it.
type Change<'a> = &'a (dyn Fn(bool) + Sync);

fn number(name: &str, default: usize) -> usize {
    let given = env::var(name).ok().filter(|text| !text.is_empty());
    given.map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is a number, not {text:?}")))
}

fn main() {
    let shapes = match env::var("SHAPE").unwrap_or_default().as_str() {
        "" => &[Shape::Spread, Shape::Dense][..],
        "spread" => &[Shape::Spread],
        "dense" => &[Shape::Dense],
        other => panic!("SHAPE is spread or dense, not {other:?}"),
    };
    for &shape in shapes {
        measure(shape, number("PODS", 5000), number("POLICIES", 500), number("ROUNDS", 7));
    }
}

fn measure(shape: Shape, pods: usize, policies: usize, rounds: usize) {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(Runtime::Cri, 2, &[]);
    let (api, hosts) = (cluster.api(), ["agent-1", "agent-2"].map(|agent| cluster.host(agent)));
    let workload = Workload::new(&api, shape, policies);
    let real = [("server", "agent-1"), ("near", "agent-1"), ("far", "agent-2")];
    let [server, near, far] = real.map(|(name, agent)| Endpoint::new(&workload.start_pod(name, agent).0));
    let empty = memory(&hosts[0]);
    workload.add_pods(pods);
    println!("\n{shape:?}: {pods} pods, {policies} policies, {} cpus", thread::available_parallelism().unwrap());

    // For each measure, its samples without policies and with them.
    let mut samples = BTreeMap::<String, [Vec<f64>; 2]>::new();
    let closed = Probe::new(&far, &server, CLOSED_PORT);
    for round in 0..2 * rounds {
        let enforced = round % 2 == 1;
        eprintln!("round {} of {rounds}, {} policies", round / 2 + 1, if enforced { policies } else { 0 });
        if enforced {
            workload.add_policies()
        } else {
            workload.remove_policies()
        }
        wait_until_idle(&hosts);
        closed.time_until(!enforced, || {});
        let mut record = |name: String, value| samples.entry(name).or_default()[usize::from(enforced)].push(value);
        for (place, client) in [("within a node", &near), ("across nodes", &far)].repeat(SAMPLES) {
            for (name, run) in TRAFFIC {
                record(format!("{name}, {place}"), run(client, &server));
            }
        }
        for sample in 0..SAMPLES {
            let (pod, took) = workload.start_pod(&format!("new-{round}-{sample}"), "agent-1");
            record("Pod start to Ready, ms".into(), took.as_secs_f64() * 1000.0);
            workload.delete_pod(&pod);
        }
        // Freed memory may stay with the process, so only the first round shows it without policies.
        if enforced || round == 0 {
            record("The child's memory, MiB".into(), memory(&hosts[0]));
        }
    }
    println!("\n| median | no policy | policies | ratio |\n|---|--:|--:|--:|");
    for (name, samples) in samples {
        let [without, with] = samples.map(|samples| quantile(samples, 0.5));
        let missed = name.contains("node") && with / without < THROUGHPUT_TARGET;
        println!("| {name} | {without:.1} | {with:.1} | {} |", bold_if(missed, format!("{:.2}", with / without)));
    }
    println!("\nBefore the {pods} pods, the child had {empty:.1} MiB.");
    wait_until_idle(&hosts);
    time_changes(&workload, &far, &server, 2 * rounds);
}

fn time_changes(workload: &Workload, client: &Endpoint, server: &Endpoint, samples: usize) {
    let (added, labels) = (Probe::new(client, server, ADDED_PORT), Probe::new(client, server, LABELS_PORT));
    let relabel = |path: &str, open: bool| {
        let value = if open { "yes" } else { "no" };
        workload.api.merge(path, &json!({"metadata": {"labels": {"trusted": value}}})).unwrap();
    };
    let [local, remote, namespace] = workload.labelled_objects();
    let changes: [(_, _, Change); 4] = [
        ("A policy is added or removed", &added, &|open| workload.set_extra_policy(open)),
        ("The server is relabelled", &labels, &|open| relabel(&local, open)),
        ("The client is relabelled", &labels, &|open| relabel(&remote, open)),
        ("The client's namespace is relabelled", &labels, &|open| relabel(&namespace, open)),
    ];
    println!("\n| ms from the request | closes, median | closes, most | opens, median | opens, most |");
    println!("|---|--:|--:|--:|--:|");
    for (name, probe, change) in changes {
        probe.time_until(true, || change(true));
        let mut times = [Vec::new(), Vec::new()];
        for open in [false, true].repeat(samples) {
            times[usize::from(open)].push(probe.time_until(open, || change(open)).as_secs_f64());
        }
        let cells = times.iter().flat_map(|times| [0.5, 1.0].map(|share| quantile(times.clone(), share)));
        let cells = cells.map(|it| bold_if(it >= CHANGE_TARGET.as_secs_f64(), format!("{:.0}", it * 1000.0)));
        println!("| {name} | {} |", Vec::from_iter(cells).join(" | "));
    }
}

/// Waits for a second in which both children, and the programs that they ran, used under 5% of a core.
fn wait_until_idle(hosts: &[ClusterHost]) {
    let children = Vec::from_iter(hosts.iter().map(|host| host.child().pid));
    let ticks = |pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let running = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().any(|thread| {
            let programs = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            programs.split(' ').any(|pid| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"nft\n"))
        });
        let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(4);
        (!running).then(|| times.map(|field| field.parse::<u64>().unwrap()).sum::<u64>())
    };
    let total = || children.iter().map(ticks).sum::<Option<u64>>();
    wait_for("the nodes to be idle", || {
        let (start, before) = (Instant::now(), total()?);
        thread::sleep(Duration::from_secs(1));
        (((total()? - before) as f64) < 5.0 * start.elapsed().as_secs_f64()).then_some(())
    });
}

/// The child's resident memory, less the pages of its binary.
fn memory(host: &ClusterHost) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", host.child().pid)).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}

fn bold_if(missed: bool, text: String) -> String {
    if missed { format!("**{text}**") } else { text }
}
