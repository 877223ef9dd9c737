//! Errors that appear in a pod's status and events, as a `reason` and a `message`.

use std::fmt::Display;

/// Why a pod was rejected or failed, or why its sandbox or one of its containers cannot start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct PodError {
    pub(crate) reason: Reason,
    pub(crate) message: String,
}

impl PodError {
    pub(crate) fn new(reason: Reason, message: impl Display) -> Self {
        Self { reason, message: message.to_string() }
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
    AppArmor, Forbidden, NodeAffinity, NodePorts, OutOfcpu, OutOfmemory, OutOfpods, SysctlForbidden,
    SupplementalGroupsPolicyNotSupported, TooManyContainers,
    UnsupportedField,
    // The kubelet ended the pod.
    DeadlineExceeded, Evicted,
    // The sandbox cannot start.
    FailedCreatePodContainer, FailedCreatePodSandBox, FailedToMakePodDataDirectories,
    // A container has no image.
    ErrImageNeverPull, ErrImagePull, ImageInspectError, ImagePullBackOff, InvalidImageName,
    // A container cannot start.
    CrashLoopBackOff, CreateContainerConfigError, CreateContainerError, PostStartHookError, RunContainerError,
}
