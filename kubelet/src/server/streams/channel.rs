//! One of a client's streams, whether SPDY or WebSocket carries it.

use bytes::Bytes;
use mesolet_spdy::{Stream, Writer};
use tokio::sync::mpsc;

use super::idle::IdleTimer;

pub(super) struct Channel {
    /// Must be read or dropped, or it blocks the connection's other channels.
    pub(super) input: mpsc::Receiver<Bytes>,
    pub(super) output: ChannelWriter,
}

pub(super) enum ChannelWriter {
    Spdy(Writer),
    WebSocket(u8, mpsc::Sender<(u8, Bytes)>),
}

impl From<Stream> for Channel {
    fn from(stream: Stream) -> Self {
        Self { input: stream.input, output: ChannelWriter::Spdy(stream.output) }
    }
}

impl Channel {
    pub(super) fn into_writer(self) -> ChannelWriter {
        self.output
    }
}

impl ChannelWriter {
    /// Returns whether the client is still connected.
    pub(super) async fn send(&self, bytes: Bytes) -> bool {
        match self {
            Self::Spdy(writer) => writer.send(bytes).await.is_ok(),
            Self::WebSocket(number, sender) => sender.send((*number, bytes)).await.is_ok(),
        }
    }

    pub(super) async fn send_all(&self, mut from: mpsc::Receiver<Bytes>, idle: &IdleTimer) {
        while let Some(bytes) = from.recv().await
            && self.send(bytes).await
        {
            idle.reset();
        }
    }

    pub(super) async fn finish(self) {
        if let Self::Spdy(mut writer) = self {
            writer.finish().await;
        }
    }

    /// Completes when the client has closed the channel.
    pub(super) async fn closed(&self) {
        match self {
            Self::Spdy(writer) => writer.closed().await,
            Self::WebSocket(_, sender) => sender.closed().await,
        }
    }
}

/// Forwards a client's input. It never completes, because the end of the input must not end the output.
pub(super) async fn forward_input<T>(mut from: mpsc::Receiver<Bytes>, to: mpsc::Sender<Bytes>, idle: &IdleTimer) -> T {
    while let Some(bytes) = from.recv().await
        && to.send(bytes).await.is_ok()
    {
        idle.reset();
    }
    drop((from, to));
    std::future::pending().await
}
