//! Port forwarding. Each connection has a channel for its data and one for its error.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::ws::WebSocket;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mesolet_runtime::{SandboxId, Tunnel};
use mesolet_spdy::{Session, Stream};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::channel::{Channel, ChannelWriter, forward_input};
use super::upgrade::{SessionContext, SessionHandler};
use super::{STREAM_CREATION_TIMEOUT, parameters, websocket};
use crate::server::error::RequestError;

/// In the base64 protocols a channel's number is one ASCII character, counted from `0`. Each port takes two.
const MAX_WEBSOCKET_PORTS: usize = 40;

pub(super) struct PortForward {
    pub(super) sandbox: SandboxId,
    pub(super) pod: String,
    /// Only for a WebSocket, which has one connection to each port. On SPDY each connection names its own port.
    pub(super) ports: Vec<u16>,
}

fn parse_port(text: &str) -> Result<u16, RequestError> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| RequestError::InvalidPort(text.to_owned()))
}

pub(super) fn requested_ports(query: &str, is_websocket: bool) -> Result<Vec<u16>, RequestError> {
    if !is_websocket {
        return Ok(Vec::new());
    }
    let lists: Vec<_> = parameters(query, "port").collect();
    let ports = lists.iter().flat_map(|list| list.split(',')).map(parse_port).collect::<Result<Vec<_>, _>>()?;
    match ports.len() {
        1..=MAX_WEBSOCKET_PORTS => Ok(ports),
        _ => Err(RequestError::PortCount { max: MAX_WEBSOCKET_PORTS }),
    }
}

impl SessionHandler for PortForward {
    const SPDY_PROTOCOLS: &[&str] = &["portforward.k8s.io"];
    const WEBSOCKET_PROTOCOLS: &[&str] = &["v4.channel.k8s.io", "v4.base64.channel.k8s.io"];

    async fn serve_spdy(self, mut session: Session, context: &SessionContext) {
        // The first stream of each pair, by request ID, until the second comes.
        let mut unpaired: HashMap<String, (Instant, Stream)> = HashMap::new();
        let mut connections = FuturesUnordered::new();
        let mut expiry = tokio::time::interval(STREAM_CREATION_TIMEOUT);
        loop {
            let stream = tokio::select! {
                stream = session.accept() => stream,
                Some(()) = connections.next() => continue,
                _ = expiry.tick() => {
                    unpaired.retain(|_, (since, _)| since.elapsed() < STREAM_CREATION_TIMEOUT);
                    continue;
                }
                () = context.idle.expired(Duration::ZERO) => None,
            };
            let Some(stream) = stream else { return };
            let request = header(&stream, "requestid").to_owned();
            let Some((_, other)) = unpaired.remove(&request) else {
                unpaired.insert(request, (Instant::now(), stream));
                continue;
            };
            let (data, error) = match (header(&stream, "streamtype"), header(&other, "streamtype")) {
                ("data", "error") => (stream, other),
                ("error", "data") => (other, stream),
                _ => continue,
            };
            context.idle.reset();
            let port = parse_port(header(&data, "port"));
            connections.push(self.connect(port, data.into(), Channel::from(error).into_writer(), context));
        }
    }

    async fn serve_websocket(self, socket: WebSocket, context: &SessionContext) {
        let this = &self;
        let work = |channels: Vec<Channel>| async move {
            let mut channels = channels.into_iter();
            let connections = FuturesUnordered::new();
            for &port in &this.ports {
                let Some((data, error)) = channels.next().zip(channels.next().map(Channel::into_writer)) else { break };
                // Each channel's first message is its port number.
                for writer in [&data.output, &error] {
                    writer.send(port.to_le_bytes().to_vec().into()).await;
                }
                connections.push(this.connect(Ok(port), data, error, context));
            }
            tokio::select! {
                () = connections.collect::<()>() => {}
                () = context.idle.expired(Duration::ZERO) => {}
            }
        };
        websocket::serve(socket, context.protocol, 2 * self.ports.len() as u8, work).await;
    }
}

fn header<'a>(stream: &'a Stream, name: &str) -> &'a str {
    stream.headers.get(name).map_or("", String::as_str)
}

impl PortForward {
    async fn connect(
        &self,
        port: Result<u16, RequestError>,
        data: Channel,
        error: ChannelWriter,
        context: &SessionContext,
    ) {
        let Channel { input, output } = data;
        let forward = async {
            let port = port?;
            let ((input_sender, to_pod), (from_pod, replies)) = (mpsc::channel(1), mpsc::channel(1));
            let call = context.runtime.forward_port(&self.sandbox, port, Tunnel { to_pod, from_pod });
            let result = tokio::select! {
                (result, ()) = futures::future::join(call, output.send_all(replies, &context.idle)) => result,
                result = forward_input(input, input_sender, &context.idle) => result,
                () = output.closed() => Ok(()),
            };
            result.map_err(|cause| RequestError::PortForward { port, pod: self.pod.clone(), cause })
        };
        if let Err(cause) = forward.await {
            error.send(Bytes::from(cause.to_string())).await;
        }
        output.finish().await;
        error.finish().await;
    }
}
