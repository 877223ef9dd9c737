//! A whole Kubernetes cluster on this machine.
//!
//! A *host* is a set of namespaces that stands in for a machine: there is one for the control plane, and one for each
//! agent. A *part* is a program that a host keeps running, such as `etcd` or `dockerd`.
//!
//! | module | job |
//! |---|---|
//! | `up`, `down`, `images` | The commands `up`, `down` and `load`. |
//! | `spec` | The cluster's stored settings, and the names and addresses that follow from them. |
//! | `host` | Starts, inspects and kills a host. |
//! | `init` | PID 1 of a host, which supervises its parts. |
//! | `parts` | Each host's mounts, and each part's command line and configuration files. |
//! | `network` | The bridge, addresses and masquerading. |
//! | `api` | Requests to the API server. |
//! | `programs` | Finds and runs installed programs. |
//! | `wait` | Polling with a timeout. |

mod api;
mod down;
mod host;
mod images;
mod init;
mod network;
mod parts;
mod programs;
mod spec;
mod up;
mod wait;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;

use crate::Error;
use crate::store::{self, RecordStore};
use api::{AdminClient, NodeReadiness};
use host::{ClusterHost, Part};
use spec::ClusterSpec;

pub use host::PartState;
pub use images::ImageSource;
pub use init::run_host;
pub use spec::{AgentRuntime, PartFlag, UpOptions};

/// The entries of a cluster's directory. `state` is removed last, since it marks the directory as a cluster's.
const OWN_ENTRIES: [&str; 8] = ["bin", "etcd", "flex-volumes", "hosts", "images", "kubeconfig", "pki", "state"];

/// The kind of a progress line.
#[derive(Clone, Copy)]
pub enum ProgressKind {
    /// With the verb that starts the line.
    Step(&'static str),
    Note,
    Warning,
}

/// Called with the kind and the text of each progress line.
pub type OnProgress<'a> = &'a dyn Fn(ProgressKind, &str);

/// A handle on a cluster's directory. The cluster need not be running, nor exist yet.
pub struct LocalCluster {
    dir: PathBuf,
}

impl LocalCluster {
    pub fn at(dir: &Path) -> Result<Self, Error> {
        // Resolve symbolic links in the existing part of the path, because a host's mounts may hide the links.
        let dir = std::path::absolute(dir).map_err(Error::at(dir))?;
        let resolve = |part: &Path| Some(part.canonicalize().ok()?.join(dir.strip_prefix(part).ok()?));
        let dir = dir.ancestors().find_map(resolve).map_or_else(|| dir.clone(), |it| it.components().collect());
        match dir.to_str() {
            Some(_) => Ok(Self { dir }),
            None => Err(Error::flag("dir", format!("{} is not UTF-8", dir.display()))),
        }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// The `kubectl` that goes with the cluster's programs.
    pub fn kubectl() -> Option<PathBuf> {
        programs::find("kubectl").ok()
    }

    /// A command that runs `program` in the namespaces of `host`.
    pub fn command(&self, host: &str, program: &str) -> Result<Command, Error> {
        let hosts = self.spec()?.hosts();
        if !hosts.iter().any(|it| it == host) {
            return Err(Error::Unknown { kind: "host", name: host.to_owned(), known: hosts.join(", ") });
        }
        self.host(host).command(program)
    }

    /// Kills a part and keeps it stopped, or lets it run again. `part` is `HOST/NAME`, or `NAME` for every host's.
    pub async fn set_stopped(&self, part: &str, stopped: bool) -> Result<(), Error> {
        let (_lock, spec) = self.lock_existing()?;
        spec.check_part_name(part)?;
        for host in self.hosts(&spec) {
            for (name, current) in host.parts()? {
                if spec::part_matches(part, &host.name, &name) {
                    host.live_pid()?;
                    host.set_part(&name, Part { stopped, ..current }).await?;
                }
            }
        }
        Ok(())
    }

    /// Takes no lock, so that it also answers during an `up`.
    pub async fn status(&self) -> Result<ClusterStatus, Error> {
        let spec = self.spec()?;
        let hosts = Vec::from_iter(self.hosts(&spec).into_iter().enumerate().map(|(index, host)| HostStatus {
            address: spec.address_of(index),
            pid: host.pid().map(nix::unistd::Pid::as_raw),
            logs: host.dir.join("logs"),
            parts: spec.part_names(&host.name).into_iter().map(|name| (name, host.state(name))).collect(),
            name: host.name,
        }));
        let (nodes, problem) = if hosts[0].parts["kube-apiserver"].running {
            let listed = AdminClient::new(&self.dir, &spec)?.nodes(&BTreeMap::new()).await;
            listed.map_or_else(|error| (BTreeMap::new(), Some(error.to_string())), |nodes| (nodes, None))
        } else {
            (BTreeMap::new(), Some("the API server is not running".to_owned()))
        };
        let all_run = hosts.iter().flat_map(|host| host.parts.values()).all(|part| part.running);
        let ready = nodes.values().filter(|state| **state == NodeReadiness::Ready).count();
        Ok(ClusterStatus {
            ready: all_run && ready > 0 && (spec.master.is_some() || ready == nodes.len()),
            kubeconfig: self.kubeconfig(),
            master: spec.redacted_master(),
            scheduler: spec.scheduler_address(),
            hosts,
            nodes: nodes.into_iter().map(|(name, state)| (name, state.as_str())).collect(),
            problem,
        })
    }

    fn spec(&self) -> Result<ClusterSpec, Error> {
        require_root()?;
        store::read(&self.spec_file())?.ok_or_else(|| Error::NoCluster(self.dir.clone()))
    }

    fn lock_existing(&self) -> Result<(RecordStore, ClusterSpec), Error> {
        // Check first that there is a cluster, because opening the store creates the directory.
        self.spec()?;
        Ok((RecordStore::open(self.dir.join("state"))?, self.spec()?))
    }

    fn spec_file(&self) -> PathBuf {
        self.dir.join("state/cluster.json")
    }

    fn binary(&self) -> PathBuf {
        self.dir.join("bin/mesolet")
    }

    fn host(&self, name: &str) -> ClusterHost {
        ClusterHost { name: name.to_owned(), dir: self.dir.join("hosts").join(name) }
    }

    fn hosts(&self, spec: &ClusterSpec) -> Vec<ClusterHost> {
        spec.hosts().iter().map(|name| self.host(name)).collect()
    }
}

fn require_root() -> Result<(), Error> {
    nix::unistd::Uid::effective().is_root().then_some(()).ok_or(Error::NotRoot)
}

#[derive(Debug, Serialize)]
pub struct ClusterStatus {
    /// Every part runs, and the API server lists a ready Node for every local agent.
    pub ready: bool,
    pub kubeconfig: PathBuf,
    pub master: String,
    pub scheduler: String,
    pub hosts: Vec<HostStatus>,
    /// For each Node, `ready` or the reason why it is not.
    pub nodes: BTreeMap<String, &'static str>,
    /// Why the Nodes could not be listed.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct HostStatus {
    pub name: String,
    pub address: Ipv4Addr,
    /// The PID of the host's init process, if the host is up.
    pub pid: Option<i32>,
    pub logs: PathBuf,
    pub parts: BTreeMap<&'static str, PartState>,
}
