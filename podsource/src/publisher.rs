//! The logic that all sources of manifests share: keep the last good manifests, log each problem once, and send a
//! snapshot when the pods change.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use mesolet_pod::PodBundle;
use tokio::sync::Mutex;
use tokio::sync::mpsc::error::SendError;
use tokio::sync::mpsc::{self, OwnedPermit};

use crate::catalog::{Catalog, ManifestRead, SourceContents};
use crate::store::ManifestStore;
use crate::{ManifestScope, OpenError, Source, Update};

/// The result of reading a whole source once. After a failure, the stored manifests whose names start with
/// `keep_prefix` are kept, and the others are removed. `location` names the source in the error message.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scan {
    Found(BTreeMap<String, ManifestRead>),
    Failed { keep_prefix: String, location: String, cause: String },
}

#[derive(Clone)]
pub(crate) struct Publisher(Arc<Mutex<PublisherState>>);

pub(crate) struct PublisherState {
    pub(crate) catalog: Catalog,
    store: Option<ManifestStore>,
    sent: Option<Vec<PodBundle>>,
    logged: BTreeSet<String>,
}

impl Publisher {
    pub(crate) fn new(source: Source, scope: ManifestScope, state_dir: Option<&Path>) -> Result<Self, OpenError> {
        let mut catalog = Catalog::new(source, scope);
        let store = state_dir.map(|directory| ManifestStore::open(directory, &mut catalog)).transpose()?;
        Ok(Self(Arc::new(Mutex::new(PublisherState { catalog, store, sent: None, logged: BTreeSet::new() }))))
    }

    /// Applies the scan and returns the pods. It sends and logs nothing: the caller reports the problems.
    pub(crate) async fn read_once(&self, scan: Scan) -> SourceContents {
        self.with_state(|state| state.apply_scan(scan)).await
    }

    /// Applies the scan, and sends a snapshot if the pods have changed. Fails only if `updates` is closed.
    pub(crate) async fn publish(&self, scan: Scan, updates: &mpsc::Sender<Update>) -> Result<(), SendError<()>> {
        let permit = updates.clone().reserve_owned().await?;
        let publish = |state: &mut PublisherState| {
            // If the source has never been read and has no store, an empty snapshot would stop pods that should run.
            let has_baseline = matches!(scan, Scan::Found(_)) || state.store.is_some() || state.sent.is_some();
            let contents = state.apply_scan(scan);
            state.log(&contents);
            if has_baseline {
                state.send_if_changed(contents.pods, permit);
            }
        };
        self.with_state(publish).await;
        Ok(())
    }

    /// Once begun, `work` finishes even if the caller goes away.
    pub(crate) async fn with_state<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut PublisherState) -> T + Send + 'static,
    ) -> T {
        let mut state = self.0.clone().lock_owned().await;
        blocking(move || work(&mut state)).await
    }
}

impl PublisherState {
    fn apply_scan(&mut self, scan: Scan) -> SourceContents {
        match scan {
            Scan::Found(reads) => self.catalog.replace(reads),
            Scan::Failed { keep_prefix, location, cause } => {
                self.catalog.mark_unreadable(&keep_prefix, &location, &cause)
            }
        }
        let mut contents = self.catalog.contents();
        if let Some(Err(error)) = self.store.as_mut().map(|store| store.save(&self.catalog)) {
            contents.warnings.push(format!("the last good manifests will not outlast a restart: {error}"));
        }
        contents
    }

    pub(crate) fn send_if_changed(&mut self, pods: Vec<PodBundle>, permit: OwnedPermit<Update>) {
        if self.sent.as_ref() != Some(&pods) {
            permit.send(Update::Snapshot(pods.clone()));
            self.sent = Some(pods);
        }
    }

    /// Replaces the catalog, but only after the new one is on disk.
    pub(crate) fn commit(&mut self, catalog: Catalog) -> io::Result<()> {
        self.store.as_mut().map_or(Ok(()), |store| store.save(&catalog))?;
        self.catalog = catalog;
        Ok(())
    }

    pub(crate) fn log(&mut self, contents: &SourceContents) {
        let source = self.catalog.source.name();
        for error in contents.errors.iter().filter(|error| !self.logged.contains(*error)) {
            tracing::error!(source, "{error}");
        }
        for warning in contents.warnings.iter().filter(|warning| !self.logged.contains(*warning)) {
            tracing::warn!(source, "{warning}");
        }
        self.logged = contents.errors.iter().chain(&contents.warnings).cloned().collect();
    }
}

/// Runs `work` on the blocking pool: reading and parsing manifests would stall other tasks.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and will drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::time::Duration;

    use super::*;
    use crate::catalog::tests::summary;

    /// A running source, stopped when dropped.
    pub(crate) struct RunningSource {
        updates: mpsc::Receiver<Update>,
        _task: tokio_util::task::AbortOnDropHandle<()>,
    }

    impl RunningSource {
        pub(crate) fn start<F: Future<Output = ()> + Send + 'static>(
            run: impl FnOnce(mpsc::Sender<Update>) -> F,
        ) -> Self {
            let (sender, updates) = mpsc::channel(4);
            Self { updates, _task: tokio_util::task::AbortOnDropHandle::new(tokio::spawn(run(sender))) }
        }

        pub(crate) async fn next(&mut self) -> String {
            match tokio::time::timeout(Duration::from_secs(30), self.updates.recv()).await {
                Ok(Some(Update::Snapshot(pods))) => summary(&pods),
                other => panic!("expected a snapshot, got {other:?}"),
            }
        }
    }

    #[tokio::test]
    async fn a_source_that_has_never_answered_sends_no_snapshot() {
        let (sender, mut updates) = mpsc::channel(4);
        let publisher = Publisher::new(Source::Url, ManifestScope::Cluster, None).unwrap();
        let failed = Scan::Failed { keep_prefix: "u".into(), location: "u".into(), cause: "away".into() };
        assert!(publisher.publish(failed, &sender).await.is_ok());
        assert!(updates.try_recv().is_err());
        assert!(publisher.publish(Scan::Found(BTreeMap::new()), &sender).await.is_ok());
        assert_eq!(updates.try_recv(), Ok(Update::Snapshot(vec![])));
    }

    #[test]
    fn a_damaged_or_newer_store_is_refused_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("push.json");
        for text in ["{", r#"{"version": 2, "manifests": {}, "holders": []}"#] {
            std::fs::write(&path, text).unwrap();
            let error = Publisher::new(Source::Push, ManifestScope::Cluster, Some(directory.path())).err().unwrap();
            assert!(error.to_string().contains("push.json"), "{error}");
            assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
        }
    }
}
