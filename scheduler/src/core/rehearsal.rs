//! The core with no Mesos behind it, for comparing its placements with kube-scheduler's and for timing them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use mesolet_contract::{ExecutorSpec, KubeletSettings, Program};
use mesolet_pod::{Bundle, Companions, PodName, PodUid};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::{AgentId, AgentInfo, FrameworkId, Offer, OfferId};

use super::{Core, Notice};
use crate::Policy;
use crate::place::{self, Needs};
use crate::policy::Launching;

/// Time stands still in it, and every launch succeeds.
pub struct Rehearsal {
    pub(crate) core: Core,
    now: Instant,
    /// Each agent has its node's name for an ID.
    free: BTreeMap<AgentId, Resources>,
    pods: u128,
    pub(crate) notices: Vec<Notice>,
}

impl Rehearsal {
    pub fn new(policy: Policy, now: Instant) -> Self {
        let executor = ExecutorSpec {
            program: Program::Installed("mesolet".to_owned()),
            args: Vec::new(),
            shutdown_grace: Duration::ZERO,
        };
        let launching =
            Launching { executor, settings: KubeletSettings::default(), output_to_sandbox: false, rollout: None };
        let mut core = Core::new(policy, launching, Some(FrameworkId::new("rehearsal")), None, 0);
        core.connected = true;
        Self { core, now, free: BTreeMap::new(), pods: 0, notices: Vec::new() }
    }

    /// Adds an agent, or changes its Node.
    pub fn set_node(&mut self, node: &Node, total: Resources) {
        let name = node.metadata.name.clone().unwrap_or_default();
        let agent_info = AgentInfo { id: Some(AgentId::new(&name)), hostname: name.clone(), ..AgentInfo::default() };
        self.core.agent_listed(
            self.now,
            &get_agents::Agent { agent_info, total_resources: total.to_vec(), ..Default::default() },
        );
        self.core.placer.set_node(&name, Some(place::Node::from_api(node).into()));
        self.free.entry(AgentId::new(name)).or_insert(total);
    }

    pub fn set_namespace(&mut self, namespace: Namespace) {
        self.core.placer.set_namespace(namespace.metadata.name.as_deref().unwrap_or_default(), Some(&namespace));
    }

    pub fn set_claim(&mut self, claim: PersistentVolumeClaim) {
        let (namespace, name) = (claim.metadata.namespace.clone(), claim.metadata.name.clone());
        let name = PodName { namespace: namespace.unwrap_or_default(), name: name.unwrap_or_default() };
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
            self.pods += 1;
            let uid = PodUid::from_bytes(self.pods.to_be_bytes());
            self.core.upsert(self.now, Bundle::new(uid.clone(), pod, Companions::default()), None);
            uids.push(uid);
        }
        for (id, free) in &self.free {
            let executor = self.core.agents.get(id).and_then(|agent| agent.executor.as_ref());
            let offer = Offer {
                id: OfferId::new(id.as_str()),
                agent_id: id.clone(),
                hostname: id.to_string(),
                resources: free.to_vec(),
                executor_ids: executor.map(|it| it.id.clone()).into_iter().collect(),
                ..Offer::default()
            };
            self.core.offered(self.now, offer);
        }
        self.core.advance(self.now);
        self.core.take_actions();
        self.notices = std::iter::from_fn(|| self.core.next_notice()).collect();
        for (id, free) in &mut self.free {
            if let Some(left) = self.core.agents.get(id).and_then(|agent| agent.free.as_ref()) {
                *free = left.unpack();
            }
        }
        let agent = |uid| Some(self.core.tasks.get(self.core.task_of.get(uid)?)?.launch.agent.to_string());
        uids.iter().map(agent).collect()
    }

    /// Every node that the search for this pod would take.
    pub fn feasible(&mut self, pod: Pod) -> Vec<String> {
        let Core { placer, agents, policy, .. } = &mut self.core;
        let Ok(needs) = Needs::of(&pod.into(), policy) else { return Vec::new() };
        let mut nodes = Vec::new();
        // Taking none of them keeps the search going to its end.
        let claim = |id: &AgentId, free: &Resources| needs.claim(&agents.get(id)?.site(), free, policy).ok();
        let fit = |id: &AgentId, free: &Resources| {
            needs.weigh(&agents.get(id)?.site(), free).and(claim(id, free))?;
            nodes.push(id.to_string());
            None
        };
        placer.choose(&needs, None, &self.free, fit, claim);
        nodes.sort();
        nodes
    }
}
