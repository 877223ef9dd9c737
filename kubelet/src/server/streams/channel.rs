//! One of a client's streams, whether SPDY or WebSocket carries it.

use bytes::Bytes;
use mesolet_spdy::{Stream, Writer};
use tokio::sync::mpsc;

use super::idle::Idle;

pub(super) struct Channel {
    /// Whoever does not read it must drop it, or it holds up the connection's other channels.
    pub(super) input: mpsc::Receiver<Bytes>,
    pub(super) output: Outlet,
}

pub(super) enum Outlet {
    Spdy(Writer),
    WebSocket(u8, mpsc::Sender<(u8, Bytes)>),
}

impl From<Stream> for Channel {
    fn from(stream: Stream) -> Self {
        Self { input: stream.input, output: Outlet::Spdy(stream.output) }
    }
}

impl Channel {
    pub(super) fn into_outlet(self) -> Outlet {
        self.output
    }
}

impl Outlet {
    /// Returns whether the client is still there.
    pub(super) async fn send(&self, bytes: Bytes) -> bool {
        match self {
            Self::Spdy(writer) => writer.send(bytes).await.is_ok(),
            Self::WebSocket(number, sender) => sender.send((*number, bytes)).await.is_ok(),
        }
    }

    pub(super) async fn send_all(&self, mut from: mpsc::Receiver<Bytes>, idle: &Idle) {
        while let Some(bytes) = from.recv().await
            && self.send(bytes).await
        {
            idle.touch();
        }
    }

    pub(super) async fn finish(self) {
        if let Self::Spdy(mut writer) = self {
            writer.finish().await;
        }
    }

    /// Completes when the client wants no more of it.
    pub(super) async fn closed(&self) {
        match self {
            Self::Spdy(writer) => writer.closed().await,
            Self::WebSocket(_, sender) => sender.closed().await,
        }
    }
}

/// Passes on a client's input, and never completes: its end is not the end of the output.
pub(super) async fn feed<T>(mut from: mpsc::Receiver<Bytes>, to: mpsc::Sender<Bytes>, idle: &Idle) -> T {
    while let Some(bytes) = from.recv().await
        && to.send(bytes).await.is_ok()
    {
        idle.touch();
    }
    drop((from, to));
    std::future::pending().await
}
