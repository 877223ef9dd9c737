//! What a pod takes from an offer: scalars, ports, volumes and the share of a new executor, under its roles.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use mesolet_contract::extra::GrowthRequest;
use mesolet_contract::volumes::PROVISIONER;
use mesolet_contract::{BadOfferPort, DEFAULT_KUBELET_PORT, OfferedPorts, TaskRequests};
use mesolet_placement::{
    ClaimProblem, Node, PodInfo, ResourceAmount, StorageObjects, UnschedulableReason, Utilization,
};
use mesolet_pod::PodExt;
use mesolet_pod::admission::{is_huge_pages, scalar_requests};
use mesolet_pod::requests::{EPHEMERAL_STORAGE, HostPort, host_ports, pod_request};
use mesolet_proto::acl::role_and_ancestors;
use mesolet_proto::resources::{CPUS, DISK, MEM, PORTS, Ranges, Resources, Scalar};
use mesolet_proto::v1::Resource;

use crate::policy::Policy;
use crate::reserved_ports::MESOS_AGENT;
use crate::storage::{bound_volume, claim_size, class_name, is_mesos_volume, is_reserved_for_volume, take_disk_space};

const ROLES_ANNOTATION: &str = "k8s.mesosphere.io/roles";
const UNRESERVED: &str = "*";
pub(super) const KUBELET_PORT_FLAG: &str = "--kubelet-port=";

#[derive(Clone, PartialEq)]
pub(super) struct ResourceRequest {
    pub(super) host_ports: Vec<HostPort>,
    /// How many ports the pod takes from the offer without naming their numbers.
    dynamic_ports: usize,
    scalars: Vec<ScalarRequest>,
    /// The disk of a pod whose task may take none. Its agent must still have that much.
    untaken_disk: Option<ScalarRequest>,
    /// The roles whose reservations the pod may use, with `*` for unreserved resources.
    roles: Vec<String>,
    /// The pod's annotation leaves out some of the framework's roles.
    limited_by_annotation: bool,
    has_node_name: bool,
}

/// The resources of a task that a resize can make its pod differ from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskSize {
    pub cpus: Scalar,
    pub mem: Scalar,
}

impl TaskSize {
    pub(crate) fn of(resources: &Resources) -> Self {
        Self { cpus: resources.scalar(CPUS), mem: resources.scalar(MEM) }
    }
}

#[derive(Clone, PartialEq)]
struct ScalarRequest {
    name: String,
    pod: Scalar,
    /// Needed only where the agent has no executor.
    executor: Scalar,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidRequest {
    #[error(
        "its annotation {ROLES_ANNOTATION} is {listed:?}, but mesolet subscribes under the role {role:?}; name that role \
         or *, or change --role"
    )]
    NoUsableRole { listed: String, role: String },
    #[error(transparent)]
    Port(#[from] BadOfferPort),
}

/// What must be known of an agent beside its offer.
#[derive(Clone, Copy, Default)]
pub(super) struct AgentCapacity<'a> {
    /// `None` until the master has listed the agent.
    pub(super) total: Option<&'a Resources>,
    pub(super) has_executor: bool,
    pub(super) node_object: Option<&'a Node>,
    /// The port on which the agent itself listens.
    pub(super) port: Option<u16>,
}

/// How an offer is divided.
pub(super) struct OfferAllocation {
    pub(super) task: Resources,
    /// Empty if the agent has an executor.
    pub(super) executor: Resources,
    pub(super) remainder: Resources,
}

/// The port on which a new executor's kubelet serves the API server. `NoApiServer` is also how the core knows that it
/// runs without an API server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KubeletPort {
    NoApiServer,
    Fixed(u16),
    /// The executor still prefers 10250, unless the agent declares that port.
    FromOffer,
}

impl KubeletPort {
    pub(super) fn is_available_in(self, free: &Resources) -> bool {
        self != Self::FromOffer || !free.ranges(PORTS).is_empty()
    }

    /// Picks the port, and adds it to the executor's resources if the offer has it.
    /// After a failed launch it avoids 10250, on which a program outside Mesos may listen.
    pub(super) fn allocate(self, allocation: &mut OfferAllocation, failed_launches: u32) -> Option<u64> {
        let port = match self {
            Self::NoApiServer => return None,
            Self::Fixed(port) => port.into(),
            Self::FromOffer
                if failed_launches == 0 && allocation.remainder.ranges(PORTS).contains(DEFAULT_KUBELET_PORT.into()) =>
            {
                DEFAULT_KUBELET_PORT.into()
            }
            // Take the highest port, since pods tend to ask for low ones.
            Self::FromOffer => *allocation.remainder.ranges(PORTS).spans().last()?.end(),
        };
        allocation.executor += allocation.remainder.take_ranges(PORTS, &(port..=port).into()).unwrap_or_default();
        Some(port)
    }
}

