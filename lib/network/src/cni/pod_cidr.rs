//! The addresses of mesolet's bridge, which come from a flag or, later, from the node's API object.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ipnet::IpNet;
use mesolet_config::NetworkOptions;
use tokio::sync::watch;

use super::bridge::Bridge;
use super::config;
use super::error::{Error, Result};

/// How long a sandbox waits for the pod CIDR before it fails, so that the pod gets an event with the reason.
const WAIT_FOR_CIDR: Duration = Duration::from_secs(10);

/// Whatever connects a node's pods: in practice, the container runtime.
#[async_trait]
pub trait PodNetwork: Send + Sync {
    /// Supplies the pod CIDR that `--await-pod-cidr` waits for. Returns whether pods are on mesolet's bridge, rather
    /// than on a network that the operator configured.
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>>;
}

/// The node's pod CIDR, and the bridge on it, once it is known.
pub struct PodCidr {
    options: NetworkOptions,
    bridge: watch::Sender<Option<Arc<Bridge>>>,
}

impl PodCidr {
    pub fn new(options: &NetworkOptions) -> Self {
        let bridge = options.pod_cidr.map(|cidr| Arc::new(Bridge::new(cidr, options)));
        Self { options: options.clone(), bridge: watch::Sender::new(bridge) }
    }

    /// Returns whether pods are on a bridge on `cidr`, rather than on a network in `conf_dir`. If they are, it also
    /// restores the rules that a reload of the host's firewall has dropped.
    pub async fn assign(&self, cidr: IpNet, conf_dir: &Path) -> Result<bool> {
        let bridged = self.set(cidr)? && config::files(conf_dir)?.is_empty();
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
        match tokio::time::timeout(WAIT_FOR_CIDR, bridge.wait_for(|bridge| bridge.is_some() || !self.is_awaited()))
            .await
        {
            Ok(Ok(bridge)) => Ok(bridge.clone()),
            _ => Err(Error::NoPodCidr),
        }
    }

    fn is_awaited(&self) -> bool {
        self.options.await_pod_cidr && self.options.uses_cni()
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

    #[test]
    fn a_cidr_that_is_not_awaited_makes_no_bridge() {
        assert!(!PodCidr::new(&NetworkOptions::default()).set(cidr("10.1.0.0/24")).unwrap());
    }
}
