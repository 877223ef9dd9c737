//! Watches a directory with inotify, and tracks which of its files a writer still has open.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

/// A writer that has written nothing for this long is assumed to have finished.
const WRITER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_WRITERS: usize = 4096;

#[derive(Default)]
pub(super) struct DirectoryWatch {
    state: Arc<WatchState>,
    /// The device and inode of the directory. With no watcher, it could not be watched.
    current: Option<((u64, u64), Option<RecommendedWatcher>)>,
}

#[derive(Default)]
struct WatchState {
    changed: Notify,
    last_writes: Mutex<BTreeMap<OsString, Instant>>,
}

impl DirectoryWatch {
    /// Watches `path` if it is a directory, and otherwise its parent. Either may have been replaced since the last
    /// call.
    pub(super) fn ensure_watching(&mut self, path: &Path) {
        let directory = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let identity = directory.metadata().map(|metadata| (metadata.dev(), metadata.ino())).ok();
        if identity == self.current.as_ref().map(|(identity, _)| *identity) {
            return;
        }
        self.current = identity.map(|identity| {
            let watcher = self.start(directory).inspect_err(|error| {
                tracing::warn!(
                    "cannot watch {}, so changes show only at the periodic check: {error}",
                    directory.display()
                );
            });
            (identity, watcher.ok())
        });
    }

    fn start(&self, directory: &Path) -> notify::Result<RecommendedWatcher> {
        let state = self.state.clone();
        state.writes().clear();
        let config = Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        let mut watcher =
            RecommendedWatcher::new(move |event: notify::Result<Event>| state.handle_event(event.ok()), config)?;
        watcher.watch(directory, RecursiveMode::NonRecursive)?;
        Ok(watcher)
    }

    pub(super) async fn changed(&self) {
        self.state.changed.notified().await;
    }

    pub(super) fn is_being_written(&self, name: &OsStr) -> bool {
        self.state.writes().get(name).is_some_and(|last| last.elapsed() < WRITER_TIMEOUT)
    }
}

impl WatchState {
    fn writes(&self) -> MutexGuard<'_, BTreeMap<OsString, Instant>> {
        self.last_writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn handle_event(&self, event: Option<Event>) {
        let mut writes = self.writes();
        match event.filter(|event| !event.need_rescan() && writes.len() < MAX_WRITERS) {
            None => writes.clear(),
            Some(event) => {
                for name in event.paths.iter().filter_map(|path| path.file_name()) {
                    match event.kind {
                        EventKind::Modify(ModifyKind::Data(_)) => _ = writes.insert(name.to_owned(), Instant::now()),
                        EventKind::Access(AccessKind::Close(AccessMode::Write))
                        | EventKind::Modify(ModifyKind::Name(_))
                        | EventKind::Remove(_) => _ = writes.remove(name),
                        _ => {}
                    }
                }
            }
        }
        self.changed.notify_one();
    }
}
