//! The kubelet inside the child: starting it, sending it pods, receiving its reports, and stopping it.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_config::{KubeletConfig, RuntimeOptions};
use mesolet_contract::identity::NodeNames;
use mesolet_daemon::Backoff;
use mesolet_kubelet::{
    Grants, KubeletNotice, KubeletParts, LocalNode, MachineInfo, NodeBuilder, NodePolicy, PodReport, PodReports,
    RunningNode, ServerParts, sweep,
};
use mesolet_network::protected::Protection;
use mesolet_podsource::{Source, Update};
use tokio::sync::broadcast::error::{RecvError, TryRecvError};
use tokio::sync::{broadcast, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, warn};

use super::port::{KubeletPorts, ListenError};
use crate::checkpoint::Checkpoint;
use crate::cluster::ClusterInputs;
use crate::mounts;

const START_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));

const POLICY: NodePolicy = NodePolicy {
    scheduled_source: Some(Source::Mesos),
    // An upgrade restarts the kubelet with settings that are meant only for later pods.
    readmit_adopted_pods: false,
    // Mesos does not track the host ports that its agent does not declare.
    check_host_listeners: true,
    // Mesos serves the executor's log.
    redact_log: true,
    // An executor's pods do not survive a crash of the machine.
    sync_checkpoints: false,
    // An earlier executor may have run a pod with the same UID.
    trust_logs_without_containers: false,
    // The scheduler writes the Node's disk capacity and addresses, which it learns from Mesos.
    report_disk_and_addresses: false,
};

