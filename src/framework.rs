//! The flags that `run` and `scheduler` share: who the framework is, and how it places pods and starts executors.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Context;
use mesolet_contract::{DEFAULT_EXECUTOR_CPUS, DEFAULT_EXECUTOR_MEM, NodeConfig, SecretPolicy};
use mesolet_daemon::{secret_file, token};
use mesolet_pod::{Bytes, InvalidQuantity, Millicpus};
use mesolet_proto::client::{self, Auth};
use mesolet_proto::detect::Masters;
use mesolet_proto::resources::{InvalidResource, validate_role};
use mesolet_scheduler::{ExecutorSource, Framework, Policy, PortSet, Scoring, Strategy, Weights};

#[derive(clap::Args)]
#[group(id = "framework")]
#[command(next_help_heading = "Mesos")]
pub(crate) struct Options {
    /// The name that Mesos shows [default: mesolet, or mesolet-run]
    #[arg(long, value_name = "NAME")]
    framework_name: Option<String>,
    /// The Mesos role whose reservations are used, before unreserved resources
    #[arg(long, value_name = "ROLE", default_value = "*", value_parser = role)]
    role: String,
    #[command(flatten)]
    credentials: Credentials,
    /// Send the Secrets beside a manifest through Mesos, where the wire may be unencrypted
    #[arg(long)]
    allow_plaintext_secrets: bool,
    /// Host ports that pods may use on agents that do not declare them: all, none, or a list like 80,8000-8999
    #[arg(long, value_name = "PORTS", default_value = "all")]
    unmanaged_ports: PortSet,
    /// Also take offers from agents with GPUs, which Mesos keeps for the frameworks that ask
    #[arg(long)]
    use_gpu_agents: bool,
    /// Also take offers from agents outside the master's region, which Mesos keeps for the frameworks that ask
    #[arg(long)]
    use_remote_agents: bool,
    /// spread prefers the emptiest agents; pack the fullest, and those that already run an executor
    #[arg(long, value_name = "STRATEGY", default_value_t)]
    strategy: Strategy,
    /// How much each score counts in the choice among agents that fit; those not named keep their defaults
    #[arg(long, value_name = "SCORE=WEIGHT,...", default_value_t)]
    score_weights: Weights,
    #[command(flatten)]
    defaults: DefaultRequests,
    /// The CPU that the executor takes on each agent
    #[arg(long, value_name = "QUANTITY", default_value_t = DEFAULT_EXECUTOR_CPUS)]
    executor_cpus: Millicpus,
    /// The memory that the executor takes on each agent
    #[arg(long, value_name = "QUANTITY", default_value_t = DEFAULT_EXECUTOR_MEM.into(), value_parser = executor_memory)]
    executor_memory: Bytes,
    /// Where mesolet is installed on the agents [default: they fetch this program]
    #[arg(long, value_name = "PATH", conflicts_with_all = ["fetch_listen", "fetch_advertise"])]
    executor_path: Option<String>,
    /// Where agents fetch this program [default: any port, on the address from which the master is reached]
    #[arg(long, value_name = "IP:PORT")]
    fetch_listen: Option<SocketAddr>,
    /// What agents must ask for instead of --fetch-listen, as behind NAT
    #[arg(long, value_name = "HOST:PORT", requires = "fetch_listen")]
    fetch_advertise: Option<String>,
}

// `check` has these flags too.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct DefaultRequests {
    /// The CPU that a pod's task takes if the pod requests none
    #[arg(long, value_name = "QUANTITY", value_parser = positive::<Millicpus>,
          default_value_t = mesolet_contract::DefaultRequests::default().cpu)]
    default_cpu: Millicpus,
    /// The memory that a pod's task takes if the pod requests none
    #[arg(long, value_name = "QUANTITY", value_parser = positive::<Bytes>,
          default_value_t = mesolet_contract::DefaultRequests::default().memory)]
    default_memory: Bytes,
}

impl From<DefaultRequests> for mesolet_contract::DefaultRequests {
    fn from(flags: DefaultRequests) -> Self {
        Self { cpu: flags.default_cpu, memory: flags.default_memory }
    }
}

pub(crate) fn positive<T: FromStr<Err = InvalidQuantity> + Default + PartialEq>(text: &str) -> anyhow::Result<T> {
    let amount = text.parse()?;
    anyhow::ensure!(amount != T::default(), "it must be more than zero");
    Ok(amount)
}

/// Whoever answers at a scheduler's address must not choose where a secret is sent.
pub(crate) const NAME_THE_MASTER: &str =
    "a secret goes only to a master that you name, or that the cluster has on record; give --master too";

