//! Exec, attach and port-forward on CRI: the runtime hands out a URL, and serves SPDY there.

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::OptionFuture;
use http::{Request, Uri, header};
use mesolet_spdy::{PROTOCOL_HEADER, Session, Stream, UPGRADE};
use serde_json::Value;
use tokio::sync::mpsc;

use super::Cri;
use super::api::{call, v1};
use crate::deadline::{DEADLINE, with_deadline};
use crate::streams::{MAX_ERROR_BYTES, dial_tcp, upgrade, with_background};
use crate::{ContainerId, Error, Result, SandboxId, StreamService, Streams, TerminalSize, Tunnel};

#[async_trait]
impl StreamService for Cri {
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32> {
        let [stdin, stdout, stderr, tty] = requested(&streams);
        let request = v1::ExecRequest { container_id: id.0.clone(), cmd: command.to_vec(), tty, stdin, stdout, stderr };
        copy_streams(&call("run a command", self.connection.runtime().exec(request)).await?.url, streams).await
    }

    async fn attach(&self, id: &ContainerId, streams: Streams) -> Result<()> {
        let [stdin, stdout, stderr, tty] = requested(&streams);
        let request = v1::AttachRequest { container_id: id.0.clone(), stdin, tty, stdout, stderr };
        copy_streams(&call("attach", self.connection.runtime().attach(request)).await?.url, streams).await.map(drop)
    }

    async fn forward_port(&self, id: &SandboxId, port: u16, tunnel: Tunnel) -> Result<()> {
        let request = v1::PortForwardRequest { pod_sandbox_id: id.0.clone() };
        let url = call("forward a port", self.connection.runtime().port_forward(request)).await?.url;
        let mut session = connect(&url, "portforward.k8s.io").await?;
        let port = port.to_string();
        let headers = |kind| [("streamtype", kind), ("port", port.as_str()), ("requestid", "0")];
        let mut errors = session.open(&headers("error")).await.map_err(|_| closed_early())?;
        errors.output.finish().await;
        let Stream { input, mut output, .. } = session.open(&headers("data")).await.map_err(|_| closed_early())?;
        let receiving = async { tokio::join!(read_error_stream(errors), receive(input, tunnel.from_pod)).0 };
        let error = with_background(receiving, send(tunnel.to_pod, &mut output)).await;
        if error.is_empty() { Ok(()) } else { Err(Error::Failed(String::from_utf8_lossy(&error).into_owned())) }
    }
}

/// Whether stdin, stdout, stderr and a terminal are requested.
fn requested(streams: &Streams) -> [bool; 4] {
    let tty = streams.terminal.is_some();
    [streams.stdin.is_some(), streams.stdout.is_some(), streams.stderr.is_some() && !tty, tty]
}

async fn connect(url: &str, protocol: &str) -> Result<Session> {
    let uri: Option<Uri> = url.parse().ok().filter(|uri: &Uri| uri.scheme_str() == Some("http"));
    let Some((authority, path)) = uri.as_ref().and_then(|uri| uri.authority().zip(uri.path_and_query())) else {
        let advice = "let it serve them on loopback, without TLS";
        return Err(Error::Failed(format!("the runtime does not serve streams over plain HTTP; {advice}")));
    };
    let open = async {
        let socket = dial_tcp(authority.as_str()).await?;
        let request = Request::builder().uri(path.as_str()).header(header::HOST, authority.as_str());
        upgrade(socket, request.header(PROTOCOL_HEADER, protocol), UPGRADE, String::new()).await
    };
    with_deadline(DEADLINE, "open a stream", open).await.map(Session::client)
}

/// Returns the exit code.
async fn copy_streams(url: &str, streams: Streams) -> Result<i32> {
    let [stdin, stdout, stderr, tty] = requested(&streams);
    let mut session = connect(url, "v4.channel.k8s.io").await?;
    let errors = session.open(&[("streamtype", "error")]).await.map_err(|_| closed_early())?;
    let mut open = async |is_requested: bool, kind: &'static str| match is_requested {
        true => session.open(&[("streamtype", kind)]).await.map(Some).map_err(|_| closed_early()),
        false => Ok(None),
    };
    let (mut stdin, stdout) = (open(stdin, "stdin").await?, open(stdout, "stdout").await?);
    let (stderr, resize) = (open(stderr, "stderr").await?, open(tty, "resize").await?);

    let output = |stream: Option<Stream>, to: Option<mpsc::Sender<Bytes>>| {
        OptionFuture::from(stream.zip(to).map(|(stream, to)| async move {
            let Stream { input, output: _open, .. } = stream;
            receive(input, to).await;
        }))
    };
    let receiving = async {
        tokio::join!(read_error_stream(errors), output(stdout, streams.stdout), output(stderr, streams.stderr)).0
    };
    let input = OptionFuture::from(streams.stdin.zip(stdin.as_mut()).map(|(from, to)| send(from, &mut to.output)));
    let sizes = OptionFuture::from(streams.terminal.zip(resize.as_ref()).map(|(from, to)| send_sizes(from, to)));
    exit_code(&with_background(receiving, futures::future::join(input, sizes)).await)
}

async fn send(mut from: mpsc::Receiver<Bytes>, to: &mut mesolet_spdy::Writer) {
    while let Some(bytes) = from.recv().await
        && to.send(bytes).await.is_ok()
    {}
    to.finish().await;
}

async fn send_sizes(mut from: mpsc::Receiver<TerminalSize>, to: &Stream) {
    while let Some(size) = from.recv().await
        && to.output.send(format!("{}\n", serde_json::json!(size)).into()).await.is_ok()
    {}
}

async fn receive(mut from: mpsc::Receiver<Bytes>, to: mpsc::Sender<Bytes>) {
    while let Some(bytes) = from.recv().await
        && to.send(bytes).await.is_ok()
    {}
}

async fn read_error_stream(mut errors: Stream) -> Vec<u8> {
    let mut text = Vec::new();
    while let Some(bytes) = errors.input.recv().await {
        text.extend(bytes.iter().take(MAX_ERROR_BYTES - text.len()));
    }
    text
}

/// The error stream carries a Kubernetes `Status`.
fn exit_code(error_stream: &[u8]) -> Result<i32> {
    let status: Value = serde_json::from_slice(error_stream).map_err(|_| closed_early())?;
    if status["status"] == "Success" {
        return Ok(0);
    }
    let mut causes = status["details"]["causes"].as_array().into_iter().flatten();
    let code =
        causes.find(|cause| cause["reason"] == "ExitCode").and_then(|cause| cause["message"].as_str()?.parse().ok());
    code.ok_or_else(|| {
        let message = status["message"].as_str().unwrap_or("the runtime gave no reason");
        let wrappers =
            ["Internal error occurred: ", "error executing command in container: ", "error attaching to container: "];
        Error::Failed(wrappers.iter().fold(message, |message, wrapper| message.trim_start_matches(wrapper)).to_owned())
    })
}

fn closed_early() -> Error {
    Error::Unavailable("the container runtime closed the stream without saying why".into())
}
