//! The cgroup file systems, v1 and v2. Every call blocks.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use mesolet_pod::Bytes;
use mesolet_runtime::huge_page_name;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::limits::Limits;
use crate::huge_pages::BySize;

const MOUNT: &str = "/sys/fs/cgroup";
const MEMORY_AND_SWAP: &str = "memory.memsw.limit_in_bytes";
const HUGETLB: &str = "hugetlb";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

pub(super) struct Hierarchies {
    pub(super) v2: bool,
    /// Every mounted hierarchy: the runtime also creates pods' directories in those whose controllers mesolet does not
    /// use.
    mounts: Vec<PathBuf>,
}

impl Hierarchies {
    pub(super) fn find() -> Self {
        let mount = Path::new(MOUNT);
        let v2 = mount.join("cgroup.controllers").exists();
        let v1_mounts = || children(mount).filter(|dir| dir.join("cgroup.procs").exists()).collect();
        Self { v2, mounts: if v2 { vec![mount.to_owned()] } else { v1_mounts() } }
    }

    pub(super) fn dir(&self, controller: &str, cgroup: &Path) -> PathBuf {
        Path::new(MOUNT).join(if self.v2 { "" } else { controller }).join(cgroup)
    }

    fn has_controller(&self, controller: &str) -> bool {
        if self.v2 {
            file_lists(&Path::new(MOUNT).join("cgroup.controllers"), controller)
        } else {
            self.dir(controller, Path::new("cgroup.procs")).exists()
        }
    }

    pub(super) fn check(&self) -> io::Result<()> {
        let Some(controller) = ["cpu", "memory"].into_iter().find(|it| !self.has_controller(it)) else { return Ok(()) };
        let advice = "so limits cannot be enforced; enable it in the kernel and mount it";
        Err(io::Error::other(format!("{MOUNT} has no {controller} controller, {advice}")))
    }

    /// The cgroup's directory in each hierarchy that has it.
    pub(super) fn existing(&self, cgroup: &Path) -> impl Iterator<Item = PathBuf> {
        self.mounts.iter().map(move |mount| mount.join(cgroup)).filter(|dir| dir.exists())
    }

    pub(super) fn create(&self, cgroup: &Path) -> io::Result<()> {
        for controller in CONTROLLERS.into_iter().filter(|controller| self.has_controller(controller)) {
            let dir = self.dir(controller, cgroup);
            fs::create_dir_all(&dir).map_err(|error| with_advice(&dir, "make", &error))?;
        }
        Ok(())
    }

    /// On v2 a cgroup has a controller only if each ancestor enables it for its children.
    pub(super) fn enable_controllers(&self, cgroup: &Path) -> io::Result<()> {
        let mut present = CONTROLLERS.into_iter().filter(|controller| self.has_controller(controller));
        present.try_for_each(|controller| self.enable_controller(controller, cgroup))
    }

    fn enable_controller(&self, controller: &str, cgroup: &Path) -> io::Result<()> {
        let ancestors: Vec<_> = cgroup.ancestors().skip(1).filter(|_| self.v2).collect();
        for ancestor in ancestors.iter().rev() {
            let file = self.dir(controller, ancestor).join("cgroup.subtree_control");
            if !file_lists(&file, controller) {
                write(&file, &format!("+{controller}"))?;
            }
        }
        Ok(())
    }

