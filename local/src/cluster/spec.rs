//! The cluster's settings, which are stored from one `up` to the next, and the names and addresses that follow from them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::num::NonZeroU8;
use std::path::PathBuf;

use mesolet_proto::detect::Masters;
use serde::{Deserialize, Serialize};

use crate::Error;

pub(super) const CONTROL: &str = "control";
/// The addresses of each subnet of a cluster that has several.
pub(super) const SUBNET_SIZE: u32 = 32;
const START_AFRESH: &str = "use another --dir, or start afresh with `mesolet local down --purge`";
const NEEDS_DOWN: &str = "the cluster is up with another value; run `mesolet local down` first";

/// The container runtime on the agents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AgentRuntime {
    Docker,
    Cri,
}

/// What a runtime is called on a command line and on a host.
pub(super) struct RuntimeNames {
    /// The value of `--runtime`.
    pub(super) flag: &'static str,
    pub(super) daemon: &'static str,
    /// The daemon's command-line client.
    pub(super) client: &'static str,
    pub(super) socket: &'static str,
}

impl AgentRuntime {
    pub(super) fn names(self) -> RuntimeNames {
        let (flag, daemon, client, socket) = match self {
            Self::Docker => ("docker", "dockerd", "docker", "/run/docker.sock"),
            Self::Cri => ("cri", "containerd", "ctr", "/run/containerd/containerd.sock"),
        };
        RuntimeNames { flag, daemon, client, socket }
    }
}

/// The settings that one `up` changes. `None` keeps the stored value.
#[derive(Clone, Debug, Default)]
pub struct UpOptions {
    pub agents: Option<u8>,
    /// How many subnets the agents are spread over. With 0, all hosts share one link.
    pub subnets: Option<u8>,
    /// An external Mesos, to use in place of a local master and agents.
    pub master: Option<String>,
    pub runtime: Option<AgentRuntime>,
    pub offline: Option<bool>,
    pub args: Option<Vec<PartFlag>>,
    /// An absolute path with no trailing slash, so empty for the root.
    pub cgroup_root: Option<String>,
    /// A program to run in place of mesolet, as the master and the agents.
    pub mesos_program: Option<PathBuf>,
}

/// An additional command-line flag for a part.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PartFlag {
    /// `HOST/NAME`, or `NAME` for that part on every host.
    pub part: String,
    pub flag: String,
}

/// Stored as `state/cluster.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct ClusterSpec {
    /// Appears in the names of the cluster's cgroups and firewall rules.
    pub(super) id: String,
    /// Zero with an external Mesos.
    pub(super) agents: u8,
    /// `None` if all hosts share one link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) subnets: Option<NonZeroU8>,
    pub(super) master: Option<String>,
    /// `None` with an external Mesos, whose executors then choose for themselves.
    pub(super) runtime: Option<AgentRuntime>,
    pub(super) offline: bool,
    pub(super) args: Vec<PartFlag>,
    pub(super) cgroup_root: String,
    pub(super) mesos_program: Option<PathBuf>,
    /// The control host's address. The agents have the following ones, in the same /24.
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

impl Default for Ports {
    fn default() -> Self {
        Self { api_server: 6443, etcd: [2379, 2380], dns: 53, dns_readiness: 8181, scheduler: 10251 }
    }
}

/// Whether `pattern`, which is `HOST/NAME` or `NAME`, selects this part.
pub(super) fn part_matches(pattern: &str, host: &str, name: &str) -> bool {
    pattern.split_once('/').map_or(pattern == name, |both| both == (host, name))
}

impl ClusterSpec {
    pub(super) fn new(id: String, options: &UpOptions, installed: AgentRuntime) -> Self {
        let (local, master) = (options.master.is_none(), options.master.clone());
        let subnets = options.subnets.and_then(NonZeroU8::new);
        Self { id, agents: local.into(), subnets, master, runtime: local.then_some(installed), ..Self::default() }
    }

