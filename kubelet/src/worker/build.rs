//! Making a pod's directories, sandbox and containers.

use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;
use mesolet_daemon::unless_absent;
use mesolet_pod::PodExt;
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Error, PidNamespace, SandboxSpec};

use super::{Errand, Prepared};
use crate::host::Refusal;
use crate::labels::{ContainerMark, Mark};
use crate::mutex::lock;
use crate::plan::{Input, Live, NewContainer, Observation};
use crate::spec::{self, PodContext};
use crate::{cgroups, logs, pod_dirs, volumes};

impl Errand {
    fn context(&self) -> PodContext<'_> {
        PodContext {
            node: &self.host().node,
            settings: self.host().settings(),
            machine: self.host().machine(),
            uid: self.bundle.uid(),
            pod: self.pod(),
            objects: self.objects.as_ref(),
            pod_ips: &self.ips,
            events: &self.events,
        }
    }

    fn mark(&self, attempt: u32) -> Mark {
        Mark::new(&self.host().node, self.bundle.uid(), self.pod(), self.source, self.started, attempt)
    }

    pub(super) async fn prepare(&self) -> Input {
        let cgroup_parent = match self.make_room().await {
            Ok(name) => name,
            Err(refusal) => {
                self.events.warning(refusal.reason, refusal.message);
                return Input::Prepared(false);
            }
        };
        let (volumes, errors) = volumes::set_up(&self.context(), &self.stopping).await;
        errors.iter().for_each(|error| self.events.warning("FailedMount", error));
        let Some(volumes) = volumes else { return Input::Prepared(false) };
        *lock(&self.prepared) = Prepared { cgroup_parent, volumes };
        if errors.is_empty() { Input::Prepared(true) } else { Input::RefreshFailed }
    }

    /// All that a sandbox needs: the directories, and the cgroup, whose name it returns.
    pub(super) async fn make_room(&self) -> Result<String, Refusal> {
        let context = self.context();
        let PodContext { node, uid, pod, .. } = context;
        let failed = |reason, doing: &str, error: io::Error| Refusal::new(reason, format!("{doing}: {error}"));
        // The pod's own directory comes first and goes last: it is how everything else is found after a crash.
        let not_made =
            |dir: PathBuf, error| failed("FailedToMakePodDataDirectories", &format!("making {}", dir.display()), error);
        pod_dirs::make(node, uid).map_err(|error| not_made(node.pod_dir(uid), error))?;
        let log_dir = logs::pod_dir(node, &pod.full_name(), uid);
        logs::make_pod_dir(node, &log_dir).map_err(|error| not_made(log_dir, error))?;
        let cgroup = self.tools.tree.ensure_pod(uid, pod, &context.settings.cgroups).await;
        cgroup.map_err(|error| failed("FailedCreatePodContainer", "making the pod's cgroup", error))
    }

    fn sandbox_spec(&self, attempt: u32) -> Result<SandboxSpec, String> {
        let node = &self.host().node;
        Ok(SandboxSpec {
            attempt,
            labels: self.mark(attempt).to_labels(node),
            cgroup_parent: lock(&self.prepared).cgroup_parent.clone(),
            log_dir: logs::pod_dir(node, &self.pod().full_name(), self.bundle.uid()),
            ..spec::sandbox(&self.context())?
        })
    }

    pub(super) async fn run_sandbox(&self, attempt: u32) -> Input {
        let run = async {
            spec::warn_of_dns(&self.context());
            let spec = self.sandbox_spec(attempt)?;
            let status = self.host().runtime.run_sandbox(&spec).await.map_err(|error| error.to_string())?;
            Ok(Observation::Sandbox(Box::new((self.mark(attempt), status))))
        };
        self.tools
            .sandbox_starts
            .take_unless(&self.stopping, run)
            .await
            .map_or(Input::SandboxCancelled, Input::SandboxRan)
    }

    pub(super) async fn pull(&self, container: String) -> Option<Input> {
        let (spec, objects) = (self.container(&container)?, self.objects.as_ref());
        let result = self.tools.images.ensure(self.pod(), spec, objects, &self.events_of(&container)).await;
        Some(Input::Pulled { container, image: spec.image.clone().unwrap_or_default(), result })
    }

    pub(super) async fn launch(&self, launch: NewContainer) -> Input {
        Input::Created { result: self.create(&launch).await, container: launch.container }
    }

    async fn create(&self, launch: &NewContainer) -> Result<Observation, Refusal> {
        let misconfigured = |message: String| Refusal::new("CreateContainerConfigError", message);
        let (context, name) = (self.context(), &launch.container);
        let PodContext { node, uid, pod, .. } = context;
        let container =
            self.container(name).ok_or_else(|| misconfigured(format!("the pod has no container {name}")))?;
        let volumes = lock(&self.prepared).volumes.clone();
        let sandbox = self.sandbox_spec(launch.sandbox_attempt).map_err(misconfigured)?;
        let mut spec = spec::container(&context, container, launch.attempt, &launch.image, &volumes)
            .await
            .map_err(misconfigured)?;
        if self.visitors.iter().any(|visitor| visitor.name == *name) {
            spec::admit_visitor(pod, container, &context.settings.admission).map_err(misconfigured)?;
        }
        if let Some(target) = &launch.target {
            spec.pid = PidNamespace::Target(target.clone());
        }
        let (sandbox_id, image) = (launch.sandbox.clone(), spec.image.clone());
        let mark = ContainerMark { name: name.clone(), sandbox: sandbox_id, image, backoff: launch.backoff };
        let mark = Mark { container: Some(mark), ..self.mark(launch.attempt) };
        spec.labels = mark.to_labels(node);
        spec.resources = cgroups::container_resources(pod, container, &context.machine, &context.settings.cgroups);
        spec.log_path = logs::path(node, &pod.full_name(), uid, name, launch.attempt);
        fresh_log(&spec.log_path).map_err(|error| misconfigured(format!("{}: {error}", spec.log_path.display())))?;

        let created = self.host().runtime.create_container(&launch.sandbox, &sandbox, &spec).await;
        let id = created.map_err(|error| Refusal::new("CreateContainerError", error.to_string()))?;
        self.events_of(name).normal("Created", format!("Created container: {name}"));
        if let Err(error) = logs::link(node, &pod.full_name(), name, &id, &spec.log_path) {
            tracing::warn!(pod = %pod.full_name(), "log shippers will miss the log of {name}: {error}");
        }
        let status = ContainerStatus {
            id,
            labels: spec.labels,
            created: Timestamp::now(),
            state: ContainerState::Created,
            image: spec.image,
            image_id: spec.image_id,
        };
        Ok(Observation::Container(Box::new((mark, status))))
    }

    /// `checkpointed` says whether the next process would know of this start. If not, it might run the container again.
    pub(super) async fn start(&self, container: String, id: ContainerId, checkpointed: Result<(), String>) -> Input {
        let (runtime, tree) = (&self.host().runtime, &self.tools.tree);
        let result = match checkpointed {
            Ok(()) if runtime.sets_oom_group() => runtime.start_container(&id).await,
            Ok(()) => tree.confine_during(self.bundle.uid(), self.pod(), runtime.start_container(&id)).await,
            Err(cause) => Err(Error::Failed(cause)),
        };
        // If it has a process, the earlier start worked and the runtime forgot that: it must not run again.
        let has_process =
            || tree.pod(self.bundle.uid(), self.pod()).container(&id.0).is_some_and(|it| it.has_process());
        if matches!(result, Err(Error::StartInterrupted(_))) && !has_process() {
            return self.discard(id).await;
        }
        if result.is_ok() {
            self.events_of(&container).normal("Started", format!("Started container {container}"));
        }
        let seen = self.look_at(Live::Container(id.clone())).await.ok();
        Input::Started { container, id, result, seen }
    }
}

/// A log can be there already from a container that was removed before it started, or from another incarnation.
fn fresh_log(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    unless_absent(fs::remove_file(path)).map(drop)
}
