//! Adds sandboxes to a CNI network and removes them, for a runtime that does not run plugins itself.
//!
//! What was set up is recorded in the pod's state directory before the first plugin runs, so that it can be undone
//! after a crash, after the sandbox has died, and after the configuration has changed.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::{NamespacedName, PodUid};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::NetworkConfig;
use super::error::{Error, Result};
use super::plugins::{self, Invocation, Plugins};
use super::pod_annotations;
use crate::host_ports::PortMapping;

const VERSION: u32 = 1;

/// The contents of `network.json`.
#[derive(Serialize, Deserialize)]
struct Attachment {
    version: u32,
    request: Invocation,
    /// `None` until every plugin has run.
    result: Option<Value>,
}

/// The sandbox to attach.
pub struct Sandbox<'a> {
    pub id: &'a str,
    /// The process that holds its network namespace.
    pub pid: i64,
    pub pod: &'a NamespacedName,
    pub uid: &'a PodUid,
    pub ports: Vec<PortMapping>,
    pub annotations: &'a BTreeMap<String, String>,
    pub state_dir: &'a Path,
}

/// On failure the caller must still call [`detach`].
pub async fn attach(network: NetworkConfig, bin_dirs: &[PathBuf], sandbox: Sandbox<'_>) -> Result<()> {
    let Sandbox { id, pid, pod, uid, ports, annotations, state_dir } = sandbox;
    // A pod has one sandbox at a time. A record that is still here belongs to one that vanished.
    release(state_dir).await?;
    let args = format!(
        "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={uid}",
        pod.namespace, pod.name
    );
    let mut capability_args = pod_annotations::capability_args(annotations)?;
    capability_args.retain(|name, _| network.plugins.iter().any(|plugin| plugins::has_capability(plugin, name)));
    let network = Plugins(bin_dirs).choose_version(network).await;
    let request =
        Invocation { network, bin_dirs: bin_dirs.to_vec(), sandbox: id.to_owned(), args, ports, capability_args };
    request.check()?;

    let mut record = Attachment { version: VERSION, request, result: None };
    write(state_dir, &record)?;
    let addresses = plugins::addresses(record.result.insert(record.request.add(&namespace(pid)).await?));
    if addresses.is_empty() {
        return Err(Error::NoAddress { network: record.request.network.name });
    }
    write(state_dir, &record)
}

/// Releases the address and host ports of `sandbox`, if it has any. `pid` is its process, if that still lives.
pub async fn detach(state_dir: &Path, sandbox: &str, pid: Option<i64>) -> Result<()> {
    let Some(record) = read(state_dir)?.filter(|record| record.request.sandbox == sandbox) else { return Ok(()) };
    record.request.delete(&pid.map(namespace).unwrap_or_default(), record.result.as_ref()).await?;
    ignore_not_found(fs::remove_file(path(state_dir))).map(drop).map_err(|error| file_error("remove", state_dir, error))
}

/// For a pod with no sandbox left: releases the address and host ports of one that someone else removed.
pub async fn release(state_dir: &Path) -> Result<()> {
    let Some(record) = read(state_dir)? else { return Ok(()) };
    detach(state_dir, &record.request.sandbox, None).await
}

/// `None` unless every plugin has run for `sandbox`.
pub fn addresses(state_dir: &Path, sandbox: &str) -> Result<Option<Vec<IpAddr>>> {
    let record = read(state_dir)?.filter(|record| record.request.sandbox == sandbox);
    Ok(record.and_then(|record| record.result).map(|result| plugins::addresses(&result)))
}

fn namespace(pid: i64) -> String {
    format!("/proc/{pid}/ns/net")
}

fn path(state_dir: &Path) -> PathBuf {
    state_dir.join("network.json")
}

fn read(state_dir: &Path) -> Result<Option<Attachment>> {
    let bytes = ignore_not_found(fs::read(path(state_dir))).map_err(|error| file_error("read", state_dir, error))?;
    let Some(bytes) = bytes else { return Ok(None) };
    // The file is not synced, so a power cut may corrupt it; but a power cut also ends everything that it describes.
    let Ok(value) = serde_json::from_slice::<Value>(&bytes) else { return Ok(None) };
    if value["version"] != VERSION {
        return Err(file_error("read", state_dir, io::Error::other("a newer mesolet wrote it; use that one")));
    }
    serde_json::from_value(value).map_err(|error| file_error("read", state_dir, error.into()))
}

fn write(state_dir: &Path, record: &Attachment) -> Result<()> {
    let bytes = serde_json::to_vec(record).map_err(|error| file_error("write", state_dir, error.into()))?;
    atomic_file::write_unsynced(&path(state_dir), &bytes, 0o600).map_err(Error::Write)
}

fn file_error(verb: &'static str, state_dir: &Path, cause: io::Error) -> Error {
    Error::File { verb, path: path(state_dir), cause }
}
