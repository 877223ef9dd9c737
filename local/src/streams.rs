//! Outgoing streams: the RecordIO responses to `SUBSCRIBE` calls, and the links between master and agents.

use std::collections::BTreeMap;
use std::io;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use mesolet_proto::{Encoding, Message, recordio};
use tokio::sync::mpsc;

use crate::driver::ConnectionId;
use crate::faults::{Delivery, Direction, Faults, Peer};

/// A reader that falls this many messages behind is disconnected.
const MAX_QUEUED_FRAMES: usize = 65_536;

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
    pub(crate) fn open(&mut self, encoding: Encoding) -> (ConnectionId, mpsc::Receiver<Frame>) {
        self.opened += 1;
        let (sender, receiver) = mpsc::channel(MAX_QUEUED_FRAMES);
        self.open.insert(ConnectionId(self.opened), (encoding, sender));
        (ConnectionId(self.opened), receiver)
    }

    pub(crate) fn send_event(&mut self, connection: ConnectionId, kind: &'static str, event: &impl Message) {
        self.send_record(connection, kind, |encoding| encoding.encode(event));
    }

    pub(crate) fn send_record(
        &mut self,
        connection: ConnectionId,
        kind: &'static str,
        encode: impl FnOnce(Encoding) -> Vec<u8>,
    ) {
        if let Some((encoding, _)) = self.open.get(&connection) {
            self.send_frame(connection, Frame { kind, bytes: recordio::encode(&encode(*encoding)) });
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

struct OnDrop(Option<Box<dyn FnOnce() + Send>>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some(act) = self.0.take() {
            act();
        }
    }
}

/// A response that carries `frames` until either side ends it, and then calls `closed`.
pub(crate) fn subscription(
    encoding: Encoding,
    frames: mpsc::Receiver<Frame>,
    faults: &Faults,
    peer: Peer,
    closed: impl FnOnce() + Send + 'static,
) -> Response {
    let state = (frames, faults.clone(), faults.disconnect_token(peer), OnDrop(Some(Box::new(closed))));
    let records = futures::stream::try_unfold(state, move |(mut frames, faults, disconnected, closed)| async move {
        let broken = || Err(io::Error::from(io::ErrorKind::ConnectionAborted));
        let next = async {
            while let Some(frame) = frames.recv().await {
                match faults.apply_rules(Direction::To, peer, frame.kind).await {
                    Delivery::Deliver => return Ok(Some(frame.bytes)),
                    Delivery::Drop => {}
                    Delivery::Disconnect => return broken(),
                }
            }
            Ok(None)
        };
        let record = disconnected.run_until_cancelled(next).await.unwrap_or_else(broken)?;
        io::Result::Ok(record.map(|record| (record, (frames, faults, disconnected, closed))))
    });
    ([(CONTENT_TYPE, encoding.media_type())], Body::from_stream(records)).into_response()
}
