//! `mesolet local`: a whole cluster, or one master or agent of the local Mesos in the foreground.

mod auth;
mod cluster;
mod isolation;

use std::collections::BTreeMap;
use std::io::Write;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;
use mesolet_daemon::LocalUsers;
use mesolet_local::{
    AccessPolicy, Agent, AgentSettings, AgentTimeouts, Master, MasterSettings, MasterTimeouts, ServerSettings,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::shutdown;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    Cluster(cluster::Command),
    /// Run a master of the local Mesos, a one-machine stand-in for Mesos
    Master(Box<MasterFlags>),
    /// Run an agent of the local Mesos. Its executors outlive it, unless it is stopped with SIGUSR1
    Agent(Box<AgentFlags>),
}

#[derive(clap::Args)]
struct ServerFlags {
    /// Where it keeps what it recovers from after a restart
    #[arg(long)]
    dir: PathBuf,
    /// HOST:PORT to serve on; port 0 takes a free one. Only root and this user, on this machine, are answered
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: SocketAddr,
    /// The name that it gives for itself [default: localhost on loopback, else the machine's]
    #[arg(long, value_name = "NAME")]
    hostname: Option<String>,
    /// Other users of this machine to answer. They can then run programs as the agent's user
    #[arg(long, value_name = "UID,...", value_delimiter = ',', value_parser = crate::flags::user_id)]
    listen_users: Vec<u32>,
    /// Addresses at which everyone is answered, and so can run programs as the agent's user
    #[arg(long, value_name = "IP,...", value_delimiter = ',')]
    listen_trust: Vec<IpAddr>,
    /// A file with a secret that a master and its agents share, with which an agent joins from another address or user
    #[arg(long, value_name = "FILE")]
    join_secret_file: Option<PathBuf>,
    /// Recognise users in this network namespace too. `up` names the machine's
    #[arg(long, value_name = "FILE", hide = true)]
    listen_netns: Option<PathBuf>,
}

impl ServerFlags {
    fn settings(self) -> ServerSettings {
        let users = LocalUsers { others: self.listen_users, netns: self.listen_netns };
        let access = AccessPolicy { users, trusted: self.listen_trust, join_secret_file: self.join_secret_file };
        ServerSettings { dir: self.dir, listen: self.listen, hostname: self.hostname, access, embedded: false }
    }
}

#[derive(clap::Args)]
pub(crate) struct MasterFlags {
    #[command(flatten)]
    server: ServerFlags,
    /// The time between rounds of offers [default: 1secs]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    allocation_interval: Option<Duration>,
    /// How long an agent has to answer a ping [default: 15secs]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    agent_ping_timeout: Option<Duration>,
    /// How many pings in a row an agent may miss before it is unreachable [default: 5]
    #[arg(long, value_name = "COUNT")]
    max_agent_ping_timeouts: Option<u32>,
    /// How long agents have to rejoin a restarted master [default: 10mins]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    agent_reregister_timeout: Option<Duration>,
    /// How long an offer stands before it is rescinded [default: for ever]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    offer_timeout: Option<Duration>,
    /// Its region and zone, as Mesos's JSON or file://PATH. Agents in another region go only to REGION_AWARE frameworks
    #[arg(long, value_name = "JSON")]
    domain: Option<String>,
    /// Offer agents that have gpus only to frameworks with GPU_RESOURCES [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    filter_gpu_resources: Option<bool>,
    /// How many operators may subscribe to events; one more ends the oldest stream [default: 1000]
    #[arg(long, value_name = "COUNT")]
    max_operator_event_stream_subscribers: Option<usize>,
    #[command(flatten)]
    auth: auth::MasterAuthFlags,
}

#[derive(clap::Args)]
pub(crate) struct AgentFlags {
    #[command(flatten)]
    server: ServerFlags,
    /// HOST:PORT of a `mesolet local master`
    #[arg(long, value_name = "ADDR")]
    master: String,
    /// What it offers, such as 'cpus:1.5;mem:700;ports:[31000-32000]'; what is not named is detected
    #[arg(long)]
    resources: Option<String>,
    /// What its offers say of it, such as 'rack:r1;gen:3'
    #[arg(long)]
    attributes: Option<String>,
    /// A JSON object of variables for every executor, which inherits none from the agent
    #[arg(long, value_name = "JSON", value_parser = variables)]
    executor_environment_variables: Option<BTreeMap<String, String>>,
    /// How long checkpointing executors are told to wait for the agent's return [default: 15mins]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    recovery_timeout: Option<Duration>,
    /// How long a new executor has to subscribe [default: 1mins]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    executor_registration_timeout: Option<Duration>,
    /// How long executors have to subscribe again after the agent's restart, at most 15secs [default: 2secs]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    executor_reregistration_timeout: Option<Duration>,
    /// How long an executor that asks for no other has between SHUTDOWN and SIGKILL [default: 5secs]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    executor_shutdown_grace_period: Option<Duration>,
    /// Its region and zone, as Mesos's JSON or file://PATH. The master needs a domain too
    #[arg(long, value_name = "JSON")]
    domain: Option<String>,
    #[command(flatten)]
    auth: auth::AgentAuthFlags,
    #[command(flatten)]
    isolation: isolation::IsolationFlags,
}

