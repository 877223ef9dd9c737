//! The agent of the local Mesos.
//!
//! | module | job |
//! |---|---|
//! | `settings` | Its flags. |
//! | `core` | The state machine. |
//! | `shell` | The HTTP endpoints, and the carrying out of actions. |
//! | `checkpoint` | What the agent recovers after a restart. |
//! | `container` | One run of an executor. |
//! | `process` | An executor's processes and user. |
//! | `isolation` | The isolators `disk/du` and `network/ports`: their settings and their measurements. |
//! | `cgroups` | Each executor's cgroup, for `network/ports`. |
//! | `watch` | Runs those isolators. |
//! | `fetch` | The fetcher and its cache. |
//! | `work_dir` | Sandboxes and persistent volumes, and `READ_FILE` and `LIST_FILES`. |

mod cgroups;
mod checkpoint;
mod container;
mod core;
mod fetch;
mod isolation;
mod process;
mod settings;
mod shell;
mod watch;
mod work_dir;

use std::net::SocketAddr;
use std::time::Duration;

use mesolet_daemon::Backoff;
use mesolet_daemon::token::BearerToken;
use mesolet_proto::Encoding;
use tokio::sync::watch::Receiver;
use tokio::task::JoinSet;

use self::cgroups::CgroupsRoot;
use self::core::{AgentCore, AgentState};
use self::shell::{AgentDriver, AgentShell};
use self::work_dir::WorkDir;
use crate::driver::wall_clock;
use crate::faults::Peer;
use crate::server::{BoundSocket, Server};
use crate::store::RecordStore;
use crate::{Error, ServerSettings, link};

pub use self::isolation::IsolationSettings;
pub use self::settings::{AgentAuth, AgentSettings, AgentTimeouts};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A running agent. Stopping or dropping it leaves its executors running, for the next agent process to recover.
pub struct Agent {
    driver: AgentDriver,
    server: Server,
    tasks: JoinSet<()>,
}

impl Agent {
    /// Returns once the agent listens. It registers later, when it has recovered and the master answers.
    pub async fn start(server: &ServerSettings, settings: AgentSettings) -> Result<Self, Error> {
        let dir = std::fs::create_dir_all(&server.dir).and_then(|()| server.dir.canonicalize());
        let work_dir = WorkDir(dir.map_err(Error::at(&server.dir))?);
        let store = (!server.embedded).then(|| RecordStore::open(work_dir.0.join("meta"))).transpose()?;
        work_dir.remove_destroyed_volumes();
        let socket = BoundSocket::bind(server).await?;
        let secret = server.access.join_secret()?;
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let info = settings.info(&socket, &server.dir)?;
        let (policy, isolators) = (settings.policy(&info, &work_dir.0)?, settings.isolation.isolators(&info)?);
        let realm = settings.operator_realm(&policy.credentials);
        let mut core = AgentCore::new(info, socket.address, &settings, policy, wall_clock(), seed);
        if let Some(store) = &store {
            checkpoint::restore(store, &mut core)?;
        }
        let cgroups = isolators.ports.is_some().then(|| CgroupsRoot::new(&settings.isolation.cgroups_root));
        let driver = AgentShell::start(core, work_dir, cgroups.clone(), store);
        let mut tasks = JoinSet::new();
        tasks.spawn(driver.clone().run_timer());
        if let Some(interval) = isolators.disk_interval {
            tasks.spawn(watch::disk(driver.clone(), interval));
        }
        if let Some(((interval, watched), cgroups)) = isolators.ports.zip(cgroups) {
            tasks.spawn(watch::ports(driver.clone(), interval, watched, cgroups));
        }
        tasks.spawn(keep_connected(driver.clone(), settings.master, secret));
        let server = socket.serve(shell::routes(driver.clone(), realm), driver.faults.clone());
        Ok(Self { driver, server, tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    fn states(&self) -> Receiver<Option<AgentState>> {
        self.driver.with(|shell| shell.state.subscribe())
    }

    pub(crate) async fn registered(&self) {
        _ = self.states().wait_for(|state| matches!(state, Some(AgentState::Running(..)))).await;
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
        _ = self.states().wait_for(Option::is_none).await;
        let (failure, reason) = self.driver.with(|shell| (shell.failure.take(), shell.core.shutdown_reason.take()));
        failure.or(reason.map(Error::ShutDownByMaster)).map_or(Ok(()), Err)
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.server.stop().await;
        self.driver.with(AgentShell::stop).shutdown().await;
    }
}

async fn keep_connected(driver: AgentDriver, master: String, secret: Option<BearerToken>) {
    let mut states = driver.with(|shell| shell.state.subscribe());
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
    let mut has_warned = false;
    let needs_link = |it: &Option<_>| matches!(it, Some(AgentState::Disconnected | AgentState::Registering(..)));
    while states.wait_for(needs_link).await.is_ok() {
        let connect = link::connect(&master, secret.as_ref());
        match tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) => {
                let (connection, outbox) = driver.open(Encoding::Json);
                driver.with(|shell| shell.core.handle_connected(connection));
                let deliver = |message| driver.with(|shell| shell.core.handle_master_message(connection, message));
                link::exchange_messages(stream, outbox, &driver.faults, Peer::Master, deliver).await;
                driver.close(connection);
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
