//! Finds the containers, processes, cgroups, mounts and temporary files that are left on one machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use crate::machine::Machine;
use crate::process::Process;
use crate::runtime::FOREIGN_CGROUP;
use crate::system::{ProcessInfo, all_pids, entries, mount_points, proc_strings, walk};
use crate::wait::wait_for;

/// The runtimes make these on first use, and keep them.
const RUNTIME_MOUNTS: [&str; 2] = ["/run/docker/netns/default", "/run/netns"];

impl Machine {
    /// Waits until [`Self::leaks`] is empty: after a kill, cleaning up takes a moment.
    #[track_caller]
    pub fn assert_clean(&self) {
        wait_for("nothing to be left", || Some(self.leaks()).filter(|left| !left.is_empty()).map_or(Ok(()), Err));
    }

    /// One line for each leak, starting with `container`, `process`, `cgroup`, `mount` or `file`. The daemon, and the
    /// programs that the test itself started, do not count; their children do.
    pub fn leaks(&self) -> Vec<String> {
        let mut left = Vec::new();
        let daemon = self.daemon.lock().unwrap().as_ref().map(Process::pid);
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

    /// This machine's processes, except those in containers.
    pub fn processes(&self) -> Vec<ProcessInfo> {
        let own_mounts = self.host.as_ref().map(|_| fs::read_link("/proc/thread-self/ns/mnt").unwrap());
        let belongs_here = |pid: i32| {
            let link = |name| fs::read_link(format!("/proc/{pid}/{name}")).ok();
            if let Some(own_mounts) = &own_mounts {
                return Some(link("ns/mnt")? == *own_mounts);
            }
            // The executors of an external Mesos can be told only by the cgroup root that they were given.
            let names_root = |word: &String| word.rsplit('=').next() == Some(self.cgroup_root());
            let mentions_root = |file| Some(proc_strings(pid, file)?.iter().any(names_root));
            let is_cleanup_script = link("exe")?.file_name()? == "bash";
            Some(!is_cleanup_script && (mentions_root("cmdline")? || mentions_root("environ")?))
        };
        let others = all_pids().filter(|pid| pid.cast_unsigned() != std::process::id());
        others.filter(|pid| belongs_here(*pid) == Some(true)).filter_map(ProcessInfo::read).collect()
    }

    /// The folders below this machine's cgroup root, in every hierarchy.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        let top = Path::new("/sys/fs/cgroup");
        let roots = entries(top).filter(|path| !path.is_symlink()).chain([top.to_owned()]);
        let below = roots.flat_map(|hierarchy| walk(&hierarchy.join(&self.cgroup_root()[1..])));
        let foreign =
            |path: &Path| path.file_stem().is_some_and(|name| name.to_string_lossy().ends_with(FOREIGN_CGROUP));
        // A real agent keeps its root cgroup. It removes the cgroups below that, but only while it is running.
        let is_root = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("mesos-"));
        let is_empty = |path: &Path| fs::read(path.join("cgroup.procs")).is_ok_and(|pids| pids.is_empty());
        let killed = self.agent_killed.load(Ordering::Relaxed);
        let kept_by_agent =
            |path: &Path| is_root(path) || killed && path.parent().is_some_and(is_root) && is_empty(path);
        below.filter(|path| path.is_dir() && !foreign(path) && !kept_by_agent(path)).collect()
    }
}