/// As in `2 cpus, 512 MiB`.
pub(super) fn describe(resources: &Resources) -> String {
    format!("{} cpus, {} MiB", resources.scalar(CPUS), resources.scalar(MEM))
}

/// As in `2 cpus, 512 MiB, port 80`.
pub(super) fn describe_with_ports(resources: &Resources) -> String {
    let ports: String = resources.ranges(PORTS).numbers().take(16).map(|port| format!(", port {port}")).collect();
    describe(resources) + &ports
}

fn insufficient(resource: &str, need: Scalar, offered: Scalar) -> UnschedulableReason {
    UnschedulableReason::Insufficient { resource: resource.to_owned(), need: amount(need), offered: amount(offered) }
}

fn amount(scalar: Scalar) -> ResourceAmount {
    ResourceAmount::from_milli(scalar.milli())
}

/// A role is also offered what is reserved for its ancestors.
pub(crate) fn usable_roles(role: &str) -> Vec<String> {
    role_and_ancestors(role).filter(|role| *role != UNRESERVED).chain([UNRESERVED]).map(str::to_owned).collect()
}

/// How much of a scalar resource the role may use.
pub(super) fn usable_amount(total: &Resources, name: &str, role: &str) -> Scalar {
    let roles = usable_roles(role);
    total.takeable(name, |resource| is_usable(&roles, resource))
}

fn is_usable(roles: &[String], resource: &Resource) -> bool {
    let role = resource.reserved_role().unwrap_or(UNRESERVED);
    resource.revocable.is_none() && roles.iter().any(|usable| usable == role) && !is_reserved_for_volume(resource)
}

pub(super) fn check_unreserved(port: u16, agent: AgentCapacity, policy: &Policy) -> Result<(), UnschedulableReason> {
    let owner = policy.reserved_ports.owner(port).or((agent.port == Some(port)).then_some(MESOS_AGENT));
    owner.map_or(Ok(()), |owner| Err(UnschedulableReason::PortReserved { port, owner }))
}

impl ResourceRequest {
    pub(super) fn new(pod: &Pod, policy: &Policy) -> Result<Self, InvalidRequest> {
        let mut roles = usable_roles(&policy.role);
        let role_count = roles.len();
        if let Some(listed) = pod.metadata.annotations.as_ref().and_then(|all| all.get(ROLES_ANNOTATION)) {
            roles.retain(|role| listed.split(',').any(|listed| listed.trim() == role));
            if roles.is_empty() {
                return Err(InvalidRequest::NoUsableRole { listed: listed.clone(), role: policy.role.clone() });
            }
        }
        let scalar = |name: &str, pod, executor| ScalarRequest { name: name.to_owned(), pod, executor };
        let TaskRequests { cpus, mem, .. } = TaskRequests::of(pod, policy.default_requests);
        let mut scalars = vec![
            scalar(CPUS, Scalar::from_milli(cpus.0), Scalar::from_milli(policy.executor_cpus.0)),
            scalar(MEM, Scalar::from_whole(mem.0), Scalar::from_whole(policy.executor_mem.0)),
        ];
        let for_pod = |name: &str, units| scalar(name, Scalar::from_whole(units), Scalar::ZERO);
        let extended = scalar_requests(pod).into_iter().filter(|(name, _)| !is_huge_pages(name));
        scalars.extend(extended.map(|(name, units)| for_pod(name, units)));
        let mut untaken_disk = None;
        match (pod_request(pod, EPHEMERAL_STORAGE).bytes().round_up().0, policy.min_task_disk) {
            (0, _) => {}
            (disk, Some(least)) => scalars.push(for_pod(DISK, disk.max(least.0))),
            (disk, None) => untaken_disk = Some(for_pod(DISK, disk)),
        }
        let (dynamic_ports, limited_by_annotation) = (OfferedPorts::wanted(pod)?.len(), roles.len() < role_count);
        let (host_ports, has_node_name) = (host_ports(pod), pod.pod_spec().node_name.is_some());
        Ok(Self { host_ports, dynamic_ports, scalars, untaken_disk, roles, limited_by_annotation, has_node_name })
    }

