//! The settings of a scheduler that is running, by flag name.

use std::collections::BTreeMap;
use std::path::Path;

use mesolet_scheduler::operator::{Login, Posting};

use super::kubernetes;

/// Those of the framework's leader, or just its master if its port is out of reach. Empty if there has been no leader.
pub async fn leader_settings(
    kubeconfig: &Path,
    namespace: &str,
    framework: &str,
    login: Login,
) -> BTreeMap<String, String> {
    let Ok((client, _)) = kubernetes::connect(kubeconfig).await else { return BTreeMap::new() };
    let posting = Posting::read(client, namespace, framework).await.unwrap_or_default();
    let mut settings = BTreeMap::new();
    if !is_another_machines_loopback(&posting)
        && let Ok(Some(leader)) = posting.leader(login).await
        && let Ok(running) = leader.settings().await
    {
        settings = running;
    }
    // Secrets are sent there, so it is the API server's word that counts, and not that of whoever holds the port.
    settings.remove("master");
    settings.extend(posting.master.map(|master| ("master".to_owned(), master)));
    settings
}

/// Here, that port may be some other scheduler's.
fn is_another_machines_loopback(posting: &Posting) -> bool {
    posting.is_on_loopback() && !nix::unistd::gethostname().is_ok_and(|own| own.to_str() == posting.host.as_deref())
}
