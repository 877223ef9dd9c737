//! Moves this process out of the executor's cgroups, in which only the supervisor stays.
//!
//! The warden leaves because Mesos kills every process in them when the executor ends. The child leaves, and kube-proxy
//! with it, because Mesos destroys the executor if a process there runs out of memory or, with `network/ports`, listens
//! on a port that no task holds. Pods and Services decide both. A CFS quota would also throttle every pod's probes.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;

pub(crate) fn leave(container: &str) -> io::Result<()> {
    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    for destinations in destinations(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?, container) {
        let mut result = Ok(());
        // On cgroup v2, a cgroup with controllers enabled for its children takes no process, unless it is the root.
        for destination in destinations {
            let with_path =
                |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", destination.display()));
            result = fs::write(destination.join("cgroup.procs"), "0").map_err(with_path);
            if result.is_ok() {
                break;
            }
        }
        result?;
    }
    Ok(())
}

/// For each hierarchy in which this process is inside `container`: the cgroups above Mesos's tree, nearest first.
/// In other hierarchies the administrator chose the cgroup, so the process stays there.
fn destinations(memberships: &str, mountinfo: &str, container: &str) -> Vec<Vec<PathBuf>> {
    // Parsed line by line, so that one odd mount does not hide the others.
    let mounts = Vec::from_iter(mountinfo.lines().filter_map(|line| MountInfo::from_line(line).ok()));
    let of_hierarchy = |membership: &str| {
        let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
        let controllers = Vec::from_iter(controllers.split_terminator(',').map(str::to_owned));
        let container_cgroup =
            Path::new(path).ancestors().find(|cgroup| cgroup.file_name().is_some_and(|name| name == container))?;
        let mesos_root = container_cgroup.parent()?;
        let mount = mounts.iter().find(|mount| is_of_hierarchy(mount, &controllers))?;
        let above = mesos_root.parent().unwrap_or(mesos_root).ancestors();
        Some(above.filter_map(|cgroup| Some(mount.mount_point.join(cgroup.strip_prefix(&mount.root).ok()?))).collect())
    };
    memberships.lines().filter_map(of_hierarchy).collect()
}

/// Whether this is a mount of the hierarchy with these controllers. On cgroup v2 the list is empty.
fn is_of_hierarchy(mount: &MountInfo, controllers: &[String]) -> bool {
    let has = |controller: &String| match controller.split_once('=') {
        Some((key, value)) => mount.super_options.get(key).is_some_and(|found| found.as_deref() == Some(value)),
        None => mount.super_options.contains_key(controller),
    };
    match mount.fs_type.as_str() {
        "cgroup2" => controllers.is_empty(),
        "cgroup" => !controllers.is_empty() && controllers.iter().all(has),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(found: Vec<Vec<PathBuf>>) -> Vec<String> {
        found
            .iter()
            .map(|destinations| destinations.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn on_v1_only_the_hierarchies_that_mesos_uses_are_left() {
        let memberships = "5:pids:/system.slice/agent\n4:cpu,cpuacct:/mesos/c-1\n3:name=systemd:/mesos/c-1\n0::/\n";
        let mountinfo = "1 0 0:1 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
            2 0 0:2 / /cg/cpu rw shared:7 - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 / /cg/pids rw - cgroup cgroup rw,pids\n\
            4 0 0:4 / /cg/systemd rw - cgroup cgroup rw,xattr,name=systemd\n";
        assert_eq!(paths(destinations(memberships, mountinfo, "c-1")), ["/cg/cpu/", "/cg/systemd/"]);
        assert!(destinations(memberships, mountinfo, "c-2").is_empty());
    }

    #[test]
    fn on_v2_the_search_goes_up_from_above_mesos_as_far_as_is_mounted() {
        let mountinfo = "1 0 0:1 /box /cg rw - cgroup2 cgroup2 rw\n";
        assert_eq!(paths(destinations("0::/box/agents/mesos/c-1/leaf\n", mountinfo, "c-1")), ["/cg/agents /cg/"]);
    }
}
