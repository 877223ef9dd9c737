//! Why the executor rejects a task, or an update to its pod.

use std::io;

use mesolet_contract::{BadOfferPort, ForeignTaskId, InvalidSetting, Redactor};
use mesolet_pod::{PodBundle, PodUid, validate, validate_referenced_objects};
use mesolet_proto::v1::TaskId;

use crate::volumes::LinkError;

/// Its text goes to the scheduler through Mesos, so it must quote no Secret.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    #[error("the task is not a pod: {0}")]
    NotAPod(mesolet_contract::Error),
    #[error("the pod comes from an API server, and this executor was started with no --api-server")]
    NoApiServer,
    #[error("the pod changes only through its API server")]
    OwnedByApiServer,
    #[error(transparent)]
    ForeignId(#[from] ForeignTaskId),
    #[error("the task's ID names the pod {named}, but it carries the pod {carried}")]
    WrongPod { named: PodUid, carried: PodUid },
    #[error("{redacted}")]
    InvalidPod { redacted: String },
    #[error(transparent)]
    NeedsNewTask(#[from] mesolet_podsource::RefusedUpdate),
    #[error(transparent)]
    Port(#[from] BadOfferPort),
    #[error(transparent)]
    Setting(#[from] InvalidSetting),
    #[error(transparent)]
    Volume(#[from] LinkError),
    #[error(transparent)]
    Checkpoint(#[from] io::Error),
}

/// The kubelet makes paths of a pod's names, so the pod is validated again here, whoever sent it. An API server's pod
/// needs no validation, because the kubelet runs the API server's copy and not the task's.
pub(super) fn check(id: &TaskId, bundle: &PodBundle, from_api: bool, redactor: &Redactor) -> Result<(), Rejection> {
    let id = id.as_str().parse::<mesolet_contract::TaskId>()?;
    if id.uid() != bundle.uid() {
        return Err(Rejection::WrongPod { named: id.uid().clone(), carried: bundle.uid().clone() });
    }
    if from_api {
        return Ok(());
    }
    validate(bundle.pod()).and_then(|()| validate_referenced_objects(bundle.referenced_objects())).map_err(|problems| {
        Rejection::InvalidPod { redacted: redactor.redact(&format!("the pod is not valid: {problems}")) }
    })
}
