//! Why a volume could not be set up. Pods' events quote these messages.

use std::io;
use std::path::PathBuf;

use crate::downward::DownwardError;
use crate::objects::ObjectError;

/// The message of a `FailedMount` event.
#[derive(Debug, thiserror::Error)]
#[error("MountVolume.SetUp failed for volume {volume:?} : {cause}")]
pub(crate) struct MountFailure {
    pub(super) volume: String,
    pub(super) cause: VolumeError,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum VolumeError {
    #[error("no volume plugin matches it")]
    NoPlugin,
    #[error("unknown storage medium {0:?}")]
    UnknownMedium(String),
    #[error("invalid path {0:?}: it must be relative, and neither contain nor start with '..'")]
    InvalidPath(String),
    #[error("references non-existent secret key: {0}")]
    MissingSecretKey(String),
    #[error("configmap references non-existent config key: {0}")]
    MissingConfigMapKey(String),
    #[error("it projects a source that mesolet does not supply")]
    UnsupportedProjection,
    #[error("PVC {0} was not created for this pod")]
    ClaimNotOwned(String),
    #[error("persistent volume {0} has volumeMode Block, and mesolet attaches no devices")]
    BlockMode(String),
    #[error("persistent volume {0} is a hostPath, and mount options are not supported for this volume type")]
    HostPathWithOptions(String),
    #[error(
        "persistent volume {0} is not local, hostPath or a Mesos volume of this pod's task, and mesolet runs no \
         storage drivers"
    )]
    UnsupportedSource(String),
    #[error("persistent volume {volume} names {path}, which is not a directory")]
    NotADirectory { volume: String, path: PathBuf },
    #[error(transparent)]
    SizeLimit(#[from] mesolet_pod::InvalidQuantity),
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Downward(#[from] DownwardError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
