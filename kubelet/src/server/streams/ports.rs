//! Port forwarding. Each connection has a channel for its data and one for its error.

use std::collections::HashMap;
use std::time::Duration;

use axum::extract::ws::WebSocket;
use axum::http::StatusCode;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use mesolet_runtime::{SandboxId, Tunnel};
use mesolet_spdy::{Session, Stream};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::channel::{Channel, Outlet, feed};
use super::upgrade::{Context, Service};
use super::{OPENING, parameters, websocket};
use crate::server::lookup::Failure;

/// In base64 a channel's number is one character from `0` on, which must be ASCII.
const MAX_WEBSOCKET_PORTS: usize = 40;

pub(super) struct Forwarding {
    pub(super) sandbox: SandboxId,
    pub(super) pod: String,
    /// Only on a WebSocket, which has one connection to each. On SPDY each connection names its own.
    pub(super) ports: Vec<u16>,
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
}

pub(super) fn requested(query: &str, websocket: bool) -> Result<Vec<u16>, Failure> {
    if !websocket {
        return Ok(Vec::new());
    }
    let lists: Vec<_> = parameters(query, "port").collect();
    let ports: Result<Vec<_>, _> = lists.iter().flat_map(|list| list.split(',')).map(port).collect();
    let ports = ports.and_then(|ports| match ports.len() {
        1..=MAX_WEBSOCKET_PORTS => Ok(ports),
        _ => Err(format!("the query parameter \"port\" must name from 1 to {MAX_WEBSOCKET_PORTS} ports")),
    });
    ports.map_err(|message| (StatusCode::BAD_REQUEST, message))
}

impl Service for Forwarding {
    const SPDY: &[&str] = &["portforward.k8s.io"];
    const WEBSOCKET: &[&str] = &["v4.channel.k8s.io", "v4.base64.channel.k8s.io"];

    async fn on_spdy(self, mut session: Session, context: &Context) {
        // The first stream of each pair, by request ID, until the second comes.
        let mut halves: HashMap<String, (Instant, Stream)> = HashMap::new();
        let mut connections = FuturesUnordered::new();
        let mut sweep = tokio::time::interval(OPENING);
        loop {
            let stream = tokio::select! {
                stream = session.accept() => stream,
                Some(()) = connections.next() => continue,
                _ = sweep.tick() => {
                    halves.retain(|_, (since, _)| since.elapsed() < OPENING);
                    continue;
                }
                () = context.idle.expired(Duration::ZERO) => None,
            };
            let Some(stream) = stream else { return };
            let request = header(&stream, "requestid").to_owned();
            let Some((_, other)) = halves.remove(&request) else {
                halves.insert(request, (Instant::now(), stream));
                continue;
            };
            let (data, error) = match (header(&stream, "streamtype"), header(&other, "streamtype")) {
                ("data", "error") => (stream, other),
                ("error", "data") => (other, stream),
                _ => continue,
            };
            context.idle.touch();
            let port = port(header(&data, "port"));
            connections.push(self.connect(port, data.into(), Channel::from(error).into_outlet(), context));
        }
    }

    async fn on_websocket(self, socket: WebSocket, context: &Context) {
        let this = &self;
        let work = |channels: Vec<Channel>| async move {
            let mut channels = channels.into_iter();
            let connections = FuturesUnordered::new();
            for &port in &this.ports {
                let Some((data, error)) = channels.next().zip(channels.next().map(Channel::into_outlet)) else { break };
                // Each channel opens with its port's number.
                for outlet in [&data.output, &error] {
                    outlet.send(port.to_le_bytes().to_vec().into()).await;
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

impl Forwarding {
    async fn connect(&self, port: Result<u16, String>, data: Channel, error: Outlet, context: &Context) {
        let Channel { input, output } = data;
        let forward = async {
            let port = port?;
            let ((fed, to_pod), (from_pod, answers)) = (mpsc::channel(1), mpsc::channel(1));
            let call = context.runtime.forward_port(&self.sandbox, port, Tunnel { to_pod, from_pod });
            let outcome = tokio::select! {
                (outcome, ()) = futures::future::join(call, output.send_all(answers, &context.idle)) => outcome,
                outcome = feed(input, fed, &context.idle) => outcome,
                () = output.closed() => Ok(()),
            };
            outcome.map_err(|cause| format!("error forwarding port {port} to pod {}: {cause}", self.pod))
        };
        let outcome: Result<(), String> = forward.await;
        if let Err(message) = outcome {
            error.send(message.into()).await;
        }
        output.finish().await;
        error.finish().await;
    }
}
