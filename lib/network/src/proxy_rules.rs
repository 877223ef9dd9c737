//! Removes what kube-proxy has put on the machine.
//!
//! `kube-proxy --cleanup` leaves several chains, and deletes every IPVS service of the machine, whoever made it. So it
//! is run only after IPVS mode.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use nix::net::if_::if_nametoindex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::iptables_save::{PROGRAMS, Rule, SavedTable};
use crate::programs::run;

/// kube-proxy turns this on to serve NodePorts on 127.0.0.1. It also lets other machines on the link reach that address,
/// which the chain [`FIREWALL`] prevents, so it must be turned off before the chain is removed.
const ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/all/route_localnet";
/// An upstream kubelet makes this chain too, so it stays if that kubelet's chain [`KUBELET_CANARY`] exists.
const FIREWALL: &str = "KUBE-FIREWALL";
const KUBELET_CANARY: &str = "KUBE-KUBELET-CANARY";
/// The chains that built-in chains jump to. CNI networks have chains that start with `KUBE-` too.
const ENTRY_CHAINS: [&str; 7] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-NODEPORTS",
    "KUBE-POSTROUTING",
    "KUBE-FORWARD",
    "KUBE-PROXY-FIREWALL",
    FIREWALL,
];
const OTHER_CHAIN_PREFIXES: [&str; 7] =
    ["KUBE-MARK-MASQ", "KUBE-PROXY-CANARY", "KUBE-SVC-", "KUBE-SVL-", "KUBE-FW-", "KUBE-EXT-", "KUBE-SEP-"];
const BUILT_IN_CHAINS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// How long the node's own kube-proxy may take to die.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// What [`remove`] must know from before kube-proxy first ran.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProxyStart {
    pub(crate) healthz_port: u16,
    /// Whether [`ROUTE_LOCALNET`] was already on, and must therefore stay on.
    route_localnet: bool,
}

impl ProxyStart {
    pub(crate) async fn observe(healthz_port: u16) -> io::Result<Self> {
        let is_on = fs::read_to_string(ROUTE_LOCALNET).is_ok_and(|value| value.trim() != "0");
        let route_localnet = is_on && !SavedTable::read("iptables", "filter").await?.chains().any(|it| it == FIREWALL);
        Ok(Self { healthz_port, route_localnet })
    }
}

/// For any mode, since the mode may have changed while the node ran.
pub(crate) async fn remove(program: &Path, start: Option<ProxyStart>) -> io::Result<()> {
    if let Some(ProxyStart { healthz_port, .. }) = start
        && timeout(EXIT_TIMEOUT, wait_until_closed(healthz_port)).await.is_err()
    {
        info!("kube-proxy's rules stay, since another kube-proxy has taken them over");
        return Ok(());
    }
    if if_nametoindex("kube-ipvs0").is_ok()
        && let Err(error) = run(&program.to_string_lossy(), &["--cleanup"], "").await
    {
        warn!("kube-proxy's IPVS services may be left: {error}");
    }
    for family in ["ip", "ip6"] {
        // It fails if there is no such table, or no `nft` to have made one.
        _ = run("nft", &["delete", "table", family, "kube-proxy"], "").await;
    }
    for program in PROGRAMS {
        let filter = SavedTable::read(program, "filter").await?;
        let keeps_firewall = filter.chains().any(|chain| chain == KUBELET_CANARY);
        let made_firewall = program == "iptables" && filter.chains().any(|chain| chain == FIREWALL);
        if made_firewall && !start.is_some_and(|start| start.route_localnet) {
            fs::write(ROUTE_LOCALNET, "0")?;
        }
        let is_entry = |chain: &str| ENTRY_CHAINS.contains(&chain) && !(keeps_firewall && chain == FIREWALL);
        let is_own_rule = |rule: Rule| BUILT_IN_CHAINS.contains(&rule.chain) && is_entry(rule.target());
        let is_own_chain = |chain: &str| is_entry(chain) || OTHER_CHAIN_PREFIXES.iter().any(|it| chain.starts_with(it));
        for table in [filter, SavedTable::read(program, "nat").await?, SavedTable::read(program, "mangle").await?] {
            table.remove(is_own_rule, is_own_chain).await?;
        }
    }
    Ok(())
}

async fn wait_until_closed(port: u16) {
    while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok() {
        sleep(EXIT_TIMEOUT / 50).await;
    }
}
