//! Kubernetes's channels on a WebSocket: each message starts with the number of its channel.

use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use tokio::sync::mpsc;

use super::LINGER;
use super::channel::{Channel, ChannelWriter};

/// In version 5, a message on this channel closes the channel that it names.
const CLOSE: u8 = 255;
const QUEUE_LENGTH: usize = 4;

/// Runs `work` on `count` channels, until it ends or the client disconnects.
pub(super) async fn serve<F: Future<Output = ()>>(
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
                        let _ = input.send(bytes).await;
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
        let _ = sink.send(Message::Close(Some(CloseFrame { code: close_code::NORMAL, reason: "".into() }))).await;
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
