//! One agent: through its operator API, and as an executor would reach it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use mesolet_contract::agent_flags::is_on;
use mesolet_proto::client::{AgentClient, OwnAgent, Settings};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::agent::call::Type;
use mesolet_proto::v1::{AgentInfo, DomainInfo};

use super::{TIMEOUT, skew, with_timeout};
use crate::doctor::observed::{CollectError, Flags, ObservedAgent};

const AGENT_PORT: u16 = 5051;

/// Tries loopback and then the host name: an agent listens on every address, or else on that of the host name.
pub(super) async fn local(named: Option<&Endpoint>, settings: &Settings) -> Result<ObservedAgent, CollectError> {
    let scheme = if settings.tls == Default::default() { "http" } else { "https" };
    let defaults = ["127.0.0.1", &hostname()].map(|host| format!("{scheme}://{host}:{AGENT_PORT}").parse().ok());
    let mut last_error = CollectError::Missing("there is no address to try");
    for endpoint in named.map_or(defaults.into(), |named| vec![Some(named.clone())]).into_iter().flatten() {
        let client = AgentClient::new(endpoint.clone(), settings)?;
        match with_timeout(client.call(Type::GetAgent)).await {
            Ok(answer) => {
                let info = answer.get_agent.and_then(|it| it.agent_info).unwrap_or_default();
                let version = with_timeout(client.call(Type::GetVersion)).await?.get_version;
                let version = version.unwrap_or_default().version_info.version;
                return Ok(ObservedAgent { version, ..ask(&info, endpoint, settings).await?.0 });
            }
            Err(refusal) if refusal.status().is_some() => return Err(refusal),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

pub(super) async fn ask(
    info: &AgentInfo,
    endpoint: Endpoint,
    settings: &Settings,
) -> Result<(ObservedAgent, AgentClient), CollectError> {
    let client = AgentClient::new(endpoint.clone(), settings)?;
    let (flags, own, skew) = tokio::join!(
        with_timeout(client.flags()),
        with_timeout(client.call(Type::GetAgent)),
        with_timeout(skew(client.date()))
    );
    let declared = own.ok().and_then(|answer| Some(answer.get_agent?.agent_info?.resources.into()));
    let refuses_plain_executors = match &flags {
        Ok(flags) if has_plain_executors(flags) => takes_only_tls(&endpoint).await,
        _ => false,
    };
    Ok((
        ObservedAgent { declared, refuses_plain_executors, skew: skew.ok().flatten(), ..observed(info, flags) },
        client,
    ))
}

pub(super) fn observed(info: &AgentInfo, flags: Result<Flags, CollectError>) -> ObservedAgent {
    ObservedAgent {
        name: name(info),
        ip: None,
        active: true,
        version: String::new(),
        region: region(info.domain.as_ref()),
        total: info.resources.clone().into(),
        declared: None,
        refuses_plain_executors: false,
        flags,
        skew: None,
        last_launch: None,
    }
}

pub(super) fn name(info: &AgentInfo) -> String {
    mesolet_contract::node_name(&info.hostname, info.port().try_into().unwrap_or_default())
}

pub(super) fn region(domain: Option<&DomainInfo>) -> Option<String> {
    Some(domain?.fault_domain.as_ref()?.region.name.clone())
}

fn hostname() -> String {
    nix::unistd::gethostname().unwrap_or_default().display().to_string()
}

/// How the agent's executors would reach it at `address`. `None` if they use its domain socket.
fn for_executors(flags: &Flags, address: &str) -> Option<OwnAgent> {
    let given = flags.get("executor_environment_variables").map_or("{}", String::as_str);
    let variables: BTreeMap<String, String> = serde_json::from_str(given).ok()?;
    let agent = OwnAgent::new(address, |name| variables.get(name).cloned()).ok();
    agent.filter(|_| !is_on(flags, "http_executor_domain_sockets"))
}

fn has_plain_executors(flags: &Flags) -> bool {
    for_executors(flags, "localhost").is_some_and(|agent| !agent.uses_tls())
}

/// An agent with `LIBPROCESS_SSL_SUPPORT_DOWNGRADE` takes both, and no flag shows that. The call has no credentials.
async fn takes_only_tls(endpoint: &Endpoint) -> bool {
    let plain = endpoint.to_string().strip_prefix("https").and_then(|rest| format!("http{rest}").parse().ok());
    let Some(Ok(client)) = plain.map(|plain| AgentClient::new(plain, &Settings::default())) else { return false };
    with_timeout(client.call(Type::GetHealth)).await.is_err_and(|error| error.status().is_none())
}

/// For this machine's agent, whose files are here.
pub(super) async fn tls_by_flags(flags: Option<&Flags>) -> Option<Result<(), CollectError>> {
    let flags = flags.filter(|flags| !has_plain_executors(flags))?;
    let advertised = |name: &str| flags.get(&format!("advertise_{name}")).or(flags.get(name));
    let port = advertised("port").and_then(|port| port.parse().ok()).unwrap_or(AGENT_PORT);
    let address = match advertised("ip").and_then(|ip| ip.parse::<IpAddr>().ok()).filter(|ip| !ip.is_unspecified()) {
        Some(ip) => SocketAddr::new(ip, port),
        // Mesos then takes the IPv4 address of the host name.
        None => {
            let found = tokio::time::timeout(TIMEOUT, tokio::net::lookup_host((hostname(), port))).await;
            found.ok()?.ok()?.find(SocketAddr::is_ipv4)?
        }
    };
    handshake(for_executors(flags, &address.to_string())?).await
}

pub(super) async fn tls_by_environment() -> Option<Result<(), CollectError>> {
    let variable = |name: &str| std::env::var(name).ok();
    handshake(OwnAgent::new(&variable("MESOS_AGENT_ENDPOINT")?, variable).ok()?).await
}

/// Any HTTP answer will do.
async fn handshake(agent: OwnAgent) -> Option<Result<(), CollectError>> {
    if !agent.uses_tls() {
        return None;
    }
    let call = async { AgentClient::new(agent.endpoint, &agent.settings)?.call(Type::GetHealth).await };
    Some(with_timeout(call).await.map(drop).or_else(|error| error.status().map(drop).ok_or(error)))
}
