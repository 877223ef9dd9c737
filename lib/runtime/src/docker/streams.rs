//! Exec, attach and port-forward on Docker.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use async_trait::async_trait;
use bollard::models::ExecConfig;
use bollard::query_parameters::{ResizeContainerTTYOptions, ResizeExecOptions};
use bytes::Bytes;
use futures::future::{self, OptionFuture};
use nix::sched::{CloneFlags, setns};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::Docker;
use super::client::from_api;
use super::exec::exec_config;
use super::inspect::{self, running_pid};
use crate::deadline::{DEADLINE, RETRY_PERIOD, with_deadline};
use crate::streams::{UpgradedConnection, stream_error, with_background};
use crate::{ContainerId, Error, Result, SandboxId, StreamService, Streams, Tunnel};

const CHUNK_SIZE: usize = 32 * 1024;
/// The memory that a queued chunk takes on top of its payload.
const CHUNK_OVERHEAD: usize = 64;
const STDOUT: u8 = 1;
/// Two seconds after a command ends, Docker drops the output that a slow reader has not yet made room for. So at
/// that point this much, all that Docker's buffers can hold, is read ahead.
const READ_AHEAD_AT_EXIT: usize = 16 << 20;
/// Docker cannot be told to have no detach keys, and its default holds back every Ctrl-P.
const DETACH_KEYS: &str = "ctrl-^,ctrl-_,ctrl-^,ctrl-_,ctrl-^,ctrl-_,ctrl-@,ctrl-_";

#[async_trait]
impl StreamService for Docker {
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32> {
        let config = ExecConfig {
            tty: Some(streams.terminal.is_some()),
            attach_stdin: Some(streams.stdin.is_some()),
            detach_keys: Some(DETACH_KEYS.into()),
            ..exec_config(command)
        };
        let start = async {
            let exec = self.api.create_exec(&id.0, config).await.map_err(from_api)?.id;
            // This `Tty` only turns the framing off; the process has its terminal either way.
            let body = r#"{"Tty": false}"#;
            let connection = self.dialer.upgrade(&self.api, &format!("/exec/{exec}/start"), body).await?;
            Ok((exec, connection))
        };
        let (exec, connection) = with_deadline(DEADLINE, "run a command", start).await?;
        let resize = |w, h| self.api.resize_exec(&exec, ResizeExecOptions { w, h });
        let has_ended = || async { self.api.inspect_exec(&exec).await.is_ok_and(|it| it.exit_code.is_some()) };
        copy_streams(connection, true, streams, resize, has_ended).await?;
        let code = with_deadline(DEADLINE, "give an exit code", self.exit_code(&exec)).await?;
        code.ok_or_else(|| Error::Failed(format!("cannot start {:?}", command.first().map_or("", String::as_str))))
    }

    async fn attach(&self, id: &ContainerId, streams: Streams) -> Result<()> {
        let start = async {
            // Docker would wait for a container that has ended to start again.
            let details = inspect::container(&self.api, &id.0).await?.filter(|details| running_pid(details).is_some());
            let config = details.ok_or_else(|| Error::Failed(format!("the container {id} is not running")))?.config;
            let (stdin, keys) = (streams.stdin.is_some(), DETACH_KEYS.replace('^', "%5E"));
            let path = format!("/containers/{id}/attach?stream=1&stdout=1&stderr=1&stdin={stdin}&detachKeys={keys}");
            Ok((config.and_then(|config| config.tty) == Some(true), self.dialer.upgrade(&self.api, &path, "").await?))
        };
        let (tty, connection) = with_deadline(DEADLINE, "attach", start).await?;
        let resize = |w, h| self.api.resize_container_tty(&id.0, ResizeContainerTTYOptions { w, h });
        copy_streams(connection, !tty, streams, resize, || future::ready(false)).await
    }

    async fn forward_port(&self, id: &SandboxId, port: u16, tunnel: Tunnel) -> Result<()> {
        let details = with_deadline(DEADLINE, "inspect a sandbox", inspect::container(&self.api, &id.0)).await?;
        let not_running = || Error::Failed(format!("the sandbox {id} is not running"));
        let pid = details.as_ref().and_then(running_pid).ok_or_else(not_running)?;
        let failed = |error| Error::Failed(format!("cannot connect to localhost:{port} in the pod: {error}"));
        let (mut reader, writer) = dial(id, pid, port).await.map_err(failed)?.into_split();
        // A reset by the server counts as a normal close.
        let receive = async {
            while let Ok(Some(chunk)) = read_chunk(&mut reader, u64::MAX).await
                && tunnel.from_pod.send(chunk).await.is_ok()
            {}
        };
        with_background(receive, send(tunnel.to_pod, writer)).await;
        Ok(())
    }
}

