//! The network that mesolet makes on `--pod-cidr` when the operator has configured none.

use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use mesolet_daemon::atomic_file;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::process::Command;
use tokio::sync::Mutex;

use super::config::{BRIDGE_FILE, Network, parse};
use super::{HairpinMode, NetworkOptions};
use crate::{Error, Result};

/// Where the bridge's addresses are noted. A reboot ends every pod and empties /run, so it leaks none.
const LEASES: &str = "/run/cni/networks";

/// A reload of the host's firewall drops the bridge's rules, so a new pod looks again if this long has passed.
const FIREWALL_RECHECK: Duration = Duration::from_secs(60);

pub(crate) struct Bridge {
    pub network: Network,
    pub cidr: IpNet,
    firewall_checked: Mutex<Option<Instant>>,
}

impl Bridge {
    pub(crate) fn new(cidr: IpNet, options: &NetworkOptions) -> Self {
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
            "ipam": {"type": "host-local", "ranges": [[{"subnet": cidr}]], "dataDir": LEASES},
        });
        let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let plugins = [bridge, portmap].iter().filter_map(Value::as_object).cloned().collect();
        Self {
            network: Network { name, cni_version: "0.4.0".into(), plugins },
            cidr,
            firewall_checked: Mutex::default(),
        }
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
                "the runtime's pods are on another range than {}: the one in {}. If this Node's range has changed, that \
                 passes once its pods have moved; if they are another node's, give this one a runtime of its own",
                self.cidr,
                path.display()
            )));
        }
        if old.as_ref() != Some(&self.network) {
            fs::create_dir_all(dir).map_err(|error| Error::file("create", dir, error))?;
            atomic_file::write(&path, text.as_bytes(), 0o644).map_err(|error| Error::Failed(error.to_string()))?;
        }
        Ok(text)
    }

    /// Lets pods' packets through, which Docker makes the kernel drop, and masquerades those that leave. The plugin's
    /// own masquerading would leak a rule for each sandbox that died. The rules go last, so the operator's still count.
    pub(crate) async fn open_firewall(&self) {
        let mut checked = self.firewall_checked.lock().await;
        if checked.is_some_and(|time| time.elapsed() < FIREWALL_RECHECK) {
            return;
        }
        let program = if self.cidr.addr().is_ipv4() { "iptables" } else { "ip6tables" };
        let (bridge, cidr) = (&self.network.name, self.cidr);
        for rule in [
            format!("FORWARD -i {bridge} -j ACCEPT"),
            format!("FORWARD -o {bridge} -j ACCEPT"),
            format!("POSTROUTING -t nat -s {cidr} ! -o {bridge} -j MASQUERADE"),
        ] {
            let succeeds = async |verb| {
                let mut command = Command::new(program);
                command.args(["-w", "10", verb]).args(rule.split(' ')).stdin(Stdio::null()).kill_on_drop(true);
                command.output().await.is_ok_and(|end| end.status.success())
            };
            if !succeeds("-C").await && !succeeds("-A").await {
                tracing::warn!("`{program} -A {rule}` failed, so pods may not reach beyond this machine");
            }
        }
        *checked = Some(Instant::now());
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
