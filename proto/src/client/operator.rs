//! The clients of the master's and the agents' operator APIs.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use http::StatusCode;
use mesolet_daemon::Backoff;

use super::executor::PATH as EXECUTOR_PATH;
use super::session::{self, EventClass, Session};
use super::transport::Transport;
use super::{ClientEvent, Error, Result, Settings, payloads};
use crate::acl::{Acl, Visibility};
use crate::detect::{Endpoint, Masters};
use crate::v1::agent::response::ReadFile;
use crate::v1::master::{Call, call};
use crate::v1::{Flag, FrameworkId, Role, agent, master};

const PATH: &str = "/api/v1";

/// Each subscription makes the master serialise its whole state, so this backoff is the longest. It starts over only
/// after a subscription that has lasted, since a master with too many subscribers accepts each and drops the oldest.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), STABLE_AFTER);
const STABLE_AFTER: Duration = Duration::from_secs(300);

/// The leading master's operator API.
#[derive(Clone)]
pub struct MasterClient {
    transport: Transport,
    masters: Masters,
}

impl MasterClient {
    pub fn new(masters: Masters, settings: &Settings) -> Result<Self> {
        Ok(Self { transport: Transport::new(settings, PATH)?, masters })
    }

    /// A call that has no result gets an empty response.
    pub async fn call(&self, call: impl Into<master::Call>) -> Result<master::Response> {
        let call = call.into();
        let answer = self.transport.post_to_leader(&self.masters, self.transport.encoding.encode(&call).into()).await;
        let (leader, response) = answer.map_err(|error| error.naming(Acl::of_master_call(call.r#type())))?;
        self.transport.read(&leader, response).await
    }

    pub async fn state(&self) -> Result<master::response::GetState> {
        self.call(master::call::Type::GetState).await?.get_state.ok_or_else(|| missing_result(&self.masters))
    }

    pub async fn agents(&self) -> Result<master::response::GetAgents> {
        self.call(master::call::Type::GetAgents).await?.get_agents.ok_or_else(|| missing_result(&self.masters))
    }

    pub async fn executors(&self) -> Result<master::response::GetExecutors> {
        self.call(master::call::Type::GetExecutors).await?.get_executors.ok_or_else(|| missing_result(&self.masters))
    }

    pub async fn roles(&self) -> Result<Vec<Role>> {
        let roles = self.call(master::call::Type::GetRoles).await?.get_roles;
        Ok(roles.ok_or_else(|| missing_result(&self.masters))?.roles)
    }

    /// The master's flags that have a value, by name.
    pub async fn flags(&self) -> Result<BTreeMap<String, String>> {
        let answer = self.call(master::call::Type::GetFlags).await?.get_flags;
        Ok(by_name(answer.ok_or_else(|| missing_result(&self.masters))?.flags))
    }

    /// The master's state, with what its ACLs hide of `framework`. See [`Visibility::of`].
    pub async fn state_of(
        &self,
        framework: &FrameworkId,
        subscribed_role: Option<&str>,
    ) -> Result<(master::response::GetState, Visibility)> {
        let (state, roles) = tokio::try_join!(self.state(), self.roles())?;
        let visibility = Visibility::of(framework, subscribed_role, &state, &roles);
        Ok((state, visibility))
    }

    /// The leader's clock, as an HTTP date.
    pub async fn date(&self) -> Result<Option<String>> {
        let body = self.transport.encoding.encode(&master::Call::from(master::call::Type::GetHealth)).into();
        Ok(date_of(&self.transport.post_to_leader(&self.masters, body).await?.1))
    }

    /// Nothing is sent until [`MasterEvents::next`] is polled.
    pub fn subscribe(&self) -> MasterEvents {
        MasterEvents(Session::new(self.transport.clone(), self.masters.clone(), BACKOFF).stable_after(STABLE_AFTER))
    }
}

/// The master's events, across failovers. Each `SUBSCRIBED` holds the whole state, and replaces all earlier state.
pub struct MasterEvents(Session<master::Event, master::Call>);

impl MasterEvents {
    /// Cancel-safe.
    pub async fn next(&mut self) -> ClientEvent<master::Event, master::Call> {
        self.0.next(|| master::call::Type::Subscribe.into()).await
    }
}

/// One agent's operator API.
#[derive(Clone)]
pub struct AgentClient {
    transport: Transport,
    agent: Endpoint,
}

impl AgentClient {
    pub fn new(agent: Endpoint, settings: &Settings) -> Result<Self> {
        let settings = Settings { auth: settings.agent_auth.clone(), ..settings.clone() };
        Ok(Self { transport: Transport::new(&settings, PATH)?, agent })
    }

    /// A client with an executor's `settings`, for its own agent, which takes the executor's token.
    pub fn for_executor(agent: Endpoint, settings: &Settings) -> Result<Self> {
        Ok(Self { transport: Transport::new(settings, PATH)?, agent })
    }

    pub async fn call(&self, call: impl Into<agent::Call>) -> Result<agent::Response> {
        self.transport.read(&self.agent, self.post(call.into()).await?).await
    }

    async fn post(&self, call: agent::Call) -> Result<reqwest::Response> {
        let acl = match call.r#type() {
            agent::call::Type::GetFlags => Some(Acl::ViewFlags),
            agent::call::Type::ReadFile => Some(Acl::AccessSandboxes),
            _ => None,
        };
        match self.transport.post(&self.agent, self.transport.encoding.encode(&call).into(), None).await {
            Err(Error::Status { peer, status: StatusCode::UNAUTHORIZED, .. }) => Err(Error::AgentCredentials { peer }),
            result => result.map_err(|error| error.naming(acl)),
        }
    }

    /// The agent's flags that have a value, by name.
    pub async fn flags(&self) -> Result<BTreeMap<String, String>> {
        let answer = self.call(agent::call::Type::GetFlags).await?.get_flags;
        Ok(by_name(answer.ok_or_else(|| missing_result(&self.agent))?.flags))
    }

    /// Whether the agent is draining. It stays so, whatever the master says, until its last executor has exited.
    pub async fn is_draining(&self) -> Result<bool> {
        Ok(self.call(agent::call::Type::GetAgent).await?.get_agent.is_some_and(|it| it.drain_config.is_some()))
    }

    /// Whether the agent rejects a client that calls the executor API with no credentials.
    pub async fn authenticates_executors(&self) -> Result<bool> {
        // An agent that does not authenticate rejects the empty call as malformed.
        match self.transport.anonymous(EXECUTOR_PATH).post(&self.agent, Default::default(), None).await {
            Err(error) if error.is_denied() => Ok(true),
            Ok(_) | Err(Error::Status { status: StatusCode::BAD_REQUEST, .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The agent's clock, as an HTTP date.
    pub async fn date(&self) -> Result<Option<String>> {
        Ok(date_of(&self.post(agent::call::Type::GetHealth.into()).await?))
    }

    /// The file's size and at most 64 KiB of it, or `None` if there is no such file.
    pub async fn read_file(&self, path: &str, offset: u64, length: Option<u64>) -> Result<Option<ReadFile>> {
        let read_file = Some(agent::call::ReadFile { path: path.to_owned(), offset, length });
        match self.call(agent::Call { read_file, ..agent::call::Type::ReadFile.into() }).await {
            Ok(response) => response.read_file.map(Some).ok_or_else(|| missing_result(&self.agent)),
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn by_name(flags: Vec<Flag>) -> BTreeMap<String, String> {
    flags.into_iter().filter_map(|Flag { name, value }| Some((name, value?))).collect()
}

fn date_of(response: &reqwest::Response) -> Option<String> {
    Some(response.headers().get(http::header::DATE)?.to_str().ok()?.to_owned())
}

fn missing_result(server: &impl Display) -> Error {
    Error::protocol(server, "its answer lacks what was asked for")
}

impl session::Event for master::Event {
    fn class(&self) -> EventClass {
        use master::event::Type;
        let heartbeat_interval = self.subscribed.as_ref().and_then(|subscribed| subscribed.heartbeat_interval_seconds);
        match self.r#type() {
            Type::Subscribed => EventClass::Subscribed(heartbeat_interval),
            Type::Heartbeat | Type::Unknown => EventClass::Ignored,
            _ => EventClass::Other,
        }
    }
}

impl From<master::call::Type> for master::Call {
    fn from(kind: master::call::Type) -> Self {
        Self { r#type: Some(kind.into()), ..Self::default() }
    }
}

payloads! {
    CreateVolumes => create_volumes,
    DestroyVolumes => destroy_volumes,
    ReserveResources => reserve_resources,
    UnreserveResources => unreserve_resources,
}

impl From<agent::call::Type> for agent::Call {
    fn from(kind: agent::call::Type) -> Self {
        Self { r#type: Some(kind.into()), ..Self::default() }
    }
}
