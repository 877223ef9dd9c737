//! Pods from a file or a directory.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mesolet_pod::manifest;
use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, timeout};

use crate::catalog::ManifestRead;
use crate::publisher::{Publisher, Scan, blocking};
use crate::{ManifestScope, OpenError, Source, SourceContents, Update};

/// A change counts once it has lasted this long. Some editors save by moving the old file away first.
const DEBOUNCE: Duration = Duration::from_millis(150);
/// A writer that has written nothing for this long is assumed to have finished.
const WRITER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_WRITERS: usize = 4096;

pub struct FileSource {
    path: PathBuf,
    check_every: Duration,
    publisher: Publisher,
}

impl FileSource {
    /// inotify reports most changes at once; `check_every` is for the rest. With `state_dir`, a private directory, the
    /// last good pods survive a restart.
    pub fn new(
        path: &Path,
        scope: ManifestScope,
        check_every: Duration,
        state_dir: Option<&Path>,
    ) -> Result<Self, OpenError> {
        // Collecting the components drops a trailing slash.
        let path = std::path::absolute(path)?.components().collect();
        Ok(Self { path, check_every, publisher: Publisher::new(Source::File, scope, state_dir)? })
    }

    pub async fn read_once(self) -> SourceContents {
        let mut scan = self.scan().await;
        if !self.path.exists() {
            scan = failed_scan(&self.path, &io::Error::new(io::ErrorKind::NotFound, "no such file or directory"));
        }
        self.publisher.read_once(scan).await
    }

    /// Sends a snapshot at first and after each change, until `updates` is closed.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        let mut watch = DirectoryWatch::default();
        let mut published = None;
        loop {
            watch.ensure_watching(&self.path);
            let mut scan = self.scan().await;
            let mut is_stable = true;
            if published.as_ref() != Some(&scan) {
                if published.is_some() {
                    sleep(DEBOUNCE).await;
                    let earlier = std::mem::replace(&mut scan, self.scan().await);
                    is_stable = earlier == scan;
                    mark_being_written(&mut scan, earlier, &watch.state);
                }
                if self.publisher.publish(scan.clone(), &updates).await.is_err() {
                    return;
                }
                published = Some(scan);
            }
            if is_stable {
                tokio::select! {
                    () = updates.closed() => return,
                    // The pause bounds the work that frequent writes to other files in the directory can cause.
                    _ = timeout(self.check_every, watch.state.changed.notified()) => sleep(DEBOUNCE / 3).await,
                }
            }
        }
    }

    async fn scan(&self) -> Scan {
        let path = self.path.clone();
        blocking(move || scan(&path)).await
    }
}

fn scan(path: &Path) -> Scan {
    let paths = match path.metadata() {
        Ok(metadata) if metadata.is_dir() => manifest::list_directory(path),
        Ok(metadata) if metadata.is_file() => Ok(vec![path.to_owned()]),
        Ok(_) => Err(io::Error::other("it is neither a file nor a directory")),
        Err(error) => Err(error),
    };
    let read = |path: &PathBuf| {
        let bytes = manifest::read_bounded(path).map_err(|error| format!("cannot be read: {error}"));
        (path.to_string_lossy().into_owned(), bytes.map_or_else(ManifestRead::Failed, ManifestRead::Bytes))
    };
    paths.map_or_else(|error| failed_scan(path, &error), |paths| Scan::Found(paths.iter().map(read).collect()))
}

/// If the path was a single file, removing it removes its pods. A directory that vanishes may only have been unmounted,
/// so its pods stay.
fn failed_scan(path: &Path, error: &io::Error) -> Scan {
    let location = path.to_string_lossy().into_owned();
    let keep_prefix = if error.kind() == io::ErrorKind::NotFound { format!("{location}/") } else { location.clone() };
    Scan::Failed { keep_prefix, location, cause: format!("cannot be read: {error}") }
}

/// Marks the files that differ between two scans, or that a writer has not yet closed.
fn mark_being_written(scan: &mut Scan, earlier: Scan, watch: &WatchState) {
    let (earlier, was_readable) = match earlier {
        Scan::Found(reads) => (reads, true),
        Scan::Failed { .. } => (BTreeMap::new(), false),
    };
    if was_readable && matches!(scan, Scan::Failed { .. }) {
        *scan = Scan::Found(BTreeMap::new());
    }
    let Scan::Found(reads) = scan else { return };
    for (name, read) in reads.iter_mut() {
        let is_open = Path::new(name).file_name().is_some_and(|name| watch.is_being_written(name));
        if is_open || earlier.get(name) != Some(read) {
            *read = ManifestRead::BeingWritten;
        }
    }
    for name in earlier.into_keys() {
        reads.entry(name).or_insert(ManifestRead::BeingWritten);
    }
}

