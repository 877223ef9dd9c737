//! What the operators' commands share: the flags by which they find the scheduler, and the look of their output.

pub(crate) mod text;

use std::env;
use std::path::{Path, PathBuf};

use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_scheduler::Error;
use mesolet_scheduler::operator::{Login, Password, Posting, Scheduler};

const DEFAULT_ADDRESS: &str = "127.0.0.1:10251";

#[derive(clap::Args)]
#[group(id = "operator-target")]
pub(crate) struct Target {
    /// The cluster [default: $KUBECONFIG, or ~/.kube/config; with --scheduler, none]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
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
    pub(crate) fn read(&self) -> Result<Login, Error> {
        let password = self.password_file.as_deref().map(Password::read).transpose()?;
        Ok(Login { password, ca_file: self.scheduler_ca_file.clone() })
    }
}

pub(crate) struct Cluster {
    pub(crate) api: kube::Client,
    /// That of the kubeconfig's context.
    pub(crate) namespace: String,
}

impl Cluster {
    async fn open(path: Option<&Path>) -> anyhow::Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let config = kubeconfig::load(path).await?;
        let namespace = config.default_namespace.clone();
        Ok(Some(Self { api: Connection::new(config)?.client(Rate::UNLIMITED), namespace }))
    }
}

/// Of several files in `KUBECONFIG`, the first that exists.
fn usual_kubeconfig() -> Option<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).find(|path| path.exists()).or(Some(list.into())),
        None => Some(env::home_dir()?.join(".kube/config")).filter(|path| path.exists()),
    }
}

impl Target {
    pub(crate) async fn named_cluster(&self) -> anyhow::Result<Option<Cluster>> {
        Cluster::open(self.kubeconfig.as_deref()).await
    }

    /// The usual kubeconfig may be of another cluster than a scheduler that is named.
    pub(crate) async fn cluster(&self) -> anyhow::Result<Option<Cluster>> {
        let usual = self.scheduler.is_none().then(usual_kubeconfig).flatten();
        Cluster::open(self.kubeconfig.as_deref().or(usual.as_deref())).await
    }

    pub(crate) async fn posting(&self, cluster: &Cluster) -> Result<Posting, Error> {
        Posting::read(cluster.api.clone(), &self.scheduler_namespace, &self.framework_name).await
    }

    pub(crate) fn named_scheduler(&self) -> Result<Option<Scheduler>, Error> {
        self.scheduler.as_deref().map(|address| self.at(address)).transpose()
    }

    /// Returns one that has answered, and is the cluster's.
    pub(crate) async fn scheduler(&self, cluster: Option<&Cluster>) -> Result<Scheduler, Error> {
        let cluster = match (self.named_scheduler()?, cluster) {
            (Some(named), _) => return Ok(named),
            (None, Some(cluster)) => cluster,
            (None, None) => {
                let local = self.at(DEFAULT_ADDRESS)?;
                let advice = "set KUBECONFIG, or give --kubeconfig or --scheduler";
                return local.settings().await.map(|_| local).map_err(|error| error.if_unanswered(advice));
            }
        };
        let posting = self.posting(cluster).await?;
        posting.leader(self.login.read()?).await?.ok_or_else(|| {
            Error::Operator(format!(
                "the kubeconfig's cluster has no scheduler on record in the ConfigMap {}/{}; give its \
                 --framework-name and --scheduler-namespace, or --scheduler",
                self.scheduler_namespace, self.framework_name
            ))
        })
    }

    fn at(&self, address: &str) -> Result<Scheduler, Error> {
        Scheduler::new(address, self.login.read()?)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

pub(crate) fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
