//! The `CommandInfo` that runs mesolet on an agent, and the hash check of what the Mesos fetcher downloads for it.

use std::collections::BTreeMap;

use mesolet_proto::v1::CommandInfo;
use mesolet_proto::v1::command_info::Uri;

pub(crate) const NAME: &str = "mesolet";

/// The exit codes and messages of [`hash_check_script`]. mesolet itself never exits with these codes. The script puts
/// each message in double quotes, unescaped.
const HASH_MISMATCH: (i32, &str) = (
    97,
    "what the agent fetched does not have the SHA-256 that the scheduler gave, and was not run; something else \
     answers at the fetch address, or alters the download",
);
const NO_SHA256SUM: (i32, &str) = (
    98,
    "the agent has no sha256sum to check the SHA-256 of what it fetched; install coreutils, or give --executor-path",
);
/// The shell's own exit code for a file that it may not execute.
const NOT_EXECUTABLE: (i32, &str) = (
    126,
    "the agent may not execute what it fetched, as when its --work_dir is mounted noexec; remount that with exec, or \
     install mesolet on the agent and give --executor-path",
);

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
                for (name, artifact) in [(NAME, executor)].into_iter().chain(helpers) {
                    sums += &checksum_line(name, artifact);
                    let (value, output_file, cache) = (artifact.url.clone(), Some(name.to_owned()), Some(*cache));
                    uris.push(Uri { value, output_file, cache, executable: Some(true), extract: Some(false) });
                }
                ("/bin/sh", vec!["sh".to_owned(), "-c".to_owned(), hash_check_script(), NAME.to_owned(), sums])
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

    /// The helpers that an executor with this `command` has not fetched, or has fetched with another hash.
    pub fn helpers_missing_from<'a>(&'a self, command: &CommandInfo) -> Vec<&'a str> {
        let Self::Fetched { helpers, .. } = self else { return Vec::new() };
        let is_checked = |line: String| command.arguments.iter().any(|arg| arg.contains(&line));
        let missing = helpers.iter().filter(|(name, artifact)| !is_checked(checksum_line(name, artifact)));
        missing.map(|(name, _)| name.as_str()).collect()
    }

    /// Turn the fetcher's cache off after a failed launch, since it keeps a bad download until its agent restarts.
    pub fn set_cache(&mut self, usable: bool) {
        if let Self::Fetched { cache, .. } = self {
            *cache = usable;
        }
    }
}

fn checksum_line(name: &str, artifact: &Artifact) -> String {
    format!("{}  {name}\n", artifact.sha256)
}

/// The script's first argument is the list for `sha256sum -c`, and the others are mesolet's.
fn hash_check_script() -> String {
    let fail = |(code, cause): (i32, &str)| format!("{{ echo \"{cause}\" >&2; exit {code}; }}");
    let (no_tool, mismatch) = (fail(NO_SHA256SUM), fail(HASH_MISMATCH));
    format!(
        "command -v sha256sum >/dev/null || {no_tool}; printf %s \"$1\" | sha256sum -c - >&2 || {mismatch}; \
         shift; exec ./{NAME} \"$@\""
    )
}

/// Why the fetched program was not run, if `wait_status` has one of the script's exit codes.
pub fn fetch_check_failure(wait_status: i32) -> Option<&'static str> {
    [HASH_MISMATCH, NO_SHA256SUM, NOT_EXECUTABLE]
        .into_iter()
        .find(|(code, _)| wait_status == code << 8)
        .map(|(_, cause)| cause)
}

/// Whether a failed task's message quotes a cause about the hash that [`fetch_check_failure`] gave.
pub fn is_fetch_check_failure(message: &str) -> bool {
    message.contains(HASH_MISMATCH.1) || message.contains(NO_SHA256SUM.1)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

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
    fn a_helper_is_missing_from_a_command_that_checks_another_hash() {
        let command = fetched("old", "helper").command([]);
        assert_eq!(fetched("new", "helper").helpers_missing_from(&command), [""; 0]);
        assert_eq!(fetched("old", "newer").helpers_missing_from(&command), ["helper"]);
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
}
