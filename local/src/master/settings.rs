//! The master's flags, and what it reads from them at its start.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::v1::DomainInfo;

use crate::Error;
use crate::auth::{Acls, Credentials, Realm};
use crate::flags::{self, ReportedFlags};

/// Each field corresponds to a flag of `mesos-master`, and has its default.
#[derive(Clone, Debug)]
pub struct MasterSettings {
    pub timeouts: MasterTimeouts,
    pub auth: MasterAuth,
    /// JSON, or `file://PATH`.
    pub domain: Option<String>,
    pub filter_gpu_resources: bool,
    pub max_operator_event_stream_subscribers: usize,
}

impl Default for MasterSettings {
    fn default() -> Self {
        Self {
            timeouts: MasterTimeouts::default(),
            auth: MasterAuth::default(),
            domain: None,
            filter_gpu_resources: true,
            max_operator_event_stream_subscribers: 1000,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct MasterAuth {
    /// JSON, or `file://PATH`.
    pub acls: Option<String>,
    pub credentials: Option<PathBuf>,
    pub authenticate_agents: bool,
    pub authenticate_http_frameworks: bool,
    /// The local Mesos serves no endpoint of this realm.
    pub authenticate_http_readonly: bool,
    pub authenticate_http_readwrite: bool,
    pub http_framework_authenticators: Option<String>,
}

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

/// The settings other than timeouts, as the state machine uses them.
#[derive(Default)]
pub(super) struct MasterPolicy {
    pub acls: Arc<Acls>,
    pub credentials: Credentials,
    pub authenticate_agents: bool,
    pub domain: Option<DomainInfo>,
    pub filter_gpu_resources: bool,
    pub max_subscribers: usize,
    pub flags: ReportedFlags,
}

pub(super) struct Realms {
    pub scheduler: Realm,
    pub operator: Realm,
}

impl MasterSettings {
    /// Checks the settings, and reads the files that they name.
    pub(super) fn policy(&self) -> Result<MasterPolicy, Error> {
        let Self { timeouts, auth, .. } = self;
        let zeros = [
            ("allocation-interval", timeouts.allocation_interval.is_zero()),
            ("agent-ping-timeout", timeouts.agent_ping.is_zero()),
            ("max-agent-ping-timeouts", timeouts.max_agent_pings == 0),
        ];
        if let Some((flag, _)) = zeros.into_iter().find(|(_, zero)| *zero) {
            return Err(Error::flag(flag, "it must be more than zero"));
        }
        if auth.authenticate_http_frameworks && auth.http_framework_authenticators.as_deref() != Some("basic") {
            let problem = "--authenticate-http-frameworks needs it, and the local Mesos has only `basic`";
            return Err(Error::flag("http-framework-authenticators", problem));
        }
        let needs_credentials = auth.authenticate_agents
            || auth.authenticate_http_frameworks
            || auth.authenticate_http_readonly
            || auth.authenticate_http_readwrite;
        let (acls, domain) = (Acls::from_flag(auth.acls.as_deref())?, flags::domain(self.domain.as_deref())?);
        Ok(MasterPolicy {
            flags: self.report(&acls).with_domain(domain.as_ref()),
            acls: Arc::new(acls),
            credentials: Credentials::read("credentials", auth.credentials.as_deref(), needs_credentials)?,
            authenticate_agents: auth.authenticate_agents,
            domain,
            filter_gpu_resources: self.filter_gpu_resources,
            max_subscribers: self.max_operator_event_stream_subscribers,
        })
    }

    /// Every operator call is in the read-write realm, even one that only reads.
    pub(super) fn realms(&self, credentials: &Credentials) -> Realms {
        Realms {
            scheduler: Realm::new("mesos-master-scheduler", self.auth.authenticate_http_frameworks, credentials),
            operator: Realm::new("mesos-master-readwrite", self.auth.authenticate_http_readwrite, credentials),
        }
    }

    fn report(&self, acls: &Acls) -> ReportedFlags {
        let Self { timeouts, auth, .. } = self;
        ReportedFlags::default()
            .with_optional("acls", auth.acls.as_ref().map(|_| acls))
            .with_duration("agent_ping_timeout", timeouts.agent_ping)
            .with_duration("agent_reregister_timeout", timeouts.agent_reregister)
            .with_duration("allocation_interval", timeouts.allocation_interval)
            .with("authenticate_agents", auth.authenticate_agents)
            .with("authenticate_http_frameworks", auth.authenticate_http_frameworks)
            .with("authenticate_http_readonly", auth.authenticate_http_readonly)
            .with("authenticate_http_readwrite", auth.authenticate_http_readwrite)
            .with("authorizers", "local")
            .with_optional("credentials", auth.credentials.as_ref().map(|path| path.display()))
            .with("filter_gpu_resources", self.filter_gpu_resources)
            .with("http_authenticators", "basic")
            .with_optional("http_framework_authenticators", auth.http_framework_authenticators.as_ref())
            .with("max_agent_ping_timeouts", timeouts.max_agent_pings)
            .with("max_operator_event_stream_subscribers", self.max_operator_event_stream_subscribers)
            .with_optional("offer_timeout", timeouts.offer.map(duration::format))
            .with("root_submissions", true)
    }
}
