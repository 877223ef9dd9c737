//! `mesolet local status`.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::Serialize;

use super::LocalCluster;
use super::api::{AdminClient, NodeReadiness};
use super::host::PartState;
use crate::Error;

#[derive(Debug, Serialize)]
#[non_exhaustive]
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
#[non_exhaustive]
pub struct HostStatus {
    pub name: String,
    pub address: Ipv4Addr,
    /// The PID of the host's init process, if the host is up.
    pub pid: Option<i32>,
    pub logs: PathBuf,
    pub parts: BTreeMap<&'static str, PartState>,
}

impl LocalCluster {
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
        let (mut nodes, mut problem) = (Vec::new(), None);
        if hosts[0].parts["kube-apiserver"].running {
            match AdminClient::new(&self.dir, &spec)?.nodes().await {
                Ok(listed) => nodes = listed,
                Err(error) => problem = Some(error.to_string()),
            }
        } else {
            problem = Some("the API server is not running".to_owned());
        }
        let all_run = hosts.iter().flat_map(|host| host.parts.values()).all(|part| part.running);
        let ready = nodes.iter().filter(|(_, state)| *state == NodeReadiness::Ready).count();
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
}
