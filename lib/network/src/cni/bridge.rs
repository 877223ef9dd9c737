//! mesolet's own network, and the choice between it and the operator's. Its addresses come from `--pod-cidr` or, later,
//! from the node's API object.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ipnet::IpNet;
use mesolet_config::{HairpinMode, NetworkOptions, PodNetworkMode};
use mesolet_daemon::atomic_file;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell, watch};

use super::config::{self, BRIDGE_FILE, NetworkConfig};
use super::error::{Error, Result};
use super::leases::{self, LEASE_DIR, bridge_name};
use super::mtu;
use super::orphans;
use crate::programs;

/// A reload of the host's firewall drops the bridge's rules, so they are checked again for a new pod if this long has
/// passed.
const FIREWALL_RECHECK: Duration = Duration::from_secs(60);

/// How long a sandbox waits for the pod CIDR before it fails, so that the pod gets an event with the reason.
const WAIT_FOR_CIDR: Duration = Duration::from_secs(10);
const LOCK_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeState {
    Running,
    /// The node has no pods, and will have none.
    Ended,
}

/// Whatever connects a node's pods: in practice, the container runtime.
#[async_trait]
pub trait PodNetwork: Send + Sync {
    /// Supplies the pod CIDR that `--await-pod-cidr` waits for. Returns whether pods are on mesolet's bridge, rather
    /// than on a network that the operator configured.
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>>;

    /// Why a new pod could not be connected, or `None` if it could. An error means that it is not known.
    async fn network_problem(&self) -> Result<Option<String>, Box<dyn std::error::Error + Send + Sync>>;

    /// Removes what no pod uses any more. It is cheap when there is nothing, so it may be called often.
    async fn collect_network_garbage(&self, node: NodeState) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

/// The node's pod CIDR, and the bridge on it, once it is known.
pub struct PodCidr {
    options: NetworkOptions,
    bridge: watch::Sender<Option<Arc<Bridge>>>,
    has_removed_orphans: AtomicBool,
}

impl PodCidr {
    pub fn new(options: &NetworkOptions) -> Self {
        let bridge = options.pod_cidr.map(|cidr| Arc::new(Bridge::new(cidr, options)));
        Self { options: options.clone(), bridge: watch::Sender::new(bridge), has_removed_orphans: false.into() }
    }

    pub fn mode(&self) -> Option<PodNetworkMode> {
        self.options.pod_network
    }

    /// Whether a new sandbox goes on the operator's network in `conf_dir`. It fails if the files there contradict
    /// `--pod-network`. On Docker mesolet could ignore a file, but whoever wrote it expects pods to be on that network.
    pub fn uses_installed(&self, conf_dir: &Path) -> Result<bool> {
        match (self.mode(), config::files(conf_dir)?.into_iter().next()) {
            (Some(PodNetworkMode::Mesolet), Some(file)) => Err(Error::ForeignConfig(file)),
            (Some(PodNetworkMode::Cni), None) => Err(Error::NotInstalled(conf_dir.to_owned())),
            (_, file) => Ok(file.is_some()),
        }
    }