    /// Applies `options`, unless they ask for a change that the cluster cannot make.
    pub(super) fn with_options(&self, options: &UpOptions, is_running: bool) -> Result<Self, Error> {
        let spec = Self {
            agents: options.agents.unwrap_or(self.agents),
            subnets: options.subnets.map_or(self.subnets, NonZeroU8::new),
            master: options.master.clone().or_else(|| self.master.clone()),
            runtime: options.runtime.or(self.runtime),
            offline: options.offline.unwrap_or(self.offline),
            args: options.args.as_ref().unwrap_or(&self.args).clone(),
            cgroup_root: options.cgroup_root.as_ref().unwrap_or(&self.cgroup_root).clone(),
            mesos_program: options.mesos_program.clone().or_else(|| self.mesos_program.clone()),
            ..self.clone()
        };
        let refuse = |flag, what: &str| Err(Error::flag(flag, format!("this cluster {what}; {START_AFRESH}")));
        match &self.master {
            None if spec.master.is_some() => return refuse("master", "has local agents"),
            Some(_) if spec.agents > 0 => return refuse("agents", &format!("uses {}", self.redacted_master())),
            _ if spec.agents < self.agents => {
                return refuse("agents", &format!("has {}, and cannot lose any", self.agents));
            }
            _ if spec.subnets != self.subnets => return refuse("subnets", "cannot change its agents' addresses"),
            _ => {}
        }
        // The first and the last address are not a host's, and the router has one.
        let room = SUBNET_SIZE - 3;
        if spec.subnets.is_some_and(|subnets| u32::from(spec.agents) > room * u32::from(subnets.get())) {
            return Err(Error::flag("agents", format!("a subnet has room for {room}; give more --subnets")));
        }
        let changes = [
            ("master", spec.master != self.master),
            ("runtime", spec.runtime != self.runtime),
            ("offline", spec.offline != self.offline),
            ("cgroup-root", spec.cgroup_root != self.cgroup_root),
        ];
        match changes.into_iter().find(|&(_, changed)| changed && is_running) {
            Some((flag, _)) => Err(Error::flag(flag, NEEDS_DOWN)),
            None => Ok(spec),
        }
    }

    /// The hosts' names. The control host comes first.
    pub(super) fn hosts(&self) -> Vec<String> {
        [CONTROL.to_owned()].into_iter().chain((1..=self.agents).map(|number| format!("agent-{number}"))).collect()
    }

