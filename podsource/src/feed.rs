//! What every source of manifests does with them: keeps the last good ones, logs each problem once, and sends a snapshot
//! when the pods have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};

use crate::catalog::{Catalog, Contents, Reading};
use crate::memory::Memory;
use crate::{Scope, Source, Update};

/// One look at a source.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Look {
    Found(BTreeMap<String, Reading>),
    /// The manifests whose names start with `prefix` may still be there.
    Failed {
        prefix: String,
        what: String,
        cause: String,
    },
}

/// Nobody listens any more.
pub(crate) struct Closed;

#[derive(Clone)]
pub(crate) struct Feed(Arc<Mutex<State>>);

pub(crate) struct State {
    pub(crate) catalog: Catalog,
    source: Source,
    memory: Option<Memory>,
    sent: Option<Contents>,
    logged: BTreeSet<String>,
}

impl Feed {
    pub(crate) fn new(source: Source, scope: Scope, memory: Option<&Path>) -> io::Result<Self> {
        let mut catalog = Catalog::new(source, scope);
        let memory = memory.map(|directory| Memory::open(directory, source, &mut catalog)).transpose()?;
        Ok(Self(Arc::new(Mutex::new(State { catalog, source, memory, sent: None, logged: BTreeSet::new() }))))
    }

    /// Sends nothing, and leaves the problems to the caller.
    pub(crate) async fn once(&self, look: Look) -> Contents {
        self.with(|state| state.take(look)).await
    }

    pub(crate) async fn report(&self, look: Look, updates: &mpsc::Sender<Update>) -> Result<(), Closed> {
        self.change(updates, |state| {
            // With no idea what ran before, an empty snapshot would end it all.
            let knows = matches!(look, Look::Found(_)) || state.memory.is_some() || state.sent.is_some();
            let contents = state.take(look);
            state.log(&contents);
            ((), knows.then_some(contents))
        })
        .await
    }

    /// Once begun, the change is made and its snapshot sent even if the caller goes away.
    pub(crate) async fn change<T: Send + 'static>(
        &self,
        updates: &mpsc::Sender<Update>,
        change: impl FnOnce(&mut State) -> (T, Option<Contents>) + Send + 'static,
    ) -> Result<T, Closed> {
        let slot = updates.clone().reserve_owned().await.map_err(|_| Closed)?;
        let work = |state: &mut State| {
            let (result, contents) = change(state);
            if let Some(contents) = contents.filter(|new| state.sent.as_ref().is_none_or(|old| old.pods != new.pods)) {
                slot.send(Update::Snapshot(contents.pods.clone()));
                state.sent = Some(contents);
            }
            result
        };
        Ok(self.with(work).await)
    }

    pub(crate) async fn with<T: Send + 'static>(&self, work: impl FnOnce(&mut State) -> T + Send + 'static) -> T {
        let mut state = self.0.clone().lock_owned().await;
        blocking(move || work(&mut state)).await
    }
}

impl State {
    fn take(&mut self, look: Look) -> Contents {
        match look {
            Look::Found(readings) => self.catalog.replace(readings),
            Look::Failed { prefix, what, cause } => self.catalog.fail(&prefix, &what, &cause),
        }
        let mut contents = self.catalog.contents();
        if let Some(Err(error)) = self.memory.as_mut().map(|memory| memory.save(&self.catalog)) {
            contents.warnings.push(format!("the last good manifests will not outlast a restart: {error}"));
        }
        contents
    }

    /// Takes a changed copy of the catalog, but only once it is safe on disk.
    pub(crate) fn commit(&mut self, catalog: Catalog) -> io::Result<()> {
        self.memory.as_mut().map_or(Ok(()), |memory| memory.save(&catalog))?;
        self.catalog = catalog;
        Ok(())
    }

    pub(crate) fn log(&mut self, contents: &Contents) {
        let source = self.source.name();
        for error in contents.errors.iter().filter(|error| !self.logged.contains(*error)) {
            tracing::error!(source, "{error}");
        }
        for warning in contents.warnings.iter().filter(|warning| !self.logged.contains(*warning)) {
            tracing::warn!(source, "{warning}");
        }
        self.logged = contents.errors.iter().chain(&contents.warnings).cloned().collect();
    }
}

/// Reading and parsing manifests would hold up the other tasks of a thread.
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
    use crate::catalog::tests::brief;

    /// A running source, stopped when dropped.
    pub(crate) struct Running {
        updates: mpsc::Receiver<Update>,
        _task: tokio_util::task::AbortOnDropHandle<()>,
    }

    impl Running {
        pub(crate) fn start<F: Future<Output = ()> + Send + 'static>(
            run: impl FnOnce(mpsc::Sender<Update>) -> F,
        ) -> Self {
            let (sender, updates) = mpsc::channel(4);
            Self { updates, _task: tokio_util::task::AbortOnDropHandle::new(tokio::spawn(run(sender))) }
        }

        pub(crate) async fn next(&mut self) -> String {
            match tokio::time::timeout(Duration::from_secs(30), self.updates.recv()).await {
                Ok(Some(Update::Snapshot(pods))) => brief(&pods),
                other => panic!("expected a snapshot, got {other:?}"),
            }
        }
    }

    #[tokio::test]
    async fn a_source_that_has_never_answered_sends_no_snapshot() {
        let (sender, mut updates) = mpsc::channel(4);
        let feed = Feed::new(Source::Url, Scope::Cluster, None).unwrap();
        let failed = Look::Failed { prefix: "u".into(), what: "u".into(), cause: "away".into() };
        assert!(feed.report(failed, &sender).await.is_ok());
        assert!(updates.try_recv().is_err());
        assert!(feed.report(Look::Found(BTreeMap::new()), &sender).await.is_ok());
        assert_eq!(updates.try_recv(), Ok(Update::Snapshot(vec![])));
    }

    #[test]
    fn a_damaged_or_newer_memory_is_refused_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("push.json");
        for text in ["{", r#"{"version": 2, "manifests": {}, "holders": []}"#] {
            std::fs::write(&path, text).unwrap();
            let error = Feed::new(Source::Push, Scope::Cluster, Some(directory.path())).err().unwrap();
            assert!(error.to_string().contains("push.json"), "{error}");
            assert_eq!(std::fs::read_to_string(&path).unwrap(), text);
        }
    }
}
