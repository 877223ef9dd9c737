//! A connection and its streams.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_util::codec::{Decoder, Encoder};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::frame::{CANCELLED, Frame, REFUSED, Reading, Writing};
use crate::{Headers, violation};

/// The most streams that a client may have open in one session. A forwarded connection takes two.
pub const MAX_STREAMS: usize = 1024;

/// How many frames may wait to be written, and how many pieces may wait for each stream's reader.
const WRITE_QUEUE: usize = 32;
const READ_QUEUE: usize = 4;
const READ_BUFFER: usize = 16 * 1024;

/// The stream was reset, or the session has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

/// Dropping it closes the connection at once, whatever is still unsent.
pub struct Session {
    shared: Arc<Shared>,
    accepted: mpsc::Receiver<Stream>,
    next_id: u32,
    _task: AbortOnDropHandle<()>,
}

pub struct Stream {
    pub headers: Headers,
    /// Ends when the peer has finished its half, or the stream or session is closed.
    pub input: mpsc::Receiver<Bytes>,
    pub output: Writer,
}

/// Keeps the stream open. Dropping it before [`Writer::finish`] resets the stream.
pub struct Writer {
    id: u32,
    shared: Arc<Shared>,
    reset: CancellationToken,
    finished: bool,
}

struct Shared {
    outgoing: mpsc::Sender<Frame>,
    streams: Mutex<HashMap<u32, Entry>>,
    closed: CancellationToken,
}

struct Entry {
    input: Option<mpsc::Sender<Bytes>>,
    reset: CancellationToken,
}

impl Session {
    pub fn client(connection: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        Self::new(connection, false)
    }

    pub fn server(connection: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        Self::new(connection, true)
    }

    fn new(connection: impl AsyncRead + AsyncWrite + Send + 'static, is_server: bool) -> Self {
        let (outgoing, frames) = mpsc::channel(WRITE_QUEUE);
        // It has room for every stream, so that the reader never waits for `accept`.
        let (accept, accepted) = mpsc::channel(MAX_STREAMS);
        let shared = Arc::new(Shared { outgoing, streams: Mutex::default(), closed: CancellationToken::new() });
        let own = shared.clone();
        let task = tokio::spawn(async move {
            let (reader, writer) = tokio::io::split(connection);
            let writing = async {
                // What the peer sent before it went away is still to be read.
                let _ = write(writer, frames).await;
                std::future::pending().await
            };
            let outcome = tokio::select! {
                outcome = own.read(reader, is_server.then_some(accept)) => outcome,
                outcome = writing => outcome,
            };
            if let Err(error) = outcome {
                tracing::debug!(%error, "a SPDY session broke");
            }
            own.close();
        });
        Self { shared, accepted, next_id: 1, _task: AbortOnDropHandle::new(task) }
    }

    /// For a client. The stream can be used at once; a refusal shows as its end.
    pub async fn open(&mut self, headers: &[(&str, &str)]) -> Result<Stream, Closed> {
        let id = self.next_id;
        self.next_id += 2;
        let headers: Headers = headers.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let stream = self.shared.add(id, headers.clone());
        stream.output.put(Frame::Open { id, headers, last: false }).await?;
        Ok(stream)
    }

    /// For a server. `None` once the session has ended.
    pub async fn accept(&mut self) -> Option<Stream> {
        self.accepted.recv().await
    }