/// Accepts Mesos's syntax (`5secs`) as well as that of mesolet's other flags (`5s`).
fn duration(text: &str) -> Result<Duration, mesolet_proto::duration::ParseError> {
    mesolet_daemon::duration::parse(text).or_else(|_| mesolet_proto::duration::parse(text))
}

fn address(text: &str) -> anyhow::Result<SocketAddr> {
    let found = text.to_socket_addrs().map_err(|cause| anyhow!("{cause}; write HOST:PORT, such as 127.0.0.1:5050"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| anyhow!("the host has no address"))
}

fn variables(text: &str) -> anyhow::Result<BTreeMap<String, String>> {
    serde_json::from_str(text).map_err(|cause| anyhow!(r#"{cause}; write an object of strings, such as {{"A":"b"}}"#))
}

pub(crate) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Cluster(command) => cluster::run(command).await,
        Command::Master(flags) => master(*flags).await.map(|()| ExitCode::SUCCESS),
        Command::Agent(flags) => agent(*flags).await.map(|()| ExitCode::SUCCESS),
    }
}

async fn master(flags: MasterFlags) -> anyhow::Result<()> {
    let default = MasterTimeouts::default();
    let timeouts = MasterTimeouts {
        allocation_interval: flags.allocation_interval.unwrap_or(default.allocation_interval),
        agent_ping: flags.agent_ping_timeout.unwrap_or(default.agent_ping),
        max_agent_pings: flags.max_agent_ping_timeouts.unwrap_or(default.max_agent_pings),
        agent_reregister: flags.agent_reregister_timeout.unwrap_or(default.agent_reregister),
        offer: flags.offer_timeout,
    };
    let default = MasterSettings::default();
    let settings = MasterSettings {
        timeouts,
        auth: flags.auth.settings(),
        domain: flags.domain,
        filter_gpu_resources: flags.filter_gpu_resources.unwrap_or(default.filter_gpu_resources),
        max_operator_event_stream_subscribers: flags
            .max_operator_event_stream_subscribers
            .unwrap_or(default.max_operator_event_stream_subscribers),
    };

    let stop = shutdown::on_signals()?;
    let master = Master::start(&flags.server.settings(), &settings).await?;
    _ = writeln!(std::io::stdout(), "listening on {}", master.address());
    let ended = stop.run_until_cancelled(master.ended()).await;
    master.stop().await;
    Ok(ended.unwrap_or(Ok(()))?)
}

async fn agent(flags: AgentFlags) -> anyhow::Result<()> {
    let default = AgentTimeouts::default();
    let settings = AgentSettings {
        master: flags.master,
        resources: flags.resources.unwrap_or_default(),
        attributes: flags.attributes.unwrap_or_default(),
        executor_environment: flags.executor_environment_variables.unwrap_or_default(),
        timeouts: AgentTimeouts {
            recovery: flags.recovery_timeout.unwrap_or(default.recovery),
            executor_registration: flags.executor_registration_timeout.unwrap_or(default.executor_registration),
            executor_reregistration: flags.executor_reregistration_timeout.unwrap_or(default.executor_reregistration),
            executor_shutdown_grace_period: flags
                .executor_shutdown_grace_period
                .unwrap_or(default.executor_shutdown_grace_period),
        },
        auth: flags.auth.settings(),
        isolation: flags.isolation.settings(),
        domain: flags.domain,
    };

    let (stop, mut sigusr1) = (shutdown::on_signals()?, signal(SignalKind::user_defined1())?);
    let agent = Agent::start(&flags.server.settings(), settings).await?;
    _ = writeln!(std::io::stdout(), "listening on {}", agent.address());
    let ended = loop {
        tokio::select! {
            ended = agent.ended() => break ended,
            () = stop.cancelled() => break Ok(()),
            _ = sigusr1.recv() => agent.shut_down(),
        }
    };
    agent.stop().await;
    Ok(ended?)
}
