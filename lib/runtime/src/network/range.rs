//! The addresses of mesolet's bridge, which come from a flag or, later, from the node's API object.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use tokio::sync::watch;

use super::bridge::Bridge;
use super::{NetworkOptions, config};
use crate::{Error, Result};

/// How long a sandbox waits for the range before it fails, which lets its pod say why it is waiting.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Range {
    options: NetworkOptions,
    bridge: watch::Sender<Option<Arc<Bridge>>>,
}

impl Range {
    pub(crate) fn new(options: &NetworkOptions) -> Self {
        let bridge = options.pod_cidr.map(|cidr| Arc::new(Bridge::new(cidr, options)));
        Self { options: options.clone(), bridge: watch::Sender::new(bridge) }
    }

    /// Returns whether pods are on a bridge on `cidr`, rather than on a network in `conf_dir`. If they are, it puts
    /// back the rules that a reload of the host's firewall has dropped.
    pub(crate) async fn assign(&self, cidr: IpNet, conf_dir: &Path) -> Result<bool> {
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
            Some(fixed) => Err(Error::Failed(format!(
                "the cluster gave this node the pod CIDR {cidr}, but --pod-cidr says {fixed}; leave the flag out"
            ))),
            None if !self.is_awaited() => Ok(false),
            None => {
                if self.bridge.borrow().as_ref().is_none_or(|bridge| bridge.cidr != cidr.trunc()) {
                    self.bridge.send_replace(Some(Arc::new(Bridge::new(cidr, &self.options))));
                }
                Ok(true)
            }
        }
    }

    /// `None` if there is to be no bridge.
    pub(crate) async fn bridge(&self) -> Result<Option<Arc<Bridge>>> {
        let mut bridge = self.bridge.subscribe();
        match tokio::time::timeout(PATIENCE, bridge.wait_for(|bridge| bridge.is_some() || !self.is_awaited())).await {
            Ok(Ok(bridge)) => Ok(bridge.clone()),
            _ => Err(Error::Failed(
                "network is not ready: this node has no pod CIDR yet; run kube-controller-manager with \
                 --allocate-node-cidrs, or install a CNI network"
                    .into(),
            )),
        }
    }

    fn is_awaited(&self) -> bool {
        self.options.await_pod_cidr && self.options.uses_cni()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_awaited_range_fails_sandboxes_until_it_comes_and_a_fixed_one_is_never_replaced() {
        let (first, second) = ("10.1.0.0/24".parse().unwrap(), "10.2.0.0/24".parse().unwrap());
        let awaited = Range::new(&NetworkOptions { await_pod_cidr: true, ..Default::default() });
        assert!(awaited.bridge().await.err().unwrap().to_string().starts_with("network is not ready"));
        let (bridge, set) = tokio::join!(awaited.bridge(), async { awaited.set(first) });
        assert_eq!((bridge.unwrap().unwrap().cidr, set), (first, Ok(true)));

        let fixed = Range::new(&NetworkOptions { pod_cidr: Some(first), ..Default::default() });
        assert!(fixed.set(second).is_err());
        assert_eq!(Range::new(&NetworkOptions::default()).set(first), Ok(false));
    }
}
