//! The memory and CPU that a set of processes uses.

use std::time::{Duration, Instant};
use std::{fs, thread};

/// The kernel counts in hundredths of a second, and both nodes have periodic work once a minute.
const WINDOW: Duration = Duration::from_secs(60);
const MILLIS_A_TICK: f64 = 10.0;

/// In MiB. A page that several processes share is divided among them.
pub(crate) fn memory(pids: &[i32]) -> f64 {
    let kib = |pid| {
        let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix("Pss:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap()
    };
    pids.iter().map(kib).sum::<f64>() / 1024.0
}

/// In milliseconds, since they began.
pub(crate) fn cpu_time(pids: &[i32]) -> f64 {
    let ticks = |pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
        user_and_system.map(|field| field.parse::<f64>().unwrap()).sum::<f64>()
    };
    pids.iter().map(ticks).sum::<f64>() * MILLIS_A_TICK
}

/// In thousandths of a core.
pub(crate) fn cpu(pids: &[i32]) -> f64 {
    let (start, before) = (Instant::now(), cpu_time(pids));
    thread::sleep(WINDOW);
    (cpu_time(pids) - before) / start.elapsed().as_secs_f64()
}
