//! The series that describe the host. Every call blocks.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use procfs::{Current, Meminfo};

use super::snapshot::Snapshot;
use crate::metrics::{Family, MetricsPage, gauge};
use crate::server::handler::ServerState;
use crate::sync::WatchExt;

const CORES: Family = gauge("machine_cpu_cores", "CPUs in the node's capacity.");
const MEMORY: Family = gauge("machine_memory_bytes", "Memory in the node's capacity.");
const PHYSICAL_CORES: Family = gauge("machine_cpu_physical_cores", "The host's physical cores.");
const SOCKETS: Family = gauge("machine_cpu_sockets", "The host's CPU sockets.");
const SWAP: Family = gauge("machine_swap_bytes", "The host's swap space.");
const VERSION: Family = gauge("cadvisor_version_info", "Always 1. The labels give the kernel and the distribution.");
const MACHINE_ERROR: Family = gauge("machine_scrape_error", "1 if the host could not be described.");
const CONTAINER_ERROR: Family = gauge("container_scrape_error", "1 if the pods' cgroups could not be read.");

pub(super) fn page(state: &ServerState, snapshot: &Snapshot) -> MetricsPage {
    let (mut page, capacity, memory) = (MetricsPage::default(), state.machine.current().capacity, Meminfo::current());
    let (boot, machine) = (read("/proc/sys/kernel/random/boot_id"), read("/etc/machine-id"));
    let system = Some(read("/sys/class/dmi/id/product_uuid")).filter(|uuid| !uuid.is_empty());
    let labels = [("boot_id", &*boot), ("machine_id", &machine), ("system_uuid", system.as_ref().unwrap_or(&machine))];
    page.add(&CORES, &labels, capacity.cpus.0 as f64 / 1000.0);
    page.add(&MEMORY, &labels, capacity.memory.0 as f64);
    page.add(&PHYSICAL_CORES, &labels, count_distinct("thread_siblings_list") as f64);
    page.add(&SOCKETS, &labels, count_distinct("physical_package_id") as f64);
    if let Ok(memory) = &memory {
        page.add(&SWAP, &labels, memory.swap_total as f64);
    }
    page.add(&MACHINE_ERROR, &[], memory.is_err().into());
    page.add(&CONTAINER_ERROR, &[], snapshot.failed.into());

    let (kernel, release) = (read("/proc/sys/kernel/osrelease"), read("/etc/os-release"));
    let os = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux").trim_matches('"');
    let unknown = ["cadvisorRevision", "cadvisorVersion", "dockerVersion"].map(|label| (label, ""));
    page.add(&VERSION, &[&unknown[..], &[("kernelVersion", &kernel), ("osVersion", os)]].concat(), 1.0);
    page
}

fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// How many different values the CPUs have in this file of their topology.
fn count_distinct(file: &str) -> usize {
    let cpus = fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten();
    let values = cpus.map(|cpu| read(cpu.path().join("topology").join(file)));
    BTreeSet::from_iter(values.filter(|value| !value.is_empty())).len()
}
