//! The limits on disk and ports. They belong to an executor as a whole, so breaking one ends all of its tasks.

use std::collections::BTreeMap;

use mesolet_proto::resources::{DISK, PORTS, Ranges, Resources};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{ContainerId, Resource, TaskResourceLimitation, TaskState};

use super::executors::ExecutorState;
use super::{AgentCore, Executor, ExecutorKey};
use crate::tasks::{StatusTemplate, container_path};

/// A directory with a quota: one persistent volume, or else the executor's sandbox.
pub(crate) struct DiskQuota {
    pub executor: ExecutorKey,
    pub container: ContainerId,
    volume_id: Option<String>,
    pub resources: Resources,
}

impl AgentCore {
    /// An executor that has not subscribed has no quota yet.
    pub(crate) fn disk_quotas(&self) -> Vec<DiskQuota> {
        let is_watched = |it: &&Executor| matches!(it.state, ExecutorState::Running | ExecutorState::Terminating);
        self.executors.values().filter(is_watched).flat_map(|executor| self.disk_quotas_of(executor)).collect()
    }

    /// The sandbox's quota is the sum of all `disk` that is not a volume. With none, the sandbox has no quota. Mesos
    /// measures a volume at its container path, so not if that has a slash, which keeps it from being mounted.
    fn disk_quotas_of(&self, executor: &Executor) -> Vec<DiskQuota> {
        let (key, mut by_volume) = (executor.key(), BTreeMap::<_, Resources>::new());
        for resource in self.resources_of(&key).filter(|it| it.name == DISK && !container_path(it).contains('/')) {
            by_volume.entry(resource.persistence_id().map(str::to_owned)).or_default().extend([resource]);
        }
        let quotas =
            by_volume.into_iter().filter(|(_, resources)| !resources.is_empty()).map(|(volume_id, resources)| {
                DiskQuota { executor: key.clone(), container: executor.container.clone(), volume_id, resources }
            });
        quotas.collect()
    }

    /// Compares with the quota as it is now, since tasks may have come or gone during the measurement.
    pub(crate) fn handle_disk_usage(&mut self, measured: &DiskQuota, bytes: u64) {
        let executor = self.executors.get(&measured.executor).filter(|it| it.container == measured.container);
        let mut quotas = executor.into_iter().flat_map(|executor| self.disk_quotas_of(executor));
        let Some(quota) = quotas.find(|quota| quota.volume_id == measured.volume_id) else { return };
        // Mesos rounds the quota down to whole mebibytes.
        let (used_kib, allowed_mib) = (bytes.div_ceil(1024), quota.resources.scalar(DISK).milli() / 1000);
        if used_kib > allowed_mib.saturating_mul(1024) {
            let message = format!("Disk usage ({used_kib}KB) exceeds quota ({allowed_mib}MB)");
            self.destroy_limited(&quota.executor, Reason::ContainerLimitationDisk, message, quota.resources.into());
        }
    }

    /// The containers whose ports are watched. A recovered one is watched once it subscribes.
    pub(crate) fn watched_containers(&self) -> Vec<ContainerId> {
        let watched = self.executors.values().filter(|executor| match executor.state {
            ExecutorState::Registering => !executor.has_received_task,
            ExecutorState::Running | ExecutorState::Terminating => true,
            ExecutorState::Terminated => false,
        });
        watched.map(|executor| executor.container.clone()).collect()
    }

    pub(crate) fn handle_listening_ports(&mut self, container: &ContainerId, ports: &Ranges) {
        let Some(key) = self.executors.values().find(|it| it.container == *container).map(Executor::key) else {
            return;
        };
        let foreign = ports.difference(&self.resources_of(&key).collect::<Resources>().ranges(PORTS));
        if !foreign.is_empty() {
            let message = format!("Container {container} is listening on unallocated port(s): [{foreign}]");
            self.destroy_limited(
                &key,
                Reason::ContainerLimitation,
                message,
                vec![Resource::new_ranges(PORTS, foreign)],
            );
        }
    }

    fn destroy_limited(&mut self, key: &ExecutorKey, reason: Reason, message: String, resources: Vec<Resource>) {
        let mut template = StatusTemplate::new(TaskState::TaskFailed, reason, message);
        template.limitation = Some(TaskResourceLimitation { resources });
        self.destroy_executor(key, Some(template));
    }
}
