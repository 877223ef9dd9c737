//! What only cAdvisor's metrics need of a cgroup: its settings, peaks, pressure and disk traffic. Every call blocks.

use std::collections::BTreeMap;
use std::time::Duration;

use super::usage::{Cgroup, V1_UNLIMITED};

/// A pod with many volumes can use any number of devices.
pub(crate) const MAX_DEVICES: usize = 64;

/// A field is `None` if the kernel does not have it for this cgroup. A limit that is not set reads as 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Details {
    pub(crate) cpu_shares: Option<u64>,
    pub(crate) cpu_period_micros: Option<u64>,
    pub(crate) max_memory_usage: Option<u64>,
    /// How often the usage has reached the memory limit.
    pub(crate) memory_limit_hits: Option<u64>,
    pub(crate) memory_reservation: Option<u64>,
    /// On v1, the limit on memory and swap together.
    pub(crate) swap_limit: Option<u64>,
    pub(crate) max_threads: Option<u64>,
    pub(crate) cpu_pressure: Option<Pressure>,
    pub(crate) io_pressure: Option<Pressure>,
    pub(crate) memory_pressure: Option<Pressure>,
    pub(crate) io: BTreeMap<DeviceNumber, DeviceIo>,
}

/// Major and minor.
pub(crate) type DeviceNumber = (u64, u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DeviceIo {
    pub(crate) reads: u64,
    pub(crate) writes: u64,
    pub(crate) read_bytes: u64,
    pub(crate) written_bytes: u64,
}

/// For how long some tasks, and all tasks, have waited for a resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pressure {
    pub(crate) some: Duration,
    pub(crate) full: Duration,
}

impl Pressure {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let total = |kind| {
            let (_, micros) = text.lines().find(|line| line.starts_with(kind))?.split_once("total=")?;
            micros.parse().ok().map(Duration::from_micros)
        };
        // Before Linux 5.13 the CPU has no `full` line.
        Some(Self { some: total("some")?, full: total("full").unwrap_or_default() })
    }
}

impl Cgroup<'_> {
    pub(crate) fn details(&self) -> Details {
        let max_threads = self.read_limit("pids.max");
        if !self.files.v2 {
            return Details {
                cpu_shares: self.read_number("cpu.shares"),
                cpu_period_micros: self.read_number("cpu.cfs_period_us"),
                max_memory_usage: self.read_number("memory.max_usage_in_bytes"),
                memory_limit_hits: self.read_number("memory.failcnt"),
                memory_reservation: self.read_limit("memory.soft_limit_in_bytes"),
                swap_limit: self.read_limit("memory.memsw.limit_in_bytes"),
                max_threads,
                io: self.v1_io(),
                ..Details::default()
            };
        }
        let events = self.read("memory.events");
        Details {
            // cAdvisor's conversion, from the range 1 to 10,000 to the range 2 to 262,144.
            cpu_shares: self.read_number("cpu.weight").map(|weight| 2 + weight.saturating_sub(1) * 262_142 / 9999),
            cpu_period_micros: self.read("cpu.max").split_whitespace().nth(1).and_then(|period| period.parse().ok()),
            max_memory_usage: self.read_number("memory.peak"),
            memory_limit_hits: events.lines().find_map(|line| line.strip_prefix("max ")?.parse().ok()),
            memory_reservation: self.read_limit("memory.min"),
            swap_limit: self.read_limit("memory.swap.max"),
            max_threads,
            cpu_pressure: Pressure::parse(&self.read("cpu.pressure")),
            io_pressure: Pressure::parse(&self.read("io.pressure")),
            memory_pressure: Pressure::parse(&self.read("memory.pressure")),
            io: self.read("io.stat").lines().filter_map(parse_v2_io).take(MAX_DEVICES).collect(),
        }
    }

    /// How much swap the cgroup may use, or 0 if that has no limit.
    pub(crate) fn swap_allowance(&self) -> u64 {
        let limit = |file| self.read_limit(file).unwrap_or(0);
        if self.files.v2 {
            return limit("memory.swap.max");
        }
        limit("memory.memsw.limit_in_bytes").saturating_sub(limit("memory.limit_in_bytes"))
    }

    fn read_limit(&self, file: &str) -> Option<u64> {
        match self.read(file).trim() {
            "max" => Some(0),
            number => number.parse().ok().map(|limit| if limit < V1_UNLIMITED { limit } else { 0 }),
        }
    }

    /// Each I/O policy counts only on the devices where it is active, and old kernels have no recursive counts.
    fn v1_io(&self) -> BTreeMap<DeviceNumber, DeviceIo> {
        let mut devices = BTreeMap::<_, DeviceIo>::new();
        for (policy, suffix) in
            [("bfq.", "_recursive"), ("", "_recursive"), ("throttle.", "_recursive"), ("throttle.", "")]
        {
            for (counted, is_bytes) in [("io_serviced", false), ("io_service_bytes", true)] {
                let text = self.read(&format!("blkio.{policy}{counted}{suffix}"));
                for (device, is_read, amount) in text.lines().filter_map(parse_v1_io).take(2 * MAX_DEVICES) {
                    let io = devices.entry(device).or_default();
                    *match (is_read, is_bytes) {
                        (true, false) => &mut io.reads,
                        (false, false) => &mut io.writes,
                        (true, true) => &mut io.read_bytes,
                        (false, true) => &mut io.written_bytes,
                    } = amount;
                }
            }
            if !devices.is_empty() {
                break;
            }
        }
        devices
    }
}