#[derive(Debug, thiserror::Error)]
pub(super) enum StartError {
    /// Found before the kubelet was started, by the supervisor or while the child was built.
    #[error("{message}")]
    Fatal { message: String },
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Runtime(#[from] mesolet_runtime::Error),
    #[error(transparent)]
    Checkpoint(#[from] io::Error),
    #[error(transparent)]
    Kubelet(#[from] mesolet_kubelet::Error),
    #[error(transparent)]
    ChildExiting(#[from] watch::error::RecvError),
}

/// What the kubelet is started from. The receivers get their values later, from the agent and the supervisor.
pub(super) struct KubeletInputs {
    pub(super) node: LocalNode,
    pub(super) runtime: RuntimeOptions,
    pub(super) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(super) machine: watch::Receiver<MachineInfo>,
    pub(super) ports: watch::Receiver<KubeletPorts>,
    /// The kubelet starts once this holds the node's names. The child sets it when the machine, the ports and the
    /// settings are known, and a warden is ready.
    pub(super) start_gate: watch::Receiver<Option<NodeNames>>,
    /// Pods may already be running, so a failed start is retried instead of failing their tasks.
    pub(super) recovering: bool,
    pub(super) cluster: Option<ClusterInputs>,
    pub(super) protection: Option<Protection>,
    /// How long to wait before starting, so that one more crash would not complete a crash loop.
    pub(super) delay: Duration,
}

pub(super) enum EmbeddedKubelet {
    Starting(AbortOnDropHandle<Result<Running, StartError>>),
    Running(Running),
    /// Resolves to whether the node was cleaned up.
    CleaningUp(BoxFuture<'static, bool>),
    Absent,
}

pub(super) struct Running {
    node: RunningNode,
    reports: PodReports,
    notices: broadcast::Receiver<KubeletNotice>,
}

pub(super) enum KubeletEvent {
    Started,
    Notice(KubeletNotice),
    Report(Arc<PodReport>),
    /// No pod runs, and none will.
    FatalError(StartError),
    CleanedUp(bool),
}

impl EmbeddedKubelet {
    pub(super) fn start(inputs: KubeletInputs) -> Self {
        Self::Starting(AbortOnDropHandle::new(tokio::spawn(start(inputs))))
    }

    /// Starts no kubelet: it removes the pods of `node_with_pods`, and then reports `fatal_error`.
    pub(super) fn fail(fatal_error: String, node_with_pods: Option<(LocalNode, RuntimeOptions)>) -> Self {
        Self::Starting(AbortOnDropHandle::new(tokio::spawn(async move {
            if let Some((node, runtime)) = node_with_pods
                && let Err(error) = sweep(&node, mesolet_runtime::connect(&runtime)).await
            {
                error!("{error}");
            }
            Err(StartError::Fatal { message: fatal_error })
        })))
    }

    /// Waits for the next event, and meanwhile sends `grants` and then `updates` to the kubelet. Cancel-safe.
    pub(super) async fn next(&mut self, updates: &mut VecDeque<(Source, Update)>, grants: Grants) -> KubeletEvent {
        let mut grants = Some(grants);
        loop {
            if let Self::Running(running) = self
                && let Some(grants) = grants.take()
            {
                running.node.kubelet.set_grants(grants);
            }
            match self {
                Self::Starting(starting) => match starting.await {
                    Ok(Ok(running)) => {
                        *self = Self::Running(running);
                        return KubeletEvent::Started;
                    }
                    Ok(Err(error)) => {
                        *self = Self::Absent;
                        return KubeletEvent::FatalError(error);
                    }
                    Err(failure) => std::panic::resume_unwind(failure.into_panic()),
                },
                Self::Running(Running { node, reports, notices }) => tokio::select! {
                    biased;
                    Ok(permit) = node.updates.reserve(), if !updates.is_empty() => {
                        if let Some(update) = updates.pop_front() {
                            permit.send(update);
                        }
                    }
                    report = reports.next() => return KubeletEvent::Report(report),
                    // The supervisor restarts the child, which adopts the pods.
                    error = node.kubelet.failure() => panic!("{error}"),
                    notice = notices.recv() => match notice {
                        Ok(notice) => return KubeletEvent::Notice(notice),
                        Err(RecvError::Lagged(count)) => warn!("{count} pod events are missing from the tasks' output"),
                        Err(RecvError::Closed) => return KubeletEvent::Report(reports.next().await),
                    },
                },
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

    /// The next notice, without waiting for one.
    pub(super) fn try_notice(&mut self) -> Option<KubeletNotice> {
        let Self::Running(running) = self else { return None };
        loop {
            match running.notices.try_recv() {
                Err(TryRecvError::Lagged(_)) => {}
                other => return other.ok(),
            }
        }
    }

    pub(super) fn clean_up(&mut self) {
        let succeeded = |result: Result<(), _>| result.inspect_err(|error| error!("{error}")).is_ok();
        *self = Self::CleaningUp(match std::mem::replace(self, Self::Absent) {
            Self::Running(running) => running.node.shut_down().map(succeeded).boxed(),
            // A kubelet that is aborted as it starts may leave containers or files, so the warden must clean up.
            Self::Starting(_) => std::future::ready(false).boxed(),
            Self::CleaningUp(cleaning_up) => cleaning_up,
            Self::Absent => std::future::ready(true).boxed(),
        });
    }
}

async fn start(mut inputs: KubeletInputs) -> Result<Running, StartError> {
    if !inputs.delay.is_zero() {
        warn!("the kubelet starts in {} s, since one more crash now would end every pod", inputs.delay.as_secs());
        tokio::time::sleep(inputs.delay).await;
    }
    let mut backoff = START_BACKOFF;
    loop {
        match try_start(&mut inputs).await {
            Err(error) if inputs.recovering => warn!("the pods are left as they are until this passes: {error}"),
            result => return result,
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

async fn try_start(inputs: &mut KubeletInputs) -> Result<Running, StartError> {
    let runtime = mesolet_runtime::connect(&inputs.runtime).await?;
    if inputs.runtime.runtime.replace(runtime.kind()).is_none() {
        Checkpoint::save_runtime(inputs.node.root_dir(), runtime.kind())?;
    }
    mounts::warn_unless_shared(&inputs.runtime);
    let mut node = inputs.node.clone();
    node.name = inputs.start_gate.wait_for(Option::is_some).await?.clone().map_or(node.name, |names| names.node);
    let (mut sources, mut cluster, mut server, mut network) = (vec![Source::Mesos], None, None, None);
    if let Some(ClusterInputs { mut api, tls, network: cluster_network }) = inputs.cluster.clone() {
        // Listens on every address, because behind NAT the node's IP is on no interface.
        let any = if node.ip.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        let ports = *inputs.ports.borrow();
        let (listener, port) = ports.listen(any).await?;
        api.kubelet_port = port;
        sources.push(Source::ApiServer);
        (cluster, server, network) = (Some(api), Some(ServerParts { listener, tls }), Some(cluster_network));
    }
    let (settings, machine) = (inputs.settings.clone(), inputs.machine.clone());
    let kubelet = KubeletParts { node, runtime, settings, machine, sources, cluster, policy: POLICY };
    let node = NodeBuilder { kubelet, server, network, protection: inputs.protection.clone() }.start().await?;
    Ok(Running { reports: node.kubelet.reports(), notices: node.kubelet.notices(), node })
}
