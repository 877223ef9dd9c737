//! The few iptables rules that carry pods' traffic between nodes.

use std::io;

use ipnet::IpNet;

use super::routes::MARK;
use crate::programs::{iptables, run};

/// For a node that cannot use nftables. The bridge masquerades all traffic that leaves it, but Kubernetes promises that
/// a pod sees another pod's own address. A chain ahead of that rule lets traffic to the `others` pass unchanged.
pub(super) async fn keep_sources(tag: u16, pods: IpNet, others: &[IpNet]) -> io::Result<()> {
    let chain = chain(tag);
    let rules: String = others.iter().map(|to| format!("-A {chain} -d {to} -j ACCEPT\n")).collect();
    // Declaring the chain empties it, in the same transaction that fills it.
    let restore = format!("{}-restore", iptables(pods));
    run(&restore, &["-w", "--noflush"], &format!("*nat\n:{chain} - [0:0]\n{rules}COMMIT\n")).await?;
    ensure(pods, "-I", &jump(tag, pods)).await
}

/// Ignores failures, since the chain may not exist.
pub(super) async fn stop_keeping_sources(tag: u16, pods: IpNet) {
    let chain = format!("{} -t nat", chain(tag));
    for (verb, rule) in [("-D", &jump(tag, pods)), ("-F", &chain), ("-X", &chain)] {
        _ = change(pods, verb, rule).await;
    }
}

/// Docker sets `FORWARD` to drop, and in its nftables mode kube-proxy leaves that so. A NodePort would then reach no
/// pod on another node. The rule is appended, so that the operator's take precedence.
pub(super) async fn forward_services(tag: u16, pods: IpNet) -> io::Result<()> {
    ensure(pods, "-A", &accept_marked(tag)).await
}

/// Ignores failures, since the rule may not exist.
pub(super) async fn stop_forwarding_services(tag: u16, pods: IpNet) {
    _ = change(pods, "-D", &accept_marked(tag)).await;
}

fn chain(tag: u16) -> String {
    format!("MESOLET-PEERS-{tag:04X}")
}

fn jump(tag: u16, pods: IpNet) -> String {
    format!("POSTROUTING -t nat -s {pods} -j {}", chain(tag))
}

fn accept_marked(tag: u16) -> String {
    format!("FORWARD -m mark --mark {MARK}/{MARK} -m comment --comment mesolet-{tag:04x} -j ACCEPT")
}

async fn ensure(pods: IpNet, verb: &str, rule: &str) -> io::Result<()> {
    if change(pods, "-C", rule).await.is_ok() { Ok(()) } else { change(pods, verb, rule).await }
}

async fn change(pods: IpNet, verb: &str, rule: &str) -> io::Result<()> {
    run(iptables(pods), &Vec::from_iter(["-w", verb].into_iter().chain(rule.split(' '))), "").await
}
