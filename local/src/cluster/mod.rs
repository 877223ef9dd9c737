//! A whole Kubernetes cluster on this machine. It is made of *hosts*, which stand in for machines: one for the control
//! plane, and one for each local agent. The programs that a host keeps running are its *parts*.
//!
//! | module | job |
//! |---|---|
//! | `up`, `down`, `status`, `images` | The commands. |
//! | `plan` | What the cluster consists of. |
//! | `host`, `init` | A host from outside, and its first process. |
//! | `parts`, `control_plane`, `pki` | The parts' command lines, files and keys. |
//! | `network` | Links, addresses and the way out. |
//! | `access` | Who may use its ports and read its files. |
//! | `api` | Requests to the API server. |
//! | `tools`, `wait` | Installed programs, and waiting. |

mod access;
mod api;
mod control_plane;
mod down;
mod host;
mod images;
mod init;
mod network;
mod parts;
mod pki;
mod plan;
mod status;
mod tools;
mod up;
mod wait;

use std::path::{Path, PathBuf};
use std::process::Command;

pub use control_plane::ControlPlane;
pub use host::PartState;
use host::{Host, Part};
pub use images::Image;
pub use init::run_host;
use plan::Plan;
pub use plan::Wishes;
pub use status::{HostStatus, Status};

use crate::Error;
use crate::store::{self, Store};

/// All that a cluster keeps in its directory. `state` comes last: it marks the others as the cluster's.
const OWN_ENTRIES: [&str; 8] = ["bin", "etcd", "flex-volumes", "hosts", "images", "kubeconfig", "pki", "state"];

/// Told of each step: a word, and the rest of the line.
pub type Progress<'a> = &'a dyn Fn(&str, &str);

/// A cluster's directory, whether or not anything is running or there yet.
pub struct LocalCluster {
    dir: PathBuf,
}

impl LocalCluster {
    pub fn at(dir: &Path) -> Result<Self, Error> {
        // Links are resolved as far as it exists: a host may not see the places where they are.
        let dir = std::path::absolute(dir).map_err(Error::at(dir))?;
        let resolve = |part: &Path| {
            Some(part.canonicalize().ok()?.components().chain(dir.strip_prefix(part).ok()?.components()).collect())
        };
        let dir: PathBuf = dir.ancestors().find_map(resolve).unwrap_or_else(|| dir.clone());
        match dir.to_str() {
            Some(_) => Ok(Self { dir }),
            None => Err(Error::Setting { flag: "dir", cause: format!("{} is not UTF-8", dir.display()) }),
        }
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// The `kubectl` that goes with the cluster's programs.
    pub fn kubectl() -> Option<PathBuf> {
        tools::find("kubectl").ok()
    }

    /// A program that will run on one of the hosts.
    pub fn command(&self, host: &str, program: &str) -> Result<Command, Error> {
        let hosts = self.plan()?.hosts();
        if !hosts.iter().any(|it| it == host) {
            return Err(Error::Unknown { kind: "host", name: host.to_owned(), known: hosts.join(", ") });
        }
        self.host(host).command(program)
    }

    /// Kills a part and keeps it stopped, or lets it run again. `part` is `HOST/NAME`, or `NAME` for every host's.
    pub async fn set_stopped(&self, part: &str, stopped: bool) -> Result<(), Error> {
        let (_lock, plan) = self.lock_existing()?;
        parts::check_name(&plan, part)?;
        for host in self.hosts(&plan) {
            for (name, it) in host.parts()?.into_iter().filter(|(name, _)| parts::is_meant(part, &host.name, name)) {
                host.pid().ok_or_else(|| Error::HostDown(host.name.clone()))?;
                host.set_part(&name, Part { stopped, ..it }).await?;
            }
        }
        Ok(())
    }

    fn plan(&self) -> Result<Plan, Error> {
        require_root()?;
        store::read(&self.plan_file())?.ok_or_else(|| Error::NoCluster(self.dir.clone()))
    }

    fn lock_existing(&self) -> Result<(Store, Plan), Error> {
        // Opening would make the directory.
        self.plan()?;
        Ok((Store::open(self.dir.join("state"))?, self.plan()?))
    }

    fn plan_file(&self) -> PathBuf {
        self.dir.join("state/cluster.json")
    }

    fn binary(&self) -> PathBuf {
        self.dir.join("bin/mesolet")
    }

    fn host(&self, name: &str) -> Host {
        Host { name: name.to_owned(), dir: self.dir.join("hosts").join(name) }
    }

    fn hosts(&self, plan: &Plan) -> Vec<Host> {
        plan.hosts().iter().map(|name| self.host(name)).collect()
    }
}

fn require_root() -> Result<(), Error> {
    nix::unistd::Uid::effective().is_root().then_some(()).ok_or(Error::NotRoot)
}
