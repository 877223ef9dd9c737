//! mesolet's own network: its CNI configuration, and the iptables rules that let its pods out.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use mesolet_config::{HairpinMode, NetworkOptions};
use mesolet_daemon::atomic_file;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use super::config::{self, BRIDGE_FILE, NetworkConfig};
use super::error::{Error, Result};
use super::leases::{self, LEASE_DIR, bridge_name};
use crate::{mtu, programs};

/// A reload of the host's firewall drops the bridge's rules, so they are checked again for a new pod if this long has
/// passed.
const FIREWALL_RECHECK: Duration = Duration::from_secs(60);
const LOCK_RETRY: Duration = Duration::from_millis(20);

pub struct Bridge {
    pub(super) network: NetworkConfig,
    pub(super) cidr: IpNet,
    firewall_checked: Mutex<Option<Instant>>,
    /// Keeps other nodes from removing the bridge.
    lock: OnceCell<File>,
}

impl Bridge {
    pub(super) fn new(cidr: IpNet, options: &NetworkOptions) -> Self {
        let cidr = cidr.trunc();
        let name = bridge_name(cidr);
        let hairpin = options.hairpin_mode.unwrap_or_default();
        let bridge = json!({
            "type": "bridge",
            "bridge": name,
            "isDefaultGateway": true,
            "hairpinMode": hairpin == HairpinMode::HairpinVeth,
            "promiscMode": hairpin == HairpinMode::PromiscuousBridge,
            "mtu": mtu::for_pods(cidr, leases::any(&name).then_some(name.as_str()), options),
            "ipam": {"type": "host-local", "ranges": [[{"subnet": cidr}]], "dataDir": LEASE_DIR},
        });
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let plugins = [bridge, portmap].iter().filter_map(Value::as_object).cloned().collect();
        let network = NetworkConfig { name, cni_version: "0.4.0".into(), plugins, ..<_>::default() };
        Self { network, cidr, firewall_checked: Mutex::default(), lock: OnceCell::new() }
    }

    pub fn contains(&self, address: std::net::IpAddr) -> bool {
        self.cidr.contains(&address)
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
        if old.as_ref().is_some_and(|old| old.name != self.network.name && leases::any(&old.name)) {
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
        if let Err(error) = self.lock.get_or_try_init(|| self.wait_for_lock()).await {
            tracing::warn!("cannot lock {}: {error}", leases::dir(&self.network.name).display());
        }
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

    async fn wait_for_lock(&self) -> std::io::Result<File> {
        loop {
            if let Some(lock) = leases::try_lock(&self.network.name, File::try_lock_shared)? {
                return Ok(lock);
            }
            tokio::time::sleep(LOCK_RETRY).await;
        }
    }
}
