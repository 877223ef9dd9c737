//! A machine's containers as the runtime's own tools show them, so that tests do not rely on mesolet's account.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::machine::Machine;
use crate::process::Output;
use crate::runtime::{Container, Runtime, docker_containers};
use crate::wait::wait_for;

impl Machine {
    /// This machine's containers, including sandboxes and exited ones, in the order of their IDs.
    pub fn containers(&self) -> Vec<Container> {
        let mut containers = match self.runtime() {
            // The host's Docker also has the containers of others.
            Runtime::Docker if self.host.is_none() => docker_containers(self.cgroup_root()).expect("Docker is down"),
            Runtime::Docker => docker_containers("").expect("Docker is down"),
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

    /// Simulates a crash, by SIGKILL to the container's first process.
    #[track_caller]
    pub fn kill(&self, container: &Container) {
        assert!(container.running, "{container:?} is not running");
        kill(Pid::from_raw(container.pid), Signal::SIGKILL).unwrap();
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
        let mut known_labels = self.container_labels.lock().unwrap();
        let describe = |id: &str| {
            if !known_labels.contains_key(id) {
                let mut details: Value = serde_json::from_str(&ctr(&["containers", "info", id]).ok()?).unwrap();
                known_labels.insert(id.to_owned(), details["Labels"].take());
            }
            Some(Container::new(id, &known_labels[id], pid_of(id).unwrap_or(0)))
        };
        ids.lines().filter_map(describe).collect()
    }
}
