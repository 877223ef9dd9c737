//! A sandbox that is started while its pod is still being bound to the node, to shorten the pod's start.
//!
//! A sandbox runs none of the pod's code, and no status shows it yet. It is removed if the pod is never bound.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use mesolet_daemon::crash;
use mesolet_kubeapi::trace::Trace;
use mesolet_pod::{PodBundle, PodExt, requests};
use mesolet_podsource::Source;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::context::{ActionContext, Dependencies};
use crate::plan::Input;
use crate::spec;

pub(crate) struct EarlySandbox {
    pub(super) context: ActionContext,
    /// Cancelled once the attempt to create the pod's directories and cgroup is over.
    pub(super) dirs_done: CancellationToken,
    pub(super) task: AbortOnDropHandle<Input>,
    pub(super) trace: Option<Trace>,
}

impl EarlySandbox {
    /// A pod gets no early sandbox if it has a host port (it owns none until it is admitted), has
    /// `activeDeadlineSeconds` (the deadline would start too soon), or is privileged (only the API server's version of
    /// the pod is trusted for that).
    pub(crate) fn is_allowed_for(pod: &Pod) -> bool {
        requests::host_ports(pod).is_empty()
            && pod.pod_spec().active_deadline_seconds.is_none()
            && !pod.all_containers().any(spec::is_privileged)
    }

    /// Whether a sandbox that was started for the `unbound` pod suits the pod that was `bound`.
    pub(crate) fn can_serve(unbound: &Pod, bound: &Pod) -> bool {
        // The bind adds annotations of mesolet's, which no runtime reads.
        let annotations = |pod: &Pod| {
            let all = pod.metadata.annotations.iter().flatten();
            Vec::from_iter(
                all.filter(|(key, _)| !key.starts_with("k8s.mesosphere.io/")).map(|(k, v)| (k.clone(), v.clone())),
            )
        };
        bound.full_name() == unbound.full_name()
            && annotations(bound) == annotations(unbound)
            && PodSpec { node_name: None, ..bound.pod_spec().clone() } == *unbound.pod_spec()
    }

    pub(crate) fn start(deps: Arc<Dependencies>, bundle: PodBundle) -> Self {
        let trace = Trace::if_annotated(bundle.pod(), mesolet_podsource::TRACE_START_ANNOTATION);
        let span = tracing::error_span!("pod", pod = %bundle.pod().full_name());
        let (context, dirs_done) = (ActionContext::new(deps, Source::ApiServer, bundle), CancellationToken::new());
        let (task_context, creating_dirs) = (context.clone(), dirs_done.clone().drop_guard());
        let run = async move {
            // The worker will run into the same error, and report it.
            let Ok(()) = task_context.create_dirs_and_cgroup().await else { return Input::SandboxCancelled };
            drop(creating_dirs);
            task_context.run_sandbox(0).await
        };
        let run = crash::scope(context.bundle.uid().as_str(), run);
        Self { context, dirs_done, task: AbortOnDropHandle::new(tokio::spawn(run.instrument(span))), trace }
    }

    /// Waits for the sandbox's start to end. The caller then removes whatever it created.
    pub(crate) async fn cancel(self) {
        self.context.stopping.cancel();
        _ = self.task.await;
    }
}
