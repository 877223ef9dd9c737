//! Which CNI configuration pods get: the operator's, or else a bridge of mesolet's own.

use std::fs;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use tokio::process::Command;

use super::{HairpinMode, NetworkOptions};
use crate::{Error, Result};

/// The file in which a CRI runtime is given mesolet's bridge. It sorts late, so that any other configuration wins.
const BRIDGE_FILE: &str = "zz-mesolet.conflist";

/// Where the bridge's addresses are noted. A reboot ends every pod and empties /run, so it leaks none.
const LEASES: &str = "/run/cni/networks";

/// A CNI network configuration list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Network {
    pub name: String,
    #[serde(default)]
    pub cni_version: String,
    pub plugins: Vec<Map<String, Value>>,
}

/// The operator's configuration files in `dir`, in the order in which they count.
pub(crate) fn files(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Ok(entries) => entries,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(Error::Failed(format!("cannot read --cni-conf-dir {}: {error}", dir.display()))),
    };
    let is_config = |path: &PathBuf| {
        matches!(path.extension().and_then(|end| end.to_str()), Some("conf" | "conflist" | "json"))
            && !path.ends_with(BRIDGE_FILE)
    };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_config).collect();
    files.sort();
    Ok(files)
}

/// Read afresh for each pod, because a network's own pod often installs it. A broken first file is an error: falling
/// back would put pods on the wrong network.
pub(crate) fn installed(dir: &Path) -> Result<Option<Network>> {
    let Some(file) = files(dir)?.into_iter().next() else { return Ok(None) };
    let network = fs::read(&file).map_err(|error| error.to_string()).and_then(|bytes| parse(&bytes));
    network.map(Some).map_err(|cause| {
        Error::Failed(format!("{} is not a CNI configuration: {cause}; correct or remove it", file.display()))
    })
}

fn parse(bytes: &[u8]) -> Result<Network, String> {
    let mut list: Map<String, Value> = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    if !list.contains_key("plugins") {
        list.insert("plugins".into(), json!([list]));
    }
    let network: Network = serde_json::from_value(list.into()).map_err(|error| error.to_string())?;
    let typed = |plugin: &Map<String, Value>| plugin.get("type").is_some_and(Value::is_string);
    if network.plugins.is_empty() || !network.plugins.iter().all(typed) {
        return Err("it needs at least one plugin, each with a \"type\"".into());
    }
    Ok(network)
}

pub(crate) fn missing(dir: &Path) -> Error {
    Error::Failed(format!(
        "the pod network is not set up: there is no CNI configuration in {}; install one, or give --pod-cidr for a \
         bridge on this machine",
        dir.display()
    ))
}

/// The network that mesolet makes on `--pod-cidr`.
pub(crate) struct Bridge {
    pub network: Network,
    cidr: IpNet,
}

impl Bridge {
    pub(crate) fn new(options: &NetworkOptions) -> Option<Self> {
        let cidr = options.pod_cidr?.trunc();
        // Named for its addresses, so that two nodes on one machine get two bridges. The kernel allows 15 bytes.
        let name = format!("mesolet{}", hex::encode(&Sha256::digest(cidr.to_string())[..3]));
        let hairpin = options.hairpin_mode.unwrap_or_default();
        let bridge = json!({
            "type": "bridge",
            "bridge": name,
            "isDefaultGateway": true,
            "ipMasq": true,
            "hairpinMode": hairpin == HairpinMode::HairpinVeth,
            "promiscMode": hairpin == HairpinMode::PromiscuousBridge,
            "mtu": options.network_plugin_mtu.or_else(default_route_mtu).unwrap_or(1500),
            "ipam": {"type": "host-local", "ranges": [[{"subnet": cidr}]], "dataDir": LEASES},
        });
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let plugins = [bridge, portmap].iter().filter_map(Value::as_object).cloned().collect();
        Some(Self { network: Network { name, cni_version: "0.4.0".into(), plugins }, cidr })
    }

    pub(crate) fn is_in(dir: &Path) -> bool {
        dir.join(BRIDGE_FILE).exists()
    }

