//! Leaving the cgroups that Mesos made for the executor, in all of which it kills every process.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

pub(super) fn leave(container: &str) -> io::Result<()> {
    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    for refuges in refuges(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?, container) {
        let mut result = Ok(());
        // On cgroup v2, one that shares resources out among its children takes no process, unless it is the root.
        for refuge in refuges {
            let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", refuge.display()));
            result = fs::write(refuge.join("cgroup.procs"), "0").map_err(named);
            if result.is_ok() {
                break;
            }
        }
        result?;
    }
    Ok(())
}

/// For each hierarchy in which this process is inside `container`: the cgroups above Mesos's tree, nearest first.
/// Any other cgroup is the machine's owner's choice, and is kept.
fn refuges(memberships: &str, mountinfo: &str, container: &str) -> Vec<Vec<PathBuf>> {
    let of_hierarchy = |membership: &str| {
        let (controllers, path) = membership.split_once(':')?.1.split_once(':')?;
        let own =
            Path::new(path).ancestors().find(|cgroup| cgroup.file_name().is_some_and(|name| name == container))?;
        let tree = own.parent()?;
        let (mounted, mount_point) = mountinfo.lines().find_map(|mount| mount_of(mount, controllers))?;
        let above = tree.parent().unwrap_or(tree).ancestors();
        Some(above.filter_map(|cgroup| Some(Path::new(mount_point).join(cgroup.strip_prefix(mounted).ok()?))).collect())
    };
    memberships.lines().filter_map(of_hierarchy).collect()
}

/// Which cgroup the line mounts, and where, if it is of the hierarchy with these controllers.
fn mount_of<'a>(mount: &'a str, controllers: &str) -> Option<(&'a str, &'a str)> {
    let (place, source) = mount.split_once(" - ")?;
    let matches = match source.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => controllers.is_empty(),
        ["cgroup", _, options] => {
            controllers.split(',').all(|wanted| options.split(',').any(|option| option == wanted))
        }
        _ => false,
    };
    let mut fields = place.split(' ').skip(3);
    fields.next().zip(fields.next()).filter(|_| matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(found: Vec<Vec<PathBuf>>) -> Vec<String> {
        found
            .iter()
            .map(|refuges| refuges.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn on_v1_only_the_hierarchies_that_mesos_uses_are_left() {
        let memberships = "5:pids:/system.slice/agent\n4:cpu,cpuacct:/mesos/c-1\n3:name=systemd:/mesos/c-1\n0::/\n";
        let mountinfo = "1 0 0:1 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
            2 0 0:2 / /cg/cpu rw shared:7 - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 / /cg/pids rw - cgroup cgroup rw,pids\n\
            4 0 0:4 / /cg/systemd rw - cgroup cgroup rw,xattr,name=systemd\n";
        assert_eq!(paths(refuges(memberships, mountinfo, "c-1")), ["/cg/cpu/", "/cg/systemd/"]);
        assert!(refuges(memberships, mountinfo, "c-2").is_empty());
    }

    #[test]
    fn on_v2_the_search_goes_up_from_above_mesos_as_far_as_is_mounted() {
        let mountinfo = "1 0 0:1 /box /cg rw - cgroup2 cgroup2 rw\n";
        assert_eq!(paths(refuges("0::/box/agents/mesos/c-1/leaf\n", mountinfo, "c-1")), ["/cg/agents /cg/"]);
    }
}