    /// Removes the bridges that nobody uses. The file of one goes from `conf_dir` only if `may_remove_file`.
    pub async fn remove_orphans(
        &self,
        node: NodeState,
        conf_dir: &Path,
        may_remove_file: impl Future<Output = bool>,
    ) -> Result<()> {
        let own = self.bridge.borrow().as_ref().map(|bridge| bridge.network.name.clone());
        let own = own.as_deref().filter(|_| node == NodeState::Running);
        // Until the node has its range, any bridge may turn out to be its own.
        if node == NodeState::Running && own.is_none() && self.mode() != Some(PodNetworkMode::Cni) {
            return Ok(());
        }
        let conf_dir = (orphans::has_other_file(conf_dir, own) && may_remove_file.await).then_some(conf_dir);
        if node == NodeState::Ended {
            orphans::remove_all(conf_dir).await.map_err(Error::Orphans)?;
        } else if !self.has_removed_orphans.load(Ordering::Relaxed) || conf_dir.is_some() || orphans::any_unused(own) {
            orphans::remove(own, conf_dir).await.map_err(Error::Orphans)?;
            self.has_removed_orphans.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Returns whether pods are on a bridge on `cidr`, rather than on a network in `conf_dir`. If they are, it also
    /// restores the rules that a reload of the host's firewall has dropped.
    pub async fn assign(&self, cidr: IpNet, conf_dir: &Path) -> Result<bool> {
        // A foreign file stops new pods. Those that are on the bridge keep their routes and policies.
        let bridged = self.set(cidr)? && (self.mode().is_some() || config::files(conf_dir)?.is_empty());
        let bridge = self.bridge.borrow().clone();
        if let Some(bridge) = bridge.filter(|_| bridged) {
            bridge.open_firewall().await;
        }
        Ok(bridged)
    }

    /// Returns whether there is a bridge on `cidr` now.
    fn set(&self, cidr: IpNet) -> Result<bool> {
        match self.options.pod_cidr {
            Some(fixed) if fixed.trunc() == cidr.trunc() => Ok(true),
            Some(fixed) => Err(Error::PodCidrConflict { assigned: cidr, flag: fixed }),
            None if !self.is_awaited() => Ok(false),
            None => {
                if self.bridge.borrow().as_ref().is_none_or(|bridge| bridge.cidr != cidr.trunc()) {
                    self.bridge.send_replace(Some(Arc::new(Bridge::new(cidr, &self.options))));
                }
                Ok(true)
            }
        }
    }

    /// Waits for the pod CIDR if one is expected. `None` if the node has no bridge.
    pub async fn bridge(&self) -> Result<Option<Arc<Bridge>>> {
        let mut bridge = self.bridge.subscribe();
        let known = bridge.wait_for(|bridge| bridge.is_some() || !self.is_awaited());
        match tokio::time::timeout(WAIT_FOR_CIDR, known).await {
            Ok(Ok(bridge)) => Ok(bridge.clone()),
            _ => Err(Error::NoPodCidr),
        }
    }

    /// The network for a new sandbox: the operator's in `conf_dir`, or else the bridge.
    pub async fn network(&self, conf_dir: &Path) -> Result<NetworkConfig> {
        if self.uses_installed(conf_dir)? {
            return config::installed(conf_dir)?.ok_or_else(|| Error::NoConfig(conf_dir.to_owned()));
        }
        let bridge = self.bridge().await?.ok_or_else(|| Error::NoConfig(conf_dir.to_owned()))?;
        bridge.open_firewall().await;
        Ok(bridge.network.clone())
    }

    fn is_awaited(&self) -> bool {
        self.options.await_pod_cidr && self.options.uses_cni()
    }
}

pub struct Bridge {
    network: NetworkConfig,
    cidr: IpNet,
    firewall_checked: Mutex<Option<Instant>>,
    /// Keeps other nodes from removing the bridge.
    lock: OnceCell<File>,
}

impl Bridge {
    fn new(cidr: IpNet, options: &NetworkOptions) -> Self {
        let cidr = cidr.trunc();
        let name = bridge_name(cidr);
        let hairpin = options.hairpin_mode.unwrap_or_default();
        let bridge = json!({
            "type": "bridge",
            "bridge": name,
            "isDefaultGateway": true,
            "hairpinMode": hairpin == HairpinMode::HairpinVeth,
            "promiscMode": hairpin == HairpinMode::PromiscuousBridge,
            "mtu": mtu::for_pods(cidr, options),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn cidr(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn sandboxes_fail_until_an_awaited_cidr_is_set() {
        let awaited = PodCidr::new(&NetworkOptions { await_pod_cidr: true, ..Default::default() });
        assert!(awaited.bridge().await.err().unwrap().to_string().starts_with("network is not ready"));
        let (bridge, set) = tokio::join!(awaited.bridge(), async { awaited.set(cidr("10.1.0.0/24")) });
        assert_eq!((bridge.unwrap().unwrap().cidr, set.unwrap()), (cidr("10.1.0.0/24"), true));
    }

    #[test]
    fn a_cidr_from_the_flag_is_never_replaced() {
        let fixed = PodCidr::new(&NetworkOptions { pod_cidr: Some(cidr("10.1.0.0/24")), ..Default::default() });
        assert!(fixed.set(cidr("10.2.0.0/24")).is_err());
    }

    #[tokio::test]
    async fn with_a_mode_no_file_decides_the_network() {
        let dir = tempfile::tempdir().unwrap();
        let node = |mode| PodCidr::new(&NetworkOptions { pod_network: Some(mode), ..Default::default() });
        fs::write(dir.path().join(BRIDGE_FILE), r#"{"name": "mesolet000000", "type": "bridge"}"#).unwrap();
        assert!(matches!(node(PodNetworkMode::Cni).network(dir.path()).await, Err(Error::NotInstalled(_))));
        fs::write(dir.path().join("10.conf"), r#"{"name": "theirs", "type": "ptp"}"#).unwrap();
        assert_eq!(node(PodNetworkMode::Cni).network(dir.path()).await.unwrap().name, "theirs");
        assert!(matches!(node(PodNetworkMode::Mesolet).network(dir.path()).await, Err(Error::ForeignConfig(_))));
    }

    #[test]
    fn a_cidr_that_is_not_awaited_makes_no_bridge() {
        assert!(!PodCidr::new(&NetworkOptions::default()).set(cidr("10.1.0.0/24")).unwrap());
    }
}
