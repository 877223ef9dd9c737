//! The check that no container, process, cgroup, mount or temporary file is left. It counts this machine's alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::daemon::FOREIGN_CGROUP;
use crate::{Machine, Signal, wait_for};

/// The runtimes make these on first use, and keep them.
const RUNTIME_MOUNTS: [&str; 2] = ["/run/docker/netns/default", "/run/netns"];

/// A live process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Running {
    pub pid: i32,
    pub parent: i32,
    pub args: Vec<String>,
}

impl Running {
    pub fn has_arg(&self, arg: &str) -> bool {
        self.args.iter().any(|own| own == arg)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid), signal).unwrap();
    }
}

impl Machine {
    /// Waits until [`Self::leftovers`] is empty: after a kill, cleaning up takes a moment.
    #[track_caller]
    pub fn assert_clean(&self) {
        wait_for("nothing to be left", || Some(self.leftovers()).filter(|left| !left.is_empty()).map_or(Ok(()), Err));
    }

    /// One line for each, starting with `container`, `process`, `cgroup`, `mount` or `file`. The daemon, and the
    /// programs that the test itself started, do not count; their children do.
    pub fn leftovers(&self) -> Vec<String> {
        let mut left = Vec::new();
        let daemon = self.daemon.lock().unwrap().as_ref().map(crate::Process::pid);
        if daemon.is_some() || self.host.is_none() {
            left.extend(self.containers().iter().map(|it| format!("container {}/{} {}", it.pod, it.name, it.id)));
        }
        let spawned = self.spawned.lock().unwrap().clone();
        let processes =
            self.processes().into_iter().filter(|it| !spawned.contains(&it.pid) && Some(it.parent) != daemon);
        left.extend(processes.map(|it| format!("process {} {}", it.pid, it.args.join(" "))));
        left.extend(self.cgroups().iter().map(|path| format!("cgroup {}", path.display())));
        let ours = |point: &&String| match self.host {
            Some(_) => !RUNTIME_MOUNTS.contains(&point.as_str()),
            None => Path::new(point).starts_with(self.dir()),
        };
        left.extend(mount_points().difference(&self.initial_mounts).filter(ours).map(|point| format!("mount {point}")));
        left.extend(entries(&self.dir().join("tmp")).map(|path| format!("file {}", path.display())));
        left
    }

    /// This machine's processes, but for those in containers.
    pub fn processes(&self) -> Vec<Running> {
        let own_mounts = self.host.as_ref().map(|_| fs::read_link("/proc/thread-self/ns/mnt").unwrap());
        let describe = |folder: PathBuf| {
            let pid: i32 = folder.file_name()?.to_str()?.parse().ok()?;
            if pid.cast_unsigned() == std::process::id() {
                return None;
            }
            let words = |file| {
                let bytes = fs::read(folder.join(file)).ok()?;
                Some(Vec::from_iter(String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned)))
            };
            let member = match &own_mounts {
                Some(own) => fs::read_link(folder.join("ns/mnt")).ok()? == *own,
                // Another Mesos's executors are known only by the cgroup root that they were given.
                None => {
                    let mentions = |file| {
                        Some(words(file)?.iter().any(|word| word.rsplit('=').next() == Some(self.cgroup_root())))
                    };
                    fs::read_link(folder.join("exe")).ok()?.file_name()? != "bash"
                        && (mentions("cmdline")? || mentions("environ")?)
                }
            };
            let stat = member.then(|| fs::read_to_string(folder.join("stat")).ok())??;
            Some(Running {
                pid,
                parent: stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?,
                args: words("cmdline")?,
            })
        };
        entries(Path::new("/proc")).filter_map(describe).collect()
    }

    /// The folders below this machine's cgroup root, in every hierarchy.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        let top = Path::new("/sys/fs/cgroup");
        let roots = entries(top).filter(|path| !path.is_symlink()).chain([top.to_owned()]);
        let below = roots.flat_map(|hierarchy| walk(&hierarchy.join(&self.cgroup_root()[1..])));
        let foreign =
            |path: &Path| path.file_stem().is_some_and(|name| name.to_string_lossy().ends_with(FOREIGN_CGROUP));
        // A real agent keeps its root, but not what it makes there. Only it can remove those, so it must be running.
        let is_root = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("mesos-"));
        let is_empty = |path: &Path| fs::read(path.join("cgroup.procs")).is_ok_and(|pids| pids.is_empty());
        let away = self.agent_killed.load(Ordering::Relaxed);
        let agents = |path: &Path| is_root(path) || away && path.parent().is_some_and(is_root) && is_empty(path);
        below.filter(|path| path.is_dir() && !foreign(path) && !agents(path)).collect()
    }
}

pub(crate) fn mount_points() -> BTreeSet<String> {
    let table = fs::read_to_string("/proc/thread-self/mountinfo").unwrap();
    table.lines().filter_map(|line| line.split(' ').nth(4)).map(str::to_owned).collect()
}

/// Everything below the folder, following no link. It stops far above the bottom of a tree that a pod made deep.
pub(crate) fn walk(folder: &Path) -> Vec<PathBuf> {
    let below = |path: PathBuf| {
        let mut found = if path.is_symlink() || path.components().count() > 40 { Vec::new() } else { walk(&path) };
        found.push(path);
        found
    };
    entries(folder).flat_map(below).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
