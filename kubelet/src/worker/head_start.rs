//! A pod's sandbox, begun while the pod is being bound and before it has a worker.
//!
//! A sandbox runs nothing of the pod's own, and no status shows it. If the bind does not come, it is removed.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use mesolet_daemon::crash;
use mesolet_kubeapi::trace::Trace;
use mesolet_pod::{Bundle, PodExt, requests};
use mesolet_podsource::Source;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Errand, Tools, Worker};
use crate::mutex::lock;
use crate::plan::Input;
use crate::spec;

pub(crate) struct HeadStart {
    errand: Errand,
    /// Cancelled once the directories and the cgroup are no longer being made.
    room_made: CancellationToken,
    sandbox: AbortOnDropHandle<Input>,
    trace: Option<Trace>,
}

impl HeadStart {
    /// A host port is not the pod's until it is admitted, a deadline counts from the sandbox's labels, and only the
    /// API server's word can make a sandbox privileged.
    pub(crate) fn suits(pod: &Pod) -> bool {
        requests::host_ports(pod).is_empty()
            && pod.pod_spec().active_deadline_seconds.is_none()
            && !pod.all_containers().any(spec::is_privileged)
    }

    pub(crate) fn begin(tools: Arc<Tools>, bundle: Bundle) -> Self {
        let (trace, span) = (Trace::of(bundle.pod()), tracing::error_span!("pod", pod = %bundle.pod().full_name()));
        let (errand, room_made) = (Errand::new(tools, Source::ApiServer, bundle), CancellationToken::new());
        let (own, making_room) = (errand.clone(), room_made.clone().drop_guard());
        let run = async move {
            // The worker will meet the same failure, and tell of it.
            let Ok(cgroup_parent) = own.make_room().await else { return Input::SandboxCancelled };
            drop(making_room);
            lock(&own.prepared).cgroup_parent = cgroup_parent;
            own.run_sandbox(0).await
        };
        let run = crash::scope(errand.bundle.uid().as_str(), run);
        Self { errand, room_made, sandbox: AbortOnDropHandle::new(tokio::spawn(run.instrument(span))), trace }
    }

    /// Whether this is the sandbox of the pod as the API server has it.
    pub(crate) fn is_for(&self, bound: &Pod) -> bool {
        let expected = self.errand.pod();
        bound.full_name() == expected.full_name()
            && PodSpec { node_name: None, ..bound.pod_spec().clone() } == *expected.pod_spec()
    }

    pub(super) fn started(&self) -> jiff::Timestamp {
        self.errand.started
    }

    /// Returns once nothing more is being made.
    pub(crate) async fn call_off(self) {
        self.errand.stopping.cancel();
        _ = self.sandbox.await;
    }

    pub(super) async fn hand_to(self, worker: &mut Worker) {
        self.room_made.cancelled().await;
        // Nobody has been listening for its death.
        let (mailbox, untended) = (worker.mailbox.clone(), self.sandbox.is_finished());
        worker.errand.stopping = self.errand.stopping;
        worker.trace = self.trace;
        worker.learn(Input::EarlySandboxStarted);
        worker.ask(async move {
            let answer = self.sandbox.await.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()));
            mailbox.post(|mail| mail.doubt |= untended);
            answer
        });
    }
}
