//! Runs some pods once, as a framework that lasts as long as they do.
//!
//! `session` steers, `follow` reads each task's output from its agent, `story` puts statuses into words, and `verdict`
//! decides when to give up and how it all ended.

mod follow;
mod session;
mod story;
mod verdict;

use std::time::Duration;

use mesolet_pod::{Bundle, Bytes, PodName};
use tokio::sync::{mpsc, watch};

use crate::Framework;

pub struct Run {
    pub framework: Framework,
    pub pods: Vec<Bundle>,
    /// How long a pod may wait for room that no other pod of the run is about to free. `None` waits for ever.
    pub pending_timeout: Option<Duration>,
}

/// What the user wants, in rising order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    #[default]
    CarryOn,
    /// Each pod gets its grace period.
    Stop,
    /// Nobody reads the output any more, so pods get only a moment.
    Hurry,
    Kill,
    /// Leave the rest to Mesos.
    Abandon,
}

/// Its texts come from manifests and from Mesos, and may hold any character.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Report {
    /// A line with its newline, or a part of one.
    Output {
        pod: PodName,
        container: String,
        bytes: Vec<u8>,
    },
    Step {
        pod: Option<PodName>,
        step: Step,
        text: String,
    },
    /// Until the pod's next [`Step::Pulled`] for the image, or its end.
    Pull {
        pod: PodName,
        image: String,
        done: Bytes,
        total: Bytes,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    Offer,
    Launch,
    Pull,
    Pulled {
        image: String,
    },
    Start,
    Restart,
    Ready,
    Stop,
    /// Of this container, whose output is complete.
    Exit {
        container: String,
        failed: bool,
    },
    /// Of the pod.
    End {
        failed: bool,
    },
    Warning,
    /// Why the run ends in [`Outcome::NotRun`]. Said at most once.
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Succeeded,
    /// With the code of the container that failed first.
    Failed(i32),
    NotRun,
    /// On an [`Order`].
    Stopped,
}

impl Run {
    /// Returns when the pods, their executors and the framework are gone. A slow reader of `reports` holds back output,
    /// but not the answer to an order.
    pub async fn carry_out(self, orders: watch::Receiver<Order>, reports: mpsc::Sender<Report>) -> Outcome {
        session::run(self, orders, reports).await
    }
}
