//! The agent's flags, and what it reads from them at its start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use mesolet_proto::resources::{CPUS, DISK, MEM, PORTS, Resources, Scalar, parse_attributes, parse_resources};
use mesolet_proto::v1::{AgentInfo, Resource};
use nix::unistd::{SysconfVar, sysconf};

use super::isolation::IsolationSettings;
use crate::Error;
use crate::auth::{Acls, Credential, Credentials, Realm, TokenKey};
use crate::flags::{self, ReportedFlags};
use crate::server::BoundSocket;

const MAX_REREGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);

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
    pub auth: AgentAuth,
    pub isolation: IsolationSettings,
    /// JSON, or `file://PATH`.
    pub domain: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct AgentAuth {
    /// JSON, or `file://PATH`.
    pub acls: Option<String>,
    /// The agent's own principal and secret, for the master.
    pub credential: Option<PathBuf>,
    /// Those of its clients.
    pub http_credentials: Option<PathBuf>,
    pub jwt_secret_key: Option<PathBuf>,
    pub authenticate_http_executors: bool,
    /// The local Mesos serves no endpoint of this realm.
    pub authenticate_http_readonly: bool,
    pub authenticate_http_readwrite: bool,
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

/// The settings of access control, as the state machine uses them.
pub(super) struct AgentPolicy {
    pub acls: Arc<Acls>,
    pub credential: Option<Credential>,
    pub credentials: Credentials,
    /// With a key, executors get a token, whether or not they must present it.
    pub token_key: Option<TokenKey>,
    pub authenticate_executors: bool,
    pub flags: ReportedFlags,
}

impl AgentSettings {
    /// Checks the settings of access control, and reads the files that they name.
    pub(super) fn policy(&self, info: &AgentInfo, work_dir: &Path) -> Result<AgentPolicy, Error> {
        let auth = &self.auth;
        if auth.authenticate_http_executors && auth.jwt_secret_key.is_none() {
            return Err(Error::flag("jwt-secret-key", "--authenticate-http-executors needs it"));
        }
        let needs_credentials =
            auth.authenticate_http_executors || auth.authenticate_http_readonly || auth.authenticate_http_readwrite;
        let acls = Acls::from_flag(auth.acls.as_deref())?;
        Ok(AgentPolicy {
            flags: self.report(&acls).with_domain(info.domain.as_ref()).with("work_dir", work_dir.display()),
            acls: Arc::new(acls),
            credential: auth.credential.as_deref().map(|path| flags::json_file("credential", path)).transpose()?,
            credentials: Credentials::read("http-credentials", auth.http_credentials.as_deref(), needs_credentials)?,
            token_key: auth.jwt_secret_key.as_deref().map(TokenKey::read).transpose()?,
            authenticate_executors: auth.authenticate_http_executors,
        })
    }

    /// Every operator call is in the read-write realm, even one that only reads.
    pub(super) fn operator_realm(&self, credentials: &Credentials) -> Realm {
        Realm::new("mesos-agent-readwrite", self.auth.authenticate_http_readwrite, credentials)
    }

    fn report(&self, acls: &Acls) -> ReportedFlags {
        let Self { timeouts, auth, executor_environment: variables, .. } = self;
        let variables = serde_json::to_string(variables).ok().filter(|_| !variables.is_empty());
        self.isolation
            .report()
            .with_optional("acls", auth.acls.as_ref().map(|_| acls))
            .with_optional("attributes", Some(&self.attributes).filter(|text| !text.is_empty()))
            .with("authenticate_http_executors", auth.authenticate_http_executors)
            .with("authenticate_http_readonly", auth.authenticate_http_readonly)
            .with("authenticate_http_readwrite", auth.authenticate_http_readwrite)
            .with("authorizer", "local")
            .with_optional("credential", auth.credential.as_deref().map(Path::display))
            .with_optional("executor_environment_variables", variables)
            .with_duration("executor_registration_timeout", timeouts.executor_registration)
            .with_duration("executor_reregistration_timeout", timeouts.executor_reregistration)
            .with_duration("executor_shutdown_grace_period", timeouts.executor_shutdown_grace_period)
            .with_optional("http_credentials", auth.http_credentials.as_deref().map(Path::display))
            .with_optional("jwt_secret_key", auth.jwt_secret_key.as_deref().map(Path::display))
            .with("master", &self.master)
            .with_duration("recovery_timeout", timeouts.recovery)
            .with_optional("resources", Some(&self.resources).filter(|text| !text.is_empty()))
    }

    pub(super) fn info(&self, socket: &BoundSocket, dir: &Path) -> Result<AgentInfo, Error> {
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
        let (resources, domain) = (Resources::from(resources).into(), flags::domain(self.domain.as_deref())?);
        Ok(AgentInfo { hostname, port, resources, attributes, domain, id: None })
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
