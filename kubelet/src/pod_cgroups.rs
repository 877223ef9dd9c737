//! The cgroup operations that running pods needs, as a trait so that tests can run pods without root.

use std::io;

use async_trait::async_trait;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use mesolet_config::CgroupConfig;
use mesolet_pod::PodUid;
use mesolet_runtime::ContainerId;

use crate::MachineInfo;
use crate::cgroups::PodTree;

pub(crate) type StartCall<'a> = BoxFuture<'a, mesolet_runtime::Result<()>>;

#[async_trait]
pub(crate) trait PodCgroups: Send + Sync {
    /// The pods that have a cgroup.
    fn list(&self) -> io::Result<Vec<PodUid>>;
    fn has_process(&self, uid: &PodUid, pod: &Pod, container: &ContainerId) -> bool;
    /// Sets the limits that these pods, the admitted ones, share.
    async fn set_shared_limits(&self, machine: &MachineInfo, pods: &[&Pod], config: &CgroupConfig) -> io::Result<()>;
    /// Creates or updates the pod's cgroup, and returns the runtime's `cgroup_parent`.
    async fn create(&self, uid: &PodUid, pod: &Pod, config: &CgroupConfig) -> io::Result<String>;
    /// Kills every process in the pod's cgroup, and removes the cgroup.
    async fn remove(&self, uid: &PodUid) -> io::Result<()>;
    /// Sets `memory.oom.group` on a container while it starts, for a runtime that cannot.
    async fn start_with_oom_group(&self, uid: &PodUid, pod: &Pod, start: StartCall<'_>) -> mesolet_runtime::Result<()>;
    /// Sets `memory.oom.group` on every container that lacks it.
    async fn restore_oom_groups(&self);
}

#[async_trait]
impl PodCgroups for PodTree {
    fn list(&self) -> io::Result<Vec<PodUid>> {
        self.pods()
    }

    fn has_process(&self, uid: &PodUid, pod: &Pod, container: &ContainerId) -> bool {
        self.pod(uid, pod).container(&container.0).is_some_and(|cgroup| cgroup.has_process())
    }

    async fn set_shared_limits(&self, machine: &MachineInfo, pods: &[&Pod], config: &CgroupConfig) -> io::Result<()> {
        self.resize(machine, pods, config).await
    }

    async fn create(&self, uid: &PodUid, pod: &Pod, config: &CgroupConfig) -> io::Result<String> {
        self.ensure_pod(uid, pod, config).await
    }

    async fn remove(&self, uid: &PodUid) -> io::Result<()> {
        self.remove_pod(uid).await
    }

    async fn start_with_oom_group(&self, uid: &PodUid, pod: &Pod, start: StartCall<'_>) -> mesolet_runtime::Result<()> {
        self.set_oom_group_during(uid, pod, start).await
    }

    async fn restore_oom_groups(&self) {
        self.set_all_oom_groups().await;
    }
}
