//! The executor, under the local Mesos and with a minimal framework that the tests drive.

mod agent;
mod cluster;
pub(crate) mod framework;
mod processes;
mod protocol;
mod root_dir;
mod tasks;

use std::path::PathBuf;

use mesolet_contract::{EncodedKubeletConfig, Envelope, TaskId};
use mesolet_integration::{Machine, ProcessInfo, pod, wait_for};
use mesolet_pod::{PodExt, PodUid, manifest};
use serde_json::Value;

/// The executor's root directory. It is below `tmp`, so `assert_clean` reports any file left in it.
pub(crate) fn root(machine: &Machine) -> PathBuf {
    machine.dir().join("tmp/node")
}

/// `referenced_objects` is more YAML documents.
pub(crate) fn envelope(name: &str, spec: Value, referenced_objects: &str) -> (TaskId, Envelope) {
    let text = format!("---\n{}\n---\n{referenced_objects}", pod(name, spec));
    let workload = manifest::parse(name, text.as_bytes()).unwrap().workloads.remove(0);
    let bundle = workload.into_bundle(PodUid::new(format!("uid-{name}")).unwrap());
    let id = TaskId::new(bundle.uid().clone(), &bundle.pod().full_name(), 1);
    (id, Envelope { bundle, settings: EncodedKubeletConfig::default(), output_to_sandbox: true, bound_by_api: false })
}

pub(crate) fn supervisor(machine: &Machine) -> ProcessInfo {
    let child = process(machine, "child", None);
    machine.processes().into_iter().find(|process| process.pid == child.parent).unwrap()
}

/// Waits for a process in this role that is not `former`.
pub(crate) fn process(machine: &Machine, role: &str, former: Option<&ProcessInfo>) -> ProcessInfo {
    wait_for(&format!("a new {role}"), || {
        let all = machine.processes();
        // The warden detaches by forking twice. Skip the intermediate process, whose parent is still the supervisor.
        let below_executor =
            |it: &ProcessInfo| all.iter().any(|parent| parent.pid == it.parent && parent.has_arg("executor"));
        let is_new = |it: &ProcessInfo| former.is_none_or(|former| former.pid != it.pid);
        let flag = format!("--role={role}");
        all.iter().find(|it| it.has_arg(&flag) && is_new(it) && below_executor(it) == (role == "child")).cloned()
    })
}

/// The running containers, sandboxes included.
pub(crate) fn running(machine: &Machine, pod: &str) -> Vec<String> {
    machine.containers().into_iter().filter(|it| it.running && it.pod == pod).map(|it| it.id).collect()
}