fn parse_device(text: &str) -> Option<DeviceNumber> {
    let (major, minor) = text.split_once(':')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// `8:0 Read 4096`. Returns whether it counts reads rather than writes.
fn parse_v1_io(line: &str) -> Option<(DeviceNumber, bool, u64)> {
    let mut fields = line.split(' ');
    let (device, operation) =
        (parse_device(fields.next()?)?, fields.next().filter(|it| ["Read", "Write"].contains(it))?);
    Some((device, operation == "Read", fields.next()?.parse().ok()?))
}

/// `8:0 rbytes=4096 wbytes=0 rios=1 wios=0 ...`
fn parse_v2_io(line: &str) -> Option<(DeviceNumber, DeviceIo)> {
    let field = |key| line.split(' ').find_map(|field| field.strip_prefix(key)?.parse().ok());
    let io = DeviceIo {
        reads: field("rios=")?,
        writes: field("wios=")?,
        read_bytes: field("rbytes=")?,
        written_bytes: field("wbytes=")?,
    };
    Some((parse_device(line.split(' ').next()?)?, io))
}

#[cfg(test)]
mod tests {
    use mesolet_pod::Bytes;

    use super::super::Usage;
    use super::super::files::Hierarchies;
    use super::*;

    const IO: DeviceIo = DeviceIo { reads: 1, writes: 2, read_bytes: 4096, written_bytes: 8192 };

    fn read(v2: bool, contents: &[(&str, &str)]) -> (Usage, Details, u64) {
        let (dir, mut files) = (tempfile::tempdir().unwrap(), Hierarchies::find());
        files.v2 = v2;
        for (name, text) in contents {
            std::fs::write(dir.path().join(name), format!("{text}\n")).unwrap();
        }
        // An absolute path replaces the mount point of each controller.
        let cgroup = Cgroup { files: &files, path: dir.path().to_owned() };
        (cgroup.usage().unwrap(), cgroup.details(), cgroup.swap_allowance())
    }

    fn memory(usage: Usage) -> [u64; 6] {
        [usage.working_set, usage.swap, usage.kernel, usage.mapped_file, usage.active_file, usage.inactive_file]
            .map(|Bytes(bytes)| bytes)
    }

    #[test]
    fn version_1_is_read() {
        let stat = "swap 0\ntotal_mapped_file 3\ntotal_swap 1\ntotal_inactive_file 5\ntotal_active_file 4";
        let files = [
            ("memory.usage_in_bytes", "100"),
            ("memory.stat", stat),
            ("memory.kmem.usage_in_bytes", "2"),
            ("memory.max_usage_in_bytes", "200"),
            ("memory.failcnt", "7"),
            ("memory.limit_in_bytes", "4096"),
            ("memory.memsw.limit_in_bytes", "12288"),
            ("memory.soft_limit_in_bytes", "9223372036854771712"),
            ("cpu.shares", "20"),
            ("cpu.cfs_period_us", "100000"),
            ("pids.max", "max"),
            ("blkio.bfq.io_serviced_recursive", "Total 0"),
            ("blkio.throttle.io_serviced_recursive", "8:16 Read 1\n8:16 Write 2\n8:16 Total 3\nTotal 3"),
            ("blkio.throttle.io_service_bytes_recursive", "8:16 Read 4096\n8:16 Write 8192\n8:16 Sync 9\nTotal 12288"),
            ("blkio.throttle.io_serviced", "8:16 Read 0\n8:16 Write 0"),
        ];
        let (usage, details, swap_allowance) = read(false, &files);
        let expected = Details {
            cpu_shares: Some(20),
            cpu_period_micros: Some(100_000),
            max_memory_usage: Some(200),
            memory_limit_hits: Some(7),
            memory_reservation: Some(0),
            swap_limit: Some(12288),
            max_threads: Some(0),
            io: [((8, 16), IO)].into(),
            ..Details::default()
        };
        assert_eq!((memory(usage), details, swap_allowance), ([95, 1, 2, 3, 4, 5], expected, 8192));
    }

    #[test]
    fn version_2_is_read() {
        let pressure =
            "some avg10=0.00 avg60=0.00 avg300=0.00 total=30\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=20";
        let files = [
            ("memory.current", "100"),
            ("memory.stat", "kernel_stack 9\nkernel 2\nfile_mapped 3\ninactive_file 5\nactive_file 4"),
            ("memory.swap.current", "1"),
            ("memory.events", "low 0\nhigh 0\nmax 7\noom 0\noom_kill 0"),
            ("memory.min", "0"),
            ("memory.swap.max", "8192"),
            ("cpu.weight", "1"),
            ("cpu.max", "max 100000"),
            ("cpu.pressure", pressure),
            ("pids.max", "50"),
            ("io.stat", "7:0 \n8:16 rbytes=4096 wbytes=8192 rios=1 wios=2 dbytes=0 dios=0"),
        ];
        let (usage, details, swap_allowance) = read(true, &files);
        let expected = Details {
            cpu_shares: Some(2),
            cpu_period_micros: Some(100_000),
            memory_limit_hits: Some(7),
            memory_reservation: Some(0),
            swap_limit: Some(8192),
            max_threads: Some(50),
            cpu_pressure: Some(Pressure { some: Duration::from_micros(30), full: Duration::from_micros(20) }),
            io: [((8, 16), IO)].into(),
            ..Details::default()
        };
        assert_eq!((memory(usage), details, swap_allowance), ([95, 1, 2, 3, 4, 5], expected, 8192));
    }
}
