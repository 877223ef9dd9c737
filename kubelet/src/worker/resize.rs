//! The action that resizes running containers, and then the pod's cgroup.

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::requests::{MEMORY, pod_limit};
use mesolet_pod::{Bytes, PodExt, Quantity};
use mesolet_runtime::{ContainerId, Resources};

use super::context::ActionContext;
use crate::cgroups;
use crate::plan::Resized;
use crate::resize::PodResources;
use crate::sync::WatchExt;

struct ContainerResize {
    name: String,
    id: ContainerId,
    old_memory_limit: Option<Bytes>,
    resources: Resources,
}

impl ActionContext {
    /// `from` is the pod with the resources that its containers have.
    pub(super) async fn resize(&self, from: &Pod, containers: Vec<(String, ContainerId)>) -> Resized {
        let (settings, machine) = (self.deps.settings.current(), self.deps.machine.current());
        let resources_in = |pod: &Pod, name: &str| {
            let container = pod.all_containers().find(|container| container.name == name)?;
            Some(cgroups::container_resources(pod, container, machine.capacity.memory, &settings.cgroups))
        };
        let mut resizes = Vec::from_iter(containers.into_iter().filter_map(|(name, id)| {
            let (old, resources) = resources_in(from, &name).zip(resources_in(self.pod(), &name))?;
            Some(ContainerResize { name, id, old_memory_limit: old.memory_limit, resources })
        }));
        // Containers that shrink go first, so that together they never have more than before or after.
        resizes.sort_by_key(|it| !is_lowered(it.old_memory_limit, it.resources.memory_limit));
        let mut containers = Vec::new();
        let resize = async {
            self.check_memory_usage(&resizes)?;
            for ContainerResize { name, id, resources, .. } in &resizes {
                let updated = self.deps.runtime.update_container(id, resources).await;
                updated.map_err(|error| format!("failed to update container {name:?}: {error}"))?;
                containers.push(name.clone());
            }
            let updated = self.deps.cgroups.create(self.bundle.uid(), self.pod(), &settings.cgroups).await;
            updated.map(drop).map_err(|error| format!("failed to update the pod's cgroup: {error}"))
        };
        let result = resize.await;
        Resized { to: PodResources::of(self.pod()), containers, result }
    }

    /// A limit below the usage would make the kernel kill the container. The message is upstream's.
    fn check_memory_usage(&self, resizes: &[ContainerResize]) -> Result<(), String> {
        let limit_of = |pod: &Pod| pod_limit(pod, MEMORY).map(Quantity::bytes);
        let of_pod = ("pod".to_owned(), None, limit_of(self.pod_for_cgroup()), limit_of(self.pod()));
        let of_containers = resizes.iter().map(|it| {
            (format!("container {:?}", it.name), Some(&it.id), it.old_memory_limit, it.resources.memory_limit)
        });
        let mut causes = Vec::new();
        for (what, container, old, new) in [of_pod].into_iter().chain(of_containers) {
            if let Some(Bytes(limit)) = new.filter(|_| is_lowered(old, new))
                && let Some(Bytes(usage)) = self.deps.cgroups.working_set(self.bundle.uid(), self.pod(), container)
                && usage >= limit
            {
                causes.push(format!("attempting to set {what} memory limit ({limit}) below current usage ({usage})"));
            }
        }
        match &causes[..] {
            [] => Ok(()),
            [cause] => Err(format!("cannot decrease memory limits: {cause}")),
            _ => Err(format!("cannot decrease memory limits: [{}]", causes.join(", "))),
        }
    }
}

/// `None` is no limit.
fn is_lowered(old: Option<Bytes>, new: Option<Bytes>) -> bool {
    new.is_some_and(|new| old.is_none_or(|old| new < old))
}
