//! The protocol between master and agent. Mesos does not publish its own, so this one is specific to the local Mesos:
//! length-prefixed JSON on an upgraded HTTP connection.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use mesolet_daemon::token::BearerToken;
use mesolet_proto::v1::{
    AgentId, AgentInfo, DrainConfig, ExecutorId, ExecutorInfo, FrameworkId, FrameworkInfo, Resource, Task, TaskId,
    TaskInfo, TaskStatus, executor, scheduler,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_util::codec::LengthDelimitedCodec;

use crate::auth::Credential;
use crate::driver::{Frame, Outbox, next_frame};
use crate::faults::{Delivery, Direction, Faults, Peer};

pub(crate) const PATH: &str = "/link";
pub(crate) const PROTOCOL: &str = "mesolet-link/1";
const MAX_MESSAGE_BYTES: usize = 256 << 20;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum ToMaster {
    Register(Box<Registration>),
    Unregister,
    Update(Box<Update>),
    Exited { framework: FrameworkId, executor: ExecutorId, status: i32 },
    Message { framework: FrameworkId, executor: ExecutorId, message: executor::call::Message },
    Pong,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Registration {
    /// Has an ID unless the agent is new.
    pub info: AgentInfo,
    pub address: SocketAddr,
    pub credential: Option<Credential>,
    /// The agent's resources, with dynamic reservations and volumes.
    pub resources: Vec<Resource>,
    pub frameworks: Vec<FrameworkInfo>,
    pub executors: Vec<ExecutorInfo>,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Update {
    pub framework: FrameworkId,
    pub status: TaskStatus,
    /// When the agent received the status, in seconds since the Unix epoch.
    pub received: f64,
    /// The task's state now, which may be several updates ahead.
    pub latest: i32,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum ToAgent {
    Registered(Registered),
    Launch(Box<Launch>),
    Kill { framework: Box<FrameworkInfo>, kill: executor::event::Kill },
    Acknowledge { framework: FrameworkId, acknowledge: scheduler::call::Acknowledge },
    Message { framework: FrameworkId, message: scheduler::call::Message },
    ShutdownExecutor { framework: FrameworkId, executor: ExecutorId },
    ShutdownFramework(FrameworkId),
    UpdateFramework(Box<FrameworkInfo>),
    Resources(Vec<Resource>),
    Drain(DrainConfig),
    Shutdown(String),
    Ping,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Registered {
    pub id: AgentId,
    /// The agent reconnects if no ping comes within this time.
    pub silence_limit: Duration,
    pub missing: MissingTasks,
}

/// The tasks that the master has on an agent, but that the agent did not list.
pub(crate) type MissingTasks = Vec<(FrameworkInfo, TaskId)>;

/// One task, or one group.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Launch {
    pub framework: FrameworkInfo,
    pub tasks: Vec<TaskInfo>,
    pub grouped: bool,
    /// Whether the master has just set resources aside for the executor.
    pub new_executor: bool,
}

pub(crate) trait LinkMessage: Serialize + DeserializeOwned {
    /// The name that a fault rule's `type` is matched against.
    fn kind(&self) -> &'static str;

    fn frame(&self) -> Frame {
        Frame { kind: self.kind(), bytes: serde_json::to_vec(self).unwrap_or_default().into() }
    }
}

impl LinkMessage for ToMaster {
    fn kind(&self) -> &'static str {
        match self {
            Self::Register(_) => "REGISTER",
            Self::Unregister => "UNREGISTER",
            Self::Update(_) => "UPDATE",
            Self::Exited { .. } => "EXITED",
            Self::Message { .. } => "MESSAGE",
            Self::Pong => "PONG",
        }
    }
}

impl LinkMessage for ToAgent {
    fn kind(&self) -> &'static str {
        match self {
            Self::Registered(_) => "REGISTERED",
            Self::Launch(_) => "LAUNCH",
            Self::Kill { .. } => "KILL",
            Self::Acknowledge { .. } => "ACKNOWLEDGE",
            Self::Message { .. } => "MESSAGE",
            Self::ShutdownExecutor { .. } => "SHUTDOWN_EXECUTOR",
            Self::ShutdownFramework(_) => "SHUTDOWN_FRAMEWORK",
            Self::UpdateFramework(_) => "UPDATE_FRAMEWORK",
            Self::Resources(_) => "RESOURCES",
            Self::Drain(_) => "DRAIN",
            Self::Shutdown(_) => "SHUTDOWN",
            Self::Ping => "PING",
        }
    }
}

pub(crate) async fn connect(master: &str, secret: Option<&BearerToken>) -> io::Result<BufReader<TcpStream>> {
    let stream = TcpStream::connect(master).await?;
    stream.set_nodelay(true)?;
    let host = stream.peer_addr()?;
    let mut stream = BufReader::new(stream);
    let credentials = secret.map(|secret| format!("Authorization: Bearer {}\r\n", secret.as_ref())).unwrap_or_default();
    let upgrade = format!("Connection: upgrade\r\nUpgrade: {PROTOCOL}\r\n");
    let request = format!("GET {PATH} HTTP/1.1\r\nHost: {host}\r\n{upgrade}{credentials}\r\n");
    stream.write_all(request.as_bytes()).await?;
    let mut head = Vec::new();
    let mut limited = (&mut stream).take(4096);
    while !head.ends_with(b"\r\n\r\n") && limited.read_until(b'\n', &mut head).await? > 0 {}
    if head.starts_with(b"HTTP/1.1 101 ") {
        return Ok(stream);
    }
    Err(io::Error::other(match head.starts_with(b"HTTP/1.1 403 ") {
        true => "it answers only root and its own user, on its own machine; give both the same --join-secret-file",
        false => "it is not a `mesolet local master` of this version, which is all this agent can join",
    }))
}

/// Moves messages both ways until the connection breaks or `outbox` is closed and empty.
pub(crate) async fn exchange_messages<M: LinkMessage>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    mut outbox: Outbox,
    faults: &Faults,
    peer: Peer,
    mut deliver: impl FnMut(M),
) {
    let framed = LengthDelimitedCodec::builder().max_frame_length(MAX_MESSAGE_BYTES).new_framed(connection);
    let (mut sink, mut source) = framed.split();
    let reading = async {
        while let Some(bytes) = source.next().await {
            let message: M = serde_json::from_slice(&bytes?)?;
            match faults.apply_rules(Direction::From, peer, message.kind()).await {
                Delivery::Deliver => deliver(message),
                Delivery::Drop => {}
                Delivery::Disconnect => break,
            }
        }
        io::Result::Ok(())
    };
    let writing = async {
        while let Ok(Some(bytes)) = next_frame(&mut outbox, faults, peer).await {
            sink.send(bytes).await?;
        }
        io::Result::Ok(())
    };
    let ended = tokio::select! {
        ended = reading => ended,
        ended = writing => ended,
        () = faults.disconnect_token(peer).cancelled_owned() => Ok(()),
    };
    if let Err(error) = ended {
        tracing::debug!(%error, ?peer, "the link broke");
    }
}
