//! A cgroup's resource usage, read from its files. Every call blocks.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use mesolet_pod::Bytes;
use mesolet_runtime::CpuQuota;

use super::files::{Hierarchies, children};

/// v1 counts user and system time in hundredths of a second, whatever the kernel's own tick.
const V1_TICK: Duration = Duration::from_millis(10);
/// v1 reports "no limit" as a number near the largest.
const V1_UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    pub(crate) memory: Bytes,
    /// Memory in use, less the file cache that can be dropped at once.
    pub(crate) working_set: Bytes,
    pub(crate) anonymous: Bytes,
    pub(crate) cache: Bytes,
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

    /// Any one process in a container of this pod.
    pub(crate) fn any_process(&self) -> Option<u32> {
        self.children().find_map(|child| child.members().lines().next()?.parse().ok().filter(|pid| *pid > 0))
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
            usage.oom_kills = self.read_table("memory.events")("oom_kill");
            [usage.cpu, usage.cpu_user, usage.cpu_system, usage.throttled] =
                ["usage_usec", "user_usec", "system_usec", "throttled_usec"].map(|key| Duration::from_micros(cpu(key)));
            let cpu_max = self.read("cpu.max");
            let mut fields = cpu_max.split_whitespace().map(|number| number.parse().ok());
            (quota, period) = (fields.next().flatten(), fields.next().flatten());
        } else {
            usage.memory_limit =
                self.read_number("memory.limit_in_bytes").filter(|limit| *limit < V1_UNLIMITED).map(Bytes);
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

    /// Cheaper than [`Self::usage`]: it reads only the amounts of memory and the page faults.
    pub(crate) fn memory(&self) -> Option<Usage> {
        let total = self.read_number(if self.files.v2 { "memory.current" } else { "memory.usage_in_bytes" })?;
        let v1_keys = ["total_inactive_file", "total_rss", "total_cache", "total_pgfault", "total_pgmajfault"];
        let keys = if self.files.v2 { ["inactive_file", "anon", "file", "pgfault", "pgmajfault"] } else { v1_keys };
        let [inactive, anonymous, cache, page_faults, major_page_faults] = keys.map(self.read_table("memory.stat"));
        let [memory, working_set, anonymous, cache] =
            [total, total.saturating_sub(inactive), anonymous, cache].map(Bytes);
        Some(Usage { memory, working_set, anonymous, cache, page_faults, major_page_faults, ..Usage::default() })
    }

    /// A file's name begins with its controller's.
    fn read(&self, file: &str) -> String {
        let controller = file.split('.').next().unwrap_or_default();
        fs::read_to_string(self.files.dir(controller, &self.path).join(file)).unwrap_or_default()
    }

    fn read_number(&self, file: &str) -> Option<u64> {
        self.read(file).trim().parse().ok()
    }

    /// A file of `KEY NUMBER` lines. A missing key reads as 0.
    fn read_table(&self, file: &str) -> impl Fn(&str) -> u64 + use<> {
        let text = self.read(file);
        move |key| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
    }
}
