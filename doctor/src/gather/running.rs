//! The settings of a scheduler that is running, by flag name.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt};
use mesolet_daemon::http;

use super::{PATIENCE, kubernetes};

/// What a leader notes on the framework's objects.
const MASTER: &str = "k8s.mesosphere.io/master";
const LISTEN: &str = "k8s.mesosphere.io/listen";

/// From its `--listen` address.
pub async fn scheduler_settings(address: &str) -> Result<BTreeMap<String, String>, String> {
    let scheme = if address.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{}/configz", address.trim_end_matches('/'));
    let ask =
        async { http::client().timeout(PATIENCE).build()?.get(url).send().await?.error_for_status()?.json().await };
    ask.await.map_err(|error| format!("no scheduler answers at {address}: {}", http::cause(&error)))
}

/// Those of the framework's leader, or just its master if its port is out of reach. Empty if there has been no leader.
pub async fn leader_settings(kubeconfig: &Path, namespace: &str, framework: &str) -> BTreeMap<String, String> {
    let Ok((client, _)) = kubernetes::connect(kubeconfig).await else { return BTreeMap::new() };
    let lease = Api::<Lease>::namespaced(client.clone(), namespace).get(framework).await.unwrap_or_default();
    let record = Api::<ConfigMap>::namespaced(client, namespace).get(framework).await.unwrap_or_default();
    let posted = |key: &str| record.annotations().get(key).or(lease.annotations().get(key));
    let host = lease.spec.as_ref().and_then(|spec| Some(spec.holder_identity.as_ref()?.rsplit_once('_')?.0));
    if let Some(address) = posted(LISTEN).and_then(|listen| reachable(listen, host))
        && let Ok(settings) = scheduler_settings(&address).await
    {
        return settings;
    }
    posted(MASTER).map(|master| ("master".to_owned(), master.clone())).into_iter().collect()
}

fn reachable(listen: &str, host: Option<&str>) -> Option<String> {
    match listen.parse::<SocketAddr>() {
        Ok(address) if address.ip().is_unspecified() => Some(format!("{}:{}", host?, address.port())),
        // On another machine, that port of loopback may be some other scheduler's.
        Ok(address) if address.ip().is_loopback() && nix::unistd::gethostname().ok()? != host? => None,
        _ => Some(listen.to_owned()),
    }
}
