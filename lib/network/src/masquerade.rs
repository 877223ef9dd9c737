//! The firewall rules and kernel settings that carry pods' traffic between nodes.
//!
//! The bridge masquerades all traffic that leaves it, but Kubernetes promises that a pod sees another pod's own
//! address. A chain ahead of that rule lets traffic to the other nodes' pods pass unchanged.

use std::path::Path;
use std::{fs, io};

use ipnet::IpNet;
use tracing::warn;

use crate::peers::Peers;
use crate::programs::{iptables, run};

pub(crate) struct Masquerade {
    chain: String,
    pods: IpNet,
}

impl Masquerade {
    pub(crate) fn new(tag: u16, pods: IpNet) -> Self {
        Self { chain: format!("MESOLET-PEERS-{tag:04X}"), pods }
    }

    /// A node forwards to other nodes even while it has no pod. And the reply from a Service's pod on the same bridge
    /// is translated back only if bridged packets pass through the firewall.
    pub(crate) async fn prepare_kernel(&self) {
        if !Path::new("/proc/sys/net/bridge").exists() {
            _ = run("modprobe", &["br_netfilter"], "").await;
        }
        let forwarding = if self.pods.addr().is_ipv4() { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" };
        for setting in [forwarding, &format!("bridge/bridge-nf-call-{}", iptables(self.pods))] {
            let path = format!("/proc/sys/net/{setting}");
            if !fs::read_to_string(&path).is_ok_and(|value| value.trim() == "1")
                && let Err(error) = fs::write(&path, "1")
            {
                warn!("cannot set {path} to 1: {error}; some Services will be out of reach until it is");
            }
        }
    }

    pub(crate) async fn sync(&self, peers: &Peers) -> io::Result<()> {
        let Self { chain, pods } = self;
        let ranges = peers.values().map(|peer| peer.pods);
        let others = ranges.filter(|to| to != pods && to.addr().is_ipv4() == pods.addr().is_ipv4());
        let rules: String = others.map(|to| format!("-A {chain} -d {to} -j ACCEPT\n")).collect();
        // Declaring the chain empties it, in the same transaction that fills it.
        let restore = format!("{}-restore", iptables(self.pods));
        run(&restore, &["-w", "--noflush"], &format!("*nat\n:{chain} - [0:0]\n{rules}COMMIT\n")).await?;
        if self.jump("-C").await.is_ok() { Ok(()) } else { self.jump("-I").await }
    }

    /// Ignores failures, since the chain may not exist.
    pub(crate) async fn remove(&self) {
        _ = self.jump("-D").await;
        for verb in ["-F", "-X"] {
            _ = run(iptables(self.pods), &["-w", "-t", "nat", verb, &self.chain], "").await;
        }
    }

    /// Checks, inserts or deletes the rule that jumps to the chain.
    async fn jump(&self, verb: &str) -> io::Result<()> {
        let pods = self.pods.to_string();
        run(iptables(self.pods), &["-w", "-t", "nat", verb, "POSTROUTING", "-s", &pods, "-j", &self.chain], "").await
    }
}