#[derive(clap::Args)]
#[group(id = "mesos-credentials")]
pub(crate) struct Credentials {
    /// The principal to authenticate as, to the master; or the one that --token-file stands for
    #[arg(long, value_name = "NAME")]
    principal: Option<String>,
    /// A file with the principal's secret
    #[arg(long, value_name = "FILE", requires = "principal")]
    secret_file: Option<PathBuf>,
    /// A file with a bearer token for the master, in place of a secret. It is read for each request
    #[arg(long, value_name = "FILE", conflicts_with = "secret_file")]
    token_file: Option<PathBuf>,
    /// The principal for agents that ask for one, to read sandboxes and flags. Every agent learns its secret
    #[arg(long, value_name = "NAME", requires = "agent_secret_file")]
    agent_principal: Option<String>,
    /// A file with the secret of --agent-principal
    #[arg(long, value_name = "FILE", requires = "agent_principal")]
    agent_secret_file: Option<PathBuf>,
    /// A file with a bearer token for agents, in place of --agent-principal. Every agent learns the token
    #[arg(long, value_name = "FILE", conflicts_with_all = ["agent_principal", "agent_secret_file"])]
    agent_token_file: Option<PathBuf>,
    /// Send these secrets and tokens to an http:// address beyond loopback, where whoever sees the traffic can read them
    #[arg(long)]
    allow_plaintext_credentials: bool,
    /// The certificates to trust for an https:// master and its agents [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// A client certificate, for a Mesos that demands one
    #[arg(long, value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
}

impl Credentials {
    pub(crate) fn settings(self) -> anyhow::Result<client::Settings> {
        Ok(client::Settings {
            auth: auth("--", self.principal, self.secret_file, self.token_file)?,
            agent_auth: auth("--agent-", self.agent_principal, self.agent_secret_file, self.agent_token_file)?,
            allow_plaintext: self.allow_plaintext_credentials,
            tls: mesolet_daemon::tls::Files { ca: self.ca_file, cert: self.cert_file, key: self.key_file },
            ..client::Settings::default()
        })
    }

    pub(crate) fn has_secret(&self) -> bool {
        [&self.secret_file, &self.token_file, &self.agent_secret_file, &self.agent_token_file]
            .iter()
            .any(|file| file.is_some())
    }
}

/// `prefix` is how the names of the three flags start. A token is read here too, so that a wrong file is named at once.
fn auth(
    prefix: &str,
    principal: Option<String>,
    secret_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
) -> anyhow::Result<Option<Auth>> {
    let unreadable = |flag: &str, path: &Path| format!("cannot read {prefix}{flag} {}", path.display());
    Ok(match (principal, secret_file, token_file) {
        (principal, _, Some(path)) => {
            token::read(&path).with_context(|| unreadable("token-file", &path))?;
            Some(Auth::TokenFile { path, principal })
        }
        (Some(principal), Some(path), None) => {
            let secret = secret_file::read(&path).with_context(|| unreadable("secret-file", &path))?;
            Some(Auth::Basic { principal, secret })
        }
        (Some(_), None, None) => anyhow::bail!("{prefix}principal needs {prefix}secret-file or {prefix}token-file"),
        (None, ..) => None,
    })
}

pub(crate) fn role(text: &str) -> Result<String, InvalidResource> {
    validate_role(text).map(|()| text.to_owned())
}

pub(crate) fn executor_memory(text: &str) -> anyhow::Result<Bytes> {
    let amount: Bytes = text.parse()?;
    anyhow::ensure!(amount.round_up().0 >= 32, "Mesos asks for at least 32Mi; is the unit missing?");
    Ok(amount)
}

impl Options {
    pub(crate) fn framework(self, name: &str, masters: Masters, node_config: NodeConfig) -> anyhow::Result<Framework> {
        let (listen, advertise) = (self.fetch_listen, self.fetch_advertise);
        let served = ExecutorSource::Served { listen, advertise, helpers: Vec::new() };
        let executor_source = self.executor_path.map_or(served, ExecutorSource::Installed);
        let policy = Policy {
            role: self.role,
            default_requests: self.defaults.into(),
            executor_cpus: self.executor_cpus,
            executor_mem: self.executor_memory.round_up(),
            unmanaged_ports: self.unmanaged_ports,
            scoring: Scoring { strategy: self.strategy, weights: self.score_weights },
            max_pods: node_config.kubelet.max_pods,
            secrets: if self.allow_plaintext_secrets { SecretPolicy::Send } else { SecretPolicy::Refuse },
            unreachable_timeout: None,
            use_gpu_agents: self.use_gpu_agents,
            use_remote_agents: self.use_remote_agents,
            ..Policy::default()
        };
        let name = self.framework_name.unwrap_or_else(|| name.to_owned());
        let client = self.credentials.settings()?;
        Ok(Framework { name, masters, client, policy, executor_source, node_config, rollout: None })
    }

    /// The defaults for a Mesos in this process: its wire is loopback, and it sees this machine's files.
    pub(crate) fn for_local_mesos(&mut self) -> anyhow::Result<()> {
        self.allow_plaintext_secrets = true;
        if self.executor_path.is_none() && self.fetch_listen.is_none() {
            let path = std::env::current_exe().context("cannot find this program's own file")?;
            self.executor_path = Some(path.to_string_lossy().into_owned());
        }
        Ok(())
    }
}
