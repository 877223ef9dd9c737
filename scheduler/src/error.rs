//! The errors that stop a scheduler.

use std::io;
use std::net::SocketAddr;

use mesolet_kubeapi::explain;
use mesolet_pod::printable;
use mesolet_proto::FrameworkError;
use mesolet_proto::acl::Acl;

/// Why a scheduler cannot start or go on. Its pods are left running.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Mesos(#[from] mesolet_proto::client::Error),
    /// Mesos has sent an `ERROR` event.
    #[error("Mesos has dismissed the framework: {message}")]
    Dismissed { message: String },
    #[error(
        "Mesos has dismissed the framework: {message}. It was torn down or its failover timeout passed, and its pods \
         are gone; to begin as a new framework, which runs completed pods again, remove {journal}"
    )]
    FrameworkRemoved { message: String, journal: String },
    #[error(
        "Mesos has dismissed the framework: {message}. Another scheduler has subscribed with its ID, and has its pods \
         now; to run several, give them one --state-dir or one cluster, and leave --leader-elect on"
    )]
    FrameworkFailedOver { message: String },
    #[error("Mesos does not let the framework subscribe: {message}; {}", Acl::RegisterFrameworks.advice())]
    NotAuthorized { message: String },
    #[error(
        "the framework is registered with {former}, and a master that authenticates frameworks lets it have no other. \
         Its pods keep running. It can change only if the scheduler subscribes to a restarted master before any agent \
         rejoins: see \"Add a principal to a running framework\" in the manual"
    )]
    PrincipalChanged { former: String },
    #[error(
        "--role was {former}, and under {role} no pod could use the volumes {}. Give --role {former} again; to change \
         the role, first delete their claims and PersistentVolumes",
        .volumes.join(", ")
    )]
    RoleChanged { former: String, role: String, volumes: Vec<String> },
    #[error(transparent)]
    PodNetwork(mesolet_network::cni::Error),
    #[error("the state directory: {0}")]
    Locked(#[from] mesolet_daemon::LockError),
    #[error("cannot read the journal in {place}: {cause}")]
    Journal { place: String, cause: JournalError },
    #[error("the API server: {}", explain(.0))]
    Api(Box<kube::Error>),
    #[error("the API server: the ConfigMap {name}: {}", explain(cause))]
    ConfigMap { name: String, cause: Box<kube::Error> },
    #[error("the API server: another scheduler has written the ConfigMap {name}")]
    ConfigMapConflict { name: String },
    #[error("the kubeconfig's user may not {}; apply deploy/rbac.yaml", .0.join(", "))]
    MissingPermissions(Vec<String>),
    #[error("{0}; the scheduler stops rather than launch what it cannot record")]
    Unrecorded(io::Error),
    #[error("cannot stand for election: {}", explain(.0))]
    Election(Box<kube::Error>),
    #[error("this scheduler has lost its Lease, and stops: {} holds it now", printable(holder))]
    LeaseTaken { holder: String },
    #[error(
        "this scheduler has lost its Lease, and stops: it could not be renewed in time: {}",
        last_failure.as_deref().map_or("this process was paused, or the API server gave no answer".to_owned(), explain)
    )]
    LeaseExpired { last_failure: Option<Box<kube::Error>> },
    #[error("cannot listen on {address}: {cause}; choose another address with --fetch-listen")]
    FetchListen { address: SocketAddr, cause: io::Error },
    #[error("cannot serve this program to agents: {0}; install it on them and name it with --executor-path")]
    ServeExecutor(io::Error),
}

impl Error {
    /// Adds advice to a dismissal. `journal` says where the framework's ID is kept.
    pub(crate) fn explain_dismissal(self, journal: String) -> Self {
        let Self::Dismissed { message } = self else { return self };
        match FrameworkError::classify(&message) {
            FrameworkError::Removed => Self::FrameworkRemoved { message, journal },
            FrameworkError::FailedOver => Self::FrameworkFailedOver { message },
            FrameworkError::NotAuthorized | FrameworkError::PrincipalChanged | FrameworkError::Other => {
                Self::Dismissed { message }
            }
        }
    }
}

/// Why a journal cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum JournalError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is damaged ({cause}); {advice}")]
    Damaged { cause: serde_json::Error, advice: &'static str },
    #[error("it has version {0}, which needs a newer mesolet")]
    NewerVersion(u32),
    #[error("its {key} has version {version}, which needs a newer mesolet")]
    NewerKeyVersion { key: String, version: u32 },
    #[error("mesolet did not make it; choose another --framework-name")]
    ForeignConfigMap,
}
