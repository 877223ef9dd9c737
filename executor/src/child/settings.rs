//! The kubelet's settings, as the scheduler sends them.

use std::sync::Arc;

use mesolet_contract::KubeletSettings;
use mesolet_kubelet::Settings;
use tokio::sync::watch;
use tracing::warn;

#[derive(Default)]
pub(super) struct Configuration {
    adopted: Option<KubeletSettings>,
    parsed: watch::Sender<Arc<Settings>>,
}

impl Configuration {
    pub(super) fn adopted(&self) -> Option<&KubeletSettings> {
        self.adopted.as_ref()
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Arc<Settings>> {
        self.parsed.subscribe()
    }

    /// Passes over all but a newer generation. An unknown name may come from a newer scheduler, so it only warns.
    pub(super) fn adopt(&mut self, offered: &KubeletSettings) -> Result<(), String> {
        if self.adopted.as_ref().is_some_and(|adopted| adopted.generation >= offered.generation) {
            return Ok(());
        }
        let (names, mut flags) = (Settings::flag_names(), offered.flags.clone());
        for (unknown, _) in flags.extract_if(.., |name, _| !names.contains(name)) {
            warn!("this executor has no kubelet setting {unknown:?}, and goes on without it");
        }
        let parsed = Settings::from_flags(&flags).map_err(|error| {
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
            format!("the scheduler's kubelet settings are refused: {cause}")
        })?;
        self.parsed.send_replace(Arc::new(parsed));
        self.adopted = Some(offered.clone());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_valid_generation_wins_and_an_unknown_name_does_not_spoil_it() {
        let offer = |generation, pods: &str| {
            let flags = [("max-pods", pods), ("from-the-future", "1")].map(|(name, value)| (name.into(), value.into()));
            KubeletSettings { generation, flags: flags.into() }
        };
        let mut configuration = Configuration::default();
        configuration.adopt(&offer(2, "22")).unwrap();
        configuration.adopt(&offer(1, "11")).unwrap();
        assert!(configuration.adopt(&offer(3, "many")).unwrap_err().contains("'many' for '--max-pods"));
        assert_eq!(configuration.adopted(), Some(&offer(2, "22")));
        assert!(format!("{:?}", *configuration.subscribe().borrow()).contains("max_pods: 22"));
    }
}
