//! Containers as the runtime's own tools show them, so that mesolet is not its own witness.

use std::collections::BTreeMap;
use std::io;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

use crate::daemon::DOCKER_SOCKET;
use crate::{Machine, Output, Runtime, Signal, http, wait_for};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    /// Empty, like `name`, if mesolet did not make the container.
    pub pod: String,
    pub name: String,
    pub sandbox: bool,
    pub running: bool,
    /// Of its first process, on the host; 0 unless it is running.
    pub pid: i32,
    pub labels: BTreeMap<String, String>,
}

impl Container {
    fn new(id: &str, labels: &Value, pid: i32) -> Self {
        let labels: BTreeMap<String, String> = serde_json::from_value(labels.clone()).unwrap_or_default();
        let label = |key| labels.get(key).cloned().unwrap_or_default();
        let (pod, name) = (label("io.kubernetes.pod.name"), label("io.kubernetes.container.name"));
        let sandbox = !pod.is_empty() && matches!(name.as_str(), "" | "POD");
        Self { id: id.to_owned(), pod, name, sandbox, running: pid != 0, pid, labels }
    }
}

impl Machine {
    /// This machine's containers, sandboxes and exited ones among them, in the order of their IDs.
    pub fn containers(&self) -> Vec<Container> {
        let mut containers = match self.runtime() {
            Runtime::Docker => self.docker_containers().expect("Docker does not answer"),
            Runtime::Cri => self.cri_containers(),
        };
        containers.sort_by(|a, b| a.id.cmp(&b.id));
        containers
    }

    /// Waits until this container of this pod is running.
    #[track_caller]
    pub fn wait_for_container(&self, pod: &str, name: &str) -> Container {
        wait_for(&format!("container {name} of pod {pod} to run"), || {
            let all = self.containers();
            all.iter().find(|it| it.running && it.pod == pod && it.name == name).cloned().ok_or(all)
        })
    }

    /// Runs a shell script in the container.
    #[track_caller]
    pub fn exec(&self, container: &Container, script: &str) -> Output {
        let shell = [container.id.as_str(), "sh", "-c", script];
        match self.runtime() {
            Runtime::Docker => self.output(self.command("docker").arg("exec").args(shell)),
            Runtime::Cri => self
                .output(self.ctr(&["tasks", "exec", "--exec-id", &format!("test-{}", self.next_number())]).args(shell)),
        }
    }

    /// SIGKILL for its first process, as a crash would be.
    #[track_caller]
    pub fn kill(&self, container: &Container) {
        assert!(container.running, "{container:?} is not running");
        kill(Pid::from_raw(container.pid), Signal::SIGKILL).unwrap();
    }

    /// The host's Docker remembers containers whose processes are gone.
    pub(crate) fn remove_containers_from_host(&self) {
        for container in self.docker_containers().unwrap_or_default() {
            let _ =
                http::request(DOCKER_SOCKET, "DELETE", &format!("/containers/{}?force=1&v=1", container.id), &[], b"");
        }
    }

    fn docker_containers(&self) -> io::Result<Vec<Container>> {
        let mut containers = Vec::new();
        for listed in http::get(DOCKER_SOCKET, "/containers/json?all=1")?.ok()?.json().as_array().unwrap() {
            let id = listed["Id"].as_str().unwrap();
            // It may have been removed since the listing.
            let Ok(details) = http::get(DOCKER_SOCKET, &format!("/containers/{id}/json"))?.ok() else { continue };
            let details = details.json();
            let parent = details["HostConfig"]["CgroupParent"].as_str().unwrap_or_default();
            if self.host.is_some() || parent.starts_with(self.cgroup_root()) {
                let pid = details["State"]["Pid"].as_i64().unwrap() as i32;
                containers.push(Container::new(id, &details["Config"]["Labels"], pid));
            }
        }
        Ok(containers)
    }

    fn cri_containers(&self) -> Vec<Container> {
        let ctr = |args: &[&str]| {
            let output = self.ctr(args).output().unwrap();
            if output.status.success() { Ok(String::from_utf8(output.stdout).unwrap()) } else { Err(output) }
        };
        let ids = ctr(&["containers", "list", "--quiet"]).expect("containerd does not answer");
        // A shim can be silent for seconds, as after an exec whose caller has died. That is not an exit.
        let tasks = wait_for("containerd to know the state of every task", || {
            let tasks = ctr(&["tasks", "list"]).expect("containerd does not answer");
            if tasks.contains("UNKNOWN") { Err(tasks) } else { Ok(tasks) }
        });
        let pid_of = |id: &str| {
            tasks.lines().find_map(|line| match *Vec::from_iter(line.split_whitespace()) {
                [task, pid, "RUNNING" | "PAUSED"] if task == id => pid.parse().ok(),
                _ => None,
            })
        };
        let describe = |id: &str| {
            let details: Value = serde_json::from_str(&ctr(&["containers", "info", id]).ok()?).unwrap();
            Some(Container::new(id, &details["Labels"], pid_of(id).unwrap_or(0)))
        };
        ids.lines().filter_map(describe).collect()
    }
}
