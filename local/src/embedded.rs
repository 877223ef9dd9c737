//! A master and one agent inside another program.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use crate::{Agent, AgentSettings, Error, Master, MasterSettings, ServerSettings};

const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(30);

/// The local Mesos on free loopback ports. It recovers nothing, and answers only this user and root. Its executors die
/// with it, however it ends.
pub struct LocalMesos {
    master: Master,
    agent: Agent,
}

impl LocalMesos {
    /// Returns with the agent registered. Sandboxes go under `dir`. `resources` is as [`AgentSettings::resources`].
    pub async fn start(dir: &Path, resources: Option<&str>) -> Result<Self, Error> {
        let listen = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let server = ServerSettings { embedded: true, ..ServerSettings::new(dir.to_owned(), listen) };
        let master = Master::start(&server, &MasterSettings::default()).await?;
        let resources = resources.unwrap_or_default().to_owned();
        let settings = AgentSettings { master: master.address().to_string(), resources, ..Default::default() };
        let agent = Agent::start(&server, settings).await?;
        tokio::time::timeout(REGISTRATION_TIMEOUT, agent.registered()).await.map_err(|_| Error::NoLoopback)?;
        Ok(Self { master, agent })
    }

    pub fn master(&self) -> SocketAddr {
        self.master.address()
    }

    pub fn agent(&self) -> SocketAddr {
        self.agent.address()
    }

    /// Kills the executors that are left, with no grace period, and waits for their end. Leaves the directory.
    pub async fn shutdown(self) {
        self.agent.abort();
        _ = self.agent.ended().await;
        tokio::join!(self.agent.stop(), self.master.stop());
    }
}
