//! Why a sandbox or container cannot be configured. Pods' statuses quote these messages, which follow upstream's.

use std::io;
use std::path::PathBuf;

use crate::downward::DownwardError;
use crate::objects::{Kind, ObjectError};

/// No variant holds the value of an environment variable, which may be a secret.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SpecError {
    #[error("environment variable {0} is not UTF-8 text; mount it as a file")]
    BinaryVariable(String),
    #[error("the environment is larger than {limit} bytes at variable {variable}")]
    EnvironmentTooLarge { limit: usize, variable: String },
    #[error("expanding $(...) references makes a value of more than {limit} bytes")]
    ExpansionTooLarge { limit: usize },
    #[error("couldn't find key {key} in {kind} {namespace}/{name}")]
    MissingKey { key: String, kind: Kind, namespace: String, name: String },
    #[error(
        "failed to construct FQDN from pod hostname and cluster domain, FQDN {fqdn} is too long ({limit} characters is \
         the max, {} characters requested)",
        fqdn.len()
    )]
    FqdnTooLong { fqdn: String, limit: usize },
    #[error("cannot find volume {volume:?} to mount into container {container:?}")]
    UnknownVolume { volume: String, container: String },
    #[error("missing value for {}", .0.join(", "))]
    UnsetSubPathVariables(Vec<String>),
    #[error("failed to prepare subPath for volumeMount {volume:?} of container {container:?}: {cause}")]
    SubPath { volume: String, container: String, cause: io::Error },
    #[error("{violation} (pod: \"{pod}\", container: {container})")]
    RunAsNonRoot { violation: NonRootViolation, pod: String, container: String },
    #[error("reading the node's /etc/hosts: {0}")]
    NodeHostsFile(io::Error),
    #[error("{path}: {cause}")]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Downward(#[from] DownwardError),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum NonRootViolation {
    #[error("container's runAsUser breaks non-root policy")]
    RootUser,
    #[error("container has runAsNonRoot and image will run as root")]
    RootImage,
    #[error("container has runAsNonRoot and image has non-numeric user ({0}), cannot verify user is non-root")]
    NamedUser(String),
    #[error("container has runAsNonRoot and image has an invalid user ID ({0})")]
    InvalidUserId(i64),
}
