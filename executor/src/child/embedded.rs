//! The kubelet inside the child: starting it, hearing from it, and stopping it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_config::KubeletConfig;
use mesolet_daemon::Backoff;
use mesolet_kubelet::{Kubelet, MachineInfo, Node, Notice, Parts, Report, Reports, sweep};
use mesolet_podsource::{Source, Update};
use mesolet_runtime::{Runtime, RuntimeKind};
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, warn};

use crate::checkpoint::Checkpoint;
use crate::cluster::Services;
use crate::mounts;

const QUEUED_UPDATES: usize = 64;
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

/// What the kubelet is started from. The receivers are filled in as the agent and the supervisor speak.
pub(super) struct Plan {
    pub(super) node: Node,
    pub(super) runtime: mesolet_runtime::RuntimeOptions,
    pub(super) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(super) machine: watch::Receiver<MachineInfo>,
    /// The node's name, once the machine and the settings are known and a warden stands guard.
    pub(super) start_gate: watch::Receiver<Option<String>>,
    /// Pods may be running: the runtime is waited for, since its absence is not their failure.
    pub(super) recovering: bool,
    pub(super) cluster: Option<Services>,
    /// How long the pods are left alone first.
    pub(super) delay: Duration,
}

pub(super) enum EmbeddedKubelet {
    Starting(AbortOnDropHandle<Result<Running, String>>),
    Running(Running),
    /// Left when the node is cleared, or cannot be.
    CleaningUp(BoxFuture<'static, bool>),
    Absent,
}

pub(super) struct Running {
    kubelet: Kubelet,
    reports: Reports,
    notices: broadcast::Receiver<Notice>,
    updates: mpsc::Sender<(Source, Update)>,
    /// The server and the network, on a node of a cluster.
    services: JoinSet<()>,
}

pub(super) enum KubeletEvent {
    Notice(Notice),
    Report(Arc<Report>),
    /// No pod runs, and none will.
    FatalError(String),
    CleanedUp(bool),
}

impl EmbeddedKubelet {
    pub(super) fn start(plan: Plan) -> Self {
        Self::Starting(AbortOnDropHandle::new(tokio::spawn(start(plan))))
    }

    /// Gives the fault only after the pods that `occupied` may hold have been killed.
    pub(super) fn fail(fatal_error: String, occupied: Option<(Node, mesolet_runtime::RuntimeOptions)>) -> Self {
        Self::Starting(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some((node, runtime)) = occupied
                && let Err(error) = sweep(&node, mesolet_runtime::connect(&runtime)).await
            {
                error!("{error}");
            }
            Err(fatal_error)
        })))
    }

    /// Meanwhile hands `updates` to the kubelet. Cancel-safe.
    pub(super) async fn next(&mut self, updates: &mut VecDeque<(Source, Update)>) -> KubeletEvent {
        loop {
            match self {
                Self::Starting(starting) => match starting.await {
                    Ok(Ok(running)) => *self = Self::Running(running),
                    Ok(Err(fatal_error)) => {
                        *self = Self::Absent;
                        return KubeletEvent::FatalError(fatal_error);
                    }
                    Err(failure) => std::panic::resume_unwind(failure.into_panic()),
                },
                Self::Running(running) => return running.next(updates).await,
                Self::CleaningUp(cleaning_up) => {
                    let cleaned_up = cleaning_up.await;
                    *self = Self::Absent;
                    return KubeletEvent::CleanedUp(cleaned_up);
                }
                Self::Absent => std::future::pending().await,
            }
        }
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self, Self::Running(_))
    }

    /// A notice that is already waiting.
    pub(super) fn try_notice(&mut self) -> Option<Notice> {
        let Self::Running(running) = self else { return None };
        loop {
            match running.notices.try_recv() {
                Err(TryRecvError::Lagged(_)) => {}
                other => return other.ok(),
            }
        }
    }

    pub(super) fn clean_up(&mut self) {
        let cleaning_up = match std::mem::replace(self, Self::Absent) {
            Self::Running(Running { kubelet, updates, mut services, .. }) => async move {
                let _open = updates;
                let result = kubelet.shut_down(Some(Duration::ZERO)).await;
                services.shutdown().await;
                result.inspect_err(|error| error!("{error}")).is_ok()
            }
            .boxed(),
            // A kubelet that is cut off as it starts may have made something.
            Self::Starting(_) => std::future::ready(false).boxed(),
            Self::CleaningUp(cleaning_up) => cleaning_up,
            Self::Absent => std::future::ready(true).boxed(),
        };
        *self = Self::CleaningUp(cleaning_up);
    }
}

impl Running {
    async fn next(&mut self, updates: &mut VecDeque<(Source, Update)>) -> KubeletEvent {
        loop {
            tokio::select! {
                biased;
                Ok(permit) = self.updates.reserve(), if !updates.is_empty() => {
                    if let Some(update) = updates.pop_front() {
                        permit.send(update);
                    }
                }
                report = self.reports.next() => return KubeletEvent::Report(report),
                // The restarted child adopts the pods, which is the best that can happen to them.
                error = self.kubelet.failure() => panic!("{error}"),
                notice = self.notices.recv() => match notice {
                    Ok(notice) => return KubeletEvent::Notice(notice),
                    Err(RecvError::Lagged(count)) => warn!("{count} pod events are missing from the tasks' output"),
                    Err(RecvError::Closed) => return KubeletEvent::Report(self.reports.next().await),
                },
            }
        }
    }
}

async fn start(mut plan: Plan) -> Result<Running, String> {
    if !plan.delay.is_zero() {
        warn!("the kubelet starts in {} s, since one more crash now would end every pod", plan.delay.as_secs());
        tokio::time::sleep(plan.delay).await;
    }
    let mut backoff = RETRY;
    loop {
        match attempt(&mut plan).await {
            Err(error) if plan.recovering => warn!("the pods are left as they are until this passes: {error}"),
            result => return result,
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

async fn attempt(plan: &mut Plan) -> Result<Running, String> {
    let runtime: Arc<dyn Runtime> = mesolet_runtime::connect(&plan.runtime).await.map_err(|error| error.to_string())?;
    let kind = runtime.kind();
    if plan.runtime.runtime.replace(kind).is_none() {
        Checkpoint::save_runtime(plan.node.root_dir(), kind).map_err(|error| error.to_string())?;
    }
    mounts::check_shared(&plan.runtime);
    let name = plan.start_gate.wait_for(Option::is_some).await.map_err(|error| error.to_string())?.clone();
    let mut node = plan.node.clone();
    node.name = name.unwrap_or(node.name);
    let (updates, queued) = mpsc::channel(QUEUED_UPDATES);
    let (settings, machine) = (plan.settings.clone(), plan.machine.clone());
    let listener = match &plan.cluster {
        Some(cluster) => Some(cluster.listen(&node).await?),
        None => None,
    };
    let cluster = plan.cluster.as_ref().map(Services::for_kubelet);
    let sources = [Source::Mesos].into_iter().chain(cluster.is_some().then_some(Source::ApiServer)).collect();
    let parts =
        Parts { node: node.clone(), runtime: runtime.clone(), settings, machine, sources, updates: queued, cluster };
    let kubelet = Kubelet::start(parts).await.map_err(|error| error.to_string())?;
    let start = |(cluster, listener): (Services, _)| cluster.start(&kubelet, listener, &node, runtime);
    let services = plan.cluster.clone().zip(listener).map(start).unwrap_or_default();
    Ok(Running { reports: kubelet.reports(), notices: kubelet.notices(), kubelet, updates, services })
}
