//! The HTTP rules that all of Mesos's endpoints share: media types, refusals and RecordIO subscriptions.

use std::collections::BTreeMap;
use std::io;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use mesolet_proto::{Encoding, Message, recordio};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::driver::Connection;
use crate::faults::{Direction, Fate, Faults, Peer};

/// A reader that falls this many messages behind is disconnected.
const BACKLOG: usize = 65_536;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, message.into())
    }

    pub(crate) fn forbidden(message: &str) -> Self {
        Self(StatusCode::FORBIDDEN, message.to_owned())
    }

    pub(crate) fn unavailable(message: &str) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, message.to_owned())
    }

    pub(crate) fn not_implemented(what: &str) -> Self {
        Self(StatusCode::NOT_IMPLEMENTED, format!("The local Mesos does not implement {what}"))
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

/// The part of a call that its type demands.
pub(crate) fn present<T>(part: Option<T>, name: &str) -> Result<T, Refusal> {
    part.ok_or_else(|| Refusal::bad_request(format!("Failed to validate Call: Expecting '{name}' to be present")))
}

pub(crate) fn status_uuid(bytes: &[u8]) -> Result<uuid::Uuid, Refusal> {
    let uuid = uuid::Uuid::from_slice(bytes).ok().filter(|uuid| (1..=5).contains(&uuid.get_version_num()));
    uuid.ok_or_else(|| Refusal::bad_request("Failed to validate Call: Not a valid UUID"))
}

pub(crate) fn decode<M: Message>(headers: &HeaderMap, body: &[u8]) -> Result<M, Refusal> {
    let media_type = headers.get(CONTENT_TYPE).ok_or(Refusal::bad_request("Expecting 'Content-Type' to be present"))?;
    let Some(encoding) = media_type.to_str().ok().and_then(Encoding::from_media_type) else {
        let message = "Expecting 'Content-Type' of application/json or application/x-protobuf";
        return Err(Refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, message.to_owned()));
    };
    encoding.decode(body).map_err(|cause| Refusal::bad_request(format!("Failed to parse body into Call: {cause}")))
}

/// JSON wherever it is allowed, whatever the request's own encoding, as in Mesos.
pub(crate) fn accepted(headers: &HeaderMap) -> Result<Encoding, Refusal> {
    let accept = headers.get(ACCEPT).map_or("*/*", |value| value.to_str().unwrap_or_default()).replace(' ', "");
    let allows = |encoding: &Encoding| {
        let closest = [encoding.media_type(), "application/*", "*/*"].into_iter().find_map(|candidate| {
            accept.split(',').find(|range| range.split(';').next().is_some_and(|it| it.eq_ignore_ascii_case(candidate)))
        });
        closest
            .is_some_and(|range| range.split(';').all(|part| part.strip_prefix("q=").map(str::parse) != Some(Ok(0.0))))
    };
    [Encoding::Json, Encoding::Protobuf].into_iter().find(allows).ok_or_else(|| {
        let message = "Expecting 'Accept' to allow 'application/x-protobuf' or 'application/json'";
        Refusal(StatusCode::NOT_ACCEPTABLE, message.to_owned())
    })
}

