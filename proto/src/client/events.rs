//! Reads the body of one subscription as events, and fails it when the heartbeats stop.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use reqwest::Response;

use super::Error;
use super::transport::{ANSWER_TIMEOUT, next_chunk, protocol_error};
use crate::detect::Endpoint;
use crate::recordio::Decoder;
use crate::{DecodeError, Encoding, Message};

/// Giving up early costs a reconciliation, so one or two may be late.
const MISSED_HEARTBEATS: f64 = 3.0;

pub(super) enum EventClass {
    /// With the seconds between heartbeats, if they come often enough to watch for.
    Subscribed(Option<f64>),
    /// A heartbeat, or a type from a newer Mesos.
    Ignored,
    Other,
}

pub(super) trait Event: Message {
    fn class(&self) -> EventClass;
}

struct EventReader {
    peer: Endpoint,
    response: Response,
    encoding: Encoding,
    decoder: Decoder,
    subscribed: bool,
    read_timeout: Option<Duration>,
}

/// Ends only with an error. It is a stream so that the heartbeat timeout keeps running when a `select!` drops a poll.
pub(super) fn read<E: Event>(
    peer: Endpoint,
    response: Response,
    encoding: Encoding,
) -> BoxStream<'static, Result<E, Error>> {
    let reader = EventReader {
        peer,
        response,
        encoding,
        decoder: Decoder::default(),
        subscribed: false,
        read_timeout: Some(ANSWER_TIMEOUT),
    };
    stream::unfold(reader, |mut reader| async move { Some((reader.next().await, reader)) }).boxed()
}

impl EventReader {
    async fn next<E: Event>(&mut self) -> Result<E, Error> {
        loop {
            let Some(record) = self.decoder.next_record().map_err(|cause| protocol_error(&self.peer, cause))? else {
                let chunk = next_chunk(&self.peer, &mut self.response, self.read_timeout).await?;
                let ended =
                    || Error::Lost { peer: self.peer.to_string(), cause: "it ended the subscription".to_owned() };
                self.decoder.push(&chunk.ok_or_else(ended)?);
                continue;
            };
            let event: E = match self.encoding.decode(&record) {
                Ok(event) => event,
                // Such as a task state from a newer Mesos. Subscribing again would only bring it back.
                Err(cause @ DecodeError::MissingField(_)) if self.subscribed => {
                    tracing::warn!(peer = %self.peer, %cause, "skipping an event that this version cannot read");
                    continue;
                }
                Err(cause) => return Err(protocol_error(&self.peer, cause)),
            };
            match event.class() {
                EventClass::Ignored => {}
                EventClass::Other => return Ok(event),
                EventClass::Subscribed(interval) => {
                    self.subscribed = true;
                    let limit = interval.filter(|&seconds| seconds > 0.0).map(|seconds| seconds * MISSED_HEARTBEATS);
                    self.read_timeout = limit.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    return Ok(event);
                }
            }
        }
    }
}
