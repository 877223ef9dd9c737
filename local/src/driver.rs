//! Runs a state machine: gives it the time, carries out its actions in order, wakes it at its deadline, and keeps
//! its outgoing streams: the RecordIO responses to `SUBSCRIBE` calls, and the links between master and agents.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use mesolet_proto::{Encoding, recordio};
use tokio::sync::{Notify, mpsc};

use crate::faults::{Delivery, Direction, Faults, Peer};

/// A reader that falls this many messages behind is disconnected.
const MAX_QUEUED_FRAMES: usize = 65_536;

/// Time since the Unix epoch. It is read from the wall clock once, and never goes back.
pub(crate) type Time = Duration;

/// The frames that wait to be sent on a connection.
pub(crate) type Outbox = mpsc::Receiver<Frame>;

/// Never reused while the process lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId(pub u64);

/// A state machine, with the I/O that carries out its actions.
pub(crate) trait Shell: Send + 'static {
    /// Sets the state machine's time, and handles the deadlines that have passed.
    fn handle_timeout(&mut self, now: Time);
    /// The connection has ended, from either side.
    fn handle_closed(&mut self, connection: ConnectionId);
    fn perform_actions(&mut self, streams: &mut OpenStreams);
    fn poll_timeout(&self) -> Option<Time>;
}

pub(crate) struct Driver<S> {
    state: Mutex<(S, OpenStreams)>,
    pub faults: Faults,
    origin: (Instant, Time),
    deadline_changed: Notify,
}

pub(crate) fn wall_clock() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl<S: Shell> Driver<S> {
    pub(crate) fn new(shell: S, peers: &[Peer]) -> Self {
        let (state, origin) = (Mutex::new((shell, OpenStreams::default())), (Instant::now(), wall_clock()));
        Self { state, faults: Faults::new(peers), origin, deadline_changed: Notify::new() }
    }

    fn lock(&self) -> MutexGuard<'_, (S, OpenStreams)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn now(&self) -> Time {
        self.origin.1 + self.origin.0.elapsed()
    }

    fn step<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        let (shell, streams) = &mut *self.lock();
        shell.handle_timeout(self.now());
        let result = act(shell);
        shell.perform_actions(streams);
        result
    }

    /// Gives the state machine an input, and carries out the actions that follow.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        let result = self.step(act);
        self.deadline_changed.notify_one();
        result
    }

    /// Wakes the state machine at each of its deadlines. Never returns.
    pub(crate) async fn run_timer(self: Arc<Self>) {
        loop {
            let deadline = self.step(|shell| shell.poll_timeout());
            let wait = deadline.map_or(Duration::MAX, |at| at.saturating_sub(self.now()));
            _ = tokio::time::timeout(wait.min(Duration::from_hours(1)), self.deadline_changed.notified()).await;
        }
    }

    pub(crate) fn open(&self, encoding: Encoding) -> (ConnectionId, Outbox) {
        let (sender, frames) = mpsc::channel(MAX_QUEUED_FRAMES);
        let (_, streams) = &mut *self.lock();
        streams.opened += 1;
        streams.open.insert(ConnectionId(streams.opened), (encoding, sender));
        (ConnectionId(streams.opened), frames)
    }

    pub(crate) fn close(&self, connection: ConnectionId) {
        self.lock().1.close(connection);
        self.with(|shell| shell.handle_closed(connection));
    }

    /// Opens a stream, and returns the response that carries it until either side ends it.
    pub(crate) fn subscribe(self: &Arc<Self>, peer: Peer, encoding: Encoding) -> (ConnectionId, Response) {
        let (connection, frames) = self.open(encoding);
        let state = (frames, self.faults.disconnect_token(peer), CloseOnDrop(self.clone(), connection));
        let records = futures::stream::try_unfold(state, move |(mut frames, disconnected, guard)| async move {
            let next = disconnected.run_until_cancelled(next_frame(&mut frames, &guard.0.faults, peer)).await;
            let record = next.ok_or(io::ErrorKind::ConnectionAborted)??;
            io::Result::Ok(record.map(|record| (record, (frames, disconnected, guard))))
        });
        (connection, ([(CONTENT_TYPE, encoding.media_type())], Body::from_stream(records)).into_response())
    }
}

struct CloseOnDrop<S: Shell>(Arc<Driver<S>>, ConnectionId);

impl<S: Shell> Drop for CloseOnDrop<S> {
    fn drop(&mut self) {
        self.0.close(self.1);
    }
}

pub(crate) struct Frame {
    pub kind: &'static str,
    pub bytes: Bytes,
}

/// The sending ends of the open subscriptions and links.
#[derive(Default)]
pub(crate) struct OpenStreams {
    opened: u64,
    open: BTreeMap<ConnectionId, (Encoding, mpsc::Sender<Frame>)>,
}

impl OpenStreams {
    pub(crate) fn send(&mut self, to: ConnectionId, kind: &'static str, encode: impl Fn(Encoding) -> Vec<u8>) {
        if let Some((encoding, _)) = self.open.get(&to) {
            self.send_frame(to, Frame { kind, bytes: recordio::encode(&encode(*encoding)) });
        }
    }

    pub(crate) fn send_frame(&mut self, connection: ConnectionId, frame: Frame) {
        if self.open.get(&connection).is_some_and(|(_, sender)| sender.try_send(frame).is_err()) {
            self.close(connection);
        }
    }

    /// Frames that are already queued are still delivered.
    pub(crate) fn close(&mut self, connection: ConnectionId) {
        self.open.remove(&connection);
    }
}

/// The next frame that the fault rules let through, or `None` at the end. A rule that disconnects is an error.
pub(crate) async fn next_frame(frames: &mut Outbox, faults: &Faults, peer: Peer) -> io::Result<Option<Bytes>> {
    while let Some(frame) = frames.recv().await {
        match faults.apply_rules(Direction::To, peer, frame.kind).await {
            Delivery::Deliver => return Ok(Some(frame.bytes)),
            Delivery::Drop => {}
            Delivery::Disconnect => return Err(io::ErrorKind::ConnectionAborted.into()),
        }
    }
    Ok(None)
}
