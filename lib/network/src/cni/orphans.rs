//! Removes the bridges that no node and no pod uses, with their rules, leases and file.
//!
//! They are found on the machine, by their names, and not in a record: a node's directory may have been wiped. A bridge
//! that stays keeps a route to its range, which cuts this machine off from the Node that gets the range next.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::time::Duration;

use futures::TryStreamExt;
use mesolet_daemon::{ignore_not_found, tree};
use rtnetlink::Handle;
use rtnetlink::packet_route::link::LinkAttribute;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::config::{self, BRIDGE_FILE};
use super::leases::{self, LEASE_DIR, bridge_name, is_bridge_name};
use crate::iptables_save::{PROGRAMS, Rule, SavedTable};
use crate::netlink::Netlink;

/// The kernel removes a dead sandbox's port some time after its last process.
const PORT_TIMEOUT: Duration = Duration::from_secs(2);
/// portmap's chain with a rule for each pod that has host ports, and the chains that all of those pods share.
const HOST_PORTS: &str = "CNI-HOSTPORT-DNAT";
const HOST_PORT_CHAINS: [&str; 3] = [HOST_PORTS, "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"];

/// Whether the bridge's file in `conf_dir` is for another bridge than `own`.
pub(super) fn has_other_file(conf_dir: &Path, own: Option<&str>) -> bool {
    bridge_in_file(conf_dir).is_some_and(|name| Some(name.as_str()) != own)
}

fn bridge_in_file(conf_dir: &Path) -> Option<String> {
    config::read(&conf_dir.join(BRIDGE_FILE)).ok().map(|network| network.name).filter(|name| is_bridge_name(name))
}

/// For a node that has ended, and whose pods are gone. The bridge's file goes only if `conf_dir` is given.
pub async fn remove_all(conf_dir: Option<&Path>) -> io::Result<()> {
    remove(None, conf_dir).await?;
    for program in PROGRAMS {
        let nat = SavedTable::read(program, "nat").await?;
        // portmap makes them again for its next pod.
        if !nat.rules().any(|rule| rule.chain == HOST_PORTS) {
            let is_shared = |chain: &str| HOST_PORT_CHAINS.contains(&chain);
            let is_jump =
                |rule: Rule| ["PREROUTING", "OUTPUT", "POSTROUTING"].contains(&rule.chain) && is_shared(rule.target());
            nat.remove(is_jump, is_shared).await?;
        }
    }
    // Each fails unless the directory is empty.
    Path::new(LEASE_DIR).ancestors().take(2).for_each(|dir| _ = fs::remove_dir(dir));
    Ok(())
}

/// A cheap test of whether [`remove`] has work, once it has run: every bridge since then has a directory.
pub(super) fn any_unused(own: Option<&str>) -> bool {
    let is_unlocked = |name: &str| leases::try_lock(name, File::try_lock).is_ok_and(|lock| lock.is_some());
    let has_ports =
        |name: &str| fs::read_dir(format!("/sys/class/net/{name}/brif")).is_ok_and(|ports| ports.count() > 0);
    leases::bridges().any(|name| Some(name.as_str()) != own && !has_ports(&name) && is_unlocked(&name))
}

