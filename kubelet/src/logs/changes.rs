//! Learning that something was written in a directory.
//!
//! A user may have only 128 inotify instances, fewer than a node has containers. So the process has one, and one
//! thread that reads it for as long as the process lives.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use tokio::sync::watch;

use crate::sync::lock;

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

pub(super) struct Changes {
    descriptor: WatchDescriptor,
    changed: watch::Receiver<()>,
}

impl Changes {
    /// `None` if the directory is not there, or the kernel has no watch to spare.
    pub(super) fn of(dir: &Path) -> Option<Self> {
        let inotify = INOTIFY.as_ref()?;
        let mut watches = lock(&WATCHES);
        let kinds = AddWatchFlags::IN_MODIFY | AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
        let descriptor = inotify.add_watch(dir, kinds).ok()?;
        Some(Self { descriptor, changed: watches.entry(descriptor).or_default().subscribe() })
    }

    /// Returns once there has been a change since the last call; with `false` if the directory has gone.
    pub(super) async fn next(&mut self) -> bool {
        self.changed.changed().await.is_ok()
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let mut watches = lock(&WATCHES);
        // Leaves under the lock, so that of two who go at once, one knows itself the last.
        self.changed = watch::channel(()).1;
        if let (Some(inotify), Some(0)) = (&*INOTIFY, watches.get(&self.descriptor).map(watch::Sender::receiver_count))
        {
            watches.remove(&self.descriptor);
            _ = inotify.rm_watch(self.descriptor);
        }
    }
}
