//! The flags of `mesolet local up`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mesolet_local::{AgentRuntime, PartFlag, UpOptions};
use mesolet_proto::detect::Masters;

const MAX_AGENTS: i64 = 100;

/// A flag that is left out keeps the value that the directory remembers.
#[derive(clap::Args)]
pub(crate) struct UpFlags {
    /// How many local agents there are. It can be raised later [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "master", value_parser = clap::value_parser!(u8).range(1..=MAX_AGENTS))]
    agents: Option<u8>,
    /// Use this Mesos, and start no master and no agent
    #[arg(long, value_name = "URL", value_parser = masters)]
    master: Option<String>,
    /// The agents' container runtime [default: Docker if it is installed, else containerd]
    #[arg(long, value_parser = runtime())]
    runtime: Option<AgentRuntime>,
    /// Give pods no route out, and leave this machine's firewall alone
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    offline: Option<bool>,
    /// One more flag for a part, as in scheduler=--strategy=spread or agent-2/agent=--attributes=rack:b. May be
    /// repeated, and replaces all that an earlier `up` gave
    #[arg(long = "arg", value_name = "PART=FLAG", value_parser = part_flag)]
    args: Vec<PartFlag>,
    /// Drop the --arg flags of an earlier `up`
    #[arg(long, conflicts_with = "args")]
    no_args: bool,
    /// The cgroup below which the agents' containers go [default: /]
    #[arg(long, value_name = "PATH", value_parser = cgroup)]
    cgroup_root: Option<String>,
    /// Run this in place of mesolet for the master and the agents. The tests put Apache Mesos behind it
    #[arg(long, value_name = "FILE", hide = true, conflicts_with = "master")]
    mesos_program: Option<PathBuf>,
}

impl UpFlags {
    pub(super) fn into_options(self) -> UpOptions {
        let Self { agents, master, runtime, offline, args, no_args, cgroup_root, mesos_program } = self;
        let args = (no_args || !args.is_empty()).then_some(args);
        UpOptions { agents, master, runtime, offline, args, cgroup_root, mesos_program }
    }
}

fn runtime() -> impl TypedValueParser<Value = AgentRuntime> {
    PossibleValuesParser::new(["docker", "cri"])
        .map(|name| if name == "cri" { AgentRuntime::Cri } else { AgentRuntime::Docker })
}

/// Keeps the text as it was written, since `Masters` prints without its password.
fn masters(text: &str) -> anyhow::Result<String> {
    text.parse::<Masters>()?;
    Ok(text.to_owned())
}

fn part_flag(text: &str) -> anyhow::Result<PartFlag> {
    let pair = text.split_once('=').filter(|(part, flag)| !part.is_empty() && flag.starts_with('-'));
    let (part, flag) = pair.context("write the part, =, and the flag, as in scheduler=--strategy=spread")?;
    Ok(PartFlag { part: part.to_owned(), flag: flag.to_owned() })
}

fn cgroup(text: &str) -> anyhow::Result<String> {
    let is_valid = text.starts_with('/') && text.split('/').all(|component| component != "..");
    ensure!(is_valid, "write an absolute path, such as /sandbox");
    Ok(text.trim_end_matches('/').to_owned())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn options(flags: &str) -> UpOptions {
        #[derive(Parser)]
        struct CommandLine {
            #[command(flatten)]
            flags: UpFlags,
        }
        CommandLine::parse_from(["up"].into_iter().chain(flags.split_whitespace())).flags.into_options()
    }

    #[test]
    fn flags_become_typed_options() {
        let given = options("--agents 2 --offline --runtime cri --arg etcd=--debug --cgroup-root /a/");
        assert_eq!((given.agents, given.offline, given.runtime), (Some(2), Some(true), Some(AgentRuntime::Cri)));
        assert_eq!(given.args.unwrap(), [PartFlag { part: "etcd".into(), flag: "--debug".into() }]);
        assert_eq!(given.cgroup_root.unwrap(), "/a");
        assert_eq!(options("--offline=false").offline, Some(false));
    }

    #[test]
    fn only_no_args_clears_the_stored_part_flags() {
        assert_eq!(options("").args, None);
        assert_eq!(options("--no-args").args, Some(Vec::new()));
    }
}
