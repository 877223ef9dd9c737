//! An agent's settings, and the detection of the resources that they leave out.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_proto::resources::{CPUS, DISK, MEM, PORTS, Resources, Scalar, parse_attributes, parse_resources};
use mesolet_proto::v1::{AgentInfo, Resource};
use nix::unistd::{SysconfVar, sysconf};

use crate::server::BoundSocket;
use crate::{AccessPolicy, Error};

const MAX_REREGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);

/// Except for `access`, each field corresponds to a flag of `mesos-agent`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentSettings {
    pub dir: PathBuf,
    /// `host:port`.
    pub master: String,
    pub listen: SocketAddr,
    pub hostname: Option<String>,
    pub access: AccessPolicy,
    /// `cpus:1.5;mem:700`. Any of cpus, mem, disk and ports that is not named is detected.
    pub resources: String,
    /// `rack:r1;slots:[1-4]`.
    pub attributes: String,
    pub executor_environment: BTreeMap<String, String>,
    pub timeouts: AgentTimeouts,
}

/// The defaults are Mesos's.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AgentTimeouts {
    pub recovery: Duration,
    pub executor_registration: Duration,
    pub executor_reregistration: Duration,
    pub executor_shutdown_grace_period: Duration,
}

impl Default for AgentTimeouts {
    fn default() -> Self {
        Self {
            recovery: Duration::from_secs(15 * 60),
            executor_registration: Duration::from_secs(60),
            executor_reregistration: Duration::from_secs(2),
            executor_shutdown_grace_period: Duration::from_secs(5),
        }
    }
}

impl AgentSettings {
    pub fn new(dir: PathBuf, master: String, listen: SocketAddr) -> Self {
        Self {
            dir,
            master,
            listen,
            hostname: None,
            access: AccessPolicy::default(),
            resources: String::new(),
            attributes: String::new(),
            executor_environment: BTreeMap::new(),
            timeouts: AgentTimeouts::default(),
        }
    }

    pub(super) fn info(&self, socket: &BoundSocket) -> Result<AgentInfo, Error> {
        if !self.master.rsplit_once(':').is_some_and(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok())
        {
            return Err(Error::MasterAddress(self.master.clone()));
        }
        if self.timeouts.executor_reregistration > MAX_REREGISTRATION_TIMEOUT {
            return Err(Error::ReregistrationTimeoutTooLong);
        }
        let mut resources = parse_resources(&self.resources).map_err(Error::Resources)?;
        if resources.iter().any(|it| it.is_dynamically_reserved() || it.disk.is_some() || it.revocable.is_some()) {
            return Err(Error::DynamicResources);
        }
        for detected in detect(&self.dir) {
            if resources.iter().all(|declared| declared.name != detected.name) {
                resources.push(detected);
            }
        }
        Ok(AgentInfo {
            hostname: socket.hostname.clone(),
            port: Some(socket.address.port().into()),
            resources: Resources::from(resources).into(),
            attributes: parse_attributes(&self.attributes).map_err(Error::Attributes)?,
            ..Default::default()
        })
    }
}

/// As Mesos does, offers all memory and disk less a margin for the system, but at least half.
fn detect(dir: &Path) -> [Resource; 4] {
    let less_margin =
        |bytes: u64, margin: u64| Scalar::from_whole((bytes >> 20).saturating_sub(margin).max(bytes >> 21));
    let system = |name| sysconf(name).ok().flatten().unwrap_or(1).unsigned_abs();
    let disk = nix::sys::statvfs::statvfs(dir).map_or(10 << 30, |disk| disk.blocks() * disk.fragment_size());
    [
        Resource::new_scalar(CPUS, Scalar::from_whole(system(SysconfVar::_NPROCESSORS_ONLN))),
        Resource::new_scalar(MEM, less_margin(system(SysconfVar::_PHYS_PAGES) * system(SysconfVar::PAGE_SIZE), 1024)),
        Resource::new_scalar(DISK, less_margin(disk, 5 * 1024)),
        Resource::new_ranges(PORTS, 31000..=32000),
    ]
}
