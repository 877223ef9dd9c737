//! The two container runtimes, and a container as either reports it.

use std::collections::BTreeMap;
use std::io;

use serde_json::Value;

use crate::http;

pub(crate) const DOCKER_SOCKET: &str = "/var/run/docker.sock";
pub(crate) const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

/// Below the machine's cgroup root: where Docker puts the containers that a test starts without mesolet.
pub(crate) const FOREIGN_CGROUP: &str = "foreign";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Docker,
    Cri,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    /// Empty, like `name`, if mesolet did not make the container.
    pub pod: String,
    pub name: String,
    pub sandbox: bool,
    pub running: bool,
    /// The host PID of the container's first process, or 0 if it is not running.
    pub pid: i32,
    pub labels: BTreeMap<String, String>,
}

impl Container {
    pub(crate) fn new(id: &str, labels: &Value, pid: i32) -> Self {
        let labels: BTreeMap<String, String> = serde_json::from_value(labels.clone()).unwrap_or_default();
        let label = |key| labels.get(key).cloned().unwrap_or_default();
        let (pod, name) = (label("io.kubernetes.pod.name"), label("io.kubernetes.container.name"));
        let sandbox = !pod.is_empty() && matches!(name.as_str(), "" | "POD");
        Self { id: id.to_owned(), pod, name, sandbox, running: pid != 0, pid, labels }
    }
}

/// Docker's containers whose cgroup parent starts with `cgroup_prefix`.
pub(crate) fn docker_containers(cgroup_prefix: &str) -> io::Result<Vec<Container>> {
    let mut containers = Vec::new();
    for listed in http::get(DOCKER_SOCKET, "/containers/json?all=1")?.ok()?.json().as_array().unwrap() {
        let id = listed["Id"].as_str().unwrap();
        // The container may have been removed since the listing.
        let Ok(details) = http::get(DOCKER_SOCKET, &format!("/containers/{id}/json"))?.ok() else { continue };
        let details = details.json();
        if details["HostConfig"]["CgroupParent"].as_str().unwrap_or_default().starts_with(cgroup_prefix) {
            let pid = details["State"]["Pid"].as_i64().unwrap() as i32;
            containers.push(Container::new(id, &details["Config"]["Labels"], pid));
        }
    }
    Ok(containers)
}

pub(crate) fn remove_docker_containers(cgroup_prefix: &str) {
    for container in docker_containers(cgroup_prefix).unwrap_or_default() {
        let _ = http::request(DOCKER_SOCKET, "DELETE", &format!("/containers/{}?force=1&v=1", container.id), &[], b"");
    }
}
