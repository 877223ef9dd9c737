//! Keeps a subscription up: attempt, read, back off, attempt again.

use std::mem;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use mesolet_daemon::Backoff;
use reqwest::Response;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::calls::{CallSender, Queued};
use super::events::{self, Event, EventClass};
use super::transport::{STREAM_ID, Transport};
use super::{ClientEvent, Error};
use crate::Message;
use crate::detect::{Endpoint, Masters};

/// Room for an acknowledgement for every task of a very large cluster. The channel allocates only what it holds.
const MAX_QUEUED_CALLS: usize = 1 << 18;
const MAX_QUEUED_REJECTIONS: usize = 256;

pub(super) struct Session<E, C> {
    transport: Transport,
    peers: Masters,
    backoff: Backoff,
    state: State<E, C>,
}

enum State<E, C> {
    /// Left when the backoff ends. Calls are dropped: the next `SUBSCRIBE`, or reconciliation after it, replaces them.
    Waiting(Option<Instant>),
    /// Left with the answer to `SUBSCRIBE`. Calls are held, since they are newer than it.
    Subscribing {
        answer: BoxFuture<'static, Result<(Endpoint, Response), Error>>,
        calls: mpsc::Sender<Queued<C>>,
        queue: mpsc::Receiver<Queued<C>>,
    },
    /// Left when the stream or a call fails.
    Streaming {
        peer: Endpoint,
        events: BoxStream<'static, Result<E, Error>>,
        calls: mpsc::Sender<Queued<C>>,
        rejections: mpsc::Receiver<(Box<C>, Error)>,
        sender: AbortOnDropHandle<Error>,
    },
    /// Left once the owner has been told.
    Failed(Error),
}

impl<E: Event, C: Message> Session<E, C> {
    pub(super) fn new(transport: Transport, peers: Masters, backoff: Backoff) -> Self {
        Self { transport, peers, backoff, state: State::Waiting(None) }
    }

    /// Cancel-safe: all progress is kept in `self.state`.
    pub(super) async fn next(&mut self, mut subscribe: impl FnMut() -> C) -> ClientEvent<E, C> {
        loop {
            match &mut self.state {
                State::Waiting(until) => {
                    if let Some(until) = until {
                        tokio::time::sleep_until(*until).await;
                    }
                    self.attempt(&subscribe());
                }
                State::Subscribing { answer, .. } => match answer.await {
                    Ok((peer, response)) => self.open(peer, response),
                    Err(error) => self.state = State::Failed(error),
                },
                State::Streaming { peer, events, rejections, sender, .. } => {
                    // Events first: an ERROR event says why the calls have begun to fail.
                    let error = tokio::select! {
                        biased;
                        Some(event) = events.next() => match event {
                            Ok(event) => {
                                if let EventClass::Subscribed(_) = event.class() {
                                    self.backoff.reset();
                                }
                                return ClientEvent::Event(event);
                            }
                            Err(error) => error,
                        },
                        Some((call, error)) = rejections.recv() => return ClientEvent::Rejected { call, error },
                        ended = sender => {
                            ended.unwrap_or_else(|cause| Error::Lost { peer: peer.to_string(), cause: cause.to_string() })
                        }
                    };
                    self.peers.mark_failed(peer);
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
        let (done, flushed) = oneshot::channel();
        if !matches!(self.state, State::Streaming { .. }) {
            return false;
        }
        self.enqueue(Queued::Flush(done));
        flushed.await.is_ok()
    }

    pub(super) fn disconnect(&mut self) {
        self.back_off();
    }

    fn back_off(&mut self) -> State<E, C> {
        mem::replace(&mut self.state, State::Waiting(Some(Instant::now() + self.backoff.next_jittered())))
    }

    fn attempt(&mut self, subscribe: &C) {
        let (transport, peers) = (self.transport.clone(), self.peers.clone());
        let body = transport.encoding.encode(subscribe).into();
        let answer = async move { transport.post_to_leader(&peers, body).await }.boxed();
        let (calls, queue) = mpsc::channel(MAX_QUEUED_CALLS);
        self.state = State::Subscribing { answer, calls, queue };
    }

    fn open(&mut self, peer: Endpoint, response: Response) {
        let State::Subscribing { calls, queue, .. } = mem::replace(&mut self.state, State::Waiting(None)) else {
            return;
        };
        let (rejected, rejections) = mpsc::channel(MAX_QUEUED_REJECTIONS);
        let stream_id = response.headers().get(STREAM_ID).cloned();
        let sender = CallSender {
            transport: self.transport.clone(),
            peer: peer.clone(),
            stream_id,
            queue,
            rejections: rejected,
        };
        let sender = AbortOnDropHandle::new(tokio::spawn(sender.run()));
        let events = events::read(peer.clone(), response, self.transport.encoding);
        self.state = State::Streaming { peer, events, calls, rejections, sender };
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
