//! The network namespaces of pods and hosts, in which a test can open sockets of its own.

use std::fs::{self, File};
use std::thread;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::system::all_pids;
use crate::wait::wait_for;

pub struct NetworkNamespace(File);

impl NetworkNamespace {
    pub(crate) fn of_process(pid: i32) -> Option<Self> {
        File::open(format!("/proc/{pid}/ns/net")).ok().map(Self)
    }

    /// The namespace of a running pod, on whichever host it is.
    #[track_caller]
    pub fn of_pod(pod: &Value) -> Self {
        // systemd's cgroups have underscores in place of dashes.
        let uid = pod["metadata"]["uid"].as_str().unwrap().replace('-', "_");
        let in_pod = |pid: &i32| {
            fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|text| text.replace('-', "_").contains(&uid))
        };
        wait_for("a process of the pod", || all_pids().filter(in_pod).find_map(Self::of_process))
    }

    /// Does `work` on a thread in the namespace. A socket that it opens stays there, whichever thread uses it later.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap()
    }
}
