//! Puts Docker's sandboxes on a CNI network, and takes them off.
//!
//! What was set up is recorded in the pod's state directory before the first plugin runs, so that it can be undone
//! after a crash, after the sandbox has died, and after the configuration has changed.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ipnet::IpNet;
use mesolet_daemon::atomic_file;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::Network;
use super::plugins::{self, Request};
use super::range::Range;
use super::{NetworkOptions, config};
use crate::{Error, Result, SandboxSpec};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    request: Request,
    /// `None` until every plugin has run.
    result: Option<Value>,
}

pub(crate) struct Cni {
    options: NetworkOptions,
    range: Range,
}

impl Cni {
    pub(crate) fn new(options: &NetworkOptions) -> Self {
        Self { options: options.clone(), range: Range::new(options) }
    }

    pub(crate) async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool> {
        self.range.assign(cidr, &self.options.conf_dir()).await
    }

    /// The network that a new sandbox is to be on.
    pub(crate) async fn network(&self) -> Result<Network> {
        let dir = self.options.conf_dir();
        if let Some(network) = config::installed(&dir)? {
            return Ok(network);
        }
        let bridge = self.range.bridge().await?.ok_or_else(|| config::missing(&dir))?;
        bridge.open_firewall().await;
        Ok(bridge.network.clone())
    }

    /// On failure the caller must still call [`detach`].
    pub(crate) async fn attach(&self, network: Network, spec: &SandboxSpec, sandbox: &str, pid: i64) -> Result<()> {
        // A pod has one sandbox at a time. A record that is still here belongs to one that vanished.
        release_network(&spec.state_dir).await?;
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_INFRA_CONTAINER_ID={sandbox};K8S_POD_UID={}",
            spec.pod.namespace, spec.pod.name, spec.uid
        );
        let (bin_dirs, ports) = (self.options.bin_dirs(), spec.host_ports());
        let request = Request { network, bin_dirs, sandbox: sandbox.to_owned(), args, ports };
        request.check()?;

        let mut record = Record { version: VERSION, request, result: None };
        write(&spec.state_dir, &record)?;
        let addresses = plugins::addresses(record.result.insert(record.request.add(&namespace(pid)).await?));
        if addresses.is_empty() {
            let name = &record.request.network.name;
            return Err(Error::Failed(format!("the CNI network {name} gave the pod no address; check its \"ipam\"")));
        }
        write(&spec.state_dir, &record)
    }
}

/// Releases the address and host ports of `sandbox`, if it has any. `pid` is its process, if that still lives.
pub(crate) async fn detach(state_dir: &Path, sandbox: &str, pid: Option<i64>) -> Result<()> {
    let Some(record) = read(state_dir)?.filter(|record| record.request.sandbox == sandbox) else { return Ok(()) };
    record.request.delete(&pid.map(namespace).unwrap_or_default(), record.result.as_ref()).await?;
    match fs::remove_file(path(state_dir)) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(failure("remove", state_dir, error)),
        _ => Ok(()),
    }
}

/// For a pod with no sandbox left: releases the address and host ports of one that someone else removed.
pub async fn release_network(state_dir: &Path) -> Result<()> {
    match read(state_dir)? {
        Some(record) => detach(state_dir, &record.request.sandbox, None).await,
        None => Ok(()),
    }
}

/// `None` unless `sandbox` is fully on its network.
pub(crate) fn addresses(state_dir: &Path, sandbox: &str) -> Result<Option<Vec<IpAddr>>> {
    let record = read(state_dir)?.filter(|record| record.request.sandbox == sandbox);
    Ok(record.and_then(|record| record.result).map(|result| plugins::addresses(&result)))
}

fn namespace(pid: i64) -> String {
    format!("/proc/{pid}/ns/net")
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("network.json")
}

fn read(state_dir: &Path) -> Result<Option<Record>> {
    let bytes = match fs::read(path(state_dir)) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(failure("read", state_dir, error)),
    };
    // The file is not synced, so a power cut may tear it; but that also ends everything that it describes.
    let Ok(value) = serde_json::from_slice::<Value>(&bytes) else { return Ok(None) };
    if value["version"] != VERSION {
        return Err(failure("read", state_dir, io::Error::other("a newer mesolet wrote it; use that one")));
    }
    serde_json::from_value(value).map_err(|error| failure("read", state_dir, error.into()))
}

fn write(state_dir: &Path, record: &Record) -> Result<()> {
    let bytes = serde_json::to_vec(record).map_err(|error| failure("write", state_dir, error.into()))?;
    atomic_file::write_unsynced(&path(state_dir), &bytes, 0o600).map_err(|error| Error::Failed(error.to_string()))
}

fn failure(verb: &str, state_dir: &Path, error: io::Error) -> Error {
    Error::file(verb, &path(state_dir), error)
}
