//! A client's streams, whether SPDY or a WebSocket carries them.

use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use mesolet_spdy::{Stream, Writer};
use tokio::sync::mpsc;

use super::LINGER;
use super::session::IdleTimer;

/// In version 5, a WebSocket message on this channel closes the channel that it names.
const CLOSE: u8 = 255;
const QUEUE_LENGTH: usize = 4;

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

/// Runs `work` on `count` channels, until it ends or the client disconnects. Each message starts with the number of its
/// channel.
pub(super) async fn serve_websocket<F: Future<Output = ()>>(
    socket: WebSocket,
    protocol: &str,
    count: u8,
    work: impl FnOnce(Vec<Channel>) -> F,
) {
    let (base64, can_close) = (protocol.contains("base64"), protocol.starts_with("v5."));
    let (writer, mut outgoing) = mpsc::channel(QUEUE_LENGTH);
    let channel = move |number| {
        let (sender, input) = mpsc::channel(1);
        (Some(sender), Channel { input, output: ChannelWriter::WebSocket(number, writer.clone()) })
    };
    let (mut inputs, channels): (Vec<_>, Vec<_>) = (0..count).map(channel).unzip();
    let (mut sink, mut messages) = socket.split();

    let reading = async {
        while let Some(Ok(message)) = messages.next().await {
            match decode(message, base64) {
                Some((CLOSE, payload)) if can_close => {
                    payload.first().and_then(|&number| inputs.get_mut(usize::from(number))?.take());
                }
                Some((number, bytes)) if !bytes.is_empty() => {
                    if let Some(Some(input)) = inputs.get(usize::from(number)) {
                        _ = input.send(bytes).await;
                    }
                }
                _ => {}
            }
        }
    };
    let writing = async move {
        while let Some((number, bytes)) = outgoing.recv().await
            && sink.send(encode(number, &bytes, base64)).await.is_ok()
        {}
        _ = sink.send(Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() }))).await;
    };
    let serving = async {
        tokio::join!(work(channels), writing);
        tokio::time::sleep(LINGER).await;
    };
    tokio::select! {
        () = reading => {}
        () = serving => {}
    }
}

fn encode(number: u8, bytes: &[u8], base64: bool) -> Message {
    if base64 {
        Message::text(format!("{}{}", char::from(b'0'.wrapping_add(number)), STANDARD.encode(bytes)))
    } else {
        Message::binary([&[number], bytes].concat())
    }
}

fn decode(message: Message, base64: bool) -> Option<(u8, Bytes)> {
    let data = matches!(message, Message::Text(_) | Message::Binary(_)).then(|| message.into_data())?;
    let &first = data.first()?;
    if base64 {
        Some((first.wrapping_sub(b'0'), STANDARD.decode(&data[1..]).ok()?.into()))
    } else {
        Some((first, data.slice(1..)))
    }
}