/// The lists that Mesos's JSON shows even when they are empty, under the name of the part that holds them.
pub(crate) type Lists = [(&'static str, &'static [&'static str])];

pub(crate) fn encode_state(encoding: Encoding, message: &impl Message, lists: &Lists) -> Vec<u8> {
    fn fill(value: &mut Value, lists: &Lists) {
        for (key, part) in value.as_object_mut().into_iter().flatten() {
            let names = lists.iter().filter(|(holder, _)| holder == key).flat_map(|(_, names)| *names);
            for name in names.filter(|name| part.get(name).is_none()).collect::<Vec<_>>() {
                part[name] = Value::Array(Vec::new());
            }
            fill(part, lists);
        }
    }
    let bytes = encoding.encode(message);
    match (encoding == Encoding::Json).then(|| serde_json::from_slice(&bytes)) {
        Some(Ok(mut value)) => {
            fill(&mut value, lists);
            value.to_string().into_bytes()
        }
        _ => bytes,
    }
}

pub(crate) fn answer(encoding: Encoding, message: &impl Message, lists: &Lists) -> Response {
    ([(CONTENT_TYPE, encoding.media_type())], encode_state(encoding, message, lists)).into_response()
}

/// The response to a call that a fault keeps from arriving, if one does.
pub(crate) async fn intercept(faults: &Faults, peer: Peer, kind: &str) -> Option<Response> {
    match faults.fate(Direction::From, peer, kind).await {
        Fate::Deliver => None,
        // A 202 means only "received", so it can hide a loss. The other calls have an answer, which cannot be faked.
        Fate::Drop if peer != Peer::Operator && !matches!(kind, "SUBSCRIBE" | "UPDATE_FRAMEWORK") => {
            Some(StatusCode::ACCEPTED.into_response())
        }
        Fate::Drop | Fate::Disconnect => Some(Refusal::unavailable("A fault was injected").into_response()),
    }
}

pub(crate) struct Frame {
    pub kind: &'static str,
    pub bytes: Bytes,
}

/// The sending ends of the open subscriptions and links.
#[derive(Default)]
pub(crate) struct Outlets {
    opened: u64,
    open: BTreeMap<Connection, (Encoding, mpsc::Sender<Frame>)>,
}

impl Outlets {
    pub(crate) fn open(&mut self, encoding: Encoding) -> (Connection, mpsc::Receiver<Frame>) {
        self.opened += 1;
        let (sender, receiver) = mpsc::channel(BACKLOG);
        self.open.insert(Connection(self.opened), (encoding, sender));
        (Connection(self.opened), receiver)
    }

    pub(crate) fn event(&mut self, connection: Connection, kind: &'static str, event: &impl Message) {
        self.record(connection, kind, |encoding| encoding.encode(event));
    }

    pub(crate) fn record(
        &mut self,
        connection: Connection,
        kind: &'static str,
        encode: impl FnOnce(Encoding) -> Vec<u8>,
    ) {
        if let Some((encoding, _)) = self.open.get(&connection) {
            self.frame(connection, Frame { kind, bytes: recordio::encode(&encode(*encoding)) });
        }
    }

    pub(crate) fn frame(&mut self, connection: Connection, frame: Frame) {
        if self.open.get(&connection).is_some_and(|(_, sender)| sender.try_send(frame).is_err()) {
            self.close(connection);
        }
    }

    /// What was sent before is still delivered.
    pub(crate) fn close(&mut self, connection: Connection) {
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
    let state = (frames, faults.clone(), faults.breaker(peer), OnDrop(Some(Box::new(closed))));
    let records = futures::stream::try_unfold(state, move |(mut frames, faults, breaker, closed)| async move {
        let broken = || Err(io::Error::from(io::ErrorKind::ConnectionAborted));
        let next = async {
            while let Some(frame) = frames.recv().await {
                match faults.fate(Direction::To, peer, frame.kind).await {
                    Fate::Deliver => return Ok(Some(frame.bytes)),
                    Fate::Drop => {}
                    Fate::Disconnect => return broken(),
                }
            }
            Ok(None)
        };
        let record = breaker.run_until_cancelled(next).await.unwrap_or_else(broken)?;
        io::Result::Ok(record.map(|record| (record, (frames, faults, breaker, closed))))
    });
    ([(CONTENT_TYPE, encoding.media_type())], Body::from_stream(records)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_the_answer_wherever_it_is_allowed() {
        let chosen = |accept: &str| accepted(&HeaderMap::from_iter([(ACCEPT, accept.parse().unwrap())])).ok();
        assert_eq!(accepted(&HeaderMap::new()), Ok(Encoding::Json));
        assert_eq!(chosen("application/x-protobuf, */*"), Some(Encoding::Json));
        assert_eq!(chosen("application/x-protobuf"), Some(Encoding::Protobuf));
        assert_eq!(chosen("*/*, application/json; q=0"), Some(Encoding::Protobuf));
        assert_eq!(chosen("text/*"), None);
    }
}
