//! Kubernetes's remote command protocols, which exec and attach share.

use std::time::Duration;

use axum::extract::ws::WebSocket;
use bytes::Bytes;
use futures::future::OptionFuture;
use mesolet_runtime::{ContainerId, Streams, TerminalSize};
use mesolet_spdy::Session;
use serde_json::json;
use tokio::sync::mpsc;

use super::channel::{self, Channel, ChannelWriter, forward_input};
use super::session::{SessionContext, SessionHandler};
use super::{LINGER, STREAM_CREATION_TIMEOUT, parameters};
use crate::server::handler::{RequestError, RequestResult};

/// The channels' names on SPDY, in the order of their numbers on a WebSocket.
const CHANNELS: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
pub(super) const RESIZE: usize = 4;
const MAX_RESIZE_MESSAGE: usize = 1024;

/// Which of [`CHANNELS`] the client will open. It opens [`RESIZE`] if it wants a terminal.
pub(super) fn requested_channels(query: &str) -> RequestResult<[bool; 5]> {
    let flag = |name| parameters(query, name).next().is_some_and(|on| on == "1");
    let (stdin, stdout, stderr) = (flag("input"), flag("output"), flag("error") && !flag("tty"));
    if !(stdin || stdout || stderr) {
        return Err(RequestError::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    Ok([stdin, stdout, stderr, true, flag("tty")])
}

pub(super) struct RemoteCommand {
    pub(super) container: ContainerId,
    /// `None` to attach.
    pub(super) command: Option<Vec<String>>,
    /// For attach, the container's spec decides this, not the client.
    pub(super) terminal: bool,
    pub(super) channels: [bool; 5],
}

impl SessionHandler for RemoteCommand {
    const SPDY_PROTOCOLS: &[&str] = &["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"];
    const WEBSOCKET_PROTOCOLS: &[&str] = &[
        "v5.channel.k8s.io",
        "v4.channel.k8s.io",
        "v4.base64.channel.k8s.io",
        "channel.k8s.io",
        "base64.channel.k8s.io",
    ];

    async fn serve_spdy(self, mut session: Session, context: &SessionContext) {
        let (mut missing, mut channels) = (self.channels, [const { None }; 5]);
        missing[RESIZE] &= protocol_version(context.protocol) >= 3;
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
        if tokio::time::timeout(STREAM_CREATION_TIMEOUT, opening).await == Ok(Some(())) {
            let serving = async {
                self.run(channels, context).await;
                tokio::time::sleep(LINGER).await;
            };
            tokio::select! {
                () = serving => {}
                () = async { while session.accept().await.is_some() {} } => {}
            }
        }
    }

    async fn serve_websocket(self, socket: WebSocket, context: &SessionContext) {
        let work = |channels: Vec<Channel>| async move {
            let mut channels = channels.into_iter();
            let channels = self.channels.map(|is_used| channels.next().filter(|_| is_used));
            // Clients wait for this empty message before they consider the connection established.
            if let Some(first) = channels[1..].iter().flatten().next() {
                first.output.send(Bytes::new()).await;
            }
            self.run(channels, context).await;
        };
        channel::serve_websocket(socket, context.protocol, CHANNELS.len() as u8, work).await;
    }
}

impl RemoteCommand {
    async fn run(self, channels: [Option<Channel>; 5], context: &SessionContext) {
        let [stdin, stdout, stderr, error, resize] = channels;
        let [stdout, stderr, error] = [stdout, stderr, error].map(|channel| channel.map(|channel| channel.output));
        let [(stdin, stdin_writer), (resize, resize_writer)] =
            [stdin, resize].map(|channel| channel.map(|channel| (channel.input, channel.output)).unzip());
        let idle = &context.idle;

        let (to_stdin, from_stdin) = mpsc::channel(1);
        let (stdin, forwarding_stdin) =
            stdin.map(|from| (from_stdin, forward_input::<()>(from, to_stdin, idle))).unzip();
        let [(to_stdout, sending_stdout), (to_stderr, sending_stderr)] = [&stdout, &stderr].map(|writer| {
            let (to, from) = mpsc::channel(1);
            writer.as_ref().map(|writer| (to, writer.send_all(from, idle))).unzip()
        });
        let (sizes, terminal) = mpsc::channel(1);
        let streams =
            Streams { stdin, stdout: to_stdout, stderr: to_stderr, terminal: self.terminal.then_some(terminal) };
        let call = async {
            match &self.command {
                Some(command) => context.runtime.exec_streaming(&self.container, command, streams).await,
                None => context.runtime.attach(&self.container, streams).await.map(|()| 0),
            }
        };
        let output =
            futures::future::join3(call, OptionFuture::from(sending_stdout), OptionFuture::from(sending_stderr));
        let input = async {
            let forwarding_resizes = resize.map(|from| forward_resizes(from, sizes));
            tokio::join!(OptionFuture::from(forwarding_stdin), OptionFuture::from(forwarding_resizes));
            std::future::pending().await
        };
        let result = tokio::select! {
            (result, ..) = output => result.map_err(RequestError::internal),
            never = input => never,
            () = idle.expired(Duration::ZERO) => Err(idle.error()),
        };

        let action = if self.command.is_some() { "executing command in" } else { "attaching to" };
        if let Some(error) = &error
            && let Some(message) = final_message(result, action, protocol_version(context.protocol))
        {
            error.send(message.into()).await;
        }
        for writer in [stdin_writer, stdout, stderr, resize_writer, error].into_iter().flatten() {
            ChannelWriter::finish(writer).await;
        }
    }
}

fn protocol_version(protocol: &str) -> u32 {
    protocol.strip_prefix('v').and_then(|rest| rest.split('.').next()?.parse().ok()).unwrap_or(1)
}

/// The sizes are a sequence of JSON objects, which may be split across messages at any byte.
async fn forward_resizes(mut from: mpsc::Receiver<Bytes>, to: mpsc::Sender<TerminalSize>) {
    let mut unread = Vec::new();
    while unread.len() < MAX_RESIZE_MESSAGE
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

/// The message for the error channel: a `Status` from protocol version 4, and before that plain text, only on failure.
fn final_message(result: RequestResult<i32>, action: &str, version: u32) -> Option<String> {
    let mut status = match result {
        Ok(0) => json!({"status": "Success"}),
        Ok(code) => json!({
            "status": "Failure",
            "reason": "NonZeroExitCode",
            "message": format!("command terminated with non-zero exit code: {code}"),
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(error) => {
            let cause = format!("error {action} container: {error}");
            json!({
                "status": "Failure",
                "reason": "InternalError",
                "code": 500,
                "message": format!("Internal error occurred: {cause}"),
                "details": {"causes": [{"message": cause}]},
            })
        }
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
        forward_resizes(from, to).await;
        std::iter::from_fn(|| output.try_recv().ok()).map(|size| (size.width, size.height)).collect()
    }

    #[tokio::test]
    async fn sizes_are_read_across_messages() {
        let pieces = [r#"{"Width":80,"#, "\"Height\":24}\n{\"width\"", r#":1,"height":2}"#].map(String::from);
        assert_eq!(sizes(pieces.to_vec()).await, [(80, 24), (1, 2)]);
    }

    #[tokio::test]
    async fn an_overlong_size_is_dropped() {
        assert_eq!(
            sizes(vec![format!("{{{}", " ".repeat(MAX_RESIZE_MESSAGE)), r#""Width":1,"Height":2}"#.into()]).await,
            []
        );
    }

    #[test]
    fn older_protocols_get_a_message_for_a_failure_and_nothing_for_a_success() {
        assert_eq!(final_message(Ok(0), "", protocol_version("v3.channel.k8s.io")), None);
        assert_eq!(
            final_message(Ok(3), "", protocol_version("")).unwrap(),
            "command terminated with non-zero exit code: 3"
        );
        assert!(final_message(Ok(0), "", protocol_version("v4.base64.channel.k8s.io")).unwrap().contains("Success"));
    }
}
