//! The master of the local Mesos.
//!
//! | module | job |
//! |---|---|
//! | `core` | The state machine. |
//! | `validate` | Validation of calls. |
//! | `shell` | The HTTP endpoints, and the carrying out of actions. |

mod core;
mod shell;
mod validate;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use mesolet_proto::v1::master_info::{Capability, capability};
use mesolet_proto::v1::{Address, MasterInfo};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use uuid::Uuid;

use self::core::MasterCore;
use self::shell::{MasterShell, REGISTRY};
use crate::driver::{Driver, wall_clock};
use crate::faults::Peer;
use crate::server::{BoundSocket, MESOS_VERSION, Server};
use crate::store::RecordStore;
use crate::{Error, ServerSettings};

/// The defaults are Mesos's.
#[derive(Clone, Copy, Debug)]
pub struct MasterTimeouts {
    pub allocation_interval: Duration,
    pub agent_ping: Duration,
    /// An agent that misses this many pings in a row is unreachable.
    pub max_agent_pings: u32,
    /// How long after the master's restart an agent may take to reregister.
    pub agent_reregister: Duration,
    pub offer: Option<Duration>,
}

impl Default for MasterTimeouts {
    fn default() -> Self {
        Self {
            allocation_interval: Duration::from_secs(1),
            agent_ping: Duration::from_secs(15),
            max_agent_pings: 5,
            agent_reregister: Duration::from_mins(10),
            offer: None,
        }
    }
}

/// A running master.
pub struct Master {
    driver: shell::MasterDriver,
    server: Server,
    links: TaskTracker,
    _timer: AbortOnDropHandle<()>,
}

impl Master {
    pub async fn start(server: &ServerSettings, timeouts: MasterTimeouts) -> Result<Self, Error> {
        let zeros = [
            ("allocation-interval", timeouts.allocation_interval.is_zero()),
            ("agent-ping-timeout", timeouts.agent_ping.is_zero()),
            ("max-agent-ping-timeouts", timeouts.max_agent_pings == 0),
        ];
        if let Some((flag, _)) = zeros.into_iter().find(|(_, zero)| *zero) {
            return Err(Error::flag(flag, "it must be more than zero"));
        }
        let store = (!server.embedded).then(|| RecordStore::open(server.dir.join("master"))).transpose()?;
        let registry = store.as_ref().map(|store| store.load(REGISTRY)).transpose()?.flatten().unwrap_or_default();
        let socket = BoundSocket::bind(server).await?;
        let core = MasterCore::new(info(&socket), timeouts, registry, wall_clock(), Uuid::new_v4().as_u64_pair().1);
        let shell = MasterShell { core, store, failure: None, stopped: CancellationToken::new() };
        let driver = Arc::new(Driver::new(shell, &[Peer::Scheduler, Peer::Agent, Peer::Operator]));
        let (links, timer) = (TaskTracker::new(), AbortOnDropHandle::new(tokio::spawn(driver.clone().run_timer())));
        let server = socket.serve(shell::routes(driver.clone(), links.clone()), driver.faults.clone());
        Ok(Self { driver, server, links, _timer: timer })
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// Returns only if the master cannot write its registry.
    pub async fn ended(&self) -> Result<(), Error> {
        self.driver.with(|shell| shell.stopped.clone()).cancelled().await;
        self.driver.with(|shell| shell.failure.take()).map_or(Ok(()), Err)
    }

    pub async fn stop(self) {
        // Stop sending first: the connections are about to close, and that must not be reported as lost frameworks or
        // agents.
        self.driver.with(|shell| shell.stopped.cancel());
        self.server.stop().await;
        self.links.close();
        self.links.wait().await;
        self.driver.with(|shell| shell.store = None);
    }
}

fn info(socket: &BoundSocket) -> MasterInfo {
    let (address, port, hostname) = (socket.address, socket.address.port(), Some(socket.hostname.clone()));
    let capabilities = [capability::Type::AgentUpdate, capability::Type::AgentDraining];
    MasterInfo {
        id: Uuid::new_v4().to_string(),
        ip: if let IpAddr::V4(ip) = address.ip() { u32::from_le_bytes(ip.octets()) } else { 0 },
        port: port.into(),
        pid: Some(format!("master@{address}")),
        version: Some(MESOS_VERSION.to_owned()),
        address: Some(Address { hostname: hostname.clone(), ip: Some(address.ip().to_string()), port: port.into() }),
        hostname,
        domain: None,
        capabilities: capabilities.map(|kind| Capability { r#type: Some(kind.into()) }).into(),
    }
}
