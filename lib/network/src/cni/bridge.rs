//! The network that mesolet makes on `--pod-cidr` when the operator has configured none.

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use mesolet_config::{HairpinMode, NetworkOptions};
use mesolet_daemon::atomic_file;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use super::config::{self, BRIDGE_FILE, NetworkConfig};
use super::error::{Error, Result};
use crate::programs;

/// Where `host-local` records the addresses in use. A reboot ends every pod and empties /run, so no address leaks.
const LEASE_DIR: &str = "/run/cni/networks";

/// A reload of the host's firewall drops the bridge's rules, so they are checked again for a new pod if this long has
/// passed.
const FIREWALL_RECHECK: Duration = Duration::from_secs(60);

pub struct Bridge {
    pub(super) network: NetworkConfig,
    pub(super) cidr: IpNet,
    firewall_checked: Mutex<Option<Instant>>,
}

impl Bridge {
    pub(super) fn new(cidr: IpNet, options: &NetworkOptions) -> Self {
        let cidr = cidr.trunc();
        // Named for its addresses, so that two nodes on one machine get two bridges. The kernel allows 15 bytes.
        let name = format!("mesolet{}", hex::encode(&Sha256::digest(cidr.to_string())[..3]));
        let hairpin = options.hairpin_mode.unwrap_or_default();
        let bridge = json!({
            "type": "bridge",
            "bridge": name,
            "isDefaultGateway": true,
            "hairpinMode": hairpin == HairpinMode::HairpinVeth,
            "promiscMode": hairpin == HairpinMode::PromiscuousBridge,
            "mtu": options.network_plugin_mtu.or_else(default_route_mtu).unwrap_or(1500),
            "ipam": {"type": "host-local", "ranges": [[{"subnet": cidr}]], "dataDir": LEASE_DIR},
        });
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let plugins = [bridge, portmap].iter().filter_map(Value::as_object).cloned().collect();
        Self {
            network: NetworkConfig { name, cni_version: "0.4.0".into(), plugins },
            cidr,
            firewall_checked: Mutex::default(),
        }
    }

    pub fn is_installed(dir: &Path) -> bool {
        dir.join(BRIDGE_FILE).exists()
    }

    /// Gives the bridge to the CRI runtime that reads `dir`, and returns the text of its file. Such a runtime has one
    /// network, and disconnects pods by the current configuration, so a bridge that still has pods is not replaced.
    pub fn install(&self, dir: &Path) -> Result<String> {
        let path = dir.join(BRIDGE_FILE);
        let text = json!(self.network).to_string();
        let old = config::read(&path).ok();
        if old.as_ref().is_some_and(|old| old.name != self.network.name && has_leases(old)) {
            return Err(Error::OtherBridgeInUse { cidr: self.cidr, file: path });
        }
        if old.as_ref() != Some(&self.network) {
            fs::create_dir_all(dir).map_err(|cause| Error::File { verb: "create", path: dir.to_owned(), cause })?;
            atomic_file::write(&path, text.as_bytes(), 0o644).map_err(Error::Write)?;
        }
        Ok(text)
    }

    /// Allows forwarding of pods' packets, which Docker's policy drops, and masquerades those that leave the bridge.
    /// The plugin's own masquerading would leak a rule for each sandbox that died. The rules are appended, so that the
    /// operator's take precedence.
    pub async fn open_firewall(&self) {
        let mut checked = self.firewall_checked.lock().await;
        if checked.is_some_and(|time| time.elapsed() < FIREWALL_RECHECK) {
            return;
        }
        let program = programs::iptables(self.cidr);
        let (bridge, cidr) = (&self.network.name, self.cidr);
        for rule in [
            format!("FORWARD -i {bridge} -j ACCEPT"),
            format!("FORWARD -o {bridge} -j ACCEPT"),
            format!("POSTROUTING -t nat -s {cidr} ! -o {bridge} -j MASQUERADE"),
        ] {
            let succeeds = async |verb| {
                let args: Vec<_> = ["-w", "10", verb].into_iter().chain(rule.split(' ')).collect();
                programs::run(program, &args, "").await.is_ok()
            };
            if !succeeds("-C").await && !succeeds("-A").await {
                tracing::warn!("`{program} -A {rule}` failed, so pods may not reach beyond this machine");
            }
        }
        *checked = Some(Instant::now());
    }
}

fn has_leases(bridge: &NetworkConfig) -> bool {
    let mut leases = fs::read_dir(Path::new(LEASE_DIR).join(&bridge.name)).into_iter().flatten().flatten();
    leases.any(|lease| lease.file_name().to_string_lossy().parse::<IpAddr>().is_ok())
}

fn default_route_mtu() -> Option<u16> {
    let routes = fs::read_to_string("/proc/thread-self/net/route").ok()?;
    let interface = routes.lines().find_map(|line| match line.split('\t').collect::<Vec<_>>()[..] {
        [interface, "00000000", _, _, _, _, _, "00000000", ..] => Some(interface),
        _ => None,
    })?;
    // /sys shows the network namespace of whoever mounted it, so it is the fallback for a kernel with no IPv6.
    let sources = [format!("/proc/sys/net/ipv6/conf/{interface}/mtu"), format!("/sys/class/net/{interface}/mtu")];
    sources.iter().find_map(|source| fs::read_to_string(source).ok()?.trim().parse().ok())
}
