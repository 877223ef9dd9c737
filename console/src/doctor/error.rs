//! Why something could not be collected. Such a failure is an observation too, and becomes a finding.

use std::error::Error;
use std::io;
use std::time::Duration;

use mesolet_kubeapi::explain;
use mesolet_proto::client;
use mesolet_proto::detect::Masters;

#[derive(Debug, thiserror::Error)]
pub(super) enum CollectError {
    #[error(transparent)]
    Mesos(#[from] client::Error),
    #[error("no answer in {} s", .0.as_secs())]
    MesosTimeout(Duration),
    #[error("{0} is no Mesos master")]
    NotAMaster(Masters),
    #[error("the master did not answer in time")]
    SubscribeTimeout,
    /// The master has sent the probe's framework an `ERROR` event.
    #[error("{message}")]
    Dismissed { message: String },
    #[error("there is no address to try")]
    NoAddressToTry,
    #[error("its agent has no address")]
    NoAgentAddress,
    #[error("its agent has no such sandbox")]
    NoSandbox,
    #[error("it printed no report")]
    NoReport,
    #[error("it names no host")]
    NoHost,
    #[error("no answer")]
    DialTimeout,
    #[error("{}", explain(.0))]
    ApiServer(Box<kube::Error>),
    #[error(transparent)]
    Io(#[from] io::Error),
    /// From a library whose errors no check tells apart: the runtime, a kubeconfig, a URL or the executor's server.
    #[error(transparent)]
    Other(Box<dyn Error + Send + Sync>),
}

impl From<kube::Error> for CollectError {
    fn from(error: kube::Error) -> Self {
        Self::ApiServer(error.into())
    }
}

impl CollectError {
    pub(super) fn other(error: impl Error + Send + Sync + 'static) -> Self {
        Self::Other(error.into())
    }

    /// The HTTP status with which Mesos refused, if it answered at all. A dismissal counts as 403 Forbidden.
    pub(super) fn status(&self) -> Option<u16> {
        match self {
            Self::Mesos(error) => error.status().map(|status| status.as_u16()),
            Self::Dismissed { .. } => Some(403),
            _ => None,
        }
    }
}
