//! The settings of a running scheduler, by flag name.

use std::collections::BTreeMap;
use std::path::Path;

use super::collect::connect_to_api_server;
use crate::client::Login;
use crate::leader;

/// The settings of the framework's leader, or only its master if its port is out of reach. Empty if there has been no
/// leader.
pub async fn leader_settings(
    kubeconfig: &Path,
    namespace: &str,
    framework: &str,
    login: Login,
) -> BTreeMap<String, String> {
    let Ok((client, _)) = connect_to_api_server(kubeconfig).await else { return BTreeMap::new() };
    let record = leader::read_record(client, namespace, framework).await.unwrap_or_default();
    let is_this_host = nix::unistd::gethostname().is_ok_and(|own| own.to_str() == record.host.as_deref());
    let mut settings = BTreeMap::new();
    // If the leader listens on another machine's loopback, the same port here may be some other scheduler's.
    if (is_this_host || !leader::is_on_loopback(&record))
        && let Ok(Some(leader)) = leader::connect(&record, login).await
        && let Ok(running) = leader.settings().await
    {
        settings = running;
    }
    // Secrets are sent to the master, so take its address from the API server, not from whoever answers on the port.
    settings.remove("master");
    settings.extend(record.master.map(|master| ("master".to_owned(), master)));
    settings
}
