//! The agent of the local Mesos.
//!
//! | module | job |
//! |---|---|
//! | `core` | The state machine. |
//! | `shell` | Carries out its actions. |
//! | `http` | Its endpoints. |
//! | `records` | What it recovers from. |
//! | `container`, `process`, `fetch`, `sandbox` | Running an executor. |
//! | `settings` | What it is told, and what it detects. |

mod container;
mod core;
mod fetch;
mod http;
mod process;
mod records;
mod sandbox;
mod settings;
mod shell;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mesolet_daemon::Backoff;
use mesolet_proto::Encoding;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::records::Records;
use self::sandbox::Layout;
pub use self::settings::{AgentSettings, AgentTimeouts};
use self::shell::{AgentShell, Progress};
use crate::driver::{Driver, wall_clock};
use crate::faults::{Faults, Peer};
use crate::server::{Hosting, Server, Socket};
use crate::{Error, link};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);

/// A running agent. Stopping or dropping it leaves its executors running, for the next one to recover.
pub struct Agent {
    driver: Arc<Driver<AgentShell>>,
    progress: watch::Receiver<Progress>,
    server: Server,
    tasks: JoinSet<()>,
}

impl Agent {
    /// Returns once it listens. It joins the master when it has recovered and the master answers.
    pub async fn start(settings: AgentSettings) -> Result<Self, Error> {
        Self::start_as(settings, Hosting::Standalone).await
    }

    pub(crate) async fn start_as(settings: AgentSettings, hosting: Hosting) -> Result<Self, Error> {
        let dir = std::fs::create_dir_all(&settings.dir).and_then(|()| settings.dir.canonicalize());
        let layout = Layout(dir.map_err(Error::at(&settings.dir))?);
        let records = (hosting == Hosting::Standalone).then(|| Records::open(&layout.0)).transpose()?;
        layout.remove_destroyed_volumes();
        let socket = Socket::bind(settings.listen, settings.hostname.clone(), settings.access.clone()).await?;
        let secret = settings.access.join_secret()?;
        let seed = uuid::Uuid::new_v4().as_u64_pair().1;
        let mut core = core::Agent::new(settings.info(&socket)?, socket.address, settings.timeouts, wall_clock(), seed);
        if let Some(records) = &records {
            records.restore(&mut core)?;
        }
        let driver = AgentShell::start(core, layout, records, settings.executor_environment);
        let progress = driver.with(|shell| shell.progress.subscribe());
        let faults = Faults::new(&[Peer::Master, Peer::Executor, Peer::Operator]);
        let mut tasks = JoinSet::new();
        tasks.spawn(driver.clone().keep_time());
        tasks.spawn(stay_linked(driver.clone(), progress.clone(), settings.master, secret, faults.clone()));
        let server = socket.serve(http::routes(driver.clone(), faults.clone()), faults);
        Ok(Self { driver, progress, server, tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    pub(crate) async fn registered(&self) {
        _ = self.progress.clone().wait_for(|progress| *progress == Progress::Registered).await;
    }

    /// Begins to leave the cluster for good: the executors are shut down, and then [`Self::ended`] returns.
    pub fn leave(&self) {
        self.driver.with(|shell| shell.core.leave());
    }

    pub(crate) fn abort(&self) {
        self.driver.with(|shell| shell.core.abort());
    }

    /// Waits until the agent has left, was sent away by the master, or cannot keep its records.
    pub async fn ended(&self) -> Result<(), Error> {
        _ = self.progress.clone().wait_for(|progress| *progress == Progress::Ended).await;
        let failure =
            self.driver.with(|shell| shell.failure.take().or(shell.core.dismissal.take().map(Error::Dismissed)));
        failure.map_or(Ok(()), Err)
    }

    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        self.server.stop().await;
        self.driver.with(AgentShell::stop).shutdown().await;
    }
}

async fn stay_linked(
    driver: Arc<Driver<AgentShell>>,
    mut progress: watch::Receiver<Progress>,
    master: String,
    secret: Option<String>,
    faults: Faults,
) {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
    let mut complained = false;
    while progress.wait_for(|progress| *progress == Progress::Unregistered).await.is_ok() {
        let dial = link::dial(&master, secret.as_deref());
        match tokio::time::timeout(DIAL_TIMEOUT, dial).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(stream) => {
                let (connection, outbox) = driver.with(|shell| {
                    let (connection, outbox) = shell.outlets.open(Encoding::Json);
                    shell.core.linked(connection);
                    (connection, outbox)
                });
                let deliver = |order| driver.with(|shell| shell.core.order(connection, order));
                link::pump(stream, outbox, &faults, Peer::Master, deliver).await;
                driver.with(|shell| {
                    shell.outlets.close(connection);
                    shell.core.unlinked(connection);
                });
                backoff.reset();
                complained = false;
            }
            Err(error) if !complained => {
                tracing::warn!("cannot join the master at {master}: {error}; trying until it answers");
                complained = true;
            }
            Err(_) => {}
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}
