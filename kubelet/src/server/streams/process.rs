//! Kubernetes's remote command protocols, which exec and attach share.

use std::time::Duration;

use axum::extract::ws::WebSocket;
use axum::http::StatusCode;
use bytes::Bytes;
use futures::future::OptionFuture;
use mesolet_runtime::{ContainerId, Streams, TerminalSize};
use mesolet_spdy::Session;
use serde_json::json;
use tokio::sync::mpsc;

use super::channel::{Channel, Outlet, feed};
use super::upgrade::{Context, Service};
use super::{LINGER, OPENING, parameters, websocket};
use crate::server::lookup::Failure;

/// Their names on SPDY, in the order of their numbers on a WebSocket.
const CHANNELS: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
const LONGEST_SIZE: usize = 1024;

/// The streams that the client asked for.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    stdin: bool,
    stdout: bool,
    stderr: bool,
    pub(super) tty: bool,
}

impl Wanted {
    pub(super) fn parse(query: &str) -> Result<Self, Failure> {
        let [stdin, stdout, stderr, tty] =
            ["input", "output", "error", "tty"].map(|name| parameters(query, name).next().is_some_and(|on| on == "1"));
        let stderr = stderr && !tty;
        if !(stdin || stdout || stderr) {
            return Err((StatusCode::BAD_REQUEST, "you must specify at least 1 of stdin, stdout, stderr".into()));
        }
        Ok(Self { stdin, stdout, stderr, tty })
    }

    fn channels(self, can_resize: bool) -> [bool; 5] {
        [self.stdin, self.stdout, self.stderr, true, self.tty && can_resize]
    }
}

pub(super) struct Process {
    pub(super) container: ContainerId,
    /// `None` to attach.
    pub(super) command: Option<Vec<String>>,
    /// To attach, the container decides this, not the client.
    pub(super) terminal: bool,
    pub(super) wanted: Wanted,
}

impl Service for Process {
    const SPDY: &[&str] = &["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"];
    const WEBSOCKET: &[&str] = &[
        "v5.channel.k8s.io",
        "v4.channel.k8s.io",
        "v4.base64.channel.k8s.io",
        "channel.k8s.io",
        "base64.channel.k8s.io",
    ];

    async fn on_spdy(self, mut session: Session, context: &Context) {
        let mut missing = self.wanted.channels(version(context.protocol) >= 3);
        let mut channels = [const { None }; 5];
        let opening = async {
            while missing.contains(&true) {
                let stream = session.accept().await?;
                let kind = stream.headers.get("streamtype").map_or("", String::as_str);
                if let Some(number) = CHANNELS.iter().position(|name| *name == kind).filter(|&number| missing[number]) {
                    (missing[number], channels[number]) = (false, Some(stream.into()));
                }
            }
            Some(())
        };
        if tokio::time::timeout(OPENING, opening).await == Ok(Some(())) {
            let serving = async {
                self.converse(channels, context).await;
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                () = serving => {}
                () = async { while session.accept().await.is_some() {} } => {}
            }
        }
    }

    async fn on_websocket(self, socket: WebSocket, context: &Context) {
        let work = |channels: Vec<Channel>| async move {
            let mut channels = channels.into_iter();
            let channels = self.wanted.channels(true).map(|wanted| channels.next().filter(|_| wanted));
            // Clients wait for this empty message before they take the connection to be up.
            if let Some(first) = channels[1..].iter().flatten().next() {
                first.output.send(Bytes::new()).await;
            }
            self.converse(channels, context).await;
        };
        websocket::serve(socket, context.protocol, CHANNELS.len() as u8, work).await;
    }
}

