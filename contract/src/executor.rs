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

/// The exit codes of the shell script that verifies a download, which mesolet itself never has, and what they mean.
/// Both go into a shell's quotes.
const HASH_MISMATCH: (i32, &str) = (
    97,
    "what the agent fetched does not have the SHA-256 that the scheduler gave, and was not run; something else \
     answers at the fetch address, or alters the download",
);
const NO_SHA256SUM: (i32, &str) = (
    98,
    "the agent has no sha256sum to check the SHA-256 of what it fetched; install coreutils, or give --executor-path",
);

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
    Fetched {
        executor: Artifact,
        /// Other programs, by their path in the sandbox.
        helpers: BTreeMap<String, Artifact>,
        /// Whether the agent may use its fetcher's cache.
        cache: bool,
    },
    /// A path on the agent.
    Installed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Artifact {
    /// Agents cache by URL, so it must change with the content.
    pub url: String,
    pub sha256: String,
}

impl Program {
    /// Runs mesolet as root. The Mesos fetcher checks no hash, so what it fetched is checked by the agent's own shell
    /// and `sha256sum`, against hashes that are part of the command.
    pub fn command(&self, args: impl IntoIterator<Item = String>) -> CommandInfo {
        let mut uris = Vec::new();
        let (path, prefix) = match self {
            Self::Installed(path) => (path.as_str(), vec![NAME.to_owned()]),
            Self::Fetched { executor, helpers, cache } => {
                let mut sums = String::new();
                let helpers = helpers.iter().map(|(name, artifact)| (name.as_str(), artifact));
                for (name, Artifact { url, sha256 }) in [(NAME, executor)].into_iter().chain(helpers) {
                    sums += &format!("{sha256}  {name}\n");
                    let (value, output_file, cache) = (url.clone(), Some(name.to_owned()), Some(*cache));
                    uris.push(Uri { value, output_file, cache, executable: Some(true), extract: Some(false) });
                }
                ("/bin/sh", vec!["sh".to_owned(), "-c".to_owned(), check_script(), NAME.to_owned(), sums])
            }
        };
        CommandInfo {
            uris,
            value: Some(path.to_owned()),
            user: Some("root".to_owned()),
            shell: Some(false),
            arguments: prefix.into_iter().chain(args).collect(),
            ..CommandInfo::default()
        }
    }

    /// A cache keeps a bad download for as long as its agent runs.
    pub fn set_cache(&mut self, usable: bool) {
        if let Self::Fetched { cache, .. } = self {
            *cache = usable;
        }
    }
}

/// Its first argument is the list for `sha256sum -c`, and the others are mesolet's.
fn check_script() -> String {
    let fail = |(code, cause): (i32, &str)| format!("{{ echo \"{cause}\" >&2; exit {code}; }}");
    let (no_tool, mismatch) = (fail(NO_SHA256SUM), fail(HASH_MISMATCH));
    format!(
        "command -v sha256sum >/dev/null || {no_tool}; printf %s \"$1\" | sha256sum -c - >&2 || {mismatch}; \
         shift; exec ./{NAME} \"$@\""
    )
}

/// Why a fetched program was not run, if that is what this wait status says.
pub fn fetch_check_failure(wait_status: i32) -> Option<&'static str> {
    [HASH_MISMATCH, NO_SHA256SUM].into_iter().find(|(code, _)| wait_status == code << 8).map(|(_, cause)| cause)
}

/// Whether a failed task's message quotes a cause that [`fetch_check_failure`] gave.
pub fn is_fetch_check_failure(message: &str) -> bool {
    message.contains(HASH_MISMATCH.1) || message.contains(NO_SHA256SUM.1)
}

impl ExecutorSpec {
    /// `random` makes the ID, which no two executors may share.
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

/// What the agent's `READ_FILE` calls a file in an executor's sandbox.
pub fn sandbox_path(framework: &str, executor: &str, file: &str) -> String {
    format!("/frameworks/{framework}/executors/{executor}/runs/latest/{file}")
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use mesolet_proto::Encoding;
    use serde_json::{Value, json};

    use super::*;

    fn fetched(executor: &str, helper: &str) -> Program {
        let artifact = |text: &str| Artifact {
            url: "http://scheduler/bin/0a1b".into(),
            sha256: crate::digest::sha256(text.as_bytes()).unwrap(),
        };
        Program::Fetched {
            executor: artifact(executor),
            helpers: [("helper".into(), artifact(helper))].into(),
            cache: true,
        }
    }

    #[test]
    fn a_fetched_program_runs_with_its_arguments_unchanged_only_if_every_file_has_its_hash() {
        let sandbox = tempfile::tempdir().unwrap();
        // The shell is the program, so that no file that this process wrote is executed.
        std::os::unix::fs::symlink("/bin/sh", sandbox.path().join(NAME)).unwrap();
        std::fs::write(sandbox.path().join("helper"), "helper").unwrap();
        let run = |program: &Program, path: &str| {
            let command = program.command(["-c", "echo \"$0\"", "a  $b"].map(str::to_owned));
            let mut shell = std::process::Command::new(command.value());
            let output = shell.args(&command.arguments[1..]).current_dir(&sandbox).env("PATH", path).output().unwrap();
            (String::from_utf8(output.stdout).unwrap(), fetch_check_failure(output.status.into_raw()))
        };
        let with_helper = |text| {
            let mut program = fetched("", text);
            let Program::Fetched { executor, .. } = &mut program else { unreachable!() };
            executor.sha256 = crate::digest::sha256(std::fs::File::open("/bin/sh").unwrap()).unwrap();
            program
        };
        assert_eq!(run(&with_helper("helper"), "/usr/bin:/bin"), ("a  $b\n".to_owned(), None));
        for altered in [with_helper("another"), fetched("another", "helper")] {
            assert_eq!(run(&altered, "/usr/bin:/bin"), (String::new(), Some(HASH_MISMATCH.1)));
        }
        assert_eq!(run(&with_helper("helper"), "/nonexistent"), (String::new(), Some(NO_SHA256SUM.1)));
    }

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
