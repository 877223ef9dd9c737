//! The actions that create a pod's directories, volumes, sandbox and containers.

use std::path::{Path, PathBuf};
use std::{fs, io};

use mesolet_daemon::ignore_not_found;
use mesolet_pod::PodExt;
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Error, PidNamespace, SandboxSpec};

use super::context::ActionContext;
use crate::labels::{ContainerLabels, RunLabels};
use crate::plan::{Input, NewContainer, Observation, RuntimeId};
use crate::pod_context::PodContext;
use crate::pod_error::{PodError, Reason};
use crate::sync::{WatchExt, lock};
use crate::{cgroups, logs, pod_dirs, spec, volumes};

impl ActionContext {
    pub(super) async fn prepare(&self) -> Input {
        if let Err(error) = self.create_dirs_and_cgroup().await {
            self.events.warning(error.reason.as_str(), error.message);
            return Input::Prepared { succeeded: false };
        }
        let (volumes, errors) = volumes::set_up(&self.pod_context(), &self.stopping).await;
        for error in &errors {
            self.events.warning("FailedMount", error.to_string());
        }
        let Some(volumes) = volumes else { return Input::Prepared { succeeded: false } };
        lock(&self.prepared).volumes = volumes;
        if errors.is_empty() { Input::Prepared { succeeded: true } } else { Input::VolumeRefreshFailed }
    }

    /// The part of `prepare` that a sandbox needs. An early sandbox starts after this, without waiting for volumes.
    pub(super) async fn create_dirs_and_cgroup(&self) -> Result<(), PodError> {
        let PodContext { node, uid, pod, settings, .. } = self.pod_context();
        let reason = Reason::FailedToMakePodDataDirectories;
        let dir_error = |dir: PathBuf, error| PodError::new(reason, format!("making {}: {error}", dir.display()));
        // The pod's directory is created first and removed last, because it is how the rest is found after a crash.
        pod_dirs::create(node, uid).map_err(|error| dir_error(node.pod_dir(uid), error))?;
        let log_dir = logs::pod_dir(node, &pod.full_name(), uid);
        logs::create_pod_dir(node, &log_dir).map_err(|error| dir_error(log_dir, error))?;
        let cgroup_error =
            |error| PodError::new(Reason::FailedCreatePodContainer, format!("making the pod's cgroup: {error}"));
        let cgroup_parent =
            self.deps.cgroups.create(uid, self.pod_for_cgroup(), &settings.cgroups).await.map_err(cgroup_error)?;
        lock(&self.prepared).cgroup_parent = cgroup_parent;
        Ok(())
    }

    pub(super) async fn run_sandbox(&self, attempt: u32) -> Input {
        let run = async {
            spec::record_sandbox_warnings(&self.pod_context());
            let reason = Reason::FailedCreatePodSandBox;
            spec::resolve_runtime_class(&self.pod_context()).await.map_err(|error| PodError::new(reason, error))?;
            let spec = self.sandbox_spec(attempt, reason).await?;
            let (status, ()) = tokio::join!(self.deps.runtime.run_sandbox(&spec), self.sync_policies_early());
            let status = status.map_err(|error| PodError::new(reason, error))?;
            Ok(Observation::Sandbox(Box::new((self.labels(attempt), status))))
        };
        let result = self.deps.sandbox_starts.run_or_cancel(&self.stopping, run).await;
        result.map_or(Input::SandboxCancelled, Input::SandboxRan)
    }

    pub(super) async fn pull(&self, container: String) -> Option<Input> {
        let (spec, objects) = (self.container(&container)?, self.objects.as_ref());
        let result = self.deps.images.ensure(self.pod(), spec, objects, &self.events_of(&container)).await;
        Some(Input::Pulled { container, spec_image: spec.image.clone().unwrap_or_default(), result })
    }

