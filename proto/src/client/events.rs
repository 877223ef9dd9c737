//! The body of one subscription, as events, under a watchdog.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use reqwest::Response;

use super::Error;
use super::transport::{ANSWER_TIMEOUT, next_chunk, protocol};
use crate::detect::Endpoint;
use crate::recordio::Decoder;
use crate::{DecodeError, Encoding, Message};

/// Giving up early costs a reconciliation, so one or two late heartbeats are forgiven.
const MISSED_HEARTBEATS: f64 = 3.0;

pub(super) enum Meaning {
    /// With the seconds between heartbeats, if they come often enough to watch for.
    Subscribed(Option<f64>),
    /// A heartbeat, or a type from a newer Mesos.
    Nothing,
    News,
}

pub(super) trait Event: Message {
    fn meaning(&self) -> Meaning;
}

struct Reader {
    peer: Endpoint,
    response: Response,
    encoding: Encoding,
    decoder: Decoder,
    subscribed: bool,
    silence_limit: Option<Duration>,
}

/// Ends only with an error. As a stream it keeps its watchdog running however often a `select!` drops a poll.
pub(super) fn read<E: Event>(
    peer: Endpoint,
    response: Response,
    encoding: Encoding,
) -> BoxStream<'static, Result<E, Error>> {
    let reader = Reader {
        peer,
        response,
        encoding,
        decoder: Decoder::default(),
        subscribed: false,
        silence_limit: Some(ANSWER_TIMEOUT),
    };
    stream::unfold(reader, |mut reader| async move { Some((reader.next().await, reader)) }).boxed()
}

impl Reader {
    async fn next<E: Event>(&mut self) -> Result<E, Error> {
        loop {
            let Some(record) = self.decoder.next_record().map_err(|cause| protocol(&self.peer, cause))? else {
                let chunk = next_chunk(&self.peer, &mut self.response, self.silence_limit).await?;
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
                Err(cause) => return Err(protocol(&self.peer, cause)),
            };
            match event.meaning() {
                Meaning::Nothing => {}
                Meaning::News => return Ok(event),
                Meaning::Subscribed(interval) => {
                    self.subscribed = true;
                    let limit = interval.filter(|&seconds| seconds > 0.0).map(|seconds| seconds * MISSED_HEARTBEATS);
                    self.silence_limit = limit.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    return Ok(event);
                }
            }
        }
    }
}
