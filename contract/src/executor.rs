//! The executor's `ExecutorInfo`, and the names of its node and its sandbox.

use std::time::Duration;

use mesolet_pod::{Mebibytes, Millicpus};
use mesolet_proto::v1::{
    ContainerInfo, ExecutorId, ExecutorInfo, FrameworkId, LinuxInfo, Resource, container_info, executor_info,
};

use crate::program::{NAME, Program};

/// The executor's default CPU request.
pub const DEFAULT_EXECUTOR_CPUS: Millicpus = Millicpus(100);
/// The executor's default memory request.
pub const DEFAULT_EXECUTOR_MEM: Mebibytes = Mebibytes(128);

const DEFAULT_AGENT_PORT: u16 = 5051;

/// Mesos stores and serves all of this, so none of it may be secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExecutorSpec {
    pub program: Program,
    /// The flags of `mesolet executor`.
    pub args: Vec<String>,
    /// How long pods get to stop when Mesos shuts the executor down. Mesos's own default is 5 s.
    pub shutdown_grace: Duration,
}

impl ExecutorSpec {
    /// The executor's ID is made from `random`, since no two executors may share one.
    pub fn info(&self, framework: &FrameworkId, random: u64, resources: Vec<Resource>) -> ExecutorInfo {
        let command = self.program.command(["executor".to_owned()].into_iter().chain(self.args.iter().cloned()));
        // The executor must see the runtime's process, to join its mount namespace.
        let linux_info = Some(LinuxInfo { share_pid_namespace: Some(true), ..LinuxInfo::default() });
        let container = ContainerInfo { r#type: container_info::Type::Mesos.into(), linux_info, ..Default::default() };
        ExecutorInfo {
            r#type: Some(executor_info::Type::Custom.into()),
            executor_id: ExecutorId::new(format!("{NAME}-{random:016x}")),
            framework_id: Some(framework.clone()),
            name: Some(NAME.to_owned()),
            command: Some(command),
            container: Some(container),
            resources,
            shutdown_grace_period: Some(self.shutdown_grace.into()),
            ..ExecutorInfo::default()
        }
    }
}

/// The Kubernetes name of an agent's node.
pub fn node_name(hostname: &str, port: u16) -> String {
    let host =
        hostname.trim_end_matches('.').to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    if port == DEFAULT_AGENT_PORT { host } else { format!("{host}-{port}") }
}

/// The virtual path by which the agent's `READ_FILE` serves a file in an executor's sandbox.
pub fn sandbox_path(framework: &str, executor: &str, file: &str) -> String {
    format!("/frameworks/{framework}/executors/{executor}/runs/latest/{file}")
}

#[cfg(test)]
mod tests {
    use mesolet_proto::Encoding;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn an_executor_runs_as_root_and_sees_the_runtime() {
        let program = Program::Installed("/bin/mesolet".into());
        let spec =
            ExecutorSpec { program, args: vec!["--root-dir=/a b".into()], shutdown_grace: Duration::from_secs(40) };
        let sent: Value =
            serde_json::from_slice(&Encoding::Json.encode(&spec.info(&"f".into(), 0xab, vec![]))).unwrap();
        let arguments = ["mesolet", "executor", "--root-dir=/a b"];
        let expected = json!({
            "type": "CUSTOM", "name": "mesolet",
            "executor_id": {"value": "mesolet-00000000000000ab"}, "framework_id": {"value": "f"},
            "command": {"value": "/bin/mesolet", "user": "root", "shell": false, "arguments": arguments},
            "container": {"type": "MESOS", "linux_info": {"share_pid_namespace": true, "share_cgroups": true}},
            "shutdown_grace_period": {"nanoseconds": 40_000_000_000_i64},
        });
        assert_eq!(sent, expected);
    }

    #[test]
    fn a_node_name_has_the_port_only_if_it_is_unusual() {
        assert_eq!(node_name("Agent_1.Example.", 5051), "agent-1.example");
        assert_eq!(node_name("10.0.0.1", 5052), "10.0.0.1-5052");
    }
}
