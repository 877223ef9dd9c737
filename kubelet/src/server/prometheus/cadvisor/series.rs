//! cAdvisor's `container_*` families, and where each takes its samples from.

use std::time::Duration;

use mesolet_pod::Bytes;
use procfs::DiskStat;

use self::Source::*;
use super::disks::FileSystem;
use super::processes::ProcessStats;
use super::snapshot::{CgroupSnapshot, Snapshot};
use crate::cgroups::{DeviceIo, Usage};
use crate::metrics::{Family, Labels, counter, gauge};
use crate::server::stats::InterfaceStats;

/// Takes a sample's value, and the labels that it has besides those of its cgroup.
type AddSample<'a> = &'a mut dyn FnMut(&Labels<'_>, f64);

pub(super) enum Source {
    // At most one sample for each cgroup.
    Number(fn(&CgroupSnapshot) -> Option<u64>),
    Time(fn(&CgroupSnapshot) -> Option<Duration>),
    Memory(fn(&Usage) -> Bytes),
    Count(fn(&ProcessStats) -> Option<usize>),
    // One for each interface, device or file system.
    Interface(fn(&InterfaceStats) -> u64),
    Device(fn(&DeviceIo) -> u64),
    Space(fn(&FileSystem) -> u64),
    Disk(fn(&DiskStat) -> u64),
    DiskMillis(fn(&DiskStat) -> u64),
    Labelled(fn(&Snapshot, &CgroupSnapshot, AddSample<'_>)),
}

pub(super) const SERIES: &[(Family, Source)] = &[
    (counter("container_blkio_device_usage_total", "Bytes read from and written to a device."), Labelled(block_io)),
    (
        counter("container_cpu_cfs_periods_total", "Periods of the CPU limit with any use."),
        Number(|it| it.usage.quota.map(|_| it.usage.periods)),
    ),
    (
        counter("container_cpu_cfs_throttled_periods_total", "Periods in which the CPU limit was reached."),
        Number(|it| it.usage.quota.map(|_| it.usage.throttled_periods)),
    ),
    (
        counter("container_cpu_cfs_throttled_seconds_total", "Time held back by the CPU limit."),
        Time(|it| it.usage.quota.map(|_| it.usage.throttled)),
    ),
    (counter("container_cpu_system_seconds_total", "CPU time in the kernel."), Time(|it| Some(it.usage.cpu_system))),
    (counter("container_cpu_user_seconds_total", "CPU time outside the kernel."), Time(|it| Some(it.usage.cpu_user))),
    (counter("container_cpu_usage_seconds_total", "CPU time."), Labelled(cpu_usage)),
    (counter("container_fs_reads_total", "Reads."), Device(|io| io.reads)),
    (counter("container_fs_writes_total", "Writes."), Device(|io| io.writes)),
    (counter("container_fs_reads_bytes_total", "Bytes read."), Device(|io| io.read_bytes)),
    (counter("container_fs_writes_bytes_total", "Bytes written."), Device(|io| io.written_bytes)),
    (gauge("container_fs_limit_bytes", "The size of a file system."), Space(|it| it.capacity)),
    (gauge("container_fs_usage_bytes", "Space in use."), Space(|it| it.used)),
    (gauge("container_fs_inodes_total", "Inodes."), Space(|it| it.inodes)),
    (gauge("container_fs_inodes_free", "Free inodes."), Space(|it| it.free_inodes)),
    (gauge("container_fs_io_current", "Requests in progress."), Disk(|it| it.in_progress)),
    (counter("container_fs_reads_merged_total", "Reads that were merged."), Disk(|it| it.merged)),
    (counter("container_fs_writes_merged_total", "Writes that were merged."), Disk(|it| it.writes_merged)),
    (counter("container_fs_sector_reads_total", "Sectors read."), Disk(|it| it.sectors_read)),
    (counter("container_fs_sector_writes_total", "Sectors written."), Disk(|it| it.sectors_written)),
    (counter("container_fs_read_seconds_total", "Time spent on reads."), DiskMillis(|it| it.time_reading)),
    (counter("container_fs_write_seconds_total", "Time spent on writes."), DiskMillis(|it| it.time_writing)),
    (counter("container_fs_io_time_seconds_total", "Time with any request."), DiskMillis(|it| it.time_in_progress)),
    (
        counter("container_fs_io_time_weighted_seconds_total", "Time spent on all requests."),
        DiskMillis(|it| it.weighted_time_in_progress),
    ),
    (gauge("container_memory_usage_bytes", "Memory in use, with all cache."), Memory(|it| it.memory)),
    (gauge("container_memory_working_set_bytes", "Memory in use, less inactive cache."), Memory(|it| it.working_set)),
    (gauge("container_memory_rss", "Anonymous memory."), Memory(|it| it.anonymous)),
    (gauge("container_memory_cache", "Page cache."), Memory(|it| it.cache)),
    (gauge("container_memory_swap", "Swap in use."), Memory(|it| it.swap)),
    (gauge("container_memory_kernel_usage", "Kernel memory."), Memory(|it| it.kernel)),
    (gauge("container_memory_mapped_file", "Mapped files."), Memory(|it| it.mapped_file)),
    (gauge("container_memory_total_active_file_bytes", "Active cache."), Memory(|it| it.active_file)),
    (gauge("container_memory_total_inactive_file_bytes", "Inactive cache."), Memory(|it| it.inactive_file)),
    (gauge("container_memory_max_usage_bytes", "The highest use of memory."), Number(|it| it.details.max_memory_usage)),
    (
        counter("container_memory_failcnt", "Times that the memory limit was reached."),
        Number(|it| it.details.memory_limit_hits),
    ),
    (counter("container_memory_failures_total", "Page faults."), Labelled(page_faults)),
    (
        counter("container_oom_events_total", "Processes killed for lack of memory."),
        Number(|it| Some(it.usage.oom_kills)),
    ),
    (counter("container_network_receive_bytes_total", "Bytes received."), Interface(|it| it.received.bytes)),
    (counter("container_network_receive_packets_total", "Packets received."), Interface(|it| it.received.packets)),
    (counter("container_network_receive_errors_total", "Errors."), Interface(|it| it.received.errors)),
    (counter("container_network_receive_packets_dropped_total", "Drops."), Interface(|it| it.received.dropped)),
    (counter("container_network_transmit_bytes_total", "Bytes sent."), Interface(|it| it.sent.bytes)),
    (counter("container_network_transmit_packets_total", "Packets sent."), Interface(|it| it.sent.packets)),
    (counter("container_network_transmit_errors_total", "Errors."), Interface(|it| it.sent.errors)),
    (counter("container_network_transmit_packets_dropped_total", "Drops."), Interface(|it| it.sent.dropped)),
    (
        counter("container_pressure_cpu_waiting_seconds_total", "Time in which some task waited for a CPU."),
        Time(|it| Some(it.details.cpu_pressure?.some)),
    ),
    (
        counter("container_pressure_cpu_stalled_seconds_total", "Time in which all tasks waited for a CPU."),
        Time(|it| Some(it.details.cpu_pressure?.full)),
    ),
    (
        counter("container_pressure_io_waiting_seconds_total", "Time in which some task waited for I/O."),
        Time(|it| Some(it.details.io_pressure?.some)),
    ),
    (
        counter("container_pressure_io_stalled_seconds_total", "Time in which all tasks waited for I/O."),
        Time(|it| Some(it.details.io_pressure?.full)),
    ),
    (
        counter("container_pressure_memory_waiting_seconds_total", "Time in which some task waited for memory."),
        Time(|it| Some(it.details.memory_pressure?.some)),
    ),
    (
        counter("container_pressure_memory_stalled_seconds_total", "Time in which all tasks waited for memory."),
        Time(|it| Some(it.details.memory_pressure?.full)),
    ),
    (gauge("container_processes", "Processes directly in the cgroup."), Count(|it| Some(it.processes))),
    (gauge("container_file_descriptors", "Their open file descriptors."), Count(|it| it.descriptors)),
    (gauge("container_sockets", "Their open sockets."), Count(|it| it.sockets)),
    (gauge("container_ulimits_soft", "A soft limit of the first process."), Labelled(ulimits)),
    (gauge("container_threads", "Threads."), Number(|it| Some(it.usage.processes))),
    (gauge("container_threads_max", "The limit on threads, or 0."), Number(|it| it.details.max_threads)),
    (
        gauge("container_spec_cpu_period", "The period of the CPU limit, in microseconds."),
        Number(|it| it.details.cpu_period_micros),
    ),
    (
        gauge("container_spec_cpu_quota", "CPU time allowed in each period, in microseconds."),
        Number(|it| Some(it.usage.quota?.quota_micros)),
    ),
    (gauge("container_spec_cpu_shares", "The weight on the CPU."), Number(|it| it.details.cpu_shares)),
    (
        gauge("container_spec_memory_limit_bytes", "The memory limit, or 0."),
        Memory(|it| it.memory_limit.unwrap_or_default()),
    ),
    (
        gauge("container_spec_memory_reservation_limit_bytes", "Memory that is protected from reclaim, or 0."),
        Number(|it| it.details.memory_reservation),
    ),
    (
        gauge("container_spec_memory_swap_limit_bytes", "The limit on swap, or 0. On cgroup v1 it includes memory."),
        Number(|it| it.details.swap_limit),
    ),
    (
        gauge("container_start_time_seconds", "When it started, in Unix time."),
        Number(|it| it.started?.as_second().try_into().ok()),
    ),
    (gauge("container_last_seen", "When it was last read, in Unix time."), Labelled(last_seen)),
];

impl Source {
    pub(super) fn read(&self, snapshot: &Snapshot, cgroup: &CgroupSnapshot, add: AddSample<'_>) {
        let mut add_some = |labels: &Labels<'_>, value: Option<f64>| {
            if let Some(value) = value {
                add(labels, value);
            }
        };
        let mut for_file_systems = |read: &dyn Fn(&FileSystem) -> Option<f64>| {
            cgroup.file_systems.iter().for_each(|it| add_some(&[("device", &it.device)], read(it)));
        };
        match self {
            Number(read) => add_some(&[], read(cgroup).map(|number| number as f64)),
            Time(read) => add_some(&[], read(cgroup).map(|time| time.as_secs_f64())),
            Memory(read) => add(&[], read(&cgroup.usage).0 as f64),
            Count(read) => add_some(&[], read(&cgroup.processes).map(|count| count as f64)),
            Interface(read) => cgroup.network.iter().for_each(|it| add(&[("interface", &it.name)], read(it) as f64)),
            Device(read) => {
                for (number, io) in &cgroup.details.io {
                    if let Some(device) = snapshot.device_names.get(number) {
                        add(&[("device", device)], read(io) as f64);
                    }
                }
            }
            Space(read) => for_file_systems(&|it| Some(read(it) as f64)),
            Disk(read) => for_file_systems(&|it| Some(read(it.disk.as_ref()?) as f64)),
            DiskMillis(read) => for_file_systems(&|it| Some(read(it.disk.as_ref()?) as f64 / 1000.0)),
            Labelled(read) => read(snapshot, cgroup, add),
        }
    }
}

fn block_io(snapshot: &Snapshot, cgroup: &CgroupSnapshot, add: AddSample<'_>) {
    for (number, io) in &cgroup.details.io {
        let Some(device) = snapshot.device_names.get(number) else { continue };
        let (major, minor) = (number.0.to_string(), number.1.to_string());
        for (operation, bytes) in [("Read", io.read_bytes), ("Write", io.written_bytes)] {
            add(&[("device", device), ("major", &major), ("minor", &minor), ("operation", operation)], bytes as f64);
        }
    }
}

fn cpu_usage(_: &Snapshot, cgroup: &CgroupSnapshot, add: AddSample<'_>) {
    add(&[("cpu", "total")], cgroup.usage.cpu.as_secs_f64());
}

/// As in cAdvisor, both scopes have the same value.
fn page_faults(_: &Snapshot, cgroup: &CgroupSnapshot, add: AddSample<'_>) {
    for (kind, count) in [("pgfault", cgroup.usage.page_faults), ("pgmajfault", cgroup.usage.major_page_faults)] {
        for scope in ["container", "hierarchy"] {
            add(&[("failure_type", kind), ("scope", scope)], count as f64);
        }
    }
}

fn ulimits(_: &Snapshot, cgroup: &CgroupSnapshot, add: AddSample<'_>) {
    if let Some(limit) = cgroup.processes.max_open_files {
        add(&[("ulimit", "max_open_files")], limit as f64);
    }
}

fn last_seen(snapshot: &Snapshot, _: &CgroupSnapshot, add: AddSample<'_>) {
    add(&[], snapshot.time.as_second() as f64);
}
