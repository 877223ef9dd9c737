//! The settings of a scheduler that is running, by flag name.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use mesolet_scheduler::operator::{Password, Posting, Scheduler};

use super::kubernetes;

/// Those of the framework's leader, or just its master if its port is out of reach. Empty if there has been no leader.
pub async fn leader_settings(
    kubeconfig: &Path,
    namespace: &str,
    framework: &str,
    password: Option<Password>,
) -> BTreeMap<String, String> {
    let Ok((client, _)) = kubernetes::connect(kubeconfig).await else { return BTreeMap::new() };
    let Posting { master, host, address, .. } = Posting::read(client, namespace, framework).await.unwrap_or_default();
    if let Some(address) = address.filter(|address| !is_another_machines_loopback(address, host.as_deref()))
        && let Ok(leader) = Scheduler::new(&address, password)
        && let Ok(settings) = leader.settings().await
    {
        return settings;
    }
    master.map(|master| ("master".to_owned(), master)).into_iter().collect()
}

/// Here, that port may be some other scheduler's.
fn is_another_machines_loopback(address: &str, host: Option<&str>) -> bool {
    let is_here = nix::unistd::gethostname().is_ok_and(|own| own.to_str() == host);
    !is_here && address.parse::<SocketAddr>().is_ok_and(|address| address.ip().is_loopback())
}