    /// Completes when the peer has gone.
    pub async fn closed(&self) {
        self.shared.closed.cancelled().await;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Shared {
    fn streams(&self) -> MutexGuard<'_, HashMap<u32, Entry>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn close(&self) {
        self.closed.cancel();
        self.streams().clear();
    }

    fn add(self: &Arc<Self>, id: u32, headers: Headers) -> Stream {
        let (sender, input) = mpsc::channel(READ_QUEUE);
        let reset = self.closed.child_token();
        self.streams().insert(id, Entry { input: Some(sender), reset: reset.clone() });
        Stream { headers, input, output: Writer { id, shared: self.clone(), reset, finished: false } }
    }

    async fn read(
        self: &Arc<Self>,
        mut reader: impl AsyncRead + Unpin,
        accept: Option<mpsc::Sender<Stream>>,
    ) -> io::Result<()> {
        let (mut reading, mut buffer) = (Reading::new(), BytesMut::new());
        let mut last_id = 0;
        loop {
            let Some(frame) = reading.decode(&mut buffer)? else {
                buffer.reserve(READ_BUFFER);
                if reader.read_buf(&mut buffer).await? == 0 {
                    return Ok(());
                }
                continue;
            };
            match frame {
                Frame::Open { id, .. } if id <= last_id => return Err(violation("a stream's ID was used before")),
                Frame::Open { id, headers, last } => {
                    last_id = id;
                    let has_room = self.streams().len() < MAX_STREAMS;
                    match accept.as_ref().filter(|_| has_room).and_then(|accept| accept.try_reserve().ok()) {
                        Some(place) => {
                            let stream = self.add(id, headers);
                            let _ = self.outgoing.send(Frame::Reply { id, last: false }).await;
                            self.deliver(id, Bytes::new(), last).await;
                            place.send(stream);
                        }
                        None => _ = self.outgoing.send(Frame::Reset { id, status: REFUSED }).await,
                    }
                }
                Frame::Reply { id, last } => self.deliver(id, Bytes::new(), last).await,
                Frame::Data { id, bytes, last } => self.deliver(id, bytes, last).await,
                Frame::Reset { id, .. } => {
                    if let Some(entry) = self.streams().remove(&id) {
                        entry.reset.cancel();
                    }
                }
                // This side sends no ping of its own, so none is an echo. If the queue is full, data will do as well.
                ping @ Frame::Ping(_) => _ = self.outgoing.try_send(ping),
            }
        }
    }

    /// Data for a stream that is closed here may have been on its way, and is dropped.
    async fn deliver(&self, id: u32, bytes: Bytes, last: bool) {
        let input =
            self.streams().get_mut(&id).and_then(|entry| if last { entry.input.take() } else { entry.input.clone() });
        if let Some(input) = input.filter(|_| !bytes.is_empty()) {
            let _ = input.send(bytes).await;
        }
    }
}

async fn write(mut writer: impl AsyncWrite + Unpin, mut frames: mpsc::Receiver<Frame>) -> io::Result<()> {
    let (mut writing, mut batch, mut buffer) = (Writing::new()?, Vec::new(), BytesMut::new());
    while frames.recv_many(&mut batch, WRITE_QUEUE).await > 0 {
        batch.drain(..).try_for_each(|frame| writing.encode(frame, &mut buffer))?;
        writer.write_all_buf(&mut buffer).await?;
        writer.flush().await?;
    }
    Ok(())
}

impl Writer {
    pub async fn send(&self, bytes: Bytes) -> Result<(), Closed> {
        // Kubernetes's reader would take an empty frame for the end.
        if bytes.is_empty() {
            return Ok(());
        }
        self.put(Frame::Data { id: self.id, bytes, last: false }).await
    }

    /// Ends this side's half. The peer may go on sending.
    pub async fn finish(&mut self) {
        if !self.finished {
            let _ = self.put(Frame::Data { id: self.id, bytes: Bytes::new(), last: true }).await;
            self.finished = true;
        }
    }

    /// Completes when the peer has reset the stream, or gone.
    pub async fn closed(&self) {
        self.reset.cancelled().await;
    }

    async fn put(&self, frame: Frame) -> Result<(), Closed> {
        self.reset.run_until_cancelled(self.shared.outgoing.send(frame)).await.and_then(Result::ok).ok_or(Closed)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.shared.streams().remove(&self.id).is_some() && !self.finished {
            let _ = self.shared.outgoing.try_send(Frame::Reset { id: self.id, status: CANCELLED });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Session, Session) {
        let (client, server) = tokio::io::duplex(1024);
        (Session::client(client), Session::server(server))
    }

    #[tokio::test]
    async fn each_half_of_a_stream_ends_by_itself() {
        let (mut client, mut server) = pair();
        let mut near = client.open(&[("streamtype", "data")]).await.unwrap();
        near.output.send("question".into()).await.unwrap();
        near.output.finish().await;

        let mut far = server.accept().await.unwrap();
        assert_eq!(far.headers["streamtype"], "data");
        assert_eq!((far.input.recv().await, far.input.recv().await), (Some("question".into()), None));
        far.output.send("answer".into()).await.unwrap();
        assert_eq!(near.input.recv().await, Some("answer".into()));

        drop(far);
        near.output.closed().await;
        assert_eq!(near.input.recv().await, None);
        drop(client);
        assert!(server.accept().await.is_none());
    }

    #[tokio::test]
    async fn a_stream_past_the_limit_is_refused_until_another_closes() {
        let (mut client, mut server) = pair();
        let mut open = Vec::new();
        for _ in 0..MAX_STREAMS {
            open.push((client.open(&[]).await.unwrap(), server.accept().await.unwrap()));
        }
        client.open(&[]).await.unwrap().output.closed().await;
        open.pop();
        let _next = client.open(&[("last", "yes")]).await.unwrap();
        assert_eq!(server.accept().await.unwrap().headers["last"], "yes");
    }
}