/// Watches a directory with inotify, and tracks which of its files a writer still has open.
#[derive(Default)]
struct DirectoryWatch {
    state: Arc<WatchState>,
    /// The directory's device and inode, and its watcher, which is `None` if it could not be watched.
    current: Option<((u64, u64), Option<RecommendedWatcher>)>,
}

#[derive(Default)]
struct WatchState {
    changed: Notify,
    last_writes: Mutex<BTreeMap<OsString, Instant>>,
}

impl DirectoryWatch {
    /// Watches `path` if it is a directory, and otherwise its parent. Either may be new since the last call.
    fn ensure_watching(&mut self, path: &Path) {
        let directory = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let identity = directory.metadata().map(|metadata| (metadata.dev(), metadata.ino())).ok();
        if identity == self.current.as_ref().map(|(identity, _)| *identity) {
            return;
        }
        self.current = identity.map(|identity| {
            let watcher = self.start(directory).inspect_err(|error| {
                let directory = directory.display();
                tracing::warn!("cannot watch {directory}, so changes show only at the periodic check: {error}");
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
}

impl WatchState {
    fn writes(&self) -> MutexGuard<'_, BTreeMap<OsString, Instant>> {
        self.last_writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_being_written(&self, name: &OsStr) -> bool {
        self.writes().get(name).is_some_and(|last| last.elapsed() < WRITER_TIMEOUT)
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;
    use crate::catalog::tests::pod;
    use crate::publisher::tests::RunningSource;

    const NEVER: Duration = Duration::from_secs(3600);

    fn start(path: &Path, check_every: Duration, state_dir: Option<&Path>) -> RunningSource {
        RunningSource::start(|updates| {
            FileSource::new(path, ManifestScope::Cluster, check_every, state_dir).unwrap().run(updates)
        })
    }

    #[tokio::test]
    async fn a_directory_is_followed_and_editors_files_are_not() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        let mut source = start(directory.path(), NEVER, None);
        assert_eq!(source.next().await, "");
        for name in [".a.yaml.swp", "a.yaml~", "#a.yaml#", ".#a.yaml", "a.yaml.bak", "4913"] {
            fs::write(at(name), pod("stray", "x")).unwrap();
        }
        fs::write(at("a.yaml"), pod("a", "one")).unwrap();
        assert_eq!(source.next().await, "a=one");
        fs::rename(at("a.yaml"), at("a.yaml~")).unwrap();
        fs::write(at("a.yaml"), pod("a", "two")).unwrap();
        assert_eq!(source.next().await, "a=two");
        fs::remove_file(at("a.yaml")).unwrap();
        assert_eq!(source.next().await, "");
    }

    #[tokio::test]
    async fn a_half_written_file_waits_for_its_writer_even_if_the_half_is_valid() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        fs::write(at("both.yaml"), [pod("a", "one"), pod("b", "one")].join("---\n")).unwrap();
        let mut source = start(directory.path(), NEVER, None);
        assert_eq!(source.next().await, "a=one b=one");
        let mut writer = fs::File::create(at("both.yaml")).unwrap();
        writer.write_all(pod("a", "two").as_bytes()).unwrap();
        fs::write(at("other.yaml"), pod("c", "one")).unwrap();
        assert_eq!(source.next().await, "a=one b=one c=one");
        write!(writer, "---\n{}", pod("b", "two")).unwrap();
        drop(writer);
        assert_eq!(source.next().await, "a=two b=two c=one");
    }

    #[tokio::test]
    async fn the_periodic_check_sees_through_a_link_and_a_lone_file_may_be_removed() {
        let [here, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (link, target) = (here.path().join("pod"), elsewhere.path().join("pod"));
        fs::write(&target, pod("a", "one")).unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let mut source = start(&link, Duration::from_millis(20), None);
        assert_eq!(source.next().await, "a=one");
        fs::write(&target, pod("a", "two")).unwrap();
        assert_eq!(source.next().await, "a=two");
        fs::remove_file(&link).unwrap();
        assert_eq!(source.next().await, "");
    }

    #[tokio::test]
    async fn the_last_good_pods_outlast_a_restart_with_a_broken_file_or_no_directory() {
        let [directory, state_dir] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let path = directory.path().to_owned();
        let first_snapshot = async || start(&path, NEVER, Some(state_dir.path())).next().await;
        fs::write(path.join("a.yaml"), pod("a", "one")).unwrap();
        assert_eq!(first_snapshot().await, "a=one");
        fs::write(path.join("a.yaml"), "kind: [").unwrap();
        assert_eq!(first_snapshot().await, "a=one");
        directory.close().unwrap();
        assert_eq!(first_snapshot().await, "a=one");
        fs::create_dir(&path).unwrap();
        assert_eq!(first_snapshot().await, "");
        fs::remove_dir(&path).unwrap();
    }
}
