//! Notices changes in a log directory, through inotify.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use tokio::sync::watch;

use crate::sync::lock;

/// A user may have only 128 inotify instances, and a node can have more containers than that. So the whole process
/// shares one instance, which one thread reads for as long as the process lives.
static INOTIFY: LazyLock<Option<Inotify>> = LazyLock::new(|| {
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC).ok()?;
    std::thread::Builder::new().name("log-changes".to_owned()).spawn(dispatch).ok()?;
    Some(inotify)
});
static WATCHES: Mutex<BTreeMap<WatchDescriptor, watch::Sender<()>>> = Mutex::new(BTreeMap::new());

fn dispatch() {
    let Some(inotify) = &*INOTIFY else { return };
    loop {
        let events = match inotify.read_events() {
            Ok(events) => events,
            Err(Errno::EINTR) => continue,
            Err(error) => return tracing::error!("followed logs will lag: cannot read inotify: {error}"),
        };
        let mut watches = lock(&WATCHES);
        for event in events {
            if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                watches.values().for_each(|watch| watch.send_replace(()));
            } else if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                watches.remove(&event.wd);
            } else if let Some(watch) = watches.get(&event.wd) {
                watch.send_replace(());
            }
        }
    }
}

/// Watches a directory for writes.
pub(super) struct DirWatcher {
    descriptor: WatchDescriptor,
    changed: watch::Receiver<()>,
}

impl DirWatcher {
    /// `None` if the directory does not exist, or the kernel's limit on watches is reached.
    pub(super) fn new(dir: &Path) -> Option<Self> {
        let inotify = INOTIFY.as_ref()?;
        let mut watches = lock(&WATCHES);
        let mask = AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
        let descriptor = inotify.add_watch(dir, mask).ok()?;
        Some(Self { descriptor, changed: watches.entry(descriptor).or_default().subscribe() })
    }

    /// Waits for a change since the last call. Returns `false` if the directory was removed.
    pub(super) async fn changed(&mut self) -> bool {
        self.changed.changed().await.is_ok()
    }
}

impl Drop for DirWatcher {
    fn drop(&mut self) {
        let mut watches = lock(&WATCHES);
        // Drop the receiver under the lock, so that of two watchers dropped at once, one sees a count of zero.
        self.changed = watch::channel(()).1;
        if let (Some(inotify), Some(0)) = (&*INOTIFY, watches.get(&self.descriptor).map(watch::Sender::receiver_count))
        {
            watches.remove(&self.descriptor);
            _ = inotify.rm_watch(self.descriptor);
        }
    }
}
