//! The core with no Mesos behind it, for comparing its placements with kube-scheduler's and for timing them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use mesolet_contract::{EncodedKubeletConfig, ExecutorSpec, Program};
use mesolet_placement::{DryRun, PodInfo};
use mesolet_pod::{NamespacedName, PodBundle, PodUid, ReferencedObjects};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::{AgentId, AgentInfo, FrameworkId, Offer, OfferId};

use super::resources::ResourceRequest;
use super::{Core, Notice};
use crate::policy::{LaunchConfig, Policy};

/// A cluster in which time stands still, and every launch succeeds.
pub struct PlacementHarness {
    pub(super) core: Core,
    now: Instant,
    /// What each agent has left to offer. An agent's ID is its node's name.
    free: BTreeMap<AgentId, Resources>,
    pod_count: u128,
    /// From the last [`Self::place`].
    pub(super) notices: Vec<Notice>,
}

impl PlacementHarness {
    pub fn new(policy: Policy, now: Instant) -> Self {
        let (program, settings) = (Program::Installed("mesolet".to_owned()), EncodedKubeletConfig::default());
        let executor = ExecutorSpec { program, args: Vec::new(), shutdown_grace: Duration::ZERO };
        let launch_config = LaunchConfig { executor, settings, output_to_sandbox: false, rollout: None };
        let mut core = Core::new(policy, launch_config, Some(FrameworkId::new("rehearsal")), None, 0);
        core.out.connected = true;
        Self { core, now, free: BTreeMap::new(), pod_count: 0, notices: Vec::new() }
    }

    /// Adds an agent, or changes its Node.
    pub fn set_node(&mut self, node: &Node, total: Resources) {
        let name = node.metadata.name.clone().unwrap_or_default();
        let agent_info = AgentInfo { id: Some(AgentId::new(&name)), hostname: name.clone(), ..AgentInfo::default() };
        let listed = get_agents::Agent { agent_info, total_resources: total.to_vec(), ..Default::default() };
        self.core.update_agent(self.now, &listed);
        self.core.set_node_object(self.now, &AgentId::new(&name), &mesolet_placement::Node::from_api(node).into());
        self.free.entry(AgentId::new(name)).or_insert(total);
    }

    pub fn set_namespace(&mut self, namespace: Namespace) {
        self.core.placer.set_namespace(namespace.metadata.name.as_deref().unwrap_or_default(), Some(&namespace));
    }

    pub fn set_claim(&mut self, claim: PersistentVolumeClaim) {
        let (namespace, name) = (claim.metadata.namespace.clone(), claim.metadata.name.clone());
        let name = NamespacedName { namespace: namespace.unwrap_or_default(), name: name.unwrap_or_default() };
        self.core.placer.set_claim(&name, Some(claim));
    }

    pub fn set_volume(&mut self, volume: PersistentVolume) {
        self.core.placer.set_volume(&volume.metadata.name.clone().unwrap_or_default(), Some(volume));
    }

    pub fn set_class(&mut self, class: StorageClass) {
        self.core.placer.set_class(&class.metadata.name.clone().unwrap_or_default(), Some(class));
    }

    /// Queues the pods, and offers all that is free once. Gives the node of each; one that gets none stays queued.
    pub fn place(&mut self, pods: impl IntoIterator<Item = Pod>) -> Vec<Option<String>> {
        let mut uids = Vec::new();
        for pod in pods {
            self.pod_count += 1;
            let uid = PodUid::from_bytes(self.pod_count.to_be_bytes());
            self.core.upsert_from_manifest(
                self.now,
                PodBundle::new(uid.clone(), pod, ReferencedObjects::default()),
                None,
            );
            uids.push(uid);
        }
        for (id, free) in &self.free {
            let offer = Offer {
                id: OfferId::new(id.as_str()),
                agent_id: id.clone(),
                hostname: id.to_string(),
                resources: free.to_vec(),
                executor_ids: Vec::from_iter(self.core.agents.executor(id).map(|it| it.id.clone())),
                ..Offer::default()
            };
            self.core.handle_offer(self.now, offer);
        }
        self.core.advance(self.now);
        self.core.poll_actions();
        self.notices = std::iter::from_fn(|| self.core.poll_notice()).collect();
        for (id, free) in &mut self.free {
            if let Some((remainder, _)) = self.core.offers.remainder(id) {
                *free = remainder;
            }
        }
        let agent = |uid| Some(self.core.tasks.of_pod(uid)?.launch.agent.to_string());
        uids.iter().map(agent).collect()
    }

    /// Every node that passes the filters and has the pod's resources.
    pub fn feasible(&mut self, pod: Pod) -> Vec<String> {
        let Core { placer, agents, tasks, policy, .. } = &mut self.core;
        let Ok(request) = ResourceRequest::new(&pod, policy) else { return Vec::new() };
        let mut nodes = Vec::new();
        DryRun::new(placer).find_node(&PodInfo::new(&pod), None, &self.free, |id, free| {
            let agent = agents.get(id)?.capacity();
            request.utilization(agent, free)?;
            request.allocate(agent, free, tasks.on_agent(id).flat_map(|task| &task.launch.ports), policy).ok()?;
            nodes.push(id.to_string());
            // Accepting no node keeps the search going to its end.
            None
        });
        nodes.sort();
        nodes
    }
}
