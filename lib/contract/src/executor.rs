//! How an executor is started, and what it is called.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_pod::{Mebibytes, Millicpus};
use mesolet_proto::v1::command_info::Uri;
use mesolet_proto::v1::{
    CommandInfo, ContainerInfo, ExecutorId, ExecutorInfo, FrameworkId, LinuxInfo, Resource, container_info,
    executor_info,
};

/// The executor's own share of an agent, by default.
pub const EXECUTOR_CPUS: Millicpus = Millicpus(100);
/// Mesos counts the executor's cached pages, its binary among them, against this.
pub const EXECUTOR_MEM: Mebibytes = Mebibytes(128);

const NAME: &str = "mesolet";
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Program {
    /// Agents cache by URL, so it must change with the content.
    Fetched {
        url: String,
        /// Other programs, by their path in the sandbox: their URLs.
        helpers: BTreeMap<String, String>,
    },
    /// A path on the agent.
    Installed(String),
}

impl ExecutorSpec {
    /// `random` makes the ID, which no two incarnations may share.
    pub fn info(&self, framework: &FrameworkId, random: u64, resources: Vec<Resource>) -> ExecutorInfo {
        let (path, uris) = match &self.program {
            Program::Installed(path) => (path.clone(), Vec::new()),
            Program::Fetched { url, helpers } => {
                let uri = |(name, url): (&str, &String)| Uri {
                    value: url.clone(),
                    executable: Some(true),
                    extract: Some(false),
                    cache: Some(true),
                    output_file: Some(name.to_owned()),
                };
                let helpers = helpers.iter().map(|(name, url)| (name.as_str(), url));
                (format!("./{NAME}"), [(NAME, url)].into_iter().chain(helpers).map(uri).collect())
            }
        };
        let command = CommandInfo {
            uris,
            value: Some(path),
            user: Some("root".to_owned()),
            shell: Some(false),
            arguments: [NAME, "executor"].map(str::to_owned).into_iter().chain(self.args.iter().cloned()).collect(),
            ..CommandInfo::default()
        };
        // The executor must see the runtime's process, to join its mount namespace.
        let container = ContainerInfo {
            r#type: container_info::Type::Mesos.into(),
            linux_info: Some(LinuxInfo { share_pid_namespace: Some(true), ..LinuxInfo::default() }),
            ..ContainerInfo::default()
        };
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

/// What the agent's `READ_FILE` calls a file in an executor's sandbox.
pub fn sandbox_path(framework: &str, executor: &str, file: &str) -> String {
    format!("/frameworks/{framework}/executors/{executor}/runs/latest/{file}")
}

#[cfg(test)]
mod tests {
    use mesolet_proto::Encoding;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_fetched_executor_runs_as_root_with_no_shell_and_sees_the_runtime() {
        let program = Program::Fetched { url: "http://scheduler/bin/0a1b".into(), helpers: BTreeMap::new() };
        let spec =
            ExecutorSpec { program, args: vec!["--root-dir=/a b".into()], shutdown_grace: Duration::from_secs(40) };
        let sent: Value =
            serde_json::from_slice(&Encoding::Json.encode(&spec.info(&"f".into(), 0xab, vec![]))).unwrap();
        let uri = json!({"value": "http://scheduler/bin/0a1b", "executable": true, "extract": false, "cache": true, "output_file": "mesolet"});
        let arguments = ["mesolet", "executor", "--root-dir=/a b"];
        let expected = json!({
            "type": "CUSTOM", "name": "mesolet",
            "executor_id": {"value": "mesolet-00000000000000ab"}, "framework_id": {"value": "f"},
            "command": {"uris": [uri], "value": "./mesolet", "user": "root", "shell": false, "arguments": arguments},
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