    /// The scalars to take from this agent. An extended resource that only its Node has is counted by the placer. One
    /// that neither has is ignored for a pod with `nodeName`, as the upstream kubelet does.
    fn scalars_on(&self, agent: AgentCapacity) -> impl Iterator<Item = &ScalarRequest> {
        self.scalars.iter().filter(move |ScalarRequest { name, .. }| {
            let (Some(node), Some(total)) = (agent.node_object, agent.total) else { return true };
            !name.contains('/')
                || total.scalar(name) > Scalar::ZERO
                || !(self.has_node_name || node.allocatable.get(name).is_some())
        })
    }

    pub(super) fn size(&self) -> TaskSize {
        let amount = |name| self.scalars.iter().filter(|it| it.name == name).map(|it| it.pod).sum();
        TaskSize { cpus: amount(CPUS), mem: amount(MEM) }
    }

    /// What the end of a running pod would free. Its own task has the `launched` size, and extra tasks hold the rest.
    pub(super) fn held(&self, launched: TaskSize, agent: AgentCapacity, policy: &Policy) -> Option<Resources> {
        let requested = self.size();
        let grown = TaskSize { cpus: requested.cpus.max(launched.cpus), mem: requested.mem.max(launched.mem) };
        // A request that is larger than the agent was never allocated.
        [grown, launched].into_iter().find_map(|size| {
            let mut request = self.clone();
            for scalar in &mut request.scalars {
                match scalar.name.as_str() {
                    CPUS => scalar.pod = size.cpus,
                    MEM => scalar.pod = size.mem,
                    _ => {}
                }
            }
            let idle_agent = AgentCapacity { has_executor: true, ..agent };
            Some(request.allocate(idle_agent, agent.total?, [].iter(), policy).ok()?.task)
        })
    }

    /// The resources of an extra task for the pod, if `free` has them under the pod's roles.
    pub(super) fn allocate_growth(&self, growth: &GrowthRequest, free: &Resources) -> Option<Resources> {
        let (mut usable, mut task) = (free.filter(|it| is_usable(&self.roles, it)), Resources::default());
        for (name, amount) in [(CPUS, Scalar::from_milli(growth.cpus.0)), (MEM, Scalar::from_whole(growth.mem.0))] {
            if amount > Scalar::ZERO {
                task += usable.take_scalar(name, amount)?;
            }
        }
        Some(task)
    }

    /// Whether [`Self::allocate`] can fail although [`Self::utilization`] succeeds.
    pub(super) fn needs_more_than_scalars(&self) -> bool {
        !self.host_ports.is_empty() || self.dynamic_ports > 0 || self.untaken_disk.is_some()
    }

    /// Whether the agent would have the resources if it were idle.
    pub(super) fn check_total(&self, agent: AgentCapacity, policy: &Policy) -> Result<(), UnschedulableReason> {
        let Some(total) = agent.total else { return Ok(()) };
        let framework_roles = usable_roles(&policy.role);
        for ScalarRequest { name, pod, executor } in self.scalars_on(agent).chain(&self.untaken_disk) {
            let [for_pod, for_framework] =
                [&self.roles, &framework_roles].map(|roles| total.takeable(name, |it| is_usable(roles, it)));
            let too_small = |has, executor| UnschedulableReason::TooSmall {
                resource: name.clone(),
                need: amount(*pod),
                executor,
                has: amount(has),
                limited_by_role: self.limited_by_annotation || for_framework < total.takeable(name, |_| true),
            };
            if for_pod < *pod {
                return Err(too_small(for_pod, None));
            } else if for_framework < *pod + *executor {
                return Err(too_small(for_framework, Some(amount(*executor))));
            }
        }
        self.check_ports_allowed(agent, policy)
    }

    /// Whether the pod could have its host ports if the agent were idle.
    pub(super) fn check_ports_allowed(&self, agent: AgentCapacity, policy: &Policy) -> Result<(), UnschedulableReason> {
        self.host_ports.iter().try_for_each(|wanted| check_unreserved(wanted.port, agent, policy))?;
        let Some(total) = agent.total.filter(|_| !self.host_ports.is_empty()) else { return Ok(()) };
        let (declared, usable) = (total.ranges(PORTS), total.filter(|it| is_usable(&self.roles, it)).ranges(PORTS));
        let allowed = |port: u16| {
            usable.contains(port.into()) || (!declared.contains(port.into()) && policy.unmanaged_ports.contains(port))
        };
        let Some(port) = self.host_ports.iter().map(|it| it.port).find(|port| !allowed(*port)) else { return Ok(()) };
        Err(UnschedulableReason::PortUndeclared { port, declared: usable.to_string() })
    }

