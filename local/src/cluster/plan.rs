//! What a cluster consists of: asked for by flags, and remembered from one `up` to the next.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

pub(super) const CONTROL: &str = "control";
const MOST_AGENTS: u8 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Runtime {
    Docker,
    Cri,
}

/// A flag that is left out keeps the value that the directory remembers.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "wishes")]
pub struct Wishes {
    /// How many local agents there are. It can be raised later [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "master", value_parser = clap::value_parser!(u8).range(1..=MOST_AGENTS.into()))]
    agents: Option<u8>,
    /// Use this Mesos, and start no master and no agent
    #[arg(long, value_name = "URL", value_parser = masters)]
    master: Option<String>,
    /// The agents' container runtime [default: Docker if it is installed, else containerd]
    #[arg(long, value_enum)]
    runtime: Option<Runtime>,
    /// Give pods no route out, and leave this machine's firewall alone
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    offline: Option<bool>,
    /// One more flag for a part, as in scheduler=--strategy=spread or agent-2/agent=--attributes=rack:b. May be
    /// repeated, and replaces all that an earlier `up` gave
    #[arg(long = "arg", value_name = "PART=FLAG")]
    args: Vec<Extra>,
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

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Extra {
    /// `NAME` on every host, or `HOST/NAME`.
    pub(super) part: String,
    pub(super) flag: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Plan {
    /// Marks its cgroups and firewall rules.
    pub(super) id: String,
    /// Zero with another Mesos.
    pub(super) agents: u8,
    pub(super) master: Option<String>,
    /// With another Mesos it may stay open.
    pub(super) runtime: Option<Runtime>,
    pub(super) offline: bool,
    pub(super) args: Vec<Extra>,
    pub(super) cgroup_root: String,
    pub(super) mesos_program: Option<PathBuf>,
    /// The control plane's. Local agents follow it in a /24.
    pub(super) address: Option<Ipv4Addr>,
    pub(super) ports: Ports,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Ports {
    pub(super) api_server: u16,
    pub(super) etcd: [u16; 2],
    pub(super) dns: u16,
    pub(super) dns_readiness: u16,
    pub(super) scheduler: u16,
}

impl Ports {
    const USUAL: Self = Self { api_server: 6443, etcd: [2379, 2380], dns: 53, dns_readiness: 8181, scheduler: 10251 };
}

impl FromStr for Extra {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('=') {
            Some((part, flag)) if !part.is_empty() && flag.starts_with('-') => {
                Ok(Self { part: part.to_owned(), flag: flag.to_owned() })
            }
            _ => Err("write the part, =, and the flag, as in scheduler=--strategy=spread"),
        }
    }
}

fn masters(text: &str) -> Result<String, String> {
    text.parse::<mesolet_proto::detect::Masters>().map(|_| text.to_owned()).map_err(|cause| cause.to_string())
}

fn cgroup(text: &str) -> Result<String, &'static str> {
    let sound = text.starts_with('/') && text.split('/').all(|step| step != "..");
    sound.then(|| text.trim_end_matches('/').to_owned()).ok_or("write an absolute path, such as /sandbox")
}

impl Plan {
    pub(super) fn new(id: String, wishes: &Wishes, installed: Runtime) -> Self {
        let local = wishes.master.is_none();
        Self {
            id,
            agents: local.into(),
            master: wishes.master.clone(),
            runtime: local.then_some(installed),
            offline: false,
            args: Vec::new(),
            cgroup_root: String::new(),
            mesos_program: None,
            address: None,
            ports: Ports::USUAL,
        }
    }

    pub(super) fn amended(&self, wishes: &Wishes, running: bool) -> Result<Self, Error> {
        let plan = Self {
            agents: wishes.agents.unwrap_or(self.agents),
            master: wishes.master.clone().or_else(|| self.master.clone()),
            runtime: wishes.runtime.or(self.runtime),
            offline: wishes.offline.unwrap_or(self.offline),
            args: if wishes.args.is_empty() && !wishes.no_args { &self.args } else { &wishes.args }.clone(),
            cgroup_root: wishes.cgroup_root.as_ref().unwrap_or(&self.cgroup_root).clone(),
            mesos_program: wishes.mesos_program.clone().or_else(|| self.mesos_program.clone()),
            ..self.clone()
        };
        let refuse = |flag, cause: String| Err(Error::Setting { flag, cause });
        let afresh = "use another --dir, or start afresh with `mesolet local down --purge`";
        match &self.master {
            None if plan.master.is_some() => {
                return refuse("master", format!("this cluster has local agents; {afresh}"));
            }
            Some(_) if plan.agents > 0 => {
                return refuse("agents", format!("this cluster uses {}; {afresh}", self.master_shown()));
            }
            _ if plan.agents < self.agents => {
                return refuse("agents", format!("this cluster has {}, and cannot lose any; {afresh}", self.agents));
            }
            _ => {}
        }
        let changes = [
            ("master", plan.master != self.master),
            ("runtime", plan.runtime != self.runtime),
            ("offline", plan.offline != self.offline),
            ("cgroup-root", plan.cgroup_root != self.cgroup_root),
        ];
        match changes.into_iter().find(|&(_, changed)| changed && running) {
            Some((flag, _)) => {
                refuse(flag, "the cluster is up with another value; run `mesolet local down` first".into())
            }
            None => Ok(plan),
        }
    }

