//! Copies each container's output from Docker into a file in the CRI log format, as a CRI runtime would write it.

mod cursor;
mod file;
mod record;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use mesolet_daemon::crash;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_stream::StreamExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use self::cursor::Cursor;
use self::record::{Decoder, Record};
use super::inspect::{self, is_unstarted};
use super::{Locked, client};
use crate::deadline::RETRY_PERIOD;
use crate::{ContainerId, Error, Result};

/// Docker sends each line by itself. Up to this many bytes, or those that come within `LINGER`, go into one write.
const BATCH: usize = 64 << 10;
const LINGER: Duration = Duration::from_millis(5);
/// How often to inspect a container that has not started yet, or whose log cannot be copied.
const SLOW_RETRY: Duration = Duration::from_secs(2);

/// The relay of every container that this process started or adopted.
#[derive(Default)]
pub(super) struct Relays(Locked<HashMap<ContainerId, RelayTask>>);

struct RelayTask {
    relay: Arc<Relay>,
    task: Option<AbortOnDropHandle<()>>,
}

/// Starts a container's relay when it is dropped.
pub(super) struct StartOnDrop<'a>(pub &'a Relays, pub &'a ContainerId);

impl Drop for StartOnDrop<'_> {
    fn drop(&mut self) {
        self.0.start(self.1);
    }
}

impl Relays {
    pub(super) fn register(&self, api: &bollard::Docker, id: &ContainerId, path: &Path, tty: bool) {
        let (file, changed, done) = Default::default();
        let relay = Relay { api: api.clone(), id: id.clone(), path: path.to_owned(), tty, file, changed, done };
        let mut relays = self.0.lock();
        // Drop finished relays here, because `forget` is never called for a container that another program removed.
        relays.retain(|_, entry| !entry.relay.done.is_cancelled());
        relays.entry(id.clone()).or_insert(RelayTask { relay: Arc::new(relay), task: None });
    }

    pub(super) fn is_registered(&self, id: &ContainerId) -> bool {
        self.0.lock().contains_key(id)
    }

    pub(super) fn forget(&self, id: &ContainerId) {
        self.0.lock().remove(id);
    }

    /// A started container has a log file, even before it prints.
    pub(super) fn create_file(&self, id: &ContainerId) -> Result<()> {
        let Some(relay) = self.0.lock().get(id).map(|entry| entry.relay.clone()) else { return Ok(()) };
        file::open(&relay.path).map(drop).map_err(|error| relay.write_error(error))
    }

    pub(super) fn start(&self, id: &ContainerId) {
        let mut relays = self.0.lock();
        let (Some(entry), Ok(tokio)) = (relays.get_mut(id), tokio::runtime::Handle::try_current()) else { return };
        if entry.task.is_some() {
            return entry.relay.changed.notify_one();
        }
        let copying = crash::in_current_scope(entry.relay.clone().run()).in_current_span();
        entry.task = Some(AbortOnDropHandle::new(tokio.spawn(copying)));
    }

    pub(super) fn is_copying(&self, id: &ContainerId) -> bool {
        self.copying(id).is_some()
    }

    /// Waits until the log of a container that has exited is complete.
    pub(super) async fn finish(&self, id: &ContainerId) {
        self.start(id);
        if let Some(relay) = self.copying(id) {
            relay.done.cancelled().await;
        }
    }

    pub(super) async fn reopen(&self, id: &ContainerId) -> Result<()> {
        let relay = self.copying(id).ok_or_else(|| Error::Failed(format!("the container {id} is not running")))?;
        relay.with_file(|relay, file| file::open(&relay.path).map(|new| *file = Some(new))).await
    }

    fn copying(&self, id: &ContainerId) -> Option<Arc<Relay>> {
        let relays = self.0.lock();
        let entry = relays.get(id).filter(|entry| entry.task.is_some() && !entry.relay.done.is_cancelled())?;
        Some(entry.relay.clone())
    }
}

