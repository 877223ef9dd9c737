//! The calls of one subscription. Each waits for the answer to the one before, which keeps them in order and on one
//! kept-alive connection.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use mesolet_daemon::Backoff;
use tokio::sync::{mpsc, oneshot};

use super::Error;
use super::transport::Transport;
use crate::Message;
use crate::detect::Endpoint;

pub(super) enum Queued<C> {
    Call(Box<C>),
    /// Completed once all earlier calls have been answered.
    Flush(oneshot::Sender<()>),
}

pub(super) struct CallSender<C> {
    pub(super) transport: Transport,
    pub(super) peer: Endpoint,
    pub(super) stream_id: Option<HeaderValue>,
    pub(super) queue: mpsc::Receiver<Queued<C>>,
    pub(super) rejections: mpsc::Sender<(Box<C>, Error)>,
}

impl<C: Message> CallSender<C> {
    /// Returns the failure that ends the subscription.
    pub(super) async fn run(mut self) -> Error {
        while let Some(queued) = self.queue.recv().await {
            match queued {
                Queued::Flush(done) => drop(done.send(())),
                Queued::Call(call) => match self.deliver(self.transport.encoding.encode(&*call).into()).await {
                    Ok(()) => {}
                    Err(error) if error.ends_subscription() => return error,
                    Err(error) => {
                        if let Err(dropped) = self.rejections.try_send((call, error)) {
                            tracing::warn!(error = %dropped.into_inner().1, "Mesos refused a call");
                        }
                    }
                },
            }
        }
        Error::Lost { peer: self.peer.to_string(), cause: "the client closed it".to_owned() }
    }

    /// Only a 503, from an agent or master that is still recovering, proves that the call had no effect. After any
    /// other failure a repeat could launch a task twice.
    async fn deliver(&self, body: Bytes) -> Result<(), Error> {
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        loop {
            match self.transport.post(&self.peer, body.clone(), self.stream_id.as_ref()).await {
                Err(error) if error.status() == Some(StatusCode::SERVICE_UNAVAILABLE) => {
                    tokio::time::sleep(backoff.next_jittered()).await;
                }
                result => return result.map(drop),
            }
        }
    }
}
