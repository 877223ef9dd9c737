//! The series on the kubelet's own process.

use nix::sys::resource::{Resource, getrlimit};
use procfs::process::Process;

use crate::metrics::{Family, MetricsPage, counter, gauge};
use crate::server::stats::ticks_to_time;

const START_TIME: Family = gauge("process_start_time_seconds", "When the process started, in Unix time.");
const CPU: Family = counter("process_cpu_seconds_total", "CPU time of the process.");
const RESIDENT_MEMORY: Family = gauge("process_resident_memory_bytes", "Memory of the process that is in RAM.");
const VIRTUAL_MEMORY: Family = gauge("process_virtual_memory_bytes", "Address space of the process.");
const MAX_VIRTUAL_MEMORY: Family = gauge("process_virtual_memory_max_bytes", "The limit on its address space.");
const OPEN_FILES: Family = gauge("process_open_fds", "Open file descriptors.");
const MAX_OPEN_FILES: Family = gauge("process_max_fds", "The limit on open file descriptors.");
// Dashboards show these two to reveal leaks, and Tokio's tasks are what goroutines are to Go.
const TASKS: Family = gauge("go_goroutines", "Live Tokio tasks. mesolet is written in Rust, and has no goroutines.");
const THREADS: Family = gauge("go_threads", "Threads of the process.");

pub(super) fn add_start_time(page: &mut MetricsPage) {
    if let (Ok(stat), Ok(booted)) = (Process::myself().and_then(|process| process.stat()), procfs::boot_time_secs()) {
        page.add(&START_TIME, &[], booted as f64 + ticks_to_time(stat.starttime).as_secs_f64());
    }
}

pub(super) fn add_all(page: &mut MetricsPage) {
    add_start_time(page);
    page.add(&TASKS, &[], tokio::runtime::Handle::current().metrics().num_alive_tasks() as f64);
    for (family, resource) in [(MAX_OPEN_FILES, Resource::RLIMIT_NOFILE), (MAX_VIRTUAL_MEMORY, Resource::RLIMIT_AS)] {
        if let Ok((soft, _)) = getrlimit(resource) {
            page.add(&family, &[], soft as f64);
        }
    }
    let Ok(process) = Process::myself() else { return };
    if let Ok(count) = process.fd_count() {
        page.add(&OPEN_FILES, &[], count as f64);
    }
    if let Ok(stat) = process.stat() {
        page.add(&CPU, &[], ticks_to_time(stat.utime + stat.stime).as_secs_f64());
        page.add(&VIRTUAL_MEMORY, &[], stat.vsize as f64);
        page.add(&RESIDENT_MEMORY, &[], (stat.rss * procfs::page_size()) as f64);
        page.add(&THREADS, &[], stat.num_threads as f64);
    }
}