    /// The control plane's comes first.
    pub(super) fn hosts(&self) -> Vec<String> {
        [CONTROL.to_owned()].into_iter().chain((1..=self.agents).map(|number| format!("agent-{number}"))).collect()
    }

    /// Of the host at this place in [`Self::hosts`].
    pub(super) fn address_of(&self, place: usize) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.control_address().to_bits() + place as u32)
    }

    pub(super) fn control_address(&self) -> Ipv4Addr {
        self.address.unwrap_or(Ipv4Addr::UNSPECIFIED)
    }

    pub(super) fn master_address(&self) -> String {
        self.master.clone().unwrap_or_else(|| format!("{}:5050", self.control_address()))
    }

    /// Without the password that a `zk://` URL may hold.
    pub(super) fn master_shown(&self) -> String {
        let address = self.master_address();
        match address.parse::<mesolet_proto::detect::Masters>() {
            Ok(masters) if address.contains('@') => masters.to_string(),
            _ => address,
        }
    }

    /// Only users of this machine are answered, so on this machine's own network it stays on loopback.
    pub(super) fn scheduler_address(&self) -> String {
        let ip = if self.master.is_some() { Ipv4Addr::LOCALHOST } else { self.control_address() };
        format!("{ip}:{}", self.ports.scheduler)
    }

    /// The scheduler's flags that another client of its Mesos needs too.
    pub(super) fn credentials(&self) -> Vec<&str> {
        const NAMES: [&str; 6] =
            ["--principal", "--secret-file", "--allow-plaintext-credentials", "--ca-file", "--cert-file", "--key-file"];
        let given = self.args.iter().filter(|it| it.part.ends_with("scheduler")).map(|it| it.flag.as_str());
        given.filter(|flag| flag.split('=').next().is_some_and(|name| NAMES.contains(&name))).collect()
    }

    pub(super) fn tag(&self) -> String {
        format!("mesolet-local-{}", self.id)
    }

    pub(super) fn cgroup(&self) -> String {
        format!("{}/{}", self.cgroup_root, self.tag())
    }

    pub(super) fn cgroup_of(&self, host: &str) -> String {
        format!("{}/{host}", self.cgroup())
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn wishes(flags: &str) -> Wishes {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            wishes: Wishes,
        }
        Line::parse_from(["up"].into_iter().chain(flags.split_whitespace())).wishes
    }

    fn first(flags: &str) -> Plan {
        Plan::new("id".into(), &wishes(flags), Runtime::Docker).amended(&wishes(flags), false).unwrap()
    }

    #[test]
    fn flags_that_are_left_out_keep_their_values() {
        let plan = first("--agents 2 --offline --runtime cri --arg etcd=--debug --cgroup-root /a/");
        assert_eq!(plan.amended(&wishes(""), true).unwrap(), plan);
        assert_eq!(plan.hosts(), ["control", "agent-1", "agent-2"]);
        assert_eq!(plan.cgroup(), "/a/mesolet-local-id");
        assert_eq!(plan.amended(&wishes("--agents 3"), true).unwrap().agents, 3);
        assert_eq!(plan.amended(&wishes("--no-args"), true).unwrap().args, []);
        assert!(!plan.amended(&wishes("--offline=false"), false).unwrap().offline);
    }

    #[test]
    fn a_zookeeper_password_is_not_shown() {
        let shown = first("--master zk://user:hunter2@zk1:2181/mesos").master_shown();
        assert!(shown.contains("zk1:2181/mesos") && !shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn a_change_that_cannot_be_made_names_its_flag() {
        for (before, after, running, flag) in [
            ("--agents 2", "--agents 1", false, "--agents:"),
            ("", "--master m:5050", false, "--master:"),
            ("--master m:5050", "--agents 1", false, "--agents:"),
            ("", "--runtime cri", true, "--runtime:"),
            ("", "--offline", true, "--offline:"),
        ] {
            let refusal = first(before).amended(&wishes(after), running).unwrap_err().to_string();
            assert!(refusal.starts_with(flag), "{refusal}");
        }
    }

    #[test]
    fn the_released_plan_opens_whole() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../../integration/fixtures/df55a1e/cluster/state/cluster.json"),
        );
        let path = dir.path().join("cluster.json");
        std::fs::write(&path, stored).unwrap();
        let plan: Plan = crate::store::read(&path).unwrap().unwrap();
        assert_eq!(serde_json::to_value(plan).unwrap(), stored.parse::<serde_json::Value>().unwrap()["record"]);
    }
}