impl Process {
    async fn converse(self, channels: [Option<Channel>; 5], context: &Context) {
        let [stdin, stdout, stderr, error, resize] = channels;
        let [stdout, stderr, error] = [stdout, stderr, error].map(|channel| channel.map(Channel::into_outlet));
        let [(stdin, stdin_open), (resize, resize_open)] =
            [stdin, resize].map(|channel| channel.map(|channel| (channel.input, channel.output)).unzip());
        let idle = &context.idle;

        let (stdin, feeding) = stdin
            .map(|from| (from, mpsc::channel(1)))
            .map(|(from, (to, fed))| (fed, feed::<()>(from, to, idle)))
            .unzip();
        let [(to_stdout, sending_stdout), (to_stderr, sending_stderr)] = [&stdout, &stderr].map(|outlet| {
            let (to, from) = mpsc::channel(1);
            outlet.as_ref().map(|outlet| (to, outlet.send_all(from, idle))).unzip()
        });
        let (sizes, terminal) = mpsc::channel(1);
        let streams =
            Streams { stdin, stdout: to_stdout, stderr: to_stderr, terminal: self.terminal.then_some(terminal) };
        let call = async {
            let outcome = match &self.command {
                Some(command) => context.runtime.exec_streaming(&self.container, command, streams).await,
                None => context.runtime.attach(&self.container, streams).await.map(|()| 0),
            };
            outcome.map_err(|error| error.to_string())
        };
        let output =
            futures::future::join3(call, OptionFuture::from(sending_stdout), OptionFuture::from(sending_stderr));
        let input = async {
            tokio::join!(OptionFuture::from(feeding), OptionFuture::from(resize.map(|from| pass_sizes(from, sizes))));
            std::future::pending().await
        };
        let outcome = tokio::select! {
            (outcome, ..) = output => outcome,
            outcome = input => outcome,
            () = idle.expired(Duration::ZERO) => Err(idle.message()),
        };

        let doing = if self.command.is_some() { "executing command in" } else { "attaching to" };
        let outcome = outcome.map_err(|cause| format!("error {doing} container: {cause}"));
        if let Some((error, verdict)) = error.as_ref().zip(verdict(outcome, version(context.protocol))) {
            error.send(verdict.into()).await;
        }
        for outlet in [stdin_open, stdout, stderr, resize_open, error].into_iter().flatten() {
            Outlet::finish(outlet).await;
        }
    }
}

fn version(protocol: &str) -> u32 {
    protocol.strip_prefix('v').and_then(|rest| rest.split('.').next()?.parse().ok()).unwrap_or(1)
}

/// The sizes are JSON objects, one after another, split anywhere.
async fn pass_sizes(mut from: mpsc::Receiver<Bytes>, to: mpsc::Sender<TerminalSize>) {
    let mut unread = Vec::new();
    while unread.len() < LONGEST_SIZE
        && let Some(bytes) = from.recv().await
    {
        unread.extend(bytes);
        let mut sizes = serde_json::Deserializer::from_slice(&unread).into_iter();
        let latest = sizes.by_ref().map_while(Result::ok).last();
        unread = unread[sizes.byte_offset()..].to_vec();
        if let Some(size) = latest {
            let _ = to.send(size).await;
        }
    }
}

/// From version 4 a `Status`; before that, a message if there was a failure.
fn verdict(outcome: Result<i32, String>, version: u32) -> Option<String> {
    let mut status = match outcome {
        Ok(0) => json!({"status": "Success"}),
        Ok(code) => json!({
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "message": format!("command terminated with non-zero exit code: {code}"),
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(cause) => json!({
            "status": "Failure",
            "reason": "InternalError",
            "code": 500,
            "message": format!("Internal error occurred: {cause}"),
            "details": {"causes": [{"message": cause}]},
        }),
    };
    status["metadata"] = json!({});
    if version >= 4 { Some(status.to_string()) } else { status["message"].as_str().map(str::to_owned) }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn sizes(pieces: Vec<String>) -> Vec<(u16, u16)> {
        let ((input, from), (to, mut output)) = (mpsc::channel(16), mpsc::channel::<TerminalSize>(16));
        pieces.into_iter().for_each(|piece| input.try_send(piece.into()).unwrap());
        drop(input);
        pass_sizes(from, to).await;
        std::iter::from_fn(|| output.try_recv().ok()).map(|size| (size.width, size.height)).collect()
    }

    #[tokio::test]
    async fn sizes_are_read_across_messages_and_garbage_is_not_kept() {
        let pieces = [r#"{"Width":80,"#, "\"Height\":24}\n{\"width\"", r#":1,"height":2}"#].map(String::from);
        assert_eq!(sizes(pieces.to_vec()).await, [(80, 24), (1, 2)]);
        assert_eq!(sizes(vec![format!("{{{}", " ".repeat(LONGEST_SIZE)), r#""Width":1,"Height":2}"#.into()]).await, []);
    }

    #[test]
    fn older_protocols_get_a_message_for_a_failure_and_nothing_for_a_success() {
        assert_eq!(verdict(Ok(0), version("v3.channel.k8s.io")), None);
        assert_eq!(verdict(Ok(3), version("")).unwrap(), "command terminated with non-zero exit code: 3");
        assert!(verdict(Ok(0), version("v4.base64.channel.k8s.io")).unwrap().contains("Success"));
    }
}
