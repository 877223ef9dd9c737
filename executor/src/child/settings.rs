//! The kubelet's settings, which the scheduler sends with each task and each upgrade.

use std::sync::Arc;

use mesolet_config::{Endpoints, KubeletConfig};
use mesolet_contract::{EncodedKubeletConfig, InvalidSetting};
use tokio::sync::watch;
use tracing::warn;

/// The newest valid settings: as they were sent, for the checkpoint, and decoded, for the kubelet.
#[derive(Default)]
pub(super) struct CurrentSettings {
    applied: Option<EncodedKubeletConfig>,
    decoded: watch::Sender<Arc<KubeletConfig>>,
    mesos_endpoints: watch::Sender<Endpoints>,
}

impl CurrentSettings {
    pub(super) fn applied(&self) -> Option<&EncodedKubeletConfig> {
        self.applied.as_ref()
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Arc<KubeletConfig>> {
        self.decoded.subscribe()
    }

    pub(super) fn mesos_endpoints(&self) -> watch::Receiver<Endpoints> {
        self.mesos_endpoints.subscribe()
    }

    /// Takes the settings of a newer generation, and the endpoints of the current one too. An unknown name may come from
    /// a newer scheduler, so it only warns.
    pub(super) fn apply(&mut self, received: &EncodedKubeletConfig) -> Result<(), InvalidSetting> {
        match &mut self.applied {
            Some(applied) if applied.generation > received.generation => return Ok(()),
            Some(applied) if applied.generation == received.generation => {
                applied.mesos_endpoints.clone_from(&received.mesos_endpoints)
            }
            _ => self.replace(received)?,
        }
        let endpoints = received.mesos_endpoints.clone();
        self.mesos_endpoints.send_if_modified(|known| std::mem::replace(known, endpoints) != *known);
        Ok(())
    }

    fn replace(&mut self, received: &EncodedKubeletConfig) -> Result<(), InvalidSetting> {
        let (config, unknown) = received.decode()?;
        for name in unknown {
            warn!("this executor has no kubelet setting {name:?}, and goes on without it");
        }
        self.decoded.send_replace(Arc::new(config));
        self.applied = Some(received.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_valid_generation_wins_and_an_unknown_name_does_not_spoil_it() {
        let sent = |generation, pods: &str| {
            let flags = [("max-pods", pods), ("from-the-future", "1")].map(|(name, value)| (name.into(), value.into()));
            EncodedKubeletConfig { generation, flags: flags.into(), ..<_>::default() }
        };
        let mut kubelet_settings = CurrentSettings::default();
        kubelet_settings.apply(&sent(2, "22")).unwrap();
        kubelet_settings.apply(&sent(1, "11")).unwrap();
        assert!(kubelet_settings.apply(&sent(3, "many")).unwrap_err().to_string().contains("'many' for '--max-pods"));
        assert_eq!(kubelet_settings.applied(), Some(&sent(2, "22")));
        assert_eq!(kubelet_settings.subscribe().borrow().max_pods, 22);
    }
}
