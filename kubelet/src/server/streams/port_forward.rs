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

use super::channel::{self, Channel, ChannelWriter, forward_input};
use super::session::{SessionContext, SessionHandler};
use super::{STREAM_CREATION_TIMEOUT, parameters};
use crate::server::handler::{RequestError, RequestResult};

/// In the base64 protocols a channel's number is one ASCII character, counted from `0`. Each port takes two.
const MAX_WEBSOCKET_PORTS: usize = 40;

pub(super) struct PortForward {
    pub(super) sandbox: SandboxId,
    pub(super) pod: String,
    /// Only for a WebSocket, which has one connection to each port. On SPDY each connection names its own port.
    pub(super) ports: Vec<u16>,
}

fn parse_port(text: &str) -> RequestResult<u16> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| RequestError::bad_request(format!("{text:?} is not a port from 1 to 65535")))
}

pub(super) fn requested_ports(query: &str) -> RequestResult<Vec<u16>> {
    let lists: Vec<_> = parameters(query, "port").collect();
    let ports = lists.iter().flat_map(|list| list.split(',')).map(parse_port).collect::<Result<Vec<_>, _>>()?;
    let message = format!("the query parameter \"port\" must name from 1 to {MAX_WEBSOCKET_PORTS} ports");
    if (1..=MAX_WEBSOCKET_PORTS).contains(&ports.len()) { Ok(ports) } else { Err(RequestError::bad_request(message)) }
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
            connections.push(self.connect(port, data.into(), Channel::from(error).output, context));
        }
    }

    async fn serve_websocket(self, socket: WebSocket, context: &SessionContext) {
        let this = &self;
        let work = |channels: Vec<Channel>| async move {
            let mut channels = channels.into_iter();
            let connections = FuturesUnordered::new();
            for &port in &this.ports {
                let Some((data, error)) = channels.next().zip(channels.next().map(|it| it.output)) else { break };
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
        channel::serve_websocket(socket, context.protocol, 2 * self.ports.len() as u8, work).await;
    }
}

fn header<'a>(stream: &'a Stream, name: &str) -> &'a str {
    stream.headers.get(name).map_or("", String::as_str)
}

impl PortForward {
    async fn connect(&self, port: RequestResult<u16>, data: Channel, error: ChannelWriter, context: &SessionContext) {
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
            let failed = |cause| format!("error forwarding port {port} to pod {}: {cause}", self.pod);
            result.map_err(|cause| RequestError::internal(failed(cause)))
        };
        if let Err(cause) = forward.await {
            error.send(Bytes::from(cause.to_string())).await;
        }
        output.finish().await;
        error.finish().await;
    }
}