    /// Gives the bridge to the CRI runtime that reads `dir`, and returns the text of its file. That runtime has one
    /// network, and takes a pod off it by the current configuration, so another range stays while pods are on it.
    pub(crate) fn install(&self, dir: &Path) -> Result<String> {
        let path = dir.join(BRIDGE_FILE);
        let text = json!(self.network).to_string();
        let old = fs::read(&path).ok().and_then(|bytes| parse(&bytes).ok());
        if old.as_ref().is_some_and(|old| old.name != self.network.name && has_pods(old)) {
            return Err(Error::Failed(format!(
                "the runtime's pods are on another range than --pod-cidr {}; give the one in {}, or stop them first",
                self.cidr,
                path.display()
            )));
        }
        if old.as_ref() != Some(&self.network) {
            fs::create_dir_all(dir)
                .and_then(|()| mesolet_daemon::atomic_file::write(&path, text.as_bytes(), 0o644))
                .map_err(|error| Error::Failed(format!("cannot write {}: {error}", path.display())))?;
        }
        Ok(text)
    }

    /// Docker makes the kernel drop forwarded packets by default. The rules go last, so the operator's own still count.
    pub(crate) async fn allow_forwarding(&self) {
        let program = if self.cidr.addr().is_ipv4() { "iptables" } else { "ip6tables" };
        for direction in ["-i", "-o"] {
            let succeeds = async |verb| {
                let mut command = Command::new(program);
                command.args(["-w", "10", verb, "FORWARD", direction, &self.network.name, "-j", "ACCEPT"]);
                command.stdin(Stdio::null()).kill_on_drop(true).output().await.is_ok_and(|end| end.status.success())
            };
            if !succeeds("-C").await && !succeeds("-A").await {
                let bridge = &self.network.name;
                tracing::warn!("{program} cannot allow forwarding on {bridge}; a firewall may cut its pods off");
                return;
            }
        }
    }
}

fn has_pods(bridge: &Network) -> bool {
    let mut leases = fs::read_dir(Path::new(LEASES).join(&bridge.name)).into_iter().flatten().flatten();
    leases.any(|lease| lease.file_name().to_string_lossy().parse::<IpAddr>().is_ok())
}

fn default_route_mtu() -> Option<u16> {
    let routes = fs::read_to_string("/proc/thread-self/net/route").ok()?;
    let interface = routes.lines().find_map(|line| match line.split('\t').collect::<Vec<_>>()[..] {
        [interface, "00000000", _, _, _, _, _, "00000000", ..] => Some(interface),
        _ => None,
    })?;
    // /sys shows the network namespace of whoever mounted it, so it serves only on a kernel with no IPv6.
    let sources = [format!("/proc/sys/net/ipv6/conf/{interface}/mtu"), format!("/sys/class/net/{interface}/mtu")];
    sources.iter().find_map(|source| fs::read_to_string(source).ok()?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_file_by_name_counts_and_a_single_plugin_is_a_list_of_one() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("00-notes.txt"), "").unwrap();
        fs::write(dir.path().join(BRIDGE_FILE), "").unwrap();
        assert_eq!(installed(dir.path()), Ok(None));

        fs::write(dir.path().join("20.conflist"), r#"{"name": "late", "plugins": [{"type": "a"}]}"#).unwrap();
        fs::write(dir.path().join("10.conf"), r#"{"name": "early", "cniVersion": "0.3.1", "type": "b"}"#).unwrap();
        let network = installed(dir.path()).unwrap().unwrap();
        assert_eq!((network.name.as_str(), &network.plugins[0]["type"]), ("early", &json!("b")));
    }

    #[test]
    fn a_broken_first_file_is_named_and_not_passed_over() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("20.conf"), r#"{"name": "good", "type": "a"}"#).unwrap();
        for broken in ["{", r#"{"name": "n", "plugins": []}"#, r#"{"name": "n"}"#, r#"{"type": "a"}"#] {
            fs::write(dir.path().join("10.conf"), broken).unwrap();
            assert!(installed(dir.path()).unwrap_err().to_string().contains("10.conf is not"), "{broken}");
        }
    }
}
