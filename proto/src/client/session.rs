//! Keeps a subscription up: attempt, read, back off, attempt again. It sends the subscription's calls in order.

use std::mem;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use mesolet_daemon::Backoff;
use reqwest::Response;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::transport::{ANSWER_TIMEOUT, STREAM_ID, Transport, next_chunk};
use super::{ClientEvent, Error, Result};
use crate::detect::{Endpoint, Masters};
use crate::recordio::Decoder;
use crate::{DecodeError, Encoding, Message};

/// Room for an acknowledgement for every task of a very large cluster. The channel allocates only what it holds.
const MAX_QUEUED_CALLS: usize = 1 << 18;
const MAX_QUEUED_REJECTIONS: usize = 256;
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

enum Queued<C> {
    Call(Box<C>),
    /// Completed once all earlier calls have been answered.
    Flush(oneshot::Sender<()>),
}

pub(super) struct Session<E, C> {
    transport: Transport,
    servers: Masters,
    backoff: Backoff,
    /// The backoff starts over after a subscription that has lasted this long.
    stable_after: Duration,
    subscribed_at: Option<Instant>,
    state: State<E, C>,
}

enum State<E, C> {
    /// Left when the backoff ends. Calls are dropped: the next `SUBSCRIBE`, or reconciliation after it, replaces them.
    Waiting(Option<Instant>),
    /// Left with the answer to `SUBSCRIBE`. Calls are held, since they are newer than it.
    Subscribing {
        answer: BoxFuture<'static, Result<(Endpoint, Response)>>,
        calls: mpsc::Sender<Queued<C>>,
        queue: mpsc::Receiver<Queued<C>>,
    },
    /// Left when the stream or a call fails.
    Streaming {
        server: Endpoint,
        events: BoxStream<'static, Result<E>>,
        calls: mpsc::Sender<Queued<C>>,
        rejections: mpsc::Receiver<(Box<C>, Error)>,
        sender: AbortOnDropHandle<Error>,
    },
    /// Left once the owner has been told.
    Failed(Error),
}

impl<E: Event, C: Message> Session<E, C> {
    pub(super) fn new(transport: Transport, servers: Masters, backoff: Backoff) -> Self {
        Self {
            transport,
            servers,
            backoff,
            stable_after: Duration::ZERO,
            subscribed_at: None,
            state: State::Waiting(None),
        }
    }

    pub(super) fn stable_after(self, stable_after: Duration) -> Self {
        Self { stable_after, ..self }
    }

    /// Cancel-safe: all progress is kept in `self.state`.
    pub(super) async fn next(&mut self, mut subscribe: impl FnMut() -> C) -> ClientEvent<E, C> {
        loop {
            match &mut self.state {
                State::Waiting(until) => {
                    if let Some(until) = until {
                        tokio::time::sleep_until(*until).await;
                    }
                    let (transport, servers) = (self.transport.clone(), self.servers.clone());
                    let body = transport.encoding.encode(&subscribe()).into();
                    let answer = async move { transport.post_to_leader(&servers, body).await }.boxed();
                    let (calls, queue) = mpsc::channel(MAX_QUEUED_CALLS);
                    self.state = State::Subscribing { answer, calls, queue };
                }
                State::Subscribing { answer, .. } => match answer.await {
                    Ok((server, response)) => self.open(server, response),
                    Err(error) => self.state = State::Failed(error),
                },
                State::Streaming { server, events, rejections, sender, .. } => {
                    // Events first: an ERROR event says why the calls have begun to fail.
                    let error = tokio::select! {
                        biased;
                        Some(event) = events.next() => match event {
                            Ok(event) => {
                                if let EventClass::Subscribed(_) = event.class() {
                                    self.subscribed_at = Some(Instant::now());
                                }
                                return ClientEvent::Event(event);
                            }
                            Err(error) => error,
                        },
                        Some((call, error)) = rejections.recv() => return ClientEvent::Rejected { call, error },
                        ended = sender => ended.unwrap_or_else(|cause| Error::lost(server, cause)),
                    };
                    self.servers.mark_failed(server);
                    self.state = State::Failed(error);
                }
                State::Failed(_) => {
                    if let State::Failed(error) = self.back_off() {
                        return ClientEvent::Disconnected(error);
                    }
                }
            }
        }
    }

    pub(super) fn send(&mut self, call: C) {
        self.enqueue(Queued::Call(Box::new(call)));
    }

