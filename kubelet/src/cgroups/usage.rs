//! A cgroup's resource usage, read from its files. Every call blocks.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use mesolet_pod::Bytes;
use mesolet_runtime::CpuQuota;

use super::files::{Hierarchies, children};

/// v1 counts user and system time in hundredths of a second, whatever the kernel's own tick.
const V1_TICK: Duration = Duration::from_millis(10);
/// v1 reports "no limit" as a number near the largest.
pub(super) const V1_UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) memory: Bytes,
    /// Memory in use, less the file cache that can be dropped at once.
    pub(crate) working_set: Bytes,
    pub(crate) anonymous: Bytes,
    pub(crate) cache: Bytes,
    pub(crate) active_file: Bytes,
    pub(crate) inactive_file: Bytes,
    pub(crate) mapped_file: Bytes,
    pub(crate) kernel: Bytes,
    pub(crate) swap: Bytes,
    pub(crate) memory_limit: Option<Bytes>,
    pub(crate) page_faults: u64,
    pub(crate) major_page_faults: u64,
    pub(crate) oom_kills: u64,
    pub(crate) cpu: Duration,
    pub(crate) cpu_user: Duration,
    pub(crate) cpu_system: Duration,
    pub(crate) quota: Option<CpuQuota>,
    pub(crate) periods: u64,
    pub(crate) throttled_periods: u64,
    pub(crate) throttled: Duration,
    /// Threads count too.
    pub(crate) processes: u64,
}

/// One cgroup, which need not exist.
pub(crate) struct Cgroup<'a> {
    pub(super) files: &'a Hierarchies,
    pub(super) path: PathBuf,
}

impl Cgroup<'_> {
    pub(crate) fn id(&self) -> String {
        format!("/{}", self.path.display())
    }

    /// The child cgroup whose name has the container's ID.
    pub(crate) fn container(&self, id: &str) -> Option<Self> {
        self.children().find(|child| child.path.file_name().is_some_and(|name| name.to_string_lossy().contains(id)))
    }

    /// The IDs of its processes, one on each line.
    pub(super) fn members(&self) -> String {
        fs::read_to_string(self.files.dir("memory", &self.path).join("cgroup.procs")).unwrap_or_default()
    }

    /// Its own processes, without those outside our PID namespace, which are listed as 0.
    pub(crate) fn process_ids(&self) -> impl Iterator<Item = i32> + use<> {
        let file = File::open(self.files.dir("memory", &self.path).join("cgroup.procs"));
        let lines = file.into_iter().flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
        lines.filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0)
    }

    /// Any one process in a container of this pod.
    pub(crate) fn any_process(&self) -> Option<i32> {
        self.children().find_map(|child| child.process_ids().next())
    }

    fn children(&self) -> impl Iterator<Item = Self> {
        let dirs = children(&self.files.dir("memory", &self.path));
        dirs.filter_map(|dir| Some(Self { files: self.files, path: self.path.join(dir.file_name()?) }))
    }

    pub(crate) fn usage(&self) -> Option<Usage> {
        let (mut usage, cpu) = (self.memory()?, self.read_table("cpu.stat"));
        usage.processes = self.read_number("pids.current").unwrap_or(0);
        (usage.periods, usage.throttled_periods) = (cpu("nr_periods"), cpu("nr_throttled"));
        let (quota, period);
        if self.files.v2 {
            usage.memory_limit = self.read_number("memory.max").map(Bytes);
            usage.swap = Bytes(self.read_number("memory.swap.current").unwrap_or(0));
            usage.oom_kills = self.read_table("memory.events")("oom_kill");
            [usage.cpu, usage.cpu_user, usage.cpu_system, usage.throttled] =
                ["usage_usec", "user_usec", "system_usec", "throttled_usec"].map(|key| Duration::from_micros(cpu(key)));
            let cpu_max = self.read("cpu.max");
            let mut fields = cpu_max.split_whitespace().map(|number| number.parse().ok());
            (quota, period) = (fields.next().flatten(), fields.next().flatten());
        } else {
            usage.memory_limit =
                self.read_number("memory.limit_in_bytes").filter(|limit| *limit < V1_UNLIMITED).map(Bytes);
            usage.kernel = Bytes(self.read_number("memory.kmem.usage_in_bytes").unwrap_or(0));
            usage.oom_kills = self.read_table("memory.oom_control")("oom_kill");
            usage.cpu = Duration::from_nanos(self.read_number("cpuacct.usage").unwrap_or(0));
            let ticks = self.read_table("cpuacct.stat");
            [usage.cpu_user, usage.cpu_system] = ["user", "system"].map(|key| V1_TICK.mul_f64(ticks(key) as f64));
            usage.throttled = Duration::from_nanos(cpu("throttled_time"));
            (quota, period) = (self.read_number("cpu.cfs_quota_us"), self.read_number("cpu.cfs_period_us"));
        }
        usage.quota = quota.zip(period).map(|(quota_micros, period_micros)| CpuQuota { quota_micros, period_micros });
        Some(usage)
    }

    /// Cheaper than [`Self::usage`]: it reads only the total and `memory.stat`.
    pub(crate) fn memory(&self) -> Option<Usage> {
        let total = self.read_number(if self.files.v2 { "memory.current" } else { "memory.usage_in_bytes" })?;
        let table = self.read_table("memory.stat");
        let stat = |v1_key, v2_key| table(if self.files.v2 { v2_key } else { v1_key });
        let inactive_file = stat("total_inactive_file", "inactive_file");
        Some(Usage {
            memory: Bytes(total),
            working_set: Bytes(total.saturating_sub(inactive_file)),
            anonymous: Bytes(stat("total_rss", "anon")),
            cache: Bytes(stat("total_cache", "file")),
            active_file: Bytes(stat("total_active_file", "active_file")),
            inactive_file: Bytes(inactive_file),
            mapped_file: Bytes(stat("total_mapped_file", "file_mapped")),
            // Only v2 has the first here, and only v1 the second. `usage` reads the other from a file of its own.
            kernel: Bytes(table("kernel")),
            swap: Bytes(table("total_swap")),
            page_faults: stat("total_pgfault", "pgfault"),
            major_page_faults: stat("total_pgmajfault", "pgmajfault"),
            ..Usage::default()
        })
    }

    /// A file's name begins with its controller's.
    pub(super) fn read(&self, file: &str) -> String {
        let controller = file.split('.').next().unwrap_or_default();
        fs::read_to_string(self.files.dir(controller, &self.path).join(file)).unwrap_or_default()
    }

    pub(super) fn read_number(&self, file: &str) -> Option<u64> {
        self.read(file).trim().parse().ok()
    }

    /// A file of `KEY NUMBER` lines. A missing key reads as 0.
    fn read_table(&self, file: &str) -> impl Fn(&str) -> u64 + use<> {
        let text = self.read(file);
        move |key| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    }
}
