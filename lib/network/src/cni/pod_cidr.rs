//! The choice between mesolet's bridge and the operator's network. The bridge's range comes from `--pod-cidr` or,
//! later, from the node's API object.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ipnet::IpNet;
use mesolet_config::{NetworkOptions, PodNetworkMode};
use tokio::sync::watch;

use super::config::{self, NetworkConfig};
use super::error::{Error, Result};
use super::{Bridge, NetworkProblem, NodeState, leases, orphans};

/// How long a sandbox waits for the pod CIDR before it fails, so that the pod gets an event with the reason.
const WAIT_FOR_CIDR: Duration = Duration::from_secs(10);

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

    /// The bridge's range, unless the node's pods are on the operator's network in `conf_dir`.
    pub fn bridge_cidr(&self, conf_dir: &Path) -> Option<IpNet> {
        let bridge = self.bridge.borrow().clone()?;
        let is_chosen = self.mode().is_some() || config::files(conf_dir).is_ok_and(|files| files.is_empty());
        (is_chosen || leases::any(&bridge.network.name)).then_some(bridge.cidr)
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

    /// What an error of [`Self::uses_installed`], or of the operator's network, means for the Node.
    pub fn problem(&self, error: &Error) -> NetworkProblem {
        match self.mode() {
            Some(PodNetworkMode::Mesolet) => NetworkProblem::Conflict(error.to_string()),
            _ => NetworkProblem::NotReady(error.to_string()),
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::cni::config::BRIDGE_FILE;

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
