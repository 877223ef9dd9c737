//! The agent of the local Mesos, and its settings.
//!
//! | module | job |
//! |---|---|
//! | `core` | The state machine. |
//! | `shell` | The HTTP endpoints, and the carrying out of actions. |
//! | `checkpoint` | What the agent recovers after a restart. |
//! | `container` | One run of an executor. |
//! | `process` | An executor's processes and user. |
//! | `fetch` | The fetcher and its cache. |
//! | `work_dir` | Sandboxes and persistent volumes, and `READ_FILE` and `LIST_FILES`. |

mod checkpoint;
mod container;
mod core;
mod fetch;
mod process;
mod shell;
mod work_dir;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use mesolet_daemon::Backoff;
use mesolet_daemon::token::BearerToken;
use mesolet_proto::Encoding;
use mesolet_proto::resources::{CPUS, DISK, MEM, PORTS, Resources, Scalar, parse_attributes, parse_resources};
use mesolet_proto::v1::{AgentInfo, Resource};
use nix::unistd::{SysconfVar, sysconf};
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::core::{AgentCore, AgentState};
use self::shell::{AgentDriver, AgentShell};
use self::work_dir::WorkDir;
use crate::driver::wall_clock;
use crate::faults::Peer;
use crate::server::{BoundSocket, Server};
use crate::store::RecordStore;
use crate::{Error, ServerSettings, link};

const MAX_REREGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);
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
        let mut core =
            AgentCore::new(settings.info(&socket, &server.dir)?, socket.address, &settings, wall_clock(), seed);
        if let Some(store) = &store {
            checkpoint::restore(store, &mut core)?;
        }
        let driver = AgentShell::start(core, work_dir, store);
        let mut tasks = JoinSet::new();
        tasks.spawn(driver.clone().run_timer());
        tasks.spawn(keep_connected(driver.clone(), settings.master, secret));
        let server = socket.serve(shell::routes(driver.clone()), driver.faults.clone());
        Ok(Self { driver, server, tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    fn states(&self) -> watch::Receiver<Option<AgentState>> {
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

/// Each field corresponds to a flag of `mesos-agent`.
#[derive(Clone, Debug, Default)]
pub struct AgentSettings {
    /// `host:port`.
    pub master: String,
    /// `cpus:1.5;mem:700`. Any of cpus, mem, disk and ports that is not named is detected.
    pub resources: String,
    /// `rack:r1;slots:[1-4]`.
    pub attributes: String,
    pub executor_environment: BTreeMap<String, String>,
    pub timeouts: AgentTimeouts,
}

/// The defaults are Mesos's.
#[derive(Clone, Copy, Debug)]
pub struct AgentTimeouts {
    pub recovery: Duration,
    pub executor_registration: Duration,
    pub executor_reregistration: Duration,
    pub executor_shutdown_grace_period: Duration,
}

impl Default for AgentTimeouts {
    fn default() -> Self {
        Self {
            recovery: Duration::from_mins(15),
            executor_registration: Duration::from_secs(60),
            executor_reregistration: Duration::from_secs(2),
            executor_shutdown_grace_period: Duration::from_secs(5),
        }
    }
}

impl AgentSettings {
    fn info(&self, socket: &BoundSocket, dir: &Path) -> Result<AgentInfo, Error> {
        let master = &self.master;
        if !master.rsplit_once(':').is_some_and(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok()) {
            return Err(Error::flag("master", format!("{master:?} is not HOST:PORT, such as 127.0.0.1:5050")));
        }
        if self.timeouts.executor_reregistration > MAX_REREGISTRATION_TIMEOUT {
            return Err(Error::flag("executor-reregistration-timeout", "Mesos allows at most 15secs"));
        }
        let mut resources = parse_resources(&self.resources).map_err(Error::Resources)?;
        if resources.iter().any(|it| it.is_dynamically_reserved() || it.disk.is_some() || it.revocable.is_some()) {
            return Err(Error::flag("resources", "only plain resources and static reservations can be declared"));
        }
        let mut detected = Vec::from(detect(dir));
        detected.retain(|it| resources.iter().all(|declared| declared.name != it.name));
        resources.append(&mut detected);
        let attributes = parse_attributes(&self.attributes).map_err(|it| Error::flag("attributes", it.to_string()))?;
        let (hostname, port) = (socket.hostname.clone(), Some(socket.address.port().into()));
        Ok(AgentInfo { hostname, port, resources: Resources::from(resources).into(), attributes, ..Default::default() })
    }
}

/// As Mesos does, offers all memory and disk less a margin for the system, but at least half.
fn detect(dir: &Path) -> [Resource; 4] {
    let less_margin = |bytes: u64, mib: u64| Scalar::from_whole((bytes >> 20).saturating_sub(mib).max(bytes >> 21));
    let system = |name| sysconf(name).ok().flatten().unwrap_or(1).unsigned_abs();
    let disk = nix::sys::statvfs::statvfs(dir).map_or(10 << 30, |disk| disk.blocks() * disk.fragment_size());
    [
        Resource::new_scalar(CPUS, Scalar::from_whole(system(SysconfVar::_NPROCESSORS_ONLN))),
        Resource::new_scalar(MEM, less_margin(system(SysconfVar::_PHYS_PAGES) * system(SysconfVar::PAGE_SIZE), 1024)),
        Resource::new_scalar(DISK, less_margin(disk, 5 * 1024)),
        Resource::new_ranges(PORTS, 31000..=32000),
    ]
}