    pub(super) async fn create_container(&self, new: &NewContainer) -> Result<Observation, PodError> {
        self.wait_for_firewall().await?;
        let (context, name) = (self.pod_context(), &new.container);
        let PodContext { node, pod, machine, settings, .. } = &context;
        let container = self.container(name).ok_or_else(|| config_error(format!("the pod has no container {name}")))?;
        let volumes = lock(&self.prepared).volumes.clone();
        let sandbox = self.sandbox_spec(new.sandbox_attempt, Reason::CreateContainerConfigError).await?;
        let spec = spec::container(&context, container, new.attempt, &new.image, &volumes).await;
        let mut spec = spec.map_err(config_error)?;
        if self.ephemeral_containers.iter().any(|ephemeral| ephemeral.name == *name) {
            for ignored in spec::admit_ephemeral(pod, container, &settings.admission).map_err(config_error)? {
                self.events_of(name).warning("IgnoredField", ignored.to_string());
            }
        }
        if let Some(target) = &new.target {
            spec.pid = PidNamespace::Target(target.clone());
        }
        let image = spec.image.clone();
        let run = RunLabels { container: name.clone(), sandbox: new.sandbox.clone(), image, backoff: new.backoff };
        let labels = ContainerLabels { run: Some(run), ..self.labels(new.attempt) };
        spec.labels = labels.to_map(node);
        spec.resources = cgroups::container_resources(pod, container, machine.capacity.memory, &settings.cgroups);
        spec.log_path = self.log_path(name, new.attempt);
        reset_log(&spec.log_path).map_err(|error| config_error(format!("{}: {error}", spec.log_path.display())))?;

        let created = self.deps.runtime.create_container(&new.sandbox, &sandbox, &spec).await;
        let id = created.map_err(|error| PodError::new(Reason::CreateContainerError, error))?;
        self.events_of(name).normal("Created", format!("Created container: {name}"));
        if let Err(error) = logs::link(node, &pod.full_name(), name, &id, &spec.log_path) {
            tracing::warn!(pod = %pod.full_name(), "log shippers will miss the log of {name}: {error}");
        }
        let (created, state, image_id) = (self.now(), ContainerState::Created, spec.image_id);
        let status = ContainerStatus {
            id,
            labels: spec.labels,
            created,
            state,
            image: spec.image,
            image_id,
            security: <_>::default(),
        };
        Ok(Observation::Container(Box::new((labels, status))))
    }

    /// The start is refused if the checkpoint could not be saved: a restarted kubelet would not know of this run, and
    /// might run the container again.
    pub(super) async fn start(&self, container: String, id: ContainerId) -> Input {
        let (runtime, cgroups, uid) = (&self.deps.runtime, &self.deps.cgroups, self.bundle.uid());
        let sets_oom_group = runtime.supports(mesolet_runtime::RuntimeCapability::OomGroup);
        let result = match &self.checkpoint_error {
            Some(error) => Err(Error::Failed(error.to_string())),
            None if sets_oom_group => runtime.start_container(&id).await,
            None => cgroups.start_with_oom_group(uid, self.pod(), Box::pin(runtime.start_container(&id))).await,
        };
        // An interrupted start succeeded if the container has a process. If it has none, it is discarded.
        if matches!(result, Err(Error::StartInterrupted(_))) && !cgroups.has_process(uid, self.pod(), &id) {
            return self.discard(id).await;
        }
        if result.is_ok() {
            self.events_of(&container).normal("Started", format!("Started container {container}"));
        }
        let observed = self.inspect(RuntimeId::Container(id.clone())).await.ok();
        Input::Started { container, id, result, observed }
    }

    fn pod_context(&self) -> PodContext<'_> {
        PodContext {
            node: &self.deps.node,
            settings: self.deps.settings.current(),
            machine: self.deps.machine.current(),
            runtime: self.deps.runtime.features(),
            uid: self.bundle.uid(),
            pod: self.pod(),
            objects: self.objects.as_ref(),
            seen: (self.source == mesolet_podsource::Source::ApiServer).then_some(self.started),
            pod_ips: &self.ips,
            events: &self.events,
        }
    }

    fn labels(&self, attempt: u32) -> ContainerLabels {
        ContainerLabels {
            uid: self.bundle.uid().clone(),
            pod: self.pod().full_name(),
            source: Some(self.source),
            incarnation: self.deps.node.incarnation.clone(),
            grace: self.pod().grace_period(),
            pod_started: self.started,
            attempt,
            run: None,
        }
    }

    /// An error gets the given `reason`.
    async fn sandbox_spec(&self, attempt: u32, reason: Reason) -> Result<SandboxSpec, PodError> {
        let (node, context) = (&self.deps.node, self.pod_context());
        let mut spec = spec::sandbox(&context).await.map_err(|error| PodError::new(reason, error))?;
        spec.labels.extend(self.labels(attempt).to_map(node));
        let [resources, overhead] = cgroups::sandbox_resources(self.pod(), &context.settings.cgroups);
        Ok(SandboxSpec {
            attempt,
            resources,
            overhead,
            cgroup_parent: lock(&self.prepared).cgroup_parent.clone(),
            log_dir: logs::pod_dir(node, &self.pod().full_name(), self.bundle.uid()),
            ..spec
        })
    }
}

fn config_error(error: impl std::fmt::Display) -> PodError {
    PodError::new(Reason::CreateContainerConfigError, error)
}

/// Removes a stale log, left by a container that was removed before it started or by another incarnation.
fn reset_log(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    ignore_not_found(fs::remove_file(path)).map(drop)
}