/// Copies one container's output.
struct Relay {
    api: bollard::Docker,
    id: ContainerId,
    path: PathBuf,
    tty: bool,
    /// Locked only on threads that may block.
    file: Locked<Option<File>>,
    /// Ends the pause between attempts early, when the container is known to have started or exited.
    changed: Notify,
    done: CancellationToken,
}

impl Relay {
    async fn run(self: Arc<Self>) {
        let _done = self.done.clone().drop_guard();
        let (mut cursor, mut warned) = (None, false);
        loop {
            let followed = self.copy(&mut cursor, true).await;
            let pause = match inspect::container(&self.api, &self.id.0).await.map(|found| found.and_then(|c| c.state)) {
                Ok(None) => break,
                Ok(Some(state)) if is_unstarted(&state) => SLOW_RETRY,
                Ok(Some(state)) if state.running == Some(true) => match followed {
                    Err(Error::Failed(error)) => {
                        if !std::mem::replace(&mut warned, true) {
                            tracing::warn!(container = %self.id, %error, "cannot copy the log; will keep trying");
                        }
                        SLOW_RETRY
                    }
                    _ => RETRY_PERIOD,
                },
                // Following can end just before the last lines, so they are requested once more.
                Ok(Some(_)) => match self.copy(&mut cursor, false).await {
                    Ok(()) => break,
                    Err(Error::Unavailable(_)) => RETRY_PERIOD,
                    Err(error) => {
                        tracing::warn!(container = %self.id, %error, "the end of the log may be missing");
                        break;
                    }
                },
                Err(_) => RETRY_PERIOD,
            };
            let _ = tokio::time::timeout(pause, self.changed.notified()).await;
        }
        let _ = self.with_file(|_, file| Ok(file.take())).await;
    }

    /// Copies the output that is not yet in the file. If `saved` is `None`, the position is recovered from the file.
    async fn copy(self: &Arc<Self>, saved: &mut Option<Cursor>, follow: bool) -> Result<()> {
        let mut cursor = match saved.take() {
            Some(cursor) => cursor,
            None => {
                self.with_file(|relay, file| file::recover(file.insert(file::open(&relay.path)?), &relay.path)).await?
            }
        };
        let since = client::format_time(cursor.rewind());
        let path = format!("/containers/{}/logs?stdout=1&stderr=1&timestamps=1&follow={follow}&since={since}", self.id);
        let mut body = pin!(client::get(&self.api, &path).fuse());
        let mut decoder = Decoder::new(self.tty);
        let mut outcome = Ok(());
        while outcome.is_ok()
            && let Some(mut chunk) = body.next().await
        {
            let (mut records, mut size, deadline) = (Vec::new(), 0, Instant::now() + LINGER);
            loop {
                match chunk {
                    Ok(bytes) => {
                        size += bytes.len();
                        records.extend(decoder.push(&bytes));
                    }
                    Err(error) => outcome = Err(client::from_api(error)),
                }
                if size >= BATCH || outcome.is_err() {
                    break;
                }
                let Ok(Some(next)) = timeout_at(deadline, body.next()).await else { break };
                chunk = next;
            }
            self.append(&mut cursor, records).await?;
        }
        if outcome.is_ok() && !follow {
            self.append(&mut cursor, decoder.finish()).await?;
        }
        *saved = Some(cursor);
        outcome
    }

    async fn append(self: &Arc<Self>, cursor: &mut Cursor, records: impl IntoIterator<Item = Record>) -> Result<()> {
        let mut lines = Vec::new();
        records.into_iter().filter_map(|record| cursor.accept(record)).for_each(|record| record.write(&mut lines));
        if lines.is_empty() {
            return Ok(());
        }
        self.with_file(move |_, file| file::append(file.as_ref().ok_or(io::ErrorKind::NotFound)?, &lines)).await
    }

    async fn with_file<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self, &mut Option<File>) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let relay = self.clone();
        let outcome = crash::spawn_blocking(move || work(&relay, &mut relay.file.lock())).await;
        outcome.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(|error| self.write_error(error))
    }

    fn write_error(&self, error: io::Error) -> Error {
        Error::file("write the log", &self.path, error)
    }
}