    /// The agent's utilization once it has the pod, if `free` has the scalars. Unlike [`Self::allocate`] it copies nothing.
    pub(super) fn utilization(&self, agent: AgentCapacity, free: &Resources) -> Option<Utilization> {
        let mut utilization = Utilization { has_executor: agent.has_executor, ..Utilization::default() };
        let fraction = |part: Scalar, whole: Scalar| (part.milli() as f64 / whole.milli().max(1) as f64).min(1.0);
        let usable = |resource: &Resource| is_usable(&self.roles, resource);
        for &ScalarRequest { ref name, pod, executor } in self.scalars_on(agent) {
            let needed = if agent.has_executor { pod } else { pod + executor };
            if free.takeable(name, usable) < pod || (needed > pod && free.takeable(name, |_| true) < needed) {
                return None;
            }
            let in_use = match name.as_str() {
                CPUS => &mut utilization.cpus,
                MEM => &mut utilization.memory,
                _ => continue,
            };
            *in_use = 1.0 - fraction(free.scalar(name) - needed, agent.total.unwrap_or(free).scalar(name));
            let reserved = free.takeable(name, |it| it.reserved_role().is_some() && usable(it));
            utilization.reserved += fraction(reserved.min(pod), pod) / 2.0;
        }
        Some(utilization)
    }

    /// Divides `free` between the task, a new executor and the remainder. `used_ports` are the host ports of the
    /// framework's tasks on the agent.
    pub(super) fn allocate<'a>(
        &self,
        agent: AgentCapacity,
        free: &Resources,
        used_ports: impl Iterator<Item = &'a HostPort> + Clone,
        policy: &Policy,
    ) -> Result<OfferAllocation, UnschedulableReason> {
        let mut usable = free.filter(|it| is_usable(&self.roles, it));
        if let Some(disk) = self.untaken_disk.as_ref().filter(|disk| usable.takeable(DISK, |_| true) < disk.pod) {
            return Err(insufficient(DISK, disk.pod, usable.scalar(DISK)));
        }
        let offered = usable.ranges(PORTS);
        for wanted @ &HostPort { port, .. } in &self.host_ports {
            check_unreserved(port, agent, policy)?;
            if used_ports.clone().any(|used| used.conflicts_with(wanted)) {
                return Err(UnschedulableReason::PortTaken(port));
            }
            // Mesos knows a port only by its number, so the first pod's task holds it for all that share it.
            if offered.contains(port.into()) || used_ports.clone().any(|used| used.port == port) {
                continue;
            }
            let is_unmanaged = policy.unmanaged_ports.contains(port)
                && !agent.total.ok_or(UnschedulableReason::AgentUnlisted)?.ranges(PORTS).contains(port.into());
            if !is_unmanaged {
                return Err(UnschedulableReason::PortTaken(port));
            }
        }
        let wanted: Ranges = self.host_ports.iter().map(|wanted| u64::from(wanted.port)).collect();
        let mut task = usable.take_ranges(PORTS, &wanted.intersection(&offered)).unwrap_or_default();
        let is_unused =
            |port| check_unreserved(port, agent, policy).is_ok() && used_ports.clone().all(|used| used.port != port);
        let spare = usable.ranges(PORTS);
        let spare = spare.numbers().filter(|number| u16::try_from(*number).is_ok_and(is_unused));
        let dynamic_ports: Vec<u64> = spare.take(self.dynamic_ports).collect();
        if dynamic_ports.len() < self.dynamic_ports {
            let [need, offered] =
                [self.dynamic_ports, dynamic_ports.len()].map(|count| Scalar::from_whole(count as u64));
            return Err(insufficient(PORTS, need, offered));
        }
        task += usable.take_ranges(PORTS, &dynamic_ports.into_iter().collect()).unwrap_or_default();
        // The pod's share comes before the executor's, since only the pod may be limited to some roles.
        for ScalarRequest { name, pod, .. } in self.scalars_on(agent) {
            task += usable.take_scalar(name, *pod).ok_or_else(|| insufficient(name, *pod, usable.scalar(name)))?;
        }
        let (mut remainder, mut executor) = (free.clone() - &task, Resources::default());
        for it in self.scalars.iter().filter(|it| !agent.has_executor && it.executor > Scalar::ZERO) {
            let share = remainder.take_scalar(&it.name, it.executor);
            executor += share.ok_or_else(|| insufficient(&it.name, it.pod + it.executor, free.scalar(&it.name)))?;
        }
        Ok(OfferAllocation { task, executor, remainder })
    }
}