    pub(super) fn part_names(&self, host: &str) -> Vec<&'static str> {
        if host != CONTROL {
            return self.runtime.map(|it| it.names().daemon).into_iter().chain(["agent"]).collect();
        }
        let mut names = vec!["etcd", "kube-apiserver", "kube-controller-manager", "coredns", "master", "scheduler"];
        names.retain(|&name| name != "master" || self.master.is_none());
        names
    }

    /// Fails unless `pattern` selects at least one part.
    pub(super) fn check_part_name(&self, pattern: &str) -> Result<(), Error> {
        let mut known = Vec::new();
        for host in self.hosts() {
            for name in self.part_names(&host) {
                if part_matches(pattern, &host, name) {
                    return Ok(());
                }
                known.push(format!("{host}/{name}"));
            }
        }
        Err(Error::Unknown { kind: "part", name: pattern.to_owned(), known: known.join(", ") })
    }

    /// The address of the host with this index in [`Self::hosts`].
    pub(super) fn address_of(&self, index: usize) -> Ipv4Addr {
        let offset = match (self.subnets.map(|subnets| u32::from(subnets.get())), (index as u32).checked_sub(1)) {
            (Some(subnets), Some(agent)) => (agent % subnets + 1) * SUBNET_SIZE + agent / subnets,
            _ => index as u32,
        };
        Ipv4Addr::from_bits(self.control_address().to_bits() + offset)
    }

    pub(super) fn control_address(&self) -> Ipv4Addr {
        self.address.unwrap_or(Ipv4Addr::UNSPECIFIED)
    }

    /// The address of a server on the control host.
    pub(super) fn control_port(&self, port: u16) -> SocketAddrV4 {
        SocketAddrV4::new(self.control_address(), port)
    }

    pub(super) fn master_address(&self) -> String {
        self.master.clone().unwrap_or_else(|| format!("{}:5050", self.control_address()))
    }

    /// The master's address, without the password that a `zk://` URL may hold.
    pub(super) fn redacted_master(&self) -> String {
        let address = self.master_address();
        match address.parse::<Masters>() {
            Ok(masters) if address.contains('@') => masters.to_string(),
            _ => address,
        }
    }

    /// The scheduler answers only this machine's users, so when it shares the machine's network it listens on loopback.
    pub(super) fn scheduler_address(&self) -> String {
        let ip = if self.master.is_some() { Ipv4Addr::LOCALHOST } else { self.control_address() };
        format!("{ip}:{}", self.ports.scheduler)
    }

    /// The scheduler's authentication and TLS flags, which any other client of its Mesos needs too.
    pub(super) fn credential_flags(&self) -> Vec<&str> {
        const NAMES: [&str; 7] = [
            "--principal",
            "--secret-file",
            "--token-file",
            "--allow-plaintext-credentials",
            "--ca-file",
            "--cert-file",
            "--key-file",
        ];
        let given = self.args.iter().filter(|it| it.part.ends_with("scheduler")).map(|it| it.flag.as_str());
        given.filter(|flag| flag.split('=').next().is_some_and(|name| NAMES.contains(&name))).collect()
    }

    /// Marks the cgroups, links and firewall rules that belong to this cluster.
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
    use super::*;

    fn created_with(options: &UpOptions) -> ClusterSpec {
        ClusterSpec::new("id".into(), options, AgentRuntime::Docker).with_options(options, false).unwrap()
    }

    fn agents(count: u8) -> UpOptions {
        UpOptions { agents: Some(count), ..UpOptions::default() }
    }

    fn in_subnets(count: u8, subnets: u8) -> UpOptions {
        UpOptions { subnets: Some(subnets), ..agents(count) }
    }

    fn master(address: &str) -> UpOptions {
        UpOptions { master: Some(address.to_owned()), ..UpOptions::default() }
    }

    fn offline(offline: bool) -> UpOptions {
        UpOptions { offline: Some(offline), ..UpOptions::default() }
    }

    fn customized() -> ClusterSpec {
        created_with(&UpOptions {
            offline: Some(true),
            runtime: Some(AgentRuntime::Cri),
            args: Some(vec![PartFlag { part: "etcd".into(), flag: "--debug".into() }]),
            cgroup_root: Some("/a".into()),
            ..agents(2)
        })
    }

    #[test]
    fn options_that_are_left_out_keep_their_values() {
        assert_eq!(customized().with_options(&UpOptions::default(), true).unwrap(), customized());
    }

    #[test]
    fn options_that_are_given_replace_the_stored_values() {
        let no_args = UpOptions { args: Some(Vec::new()), ..UpOptions::default() };
        assert_eq!(customized().with_options(&agents(3), true).unwrap().agents, 3);
        assert_eq!(customized().with_options(&no_args, true).unwrap().args, []);
        assert!(!customized().with_options(&offline(false), false).unwrap().offline);
    }

    #[test]
    fn the_hosts_and_the_cgroup_follow_from_the_options() {
        assert_eq!(customized().hosts(), ["control", "agent-1", "agent-2"]);
        assert_eq!(customized().cgroup(), "/a/mesolet-local-id");
    }

    #[test]
    fn agents_take_the_subnets_in_turn() {
        let spec = ClusterSpec { address: Some(Ipv4Addr::new(10, 0, 0, 1)), ..created_with(&in_subnets(3, 2)) };
        assert_eq!([0, 1, 2, 3].map(|index| spec.address_of(index).octets()[3]), [1, 33, 65, 34]);
    }

    #[test]
    fn a_zookeeper_password_is_not_shown() {
        let shown = created_with(&master("zk://user:hunter2@zk1:2181/mesos")).redacted_master();
        assert!(shown.contains("zk1:2181/mesos") && !shown.contains("hunter2"), "{shown}");
    }

    #[test]
    fn a_change_that_cannot_be_made_names_its_flag() {
        let cri = UpOptions { runtime: Some(AgentRuntime::Cri), ..UpOptions::default() };
        for (before, after, is_running, flag) in [
            (agents(2), agents(1), false, "--agents:"),
            (agents(2), in_subnets(2, 2), false, "--subnets:"),
            (in_subnets(29, 1), agents(30), false, "--agents:"),
            (UpOptions::default(), master("m:5050"), false, "--master:"),
            (master("m:5050"), agents(1), false, "--agents:"),
            (UpOptions::default(), cri, true, "--runtime:"),
            (UpOptions::default(), offline(true), true, "--offline:"),
        ] {
            let error = created_with(&before).with_options(&after, is_running).unwrap_err().to_string();
            assert!(error.starts_with(flag), "{error}");
        }
    }

    #[test]
    fn a_released_spec_is_read_without_loss() {
        let (dir, stored) = (
            tempfile::tempdir().unwrap(),
            include_str!("../../../integration/fixtures/df55a1e/cluster/state/cluster.json"),
        );
        let path = dir.path().join("cluster.json");
        std::fs::write(&path, stored).unwrap();
        let spec: ClusterSpec = crate::store::read(&path).unwrap().unwrap();
        assert_eq!(serde_json::to_value(spec).unwrap(), stored.parse::<serde_json::Value>().unwrap()["record"]);
    }
}
