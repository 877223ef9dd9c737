//! Starts containers from a second process, so that a start outlives its caller.
//!
//! A runtime cancels a call whose connection closes. containerd then kills the container, which may already have
//! done part of its work, and reports `StartError`; Docker behaves similarly from version 23. So the call is made by
//! this program run again under another name. That process completes each start, whether its parent dies, freezes
//! or gives up waiting, and exits when it has no parent and no start left.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::FuturesUnordered;
use futures::{SinkExt, StreamExt};
use mesolet_config::{Choice, RuntimeKind};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, OnceCell, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::codec::{Framed, LinesCodec};
use tracing::warn;

use crate::deadline::{DEADLINE, with_deadline};
use crate::{ContainerId, Error, Result};

const NAME: &str = "mesolet-starter";
/// The process stays this long after its last start, so that a pod's containers share one.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const QUEUED_CALLS: usize = 64;

static ENABLED: AtomicBool = AtomicBool::new(false);

/// A request holds a container's ID, and the response with the same `number` holds the start's result. Both ends are
/// the same program, so it needs no version.
#[derive(Serialize, Deserialize)]
struct Message<T> {
    number: u64,
    body: T,
}

type QueuedStart = (ContainerId, oneshot::Sender<Result<()>>);

/// A connection to the runtime, on which a container is started directly.
#[async_trait]
pub(crate) trait StartContainer: Send + Sync {
    /// It has no deadline, since dropping the call would cancel the start.
    async fn start(&self, id: &str) -> Result<()>;
}

/// Sends starts to the second process, and spawns that process when needed.
pub(crate) struct Starter {
    kind: RuntimeKind,
    endpoint: String,
    /// Used if the second process cannot be run.
    direct: Box<dyn StartContainer>,
    processes: Mutex<Processes>,
}

#[derive(Default)]
struct Processes {
    current: Option<mpsc::Sender<QueuedStart>>,
    relays: JoinSet<()>,
}

impl Starter {
    pub(crate) fn new(kind: RuntimeKind, endpoint: &str, direct: impl StartContainer + 'static) -> Self {
        Self { kind, endpoint: endpoint.to_owned(), direct: Box::new(direct), processes: Mutex::default() }
    }

    /// Spawns the process early, so that it is ready by the time a container has been created.
    pub(crate) async fn prepare(&self) {
        self.process().await;
    }

    pub(crate) async fn start(&self, id: &ContainerId) -> Result<()> {
        let call = async {
            let (sender, receiver) = oneshot::channel();
            let mut call = (id.clone(), sender);
            // A process that has just gone idle takes no more calls.
            loop {
                let Some(process) = self.process().await else { return self.direct.start(&id.0).await };
                match process.send(call).await {
                    Ok(()) => break,
                    Err(unsent) => call = unsent.0,
                }
            }
            receiver.await.unwrap_or_else(|_| Err(Error::Unavailable(format!("{NAME} died during the start"))))
        };
        let result = with_deadline(DEADLINE, "start a container", call).await;
        if matches!(result, Err(Error::Unavailable(_))) {
            // The process itself may be hung, so later starts get a new one.
            self.processes.lock().await.current = None;
        }
        result
    }

    async fn process(&self) -> Option<mpsc::Sender<QueuedStart>> {
        let mut processes = self.processes.lock().await;
        if ENABLED.load(Ordering::Relaxed) && processes.current.as_ref().is_none_or(mpsc::Sender::is_closed) {
            let warn = |error: &io::Error| warn!("cannot run {NAME}, so a crash would cancel a start: {error}");
            let (child, socket) = self.spawn().inspect_err(warn).ok()?;
            let (sender, calls) = mpsc::channel(QUEUED_CALLS);
            while processes.relays.try_join_next().is_some() {}
            processes.relays.spawn(relay(child, socket, calls));
            processes.current = Some(sender);
        }
        processes.current.clone()
    }

    fn spawn(&self) -> io::Result<(Child, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        // The program's own name may be gone, replaced or in another mount namespace.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).args([self.kind.name(), &self.endpoint]).process_group(0);
        command.stdin(OwnedFd::from(theirs.into_std()?)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok((command.spawn()?, ours))
    }
}

/// Passes calls to one process and its responses back, until it is idle or dead.
async fn relay(mut child: Child, socket: UnixStream, mut calls: mpsc::Receiver<QueuedStart>) {
    let mut socket = Framed::new(socket, LinesCodec::new());
    let (mut pending, mut number, mut open) = (BTreeMap::new(), 0, true);
    while open || !pending.is_empty() {
        tokio::select! {
            call = calls.recv(), if open => match call {
                Some((ContainerId(container), sender)) => {
                    number += 1;
                    pending.insert(number, sender);
                    send(&mut socket, &Message { number, body: container }).await;
                }
                None => open = false,
            },
            response = receive(&mut socket) => match response {
                Some(Message { number, body }) => _ = pending.remove(&number).map(|sender| sender.send(body)),
                None => break,
            },
            () = tokio::time::sleep(IDLE_TIMEOUT), if pending.is_empty() => calls.close(),
        }
    }
    drop((socket, calls, pending));
    _ = child.wait().await;
}

/// A failure means that the other end has gone, which the next read reports.
async fn send(socket: &mut Framed<UnixStream, LinesCodec>, message: &impl Serialize) {
    _ = socket.send(serde_json::to_string(message).unwrap_or_default()).await;
}

/// Cancel-safe.
async fn receive<T: serde::de::DeserializeOwned>(socket: &mut Framed<UnixStream, LinesCodec>) -> Option<Message<T>> {
    serde_json::from_str(&socket.next().await?.ok()?).ok()
}

/// Enables the second process, and serves as that process if this program was run under its name.
pub(crate) fn run_if_starter(
    connect: impl AsyncFn(RuntimeKind, &str) -> Result<Box<dyn StartContainer>>,
) -> Option<ExitCode> {
    ENABLED.store(true, Ordering::Relaxed);
    let mut args = std::env::args_os();
    args.next().filter(|name| name == NAME)?;
    let kind = if args.next()? == RuntimeKind::Docker.name() { RuntimeKind::Docker } else { RuntimeKind::Cri };
    let endpoint = args.next()?.into_string().ok()?;
    // A service manager sends these to every process of the service that it stops.
    _ = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block();
    _ = nix::sys::prctl::set_name(c"mesolet-starter");
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let served = tokio.and_then(|tokio| tokio.block_on(serve(async || connect(kind, &endpoint).await)));
    Some(if served.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn serve(connect: impl AsyncFn() -> Result<Box<dyn StartContainer>>) -> io::Result<()> {
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let mut socket = Framed::new(UnixStream::from_std(socket)?, LinesCodec::new());
    let connection = OnceCell::new();
    let connect = || connection.get_or_try_init(|| with_deadline(DEADLINE, "connect", connect()));
    let start = async |request: Message<String>| {
        let result = async { connect().await?.start(&request.body).await }.await;
        Message { number: request.number, body: result }
    };
    // Connect before the first request arrives. If this fails, that request tries again.
    let mut connecting = FuturesUnordered::from_iter([connect()]);
    let mut starts = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(_) = connecting.next() => {}
            Some(response) = starts.next() => send(&mut socket, &response).await,
            request = receive(&mut socket) => match request {
                Some(request) => starts.push(start(request)),
                None => break,
            },
        }
    }
    drop(connecting);
    starts.count().await;
    Ok(())
}
