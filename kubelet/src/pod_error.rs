//! Errors that appear in a pod's status and events, as a `reason` and a `message`.

use std::borrow::Cow;
use std::fmt::Display;

use mesolet_pod::admission::{Rejection, RejectionReason};

/// Why a pod was rejected or failed, or why its sandbox or one of its containers cannot start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct PodError {
    pub(crate) reason: Reason,
    pub(crate) message: String,
    /// For [`Reason::OutOf`].
    resource: Option<String>,
}

impl PodError {
    pub(crate) fn new(reason: Reason, message: impl Display) -> Self {
        Self { reason, message: message.to_string(), resource: None }
    }

    /// The reason as users see it, which for a shortage includes the resource.
    pub(crate) fn reason_text(&self) -> Cow<'static, str> {
        let name = self.reason.as_str();
        self.resource.as_ref().map_or(name.into(), |resource| format!("{name}{resource}").into())
    }
}

impl From<Rejection> for PodError {
    fn from(Rejection { reason, message }: Rejection) -> Self {
        let reason = match reason {
            RejectionReason::OutOf(resource) => {
                return Self { reason: Reason::OutOf, message, resource: Some(resource) };
            }
            RejectionReason::NodeAffinity => Reason::NodeAffinity,
            RejectionReason::NodePorts => Reason::NodePorts,
            RejectionReason::TaintToleration => Reason::TaintToleration,
            RejectionReason::PodOSNotSupported => Reason::PodOSNotSupported,
            RejectionReason::PodOSSelectorNodeLabelDoesNotMatch => Reason::PodOSSelectorNodeLabelDoesNotMatch,
            RejectionReason::UnexpectedAdmissionError => Reason::UnexpectedAdmissionError,
        };
        Self::new(reason, message)
    }
}

macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        /// Users see the name of the variant, which is upstream's wherever upstream has the same case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Reason { $($name),* }

        impl Reason {
            pub(crate) fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name)),* }
            }
        }
    };
}

reasons! {
    // Admission rejected the pod.
    AppArmor, Forbidden, NodeAffinity, NodePorts, OutOf, PodOSNotSupported, PodOSSelectorNodeLabelDoesNotMatch,
    TaintToleration, UnexpectedAdmissionError, SysctlForbidden,
    SupplementalGroupsPolicyNotSupported, TooManyContainers,
    UnsupportedField,
    // The kubelet ended the pod.
    DeadlineExceeded, Evicted, Preempting,
    // The sandbox cannot start.
    FailedCreatePodContainer, FailedCreatePodSandBox, FailedToMakePodDataDirectories,
    // A container has no image.
    ErrImageNeverPull, ErrImagePull, ImageInspectError, ImagePullBackOff, InvalidImageName,
    // A container cannot start.
    CrashLoopBackOff, CreateContainerConfigError, CreateContainerError, NetworkNotReady, PostStartHookError, RunContainerError,
}