/// `resize` takes a width and a height. `has_ended` tells whether the process is gone and Docker is about to drop what
/// is left of its output.
async fn copy_streams<F: Future, G: Future<Output = bool>>(
    connection: UpgradedConnection,
    framed: bool,
    streams: Streams,
    resize: impl Fn(i32, i32) -> F,
    has_ended: impl Fn() -> G,
) -> Result<()> {
    let (reader, writer) = tokio::io::split(connection);
    let Streams { stdin, stdout, stderr, terminal } = streams;
    let capacity = Semaphore::new(2 * (CHUNK_SIZE + CHUNK_OVERHEAD));
    // Bounded by `capacity`.
    let (queue, mut queued) = mpsc::unbounded_channel::<(u8, Bytes)>();
    let deliver = async {
        while let Some((kind, chunk)) = queued.recv().await {
            let length = chunk.len() + CHUNK_OVERHEAD;
            if let Some(to) = if kind == STDOUT { &stdout } else { &stderr } {
                to.send(chunk).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
            capacity.add_permits(length);
        }
        Ok(())
    };
    let read_ahead_at_exit = async {
        // Newer versions of Docker do not respond during those two seconds.
        while !(capacity.available_permits() < CHUNK_SIZE + CHUNK_OVERHEAD
            && tokio::time::timeout(4 * RETRY_PERIOD, has_ended()).await != Ok(false))
        {
            tokio::time::sleep(RETRY_PERIOD).await;
        }
        capacity.add_permits(READ_AHEAD_AT_EXIT);
    };
    let sizes = terminal.map(|mut sizes| async move {
        while let Some(size) = sizes.recv().await {
            // A resize fails only if the process has ended, which the end of its output reports.
            let _ = tokio::time::timeout(DEADLINE, resize(size.width.into(), size.height.into())).await;
        }
    });
    let read = async {
        match read_output(reader, framed, &capacity, queue).await {
            // That is how Docker's end of the connection closes if the process left input unread.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => Ok(()),
            outcome => outcome,
        }
    };
    let stdin = OptionFuture::from(stdin.map(|stdin| send(stdin, writer)));
    let background = future::join3(stdin, OptionFuture::from(sizes), read_ahead_at_exit);
    with_background(future::try_join(read, deliver), background).await.map(drop).map_err(stream_error)
}

/// Queues each chunk with the number of its stream, once there is room for it.
async fn read_output(
    mut reader: impl AsyncRead + Unpin,
    framed: bool,
    capacity: &Semaphore,
    queue: mpsc::UnboundedSender<(u8, Bytes)>,
) -> io::Result<()> {
    let (mut kind, mut left) = (STDOUT, if framed { 0 } else { u64::MAX });
    loop {
        while left == 0 {
            let mut head = [0; 8];
            if reader.read(&mut head[..1]).await? == 0 {
                return Ok(());
            }
            reader.read_exact(&mut head[1..]).await?;
            let [number, _, _, _, length @ ..] = head;
            (kind, left) = (number, u32::from_be_bytes(length).into());
        }
        let Some(chunk) = read_chunk(&mut reader, left).await? else { return Ok(()) };
        left -= chunk.len() as u64;
        capacity.acquire_many((chunk.len() + CHUNK_OVERHEAD) as u32).await.map_err(io::Error::other)?.forget();
        let _ = queue.send((kind, chunk));
    }
}

/// `None` at the end of the stream.
async fn read_chunk(from: &mut (impl AsyncRead + Unpin), limit: u64) -> io::Result<Option<Bytes>> {
    let mut chunk = vec![0; limit.min(CHUNK_SIZE as u64) as usize];
    let length = from.read(&mut chunk).await?;
    Ok((length > 0).then(|| Bytes::copy_from_slice(&chunk[..length])))
}

async fn send(mut from: mpsc::Receiver<Bytes>, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    while let Some(bytes) = from.recv().await {
        to.write_all(&bytes).await?;
        to.flush().await?;
    }
    to.shutdown().await
}

/// Connects to the loopback interface of the sandbox whose process is `pid`.
async fn dial(id: &SandboxId, pid: i64, port: u16) -> io::Result<TcpStream> {
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    if !fs::read_to_string(format!("/proc/{pid}/cgroup"))?.contains(&id.0) {
        return Err(io::Error::other("its sandbox is not visible from mesolet's PID namespace"));
    }
    // A socket stays in the namespace in which it was created. The thread does too, so it must not come from a pool.
    let (sender, sockets) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        sender.send(setns(namespace, CloneFlags::CLONE_NEWNET).map(|()| (TcpSocket::new_v4(), TcpSocket::new_v6())))
    })?;
    let (v4, v6) = sockets.await.map_err(io::Error::other)??;
    let connect = async {
        match (v4?.connect((Ipv4Addr::LOCALHOST, port).into()).await, v6) {
            (Err(error), Ok(v6)) => v6.connect((Ipv6Addr::LOCALHOST, port).into()).await.or(Err(error)),
            (outcome, _) => outcome,
        }
    };
    let connection = tokio::time::timeout(DEADLINE, connect).await??;
    connection.set_nodelay(true)?;
    Ok(connection)
}