/// Removes every unused bridge but `own`.
pub(super) async fn remove(own: Option<&str>, conf_dir: Option<&Path>) -> io::Result<()> {
    let netlink = Netlink::connect()?;
    let mut names = BTreeSet::from_iter(leases::bridges().chain(conf_dir.and_then(bridge_in_file)));
    names.extend(links(&netlink).await?.into_keys());
    for table in tables().await? {
        names.extend(table.rules().filter_map(|rule| bridge_of(rule).map(str::to_owned)));
    }
    let mut locks = BTreeMap::new();
    for name in names.into_iter().filter(|name| Some(name.as_str()) != own) {
        locks.extend(leases::try_lock(&name, File::try_lock)?.map(|lock| (name, lock)));
    }
    let deadline = Instant::now() + PORT_TIMEOUT;
    let links = loop {
        let links = links(&netlink).await?;
        let has_ports = |name: &String| links.get(name).is_some_and(|link| link.has_ports);
        if own.is_some() || !locks.keys().any(has_ports) || Instant::now() >= deadline {
            locks.retain(|name, _| !has_ports(name));
            break links;
        }
        sleep(PORT_TIMEOUT / 40).await;
    };
    if locks.is_empty() {
        return Ok(());
    }
    for link in locks.keys().filter_map(|name| links.get(name)) {
        netlink.link().del(link.index).execute().await.map_err(io::Error::other)?;
    }
    if let Some(dir) = conf_dir.filter(|dir| bridge_in_file(dir).is_some_and(|name| locks.contains_key(&name))) {
        ignore_not_found(fs::remove_file(dir.join(BRIDGE_FILE)))?;
    }
    for table in tables().await? {
        let is_own_rule = |rule: Rule| bridge_of(rule).is_some_and(|name| locks.contains_key(name));
        let of_pods = table.rules().filter(|rule| rule.chain == HOST_PORTS && is_own_rule(*rule));
        let chains = BTreeSet::from_iter(of_pods.map(|rule| rule.target()));
        table.remove(is_own_rule, |chain| chains.contains(chain)).await?;
    }
    for name in locks.keys() {
        tree::remove(&leases::dir(name))?;
        info!("removed the bridge {name}, which no pod uses");
    }
    Ok(())
}

async fn tables() -> io::Result<Vec<SavedTable>> {
    let reads = PROGRAMS.into_iter().flat_map(|program| ["filter", "nat"].map(|name| SavedTable::read(program, name)));
    futures::future::try_join_all(reads).await
}

/// The bridge for which mesolet, or portmap, has made this rule.
fn bridge_of(rule: Rule<'_>) -> Option<&str> {
    let name = match (rule.chain, &*Vec::from_iter(rule.spec.split(' '))) {
        ("FORWARD", ["-i" | "-o", name, "-j", "ACCEPT"]) => name,
        ("POSTROUTING", ["-s", cidr, "!", "-o", name, "-j", "MASQUERADE"])
            if bridge_name(cidr.parse().ok()?) == *name =>
        {
            name
        }
        (HOST_PORTS, _) => rule.spec.split_once(r#"--comment "dnat name: \""#)?.1.split('\\').next()?,
        _ => return None,
    };
    is_bridge_name(name).then_some(name)
}

struct Link {
    index: u32,
    has_ports: bool,
}

/// mesolet's bridges, by name.
async fn links(netlink: &Handle) -> io::Result<BTreeMap<String, Link>> {
    let (mut all, mut bridges, mut controllers) = (netlink.link().get().execute(), Vec::new(), BTreeSet::new());
    while let Some(link) = all.try_next().await.map_err(io::Error::other)? {
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) if is_bridge_name(&name) => bridges.push((name, link.header.index)),
                LinkAttribute::Controller(index) => _ = controllers.insert(index),
                _ => {}
            }
        }
    }
    Ok(bridges
        .into_iter()
        .map(|(name, index)| (name, Link { index, has_ports: controllers.contains(&index) }))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rule_in_the_form_that_mesolet_or_portmap_writes_belongs_to_a_bridge() {
        let name = bridge_name("10.1.0.0/24".parse().unwrap());
        for (chain, spec, is_own) in [
            ("FORWARD", "-o B -j ACCEPT", true),
            ("FORWARD", "-o B -j DROP", false),
            ("FORWARD", "-o docker0 -j ACCEPT", false),
            ("DOCKER-USER", "-o B -j ACCEPT", false),
            ("POSTROUTING", "-s 10.1.0.0/24 ! -o B -j MASQUERADE", true),
            ("POSTROUTING", "-s 10.0.0.0/8 ! -o B -j MASQUERADE", false),
            (HOST_PORTS, r#"-p tcp -m comment --comment "dnat name: \"B\" id: \"1\"" -j CNI-DN-1"#, true),
            (HOST_PORTS, r#"-p tcp -m comment --comment "dnat name: \"podman\" id: \"B\"" -j CNI-DN-1"#, false),
        ] {
            let spec = &spec.replace('B', &name);
            assert_eq!(bridge_of(Rule { chain, spec }), is_own.then_some(name.as_str()), "{chain} {spec}");
        }
    }
}