/// What a pod's claims on the Mesos StorageClass take from an offer.
#[derive(Default)]
pub(super) struct DiskRequest {
    /// The name of each bound claim, with the persistence ID of its volume.
    existing: Vec<(String, String)>,
    /// The sizes of the volumes that have yet to be created.
    new: Vec<Scalar>,
}

impl DiskRequest {
    pub(super) fn new(storage: &StorageObjects, pod: &PodInfo) -> Self {
        let mut disks = Self::default();
        let claims: BTreeMap<_, _> = pod.claim_names().filter_map(|name| storage.claims.get_key_value(name)).collect();
        for (name, claim) in claims {
            let class = class_name(claim);
            let is_mesos_class =
                class.and_then(|it| storage.classes.get(it)).is_some_and(|it| it.provisioner == PROVISIONER);
            let is_unclaimed = |volume: &PersistentVolume| {
                volume.spec.as_ref().is_some_and(|it| it.claim_ref.is_none() && it.storage_class_name.as_ref() == class)
            };
            match bound_volume(claim) {
                Some(volume) if storage.volumes.get(volume).is_some_and(is_mesos_volume) => {
                    disks.existing.push((name.name.clone(), volume.clone()));
                }
                None if is_mesos_class && !storage.volumes.values().any(is_unclaimed) => {
                    disks.new.push(claim_size(claim))
                }
                _ => {}
            }
        }
        disks
    }

    pub(super) fn is_empty(&self) -> bool {
        self.existing.is_empty() && self.new.is_empty()
    }

    /// Whether the framework's role may use the existing volumes that are on the agent.
    pub(super) fn check_role(&self, agent: AgentCapacity, policy: &Policy) -> Result<(), UnschedulableReason> {
        for (claim, id) in &self.existing {
            let volume = agent.total.and_then(|total| total.iter().find(|it| it.persistence_id() == Some(id)));
            if let Some(role) = volume.and_then(Resource::reserved_role).map(str::to_owned)
                && !usable_roles(&policy.role).contains(&role)
            {
                return Err(UnschedulableReason::VolumeOfOtherRole { claim: claim.clone(), role });
            }
        }
        Ok(())
    }

