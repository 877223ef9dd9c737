//! What passes between a run and the terminal: requests to stop one way, and output and progress the other.

use mesolet_pod::{Bytes, NamespacedName};

/// How the user has asked the run to stop, from the gentlest to the harshest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum StopMode {
    #[default]
    None,
    /// Each pod gets its grace period.
    Graceful,
    /// Nobody reads the output any more, so pods get only a moment.
    Quick,
    Kill,
    /// Exit at once, and leave the cleanup to Mesos.
    Abandon,
}

/// Something to show. The texts come from manifests and from Mesos, and may hold any character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RunEvent {
    /// A line with its newline, or a part of one.
    Output { pod: NamespacedName, container: String, bytes: Vec<u8> },
    /// A progress line, about one pod or the whole run.
    Step { pod: Option<NamespacedName>, step: Step, text: String },
    /// The progress of an image pull. It is shown until the image's [`Step::Pulled`], or the pod's end.
    Pull { pod: NamespacedName, image: String, done: Bytes, total: Bytes },
}

/// The kind of a progress line. `Exit` is a container's, whose output is then complete, and `End` a pod's. `Error` says
/// why the run ends in [`RunOutcome::NotRun`], and is sent at most once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    Offer,
    Launch,
    Pull,
    Pulled { image: String },
    Start,
    Restart,
    Ready,
    Stop,
    Exit { container: String, failed: bool },
    End { failed: bool },
    Warning,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RunOutcome {
    Succeeded,
    /// With the exit code of the container that failed first.
    Failed(i32),
    /// A pod could not be run at all.
    NotRun,
    /// The user stopped the run.
    Stopped,
}
