//! The agent of the local Mesos.
//!
//! | module | job |
//! |---|---|
//! | `core` | The state machine. |
//! | `shell` | Carries out the state machine's actions. |
//! | `http` | The HTTP endpoints. |
//! | `files` | `READ_FILE` and `LIST_FILES`. |
//! | `checkpoint` | What the agent recovers after a restart. |
//! | `container` | One run of an executor. |
//! | `process` | An executor's processes and user. |
//! | `fetch` | The fetcher and its cache. |
//! | `work_dir` | Sandboxes and persistent volumes. |
//! | `settings` | Settings, and the detection of resources. |

mod checkpoint;
mod container;
mod core;
mod fetch;
mod files;
mod http;
mod process;
mod settings;
mod shell;
mod work_dir;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mesolet_daemon::Backoff;
use mesolet_daemon::token::BearerToken;
use mesolet_proto::Encoding;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::checkpoint::Checkpoints;
pub use self::settings::{AgentSettings, AgentTimeouts};
use self::shell::{AgentShell, Lifecycle};
use self::work_dir::WorkDir;
use crate::driver::{Driver, wall_clock};
use crate::faults::{Faults, Peer};
use crate::server::{BoundSocket, RunMode, Server};
use crate::{Error, link};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A running agent. Stopping or dropping it leaves its executors running, for the next agent process to recover.
pub struct Agent {
    driver: Arc<Driver<AgentShell>>,
    lifecycle: watch::Receiver<Lifecycle>,
    server: Server,
    tasks: JoinSet<()>,
}

impl Agent {
    /// Returns once the agent listens. It registers later, when it has recovered and the master answers.
    pub async fn start(settings: AgentSettings) -> Result<Self, Error> {
        Self::start_as(settings, RunMode::Standalone).await
    }

    pub(crate) async fn start_as(settings: AgentSettings, mode: RunMode) -> Result<Self, Error> {
        let dir = std::fs::create_dir_all(&settings.dir).and_then(|()| settings.dir.canonicalize());
        let work_dir = WorkDir(dir.map_err(Error::at(&settings.dir))?);
        let checkpoints = (mode == RunMode::Standalone).then(|| Checkpoints::open(&work_dir.0)).transpose()?;
        work_dir.remove_destroyed_volumes();
        let socket = BoundSocket::bind(settings.listen, settings.hostname.clone(), settings.access.clone()).await?;
        let secret = settings.access.join_secret()?;
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let mut core =
            core::AgentCore::new(settings.info(&socket)?, socket.address, settings.timeouts, wall_clock(), seed);
        if let Some(checkpoints) = &checkpoints {
            checkpoints.restore(&mut core)?;
        }
        let driver = AgentShell::start(core, work_dir, checkpoints, settings.executor_environment);
        let lifecycle = driver.with(|shell| shell.lifecycle.subscribe());
        let faults = Faults::new(&[Peer::Master, Peer::Executor, Peer::Operator]);
        let mut tasks = JoinSet::new();
        tasks.spawn(driver.clone().run_timer());
        tasks.spawn(keep_connected(driver.clone(), lifecycle.clone(), settings.master, secret, faults.clone()));
        let server = socket.serve(http::routes(driver.clone(), faults.clone()), faults);
        Ok(Self { driver, lifecycle, server, tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    pub(crate) async fn registered(&self) {
        _ = self.lifecycle.clone().wait_for(|lifecycle| *lifecycle == Lifecycle::Registered).await;
    }

    /// Unregisters and shuts every executor down. [`Self::ended`] returns when they have exited.
    pub fn shut_down(&self) {
        self.driver.with(|shell| shell.core.shut_down());
    }

    pub(crate) fn abort(&self) {
        self.driver.with(|shell| shell.core.abort());
    }

    /// Waits until the agent has shut down, by request or on the master's order, or cannot write its checkpoints.
    pub async fn ended(&self) -> Result<(), Error> {
        _ = self.lifecycle.clone().wait_for(|lifecycle| *lifecycle == Lifecycle::Ended).await;
        let failure = self
            .driver
            .with(|shell| shell.failure.take().or(shell.core.shutdown_reason.take().map(Error::ShutDownByMaster)));
        failure.map_or(Ok(()), Err)
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.server.stop().await;
        self.driver.with(AgentShell::stop).shutdown().await;
    }
}

async fn keep_connected(
    driver: Arc<Driver<AgentShell>>,
    mut lifecycle: watch::Receiver<Lifecycle>,
    master: String,
    secret: Option<BearerToken>,
    faults: Faults,
) {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
    let mut has_warned = false;
    while lifecycle.wait_for(|lifecycle| *lifecycle == Lifecycle::Unregistered).await.is_ok() {
        let connect = link::connect(&master, secret.as_ref());
        match tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => {
                let (connection, outbox) = driver.with(|shell| {
                    let (connection, outbox) = shell.streams.open(Encoding::Json);
                    shell.core.handle_connected(connection);
                    (connection, outbox)
                });
                let deliver = |message| driver.with(|shell| shell.core.handle_master_message(connection, message));
                link::exchange_messages(stream, outbox, &faults, Peer::Master, deliver).await;
                driver.with(|shell| {
                    shell.streams.close(connection);
                    shell.core.handle_disconnected(connection);
                });
                backoff.reset();
                has_warned = false;
            }
            Err(error) if !has_warned => {
                tracing::warn!("cannot join the master at {master}: {error}; trying until it answers");
                has_warned = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}