    /// Adds the existing volumes to the task, so that Mesos gives them to no other, and checks that the new ones fit.
    pub(super) fn allocate(&self, mut allocation: OfferAllocation) -> Result<OfferAllocation, UnschedulableReason> {
        for (claim, id) in &self.existing {
            let volume = allocation.remainder.filter(|resource| resource.persistence_id() == Some(id));
            if volume.is_empty() {
                let problem = ClaimProblem::VolumeNotOffered;
                return Err(UnschedulableReason::Claim { name: claim.clone(), problem });
            }
            allocation.remainder -= &volume;
            allocation.task += volume;
        }
        if !self.new.is_empty() {
            let mut free = allocation.remainder.filter(|resource| resource.persistence_id().is_none());
            let role = allocation.task.iter().find_map(|resource| resource.allocation_role()).unwrap_or_default();
            let offered = free.scalar(DISK);
            if !self.new.iter().all(|size| take_disk_space(&mut free, role, *size).is_some()) {
                return Err(insufficient(DISK, self.new.iter().copied().sum(), offered));
            }
        }
        Ok(allocation)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn resources(text: &str) -> Resources {
        text.parse().unwrap()
    }

    fn request(cpu: &str, roles: Option<&str>, ports: Value) -> Result<ResourceRequest, InvalidRequest> {
        let annotations = roles.map(|roles| json!({ROLES_ANNOTATION: roles}));
        let container = json!({"name": "c", "ports": ports, "resources": {"requests": {"cpu": cpu, "memory": "1M"}}});
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}});
        ResourceRequest::new(&serde_json::from_value(pod).unwrap(), &Policy::example())
    }

    fn allocate(
        request: &ResourceRequest,
        total: &str,
        free: &str,
        used: &[HostPort],
    ) -> Result<OfferAllocation, UnschedulableReason> {
        let agent = AgentCapacity { total: Some(&resources(total)), port: Some(1001), ..AgentCapacity::default() };
        let policy = Policy { unmanaged_ports: "1-1024,31000".parse().unwrap(), ..Policy::example() };
        request.check_total(agent, &policy)?;
        request.allocate(agent, &resources(free), used.iter(), &policy)
    }

    fn port(number: u16, protocol: &str) -> ResourceRequest {
        request("1", None, json!([{"containerPort": 1, "hostPort": number, "protocol": protocol}])).unwrap()
    }

    #[test]
    fn the_kubelet_gets_10250_from_an_offer_that_has_it_unless_a_launch_has_failed() {
        let port = |offer, failed_launches| {
            let (task, executor) = Default::default();
            let mut allocation = OfferAllocation { task, executor, remainder: resources(offer) };
            KubeletPort::FromOffer.allocate(&mut allocation, failed_launches).unwrap()
        };
        let (wide, usual) = ("ports:[1025-32000]", "ports:[31000-32000]");
        assert_eq!([port(wide, 0), port(wide, 1), port(usual, 0)], [10250, 32000, 32000]);
    }

    #[test]
    fn reservations_are_allocated_first() {
        let agent = "cpus(web):0.5;cpus:0.6;mem:65";
        let taken = allocate(&request("1", None, json!([])).unwrap(), agent, agent, &[]).unwrap();
        assert_eq!(taken.task, resources("cpus(web):0.5;cpus:0.5;mem:1"));
        assert_eq!(taken.executor, resources("cpus:0.1;mem:64"));
        assert!(taken.remainder.is_empty());
    }

    #[test]
    fn an_agent_is_too_small_by_one_thousandth_of_a_cpu() {
        let agent = "cpus(web):0.5;cpus:0.6;mem:65";
        let reason = allocate(&request("1001m", None, json!([])).unwrap(), agent, agent, &[]).err();
        assert!(matches!(reason, Some(UnschedulableReason::TooSmall { executor: Some(_), .. })), "{reason:?}");
    }

    #[test]
    fn utilization_agrees_with_allocation() {
        let (mut random, mut fitted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let parts = ["", "(web)", "(db)"].map(|role| {
                format!("cpus{role}:0.{};mem{role}:{}", random.u8(..4), random.choice([0, 1, 32, 33]).unwrap())
            });
            let free = resources(&parts.join(";"));
            let roles = random.choice([None, Some("*"), Some("web")]).unwrap();
            let request = request(&format!("{}00m", random.u8(1..4)), roles, json!([])).unwrap();
            let agent = AgentCapacity { has_executor: random.bool(), ..AgentCapacity::default() };
            let utilization = request.utilization(agent, &free);
            let allocation = request.allocate(agent, &free, [].iter(), &Policy::example());
            assert_eq!(utilization.is_some(), allocation.is_ok(), "{free} {roles:?}");
            let Some((utilization, OfferAllocation { task, remainder, .. })) = utilization.zip(allocation.ok()) else {
                continue;
            };
            let share =
                |part: &Resources, whole: &Resources, name| part.scalar(name).to_f64() / whole.scalar(name).to_f64();
            let reserved = task.filter(|resource| resource.reserved_role().is_some());
            let errors = [
                utilization.cpus + share(&remainder, &free, CPUS) - 1.0,
                utilization.memory + share(&remainder, &free, MEM) - 1.0,
                2.0 * utilization.reserved - share(&reserved, &task, CPUS) - share(&reserved, &task, MEM),
            ];
            assert!(errors.iter().all(|error| error.abs() < 1e-9), "{free} {roles:?} {utilization:?}");
            fitted += 1;
        }
        assert!((400..1600).contains(&fitted), "{fitted}");
    }

    #[test]
    fn the_roles_annotation_narrows_what_the_pod_takes() {
        let agent = "cpus(web):1;cpus:1;cpus(db):8;mem(web):99;mem:99";
        let taken = |cpu, roles| Ok(allocate(&request(cpu, roles, json!([])).unwrap(), agent, agent, &[])?.task);
        assert_eq!(taken("1", Some("*")), Ok(resources("cpus:1;mem:1")));
        assert_eq!(taken("1", Some("db, web")), Ok(resources("cpus(web):1;mem(web):1")));
        assert!(matches!(
            taken("1500m", Some("web")),
            Err(UnschedulableReason::TooSmall { limited_by_role: true, .. })
        ));
        assert!(matches!(taken("3", None), Err(UnschedulableReason::TooSmall { limited_by_role: true, .. })));
    }

    #[test]
    fn a_roles_annotation_with_no_usable_role_is_refused() {
        assert!(request("1", Some("db"), json!([])).err().unwrap().to_string().contains("role \"web\""));
    }

    #[test]
    fn a_task_takes_no_disk_or_enough_for_the_sandbox() {
        let agent = "cpus:2;mem:999;disk:1000";
        let taken = |request: &str, min_task_disk| {
            let container = json!({"name": "c", "resources": {"requests": {"ephemeral-storage": request}}});
            let pod = serde_json::from_value(json!({"spec": {"containers": [container]}})).unwrap();
            let request = ResourceRequest::new(&pod, &Policy { min_task_disk, ..Policy::example() }).unwrap();
            allocate(&request, agent, agent, &[]).ok().map(|it| it.task.scalar(DISK).whole())
        };
        let least = Some(mesolet_pod::Mebibytes(400));
        assert_eq!(["0", "50Mi", "500Mi", "2Gi"].map(|it| taken(it, least)), [Some(0), Some(400), Some(500), None]);
        assert_eq!(["50Mi", "2Gi"].map(|it| taken(it, None)), [Some(0), None]);
    }

    #[test]
    fn a_declared_port_comes_only_from_the_offer() {
        let (total, busy) = ("cpus:2;mem:99;ports:[31000-31009]", "cpus:2;mem:99;ports:[31001-31009]");
        let task = allocate(&port(31000, "TCP"), total, total, &[]).unwrap().task;
        assert_eq!(task, resources("cpus:1;mem:1;ports:[31000-31000]"));
        assert_eq!(allocate(&port(31000, "TCP"), total, busy, &[]).err(), Some(UnschedulableReason::PortTaken(31000)));
    }

    #[test]
    fn a_declared_port_is_shared_with_a_pod_that_has_it_for_another_protocol() {
        let (total, busy) = ("cpus:2;mem:99;ports:[31000-31009]", "cpus:2;mem:99;ports:[31001-31009]");
        let used = port(31000, "TCP").host_ports;
        assert_eq!(allocate(&port(31000, "UDP"), total, busy, &used).unwrap().task, resources("cpus:1;mem:1"));
        // The port is on offer again once the task that held it has ended.
        for free in [busy, total] {
            let reason = allocate(&port(31000, "TCP"), total, free, &used).err();
            assert_eq!(reason, Some(UnschedulableReason::PortTaken(31000)));
        }
    }

    #[test]
    fn a_port_from_the_offer_is_neither_reserved_nor_used_by_a_pod() {
        let agent = "cpus:2;mem:99;ports:[5050-5059]";
        let request = ResourceRequest { dynamic_ports: 1, ..request("1", None, json!([])).unwrap() };
        let task = allocate(&request, agent, agent, &port(5052, "UDP").host_ports).unwrap().task;
        assert_eq!(task, resources("cpus:1;mem:1;ports:[5053-5053]"));
    }

    #[test]
    fn the_ports_of_the_clusters_own_programs_are_refused_even_if_declared() {
        let agent = "cpus:2;mem:99;ports:[2000-20000]";
        for number in [1001, 2181, 5050, 5051, 10250, 10256] {
            let reason = allocate(&port(number, "TCP"), agent, agent, &[]).err();
            assert!(matches!(reason, Some(UnschedulableReason::PortReserved { .. })), "{number}: {reason:?}");
        }
    }

    #[test]
    fn an_undeclared_port_must_be_allowed_and_unused() {
        let agent = "cpus:2;mem:99;ports:[31000-31009]";
        let used = port(53, "TCP").host_ports;
        assert_eq!(allocate(&port(53, "UDP"), agent, agent, &used).unwrap().task, resources("cpus:1;mem:1"));
        assert_eq!(allocate(&port(53, "TCP"), agent, agent, &used).err(), Some(UnschedulableReason::PortTaken(53)));
        assert!(matches!(
            allocate(&port(8080, "TCP"), agent, agent, &[]),
            Err(UnschedulableReason::PortUndeclared { port: 8080, .. })
        ));
    }
}
