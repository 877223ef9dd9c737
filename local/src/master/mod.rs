//! The master of the local Mesos.
//!
//! | module | job |
//! |---|---|
//! | `settings` | Its flags. |
//! | `core` | The state machine. |
//! | `validate` | Validation of calls. |
//! | `shell` | The HTTP endpoints, and the carrying out of actions. |

mod core;
mod settings;
mod shell;
mod validate;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use mesolet_proto::v1::master_info::{Capability, capability};
use mesolet_proto::v1::{Address, DomainInfo, MasterInfo};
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

pub use self::settings::{MasterAuth, MasterSettings, MasterTimeouts};

/// A running master.
pub struct Master {
    driver: shell::MasterDriver,
    server: Server,
    links: TaskTracker,
    _timer: AbortOnDropHandle<()>,
}

impl Master {
    pub async fn start(server: &ServerSettings, settings: &MasterSettings) -> Result<Self, Error> {
        let policy = settings.policy()?;
        let store = (!server.embedded).then(|| RecordStore::open(server.dir.join("master"))).transpose()?;
        let registry = store.as_ref().map(|store| store.load(REGISTRY)).transpose()?.flatten().unwrap_or_default();
        let socket = BoundSocket::bind(server).await?;
        let (info, realms) = (info(&socket, policy.domain.clone()), settings.realms(&policy.credentials));
        let seed = Uuid::new_v4().as_u64_pair().1;
        let core = MasterCore::new(info, settings.timeouts, policy, registry, wall_clock(), seed);
        let shell = MasterShell { core, store, failure: None, stopped: CancellationToken::new() };
        let driver = Arc::new(Driver::new(shell, &[Peer::Scheduler, Peer::Agent, Peer::Operator]));
        let (links, timer) = (TaskTracker::new(), AbortOnDropHandle::new(tokio::spawn(driver.clone().run_timer())));
        let server = socket.serve(shell::routes(driver.clone(), links.clone(), realms), driver.faults.clone());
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

fn info(socket: &BoundSocket, domain: Option<DomainInfo>) -> MasterInfo {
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
        domain,
        capabilities: capabilities.map(|kind| Capability { r#type: Some(kind.into()) }).into(),
    }
}
