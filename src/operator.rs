//! What `status`, `why`, `node` and `teardown` share: the flags by which they find the cluster and the scheduler.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use mesolet_console::{ClientError, ConsoleClient, Login, Password, leader};
use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_scheduler::LeaderRecord;

const DEFAULT_ADDRESS: &str = "127.0.0.1:10251";
const MAX_NAME_LENGTH: usize = 253;

#[derive(clap::Args)]
#[group(id = "operator-target")]
pub(crate) struct Target {
    /// The cluster [default: $KUBECONFIG, or ~/.kube/config; with --scheduler, none]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The --listen address of the leading scheduler [default: the cluster's; with no cluster, 127.0.0.1:10251]
    #[arg(long, value_name = "URL")]
    scheduler: Option<String>,
    #[command(flatten)]
    login: LoginFiles,
    /// The scheduler's --framework-name
    #[arg(long, value_name = "NAME", default_value = "mesolet")]
    framework_name: String,
    /// The scheduler's --namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    scheduler_namespace: String,
}

#[derive(clap::Args)]
#[group(id = "operator-login")]
pub(crate) struct LoginFiles {
    /// A file with the password of the scheduler's --listen-password-file
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// The certificates to trust for the scheduler's --listen-cert-file [default: the system's]
    #[arg(long, value_name = "FILE")]
    scheduler_ca_file: Option<PathBuf>,
}

impl LoginFiles {
    pub(crate) fn read(&self) -> anyhow::Result<Login> {
        let password = self.password_file.as_deref().map(Password::read).transpose()?;
        Ok(Login { password, ca_file: self.scheduler_ca_file.clone() })
    }
}

pub(crate) struct Cluster {
    pub(crate) api: kube::Client,
    /// The namespace of the kubeconfig's context.
    pub(crate) namespace: String,
}

impl Cluster {
    pub(crate) async fn open(path: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let config = kubeconfig::load(path).await?;
        let namespace = config.default_namespace.clone();
        Ok(Some(Self { api: Connection::new(config)?.client(Rate::UNLIMITED), namespace }))
    }
}

/// The name of an object or a namespace.
pub(crate) fn parse_name(text: &str) -> anyhow::Result<String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    let valid = text.starts_with(char::is_alphanumeric) && text.len() <= MAX_NAME_LENGTH && text.chars().all(allowed);
    ensure!(valid, "a name is made of lower-case letters, digits, - and .");
    Ok(text.to_owned())
}

/// If `KUBECONFIG` lists several files, the first that exists.
pub(crate) fn default_kubeconfig() -> Option<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).find(|path| path.exists()).or(Some(list.into())),
        None => Some(env::home_dir()?.join(".kube/config")).filter(|path| path.exists()),
    }
}

impl Target {
    /// With `--scheduler` the default kubeconfig is not used, since it may be another cluster's.
    pub(crate) async fn cluster(&self) -> anyhow::Result<Option<Cluster>> {
        let default = self.scheduler.is_none().then(default_kubeconfig).flatten();
        Cluster::open(self.kubeconfig.as_deref().or(default.as_deref())).await
    }

    pub(crate) async fn leader_record(&self, cluster: &Cluster) -> anyhow::Result<LeaderRecord> {
        Ok(leader::read_record(cluster.api.clone(), &self.scheduler_namespace, &self.framework_name).await?)
    }

    /// As `NAMESPACE/NAME`.
    pub(crate) fn framework_config_map(&self) -> String {
        format!("{}/{}", self.scheduler_namespace, self.framework_name)
    }

    pub(crate) fn named_scheduler(&self) -> anyhow::Result<Option<ConsoleClient>> {
        self.scheduler.as_deref().map(|address| Ok(ConsoleClient::new(address, self.login.read()?)?)).transpose()
    }

    /// The scheduler of `--scheduler`, else the cluster's leader, else the one on this machine.
    pub(crate) async fn scheduler(&self, cluster: Option<&Cluster>) -> anyhow::Result<ConsoleClient> {
        if let Some(named) = self.named_scheduler()? {
            return Ok(named);
        }
        let Some(cluster) = cluster else {
            let local = ConsoleClient::new(DEFAULT_ADDRESS, self.login.read()?)?;
            return match local.flags().await {
                Err(error @ ClientError::Unreachable(..)) => {
                    bail!("{error}; set KUBECONFIG, or give --kubeconfig or --scheduler")
                }
                answer => Ok(answer.map(|_| local)?),
            };
        };
        let record = self.leader_record(cluster).await?;
        leader::connect(&record, self.login.read()?).await?.with_context(|| {
            format!(
                "the kubeconfig's cluster has no scheduler on record in the ConfigMap {}/{}; give its \
                 --framework-name and --scheduler-namespace, or --scheduler",
                self.scheduler_namespace, self.framework_name
            )
        })
    }
}