    pub(super) async fn flush(&mut self) -> bool {
        if !matches!(self.state, State::Streaming { .. }) {
            return false;
        }
        let (done, flushed) = oneshot::channel();
        self.enqueue(Queued::Flush(done));
        flushed.await.is_ok()
    }

    pub(super) fn disconnect(&mut self) {
        self.back_off();
    }

    fn back_off(&mut self) -> State<E, C> {
        if self.subscribed_at.take().is_some_and(|since| since.elapsed() >= self.stable_after) {
            self.backoff.reset();
        }
        mem::replace(&mut self.state, State::Waiting(Some(Instant::now() + self.backoff.next_jittered())))
    }

    fn open(&mut self, server: Endpoint, response: Response) {
        let State::Subscribing { calls, mut queue, .. } = mem::replace(&mut self.state, State::Waiting(None)) else {
            return;
        };
        let (rejected, rejections) = mpsc::channel(MAX_QUEUED_REJECTIONS);
        let (transport, to, stream_id) =
            (self.transport.clone(), server.clone(), response.headers().get(STREAM_ID).cloned());
        // Each call waits for the answer to the one before, which keeps them in order and on one connection.
        let sender = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(queued) = queue.recv().await {
                match queued {
                    Queued::Flush(done) => drop(done.send(())),
                    Queued::Call(call) => match transport.deliver(&to, &*call, stream_id.as_ref()).await {
                        Ok(()) => {}
                        Err(error) if error.ends_subscription() => return error,
                        Err(error) => {
                            if let Err(dropped) = rejected.try_send((call, error)) {
                                tracing::warn!(error = %dropped.into_inner().1, "Mesos refused a call");
                            }
                        }
                    },
                }
            }
            Error::lost(&to, "the client closed it")
        }));
        let events = EventReader::stream(server.clone(), response, self.transport.encoding);
        self.state = State::Streaming { server, events, calls, rejections, sender };
    }

    /// A full queue ends the subscription: dropping one call and sending the next would break their order.
    fn enqueue(&mut self, item: Queued<C>) {
        if let State::Subscribing { calls, .. } | State::Streaming { calls, .. } = &self.state
            && let Err(TrySendError::Full(_)) = calls.try_send(item)
        {
            self.state = State::Failed(Error::Backlog(MAX_QUEUED_CALLS));
        }
    }
}

/// Reads the body of one subscription as events, and fails it when the heartbeats stop.
struct EventReader {
    server: Endpoint,
    response: Response,
    encoding: Encoding,
    decoder: Decoder,
    subscribed: bool,
    read_timeout: Duration,
}

impl EventReader {
    /// Ends only with an error. As a stream, it keeps the heartbeat timeout running when a `select!` drops a poll.
    fn stream<E: Event>(server: Endpoint, response: Response, encoding: Encoding) -> BoxStream<'static, Result<E>> {
        let decoder = Decoder::default();
        let reader = Self { server, response, encoding, decoder, subscribed: false, read_timeout: ANSWER_TIMEOUT };
        stream::unfold(reader, |mut reader| async move { Some((reader.next().await, reader)) }).boxed()
    }

    async fn next<E: Event>(&mut self) -> Result<E> {
        loop {
            let Some(record) = self.decoder.next_record().map_err(|cause| Error::protocol(&self.server, cause))? else {
                let chunk = next_chunk(&self.server, &mut self.response, self.read_timeout).await?;
                self.decoder.push(&chunk.ok_or_else(|| Error::lost(&self.server, "it ended the subscription"))?);
                continue;
            };
            let event: E = match self.encoding.decode(&record) {
                Ok(event) => event,
                // Such as a task state from a newer Mesos. Subscribing again would only bring it back.
                Err(cause @ DecodeError::MissingField(_)) if self.subscribed => {
                    tracing::warn!(peer = %self.server, %cause, "skipping an event that this version cannot read");
                    continue;
                }
                Err(cause) => return Err(Error::protocol(&self.server, cause)),
            };
            match event.class() {
                EventClass::Ignored => {}
                EventClass::Other => return Ok(event),
                EventClass::Subscribed(interval) => {
                    self.subscribed = true;
                    let limit = interval.filter(|&seconds| seconds > 0.0).map(|seconds| seconds * MISSED_HEARTBEATS);
                    let limit = limit.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    self.read_timeout = limit.unwrap_or(Duration::MAX);
                    return Ok(event);
                }
            }
        }
    }
}