    /// Under either driver, since systemd does not manage this controller. As upstream, a kernel without it has no
    /// limits.
    pub(super) fn limit_huge_pages(&self, cgroup: &Path, limits: &BySize) -> io::Result<()> {
        if !self.has_controller(HUGETLB) {
            return Ok(());
        }
        let dir = self.dir(HUGETLB, cgroup);
        fs::create_dir_all(&dir).map_err(|error| with_advice(&dir, "make", &error))?;
        self.enable_controller(HUGETLB, cgroup)?;
        let suffix = if self.v2 { "max" } else { "limit_in_bytes" };
        for (size, limit) in limits {
            // With a limit on reservations (Linux 5.7) `mmap` fails; without, the process gets SIGBUS at first use.
            for counter in [".rsvd", ""] {
                let file = dir.join(format!("{HUGETLB}.{}{counter}.{suffix}", huge_page_name(*size)));
                match write(&file, &limit.0.to_string()) {
                    // An adopted pod may already have reserved more, and must be able to use it.
                    Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                        tracing::warn!("{error}");
                        break;
                    }
                    result => result.or_else(ignore_gone)?,
                }
            }
        }
        Ok(())
    }

    pub(super) fn apply(&self, cgroup: &Path, limits: &Limits) -> io::Result<()> {
        let set = |controller, file, value: String| write(&self.dir(controller, cgroup).join(file), &value);
        let set_or_lift = |controller, file, value: Option<String>, none: &str| match value {
            Some(value) => set(controller, file, value),
            // A kernel built without the feature has no limit to lift.
            None => set(controller, file, none.to_owned()).or_else(ignore_gone),
        };
        let memory = limits.memory.map(|bytes| bytes.0.to_string());
        if self.v2 {
            set("cpu", "cpu.weight", limits.weight.to_string())?;
            let quota = limits.quota.map(|quota| format!("{} {}", quota.quota_micros, quota.period_micros));
            set_or_lift("cpu", "cpu.max", quota, "max")?;
            set_or_lift("memory", "memory.max", memory, "max")?;
            set("memory", "memory.swap.max", "0".to_owned()).or_else(ignore_gone)?;
        } else {
            set("cpu", "cpu.shares", limits.shares.to_string())?;
            // At each write the kernel checks the ratio of quota to period against the child cgroups' ratios, so remove
            // the quota before changing the period.
            if let Some(quota) = limits.quota
                && read_number(&self.dir("cpu", cgroup).join("cpu.cfs_period_us")) != Some(quota.period_micros)
            {
                set("cpu", "cpu.cfs_quota_us", "-1".to_owned())?;
                set("cpu", "cpu.cfs_period_us", quota.period_micros.to_string())?;
            }
            set_or_lift("cpu", "cpu.cfs_quota_us", limits.quota.map(|quota| quota.quota_micros.to_string()), "-1")?;
            set_or_lift("memory", "memory.limit_in_bytes", memory, "-1")?;
        }
        set_or_lift("pids", "pids.max", limits.processes.map(|limit| limit.to_string()), "max")
    }

    /// On v1 the memory limit cannot be raised above the limit on memory plus swap.
    pub(super) fn lift_swap_limit(&self, cgroup: &Path) -> io::Result<()> {
        write(&self.dir("memory", cgroup).join(MEMORY_AND_SWAP), "-1").or_else(ignore_gone)
    }

    /// On v1, makes swap count against the memory limit. systemd has no property for that.
    pub(super) fn limit_swap(&self, cgroup: &Path, memory: Bytes) -> io::Result<()> {
        let dir = self.dir("memory", cgroup);
        // The memory limit must be set first, and systemd may not have written it yet.
        let mut files = ["memory.limit_in_bytes", MEMORY_AND_SWAP].into_iter();
        files.try_for_each(|file| write(&dir.join(file), &memory.0.to_string()).or_else(ignore_gone))
    }

    /// On v2, makes an out-of-memory kill end all processes of a container of this pod, and disables its swap. A
    /// container may exit at any moment, so failures are ignored.
    pub(super) fn set_oom_group(&self, pod: &Path) {
        for container in children(&self.dir("memory", pod)) {
            _ = write(&container.join("memory.oom.group"), "1");
            _ = write(&container.join("memory.swap.max"), "0");
        }
    }

    /// Sends SIGKILL to every process in and below the cgroup. Fails with `ResourceBusy` if there was any.
    pub(super) fn kill(&self, cgroup: &Path) -> io::Result<()> {
        let mut found = false;
        for dir in self.existing(cgroup) {
            // `cgroup.kill` (Linux 5.14) also catches processes that are forked during the kill.
            _ = write(&dir.join("cgroup.kill"), "1");
            found |= kill_recursively(&dir);
        }
        let busy = || io::Error::new(ErrorKind::ResourceBusy, format!("processes in {cgroup:?} outlive SIGKILL"));
        if found { Err(busy()) } else { Ok(()) }
    }

    /// While a process is left, this kills it and fails with `ResourceBusy`.
    pub(super) fn remove(&self, cgroup: &Path) -> io::Result<()> {
        let removed = self.existing(cgroup).map(|dir| remove_recursively(&dir)).fold(Ok(()), Result::and);
        removed.inspect_err(|_| _ = self.kill(cgroup))
    }
}

fn kill_recursively(dir: &Path) -> bool {
    let members = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    // A process outside our PID namespace is listed as 0, which to `kill` means our own process group.
    for pid in members.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0) {
        _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    if !members.is_empty() {
        // On v1 a frozen process does not die until it is thawed.
        _ = write(&dir.join("freezer.state"), "THAWED");
    }
    children(dir).fold(!members.is_empty(), |found, child| kill_recursively(&child) | found)
}

fn remove_recursively(dir: &Path) -> io::Result<()> {
    if fs::remove_dir(dir).is_ok() {
        return Ok(());
    }
    children(dir).try_for_each(|child| remove_recursively(&child))?;
    fs::remove_dir(dir).or_else(ignore_gone).map_err(|error| with_advice(dir, "remove", &error))
}

pub(super) fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path())
}

fn write(file: &Path, value: &str) -> io::Result<()> {
    let written = OpenOptions::new().write(true).open(file).and_then(|mut file| file.write_all(value.as_bytes()));
    written.map_err(|error| with_advice(file, &format!("write {value} to"), &error))
}

pub(super) fn read_number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn file_lists(file: &Path, controller: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|listed| listed == controller))
}

/// A cgroup that someone else is removing returns `ENODEV`.
fn ignore_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV) { Ok(()) } else { Err(error) }
}

fn with_advice(path: &Path, verb: &str, error: &io::Error) -> io::Error {
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => "; run as root",
        ErrorKind::ReadOnlyFilesystem => "; mount the cgroup file system writable",
        _ => "",
    };
    io::Error::new(error.kind(), format!("cannot {verb} {}: {error}{advice}", path.display()))
}
