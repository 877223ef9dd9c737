//! What is running.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::Serialize;

use super::api::Api;
use super::host::PartState;
use super::{LocalCluster, parts};
use crate::Error;

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Every part runs, and the API server lists a ready Node for every local agent.
    pub ready: bool,
    pub kubeconfig: PathBuf,
    pub master: String,
    pub scheduler: String,
    pub hosts: Vec<HostStatus>,
    /// `ready`, or what each Node lacks.
    pub nodes: BTreeMap<String, &'static str>,
    /// Why the Nodes could not be listed.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct HostStatus {
    pub name: String,
    pub address: Ipv4Addr,
    /// Of its first process, if it is up.
    pub pid: Option<i32>,
    pub logs: PathBuf,
    pub parts: BTreeMap<&'static str, PartState>,
}

impl LocalCluster {
    /// It takes no lock, so it also answers during an `up`.
    pub async fn status(&self) -> Result<Status, Error> {
        let plan = self.plan()?;
        let hosts = Vec::from_iter(self.hosts(&plan).into_iter().enumerate().map(|(place, host)| HostStatus {
            address: plan.address_of(place),
            pid: host.pid().map(nix::unistd::Pid::as_raw),
            logs: host.dir.join("logs"),
            parts: parts::names(&plan, &host.name).into_iter().map(|name| (name, host.state(name))).collect(),
            name: host.name,
        }));
        let listed = match hosts[0].parts["kube-apiserver"].running {
            true => Api::new(&self.dir, &plan)?.nodes().await,
            false => Err("the API server is not running".to_owned()),
        };
        let problem = listed.as_ref().err().cloned();
        let nodes = listed.unwrap_or_default();
        let all_run = hosts.iter().flat_map(|host| host.parts.values()).all(|part| part.running);
        let ready = nodes.iter().filter(|(_, lack)| lack.is_none()).count();
        Ok(Status {
            ready: all_run && ready > 0 && (plan.master.is_some() || ready == nodes.len()),
            kubeconfig: self.kubeconfig(),
            master: plan.master_shown(),
            scheduler: plan.scheduler_address(),
            hosts,
            nodes: nodes.into_iter().map(|(name, lack)| (name, lack.unwrap_or("ready"))).collect(),
            problem,
        })
    }
}
