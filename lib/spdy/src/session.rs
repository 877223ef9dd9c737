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

use crate::frame::{CANCEL, Frame, FrameDecoder, FrameEncoder, REFUSED_STREAM};
use crate::headers::{Headers, protocol_error};

/// The most streams that a client may have open in one session. A forwarded connection takes two.
pub const MAX_STREAMS: usize = 1024;

/// How many frames may wait to be written, and how many chunks may wait for each stream's reader.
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
    streams: Mutex<HashMap<u32, StreamState>>,
    closed: CancellationToken,
}

struct StreamState {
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
        // The queue has room for every stream, so that the reader never waits for `accept`.
        let (accept, accepted) = mpsc::channel(MAX_STREAMS);
        let shared = Arc::new(Shared { outgoing, streams: Mutex::default(), closed: CancellationToken::new() });
        let task_shared = shared.clone();
        let task = tokio::spawn(async move {
            let (reader, writer) = tokio::io::split(connection);
            let writing = async {
                // After a write error, reading continues: the peer may have sent data before it closed.
                let _ = write(writer, frames).await;
                std::future::pending().await
            };
            let outcome = tokio::select! {
                outcome = task_shared.read(reader, is_server.then_some(accept)) => outcome,
                outcome = writing => outcome,
            };
            if let Err(error) = outcome {
                tracing::debug!(%error, "a SPDY session failed");
            }
            task_shared.close();
        });
        Self { shared, accepted, next_id: 1, _task: AbortOnDropHandle::new(task) }
    }

    /// For a client. The stream can be used at once; if the server refuses it, its input ends.
    pub async fn open(&mut self, headers: &[(&str, &str)]) -> Result<Stream, Closed> {
        let id = self.next_id;
        self.next_id += 2;
        let headers: Headers = headers.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let stream = self.shared.add(id, headers.clone());
        stream.output.send_frame(Frame::SynStream { id, headers, fin: false }).await?;
        Ok(stream)
    }

    /// For a server. `None` once the session has ended.
    pub async fn accept(&mut self) -> Option<Stream> {
        self.accepted.recv().await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Shared {
    fn streams(&self) -> MutexGuard<'_, HashMap<u32, StreamState>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn close(&self) {
        self.closed.cancel();
        self.streams().clear();
    }

    fn add(self: &Arc<Self>, id: u32, headers: Headers) -> Stream {
        let (sender, input) = mpsc::channel(READ_QUEUE);
        let reset = self.closed.child_token();
        self.streams().insert(id, StreamState { input: Some(sender), reset: reset.clone() });
        Stream { headers, input, output: Writer { id, shared: self.clone(), reset, finished: false } }
    }

    async fn read(
        self: &Arc<Self>,
        mut reader: impl AsyncRead + Unpin,
        accept: Option<mpsc::Sender<Stream>>,
    ) -> io::Result<()> {
        let (mut decoder, mut buffer) = (FrameDecoder::new(), BytesMut::new());
        let mut last_id = 0;
        loop {
            let Some(frame) = decoder.decode(&mut buffer)? else {
                buffer.reserve(READ_BUFFER);
                if reader.read_buf(&mut buffer).await? == 0 {
                    return Ok(());
                }
                continue;
            };
            match frame {
                Frame::SynStream { id, .. } if id <= last_id => {
                    return Err(protocol_error("a stream's ID was used before"));
                }
                Frame::SynStream { id, headers, fin } => {
                    last_id = id;
                    let has_room = self.streams().len() < MAX_STREAMS;
                    match accept.as_ref().filter(|_| has_room).and_then(|accept| accept.try_reserve().ok()) {
                        Some(permit) => {
                            let stream = self.add(id, headers);
                            let _ = self.outgoing.send(Frame::SynReply { id, fin: false }).await;
                            self.deliver(id, Bytes::new(), fin).await;
                            permit.send(stream);
                        }
                        None => _ = self.outgoing.send(Frame::RstStream { id, status: REFUSED_STREAM }).await,
                    }
                }
                Frame::SynReply { id, fin } => self.deliver(id, Bytes::new(), fin).await,
                Frame::Data { id, bytes, fin } => self.deliver(id, bytes, fin).await,
                Frame::RstStream { id, .. } => {
                    if let Some(entry) = self.streams().remove(&id) {
                        entry.reset.cancel();
                    }
                }
                // This side never sends a ping first, so every ping needs an echo. If the queue is full, the queued
                // data shows just as well that this side is alive.
                ping @ Frame::Ping(_) => _ = self.outgoing.try_send(ping),
            }
        }
    }

    /// Data for a stream that this side has closed is dropped: it may have been in flight at the time.
    async fn deliver(&self, id: u32, bytes: Bytes, fin: bool) {
        let input =
            self.streams().get_mut(&id).and_then(|entry| if fin { entry.input.take() } else { entry.input.clone() });
        if let Some(input) = input.filter(|_| !bytes.is_empty()) {
            let _ = input.send(bytes).await;
        }
    }
}

async fn write(mut writer: impl AsyncWrite + Unpin, mut frames: mpsc::Receiver<Frame>) -> io::Result<()> {
    let (mut encoder, mut batch, mut buffer) = (FrameEncoder::new()?, Vec::new(), BytesMut::new());
    while frames.recv_many(&mut batch, WRITE_QUEUE).await > 0 {
        batch.drain(..).try_for_each(|frame| encoder.encode(frame, &mut buffer))?;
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
        self.send_frame(Frame::Data { id: self.id, bytes, fin: false }).await
    }

    /// Ends this side's half. The peer may go on sending.
    pub async fn finish(&mut self) {
        if !self.finished {
            let _ = self.send_frame(Frame::Data { id: self.id, bytes: Bytes::new(), fin: true }).await;
            self.finished = true;
        }
    }

    /// Completes when the peer has reset the stream, or the connection has closed.
    pub async fn closed(&self) {
        self.reset.cancelled().await;
    }

    async fn send_frame(&self, frame: Frame) -> Result<(), Closed> {
        self.reset.run_until_cancelled(self.shared.outgoing.send(frame)).await.and_then(Result::ok).ok_or(Closed)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.shared.streams().remove(&self.id).is_some() && !self.finished {
            let _ = self.shared.outgoing.try_send(Frame::RstStream { id: self.id, status: CANCEL });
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
        let mut client_end = client.open(&[("streamtype", "data")]).await.unwrap();
        client_end.output.send("question".into()).await.unwrap();
        client_end.output.finish().await;

        let mut server_end = server.accept().await.unwrap();
        assert_eq!(server_end.headers["streamtype"], "data");
        assert_eq!((server_end.input.recv().await, server_end.input.recv().await), (Some("question".into()), None));
        server_end.output.send("answer".into()).await.unwrap();
        assert_eq!(client_end.input.recv().await, Some("answer".into()));

        drop(server_end);
        client_end.output.closed().await;
        assert_eq!(client_end.input.recv().await, None);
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
