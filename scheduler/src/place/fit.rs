//! A pod's needs against one agent's resources.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{Demand, OfferedPorts, TaskId};
use mesolet_pod::requests::{EPHEMERAL_STORAGE, HostPort, extended_requests, host_ports, pod_request};
use mesolet_proto::resources::{CPUS, DISK, MEM, PORTS, Ranges, Resources, Scalar};
use mesolet_proto::v1::Resource;

use super::Miss;
use super::profile::Profile;
use crate::Policy;
use crate::storage::is_earmarked;

const ROLES_ANNOTATION: &str = "k8s.mesosphere.io/roles";
const UNRESERVED: &str = "*";

#[derive(PartialEq)]
pub(crate) struct Needs {
    pub(super) profile: Profile,
    pub(crate) ports: Vec<HostPort>,
    /// How many more it takes from the offer, whichever they are.
    offer_ports: usize,
    /// Its own and its executor's, by name.
    scalars: Vec<(String, Scalar, Scalar)>,
    /// Whose reservations it may use, with `*` for what is not reserved.
    roles: Vec<String>,
    narrowed: bool,
}

/// An agent, as far as is known.
pub(crate) struct Site<'a> {
    /// Offers do not show it.
    pub(crate) total: Option<&'a Resources>,
    /// The host ports of the framework's tasks there.
    pub(crate) tasks: &'a BTreeMap<TaskId, Vec<HostPort>>,
    pub(crate) has_executor: bool,
}

pub(crate) struct Claim {
    pub(crate) task: Resources,
    /// Empty if the agent has an executor.
    pub(crate) executor: Resources,
    pub(crate) rest: Resources,
}

/// How an agent would be with the pod on it. Each share runs from 0 to 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    /// The share in use, by any framework.
    pub(super) cpus: f64,
    pub(super) memory: f64,
    /// The share of the task that reservations cover.
    pub(super) reserved: f64,
    pub(super) has_executor: bool,
}

/// As in `2 cpus, 512 MiB, ports 80-80`.
pub(crate) fn describe(resources: &Resources, with_ports: bool) -> String {
    let scalars = format!("{} cpus, {} MiB", resources.scalar(CPUS), resources.scalar(MEM));
    let ports: Vec<_> = resources.ranges(PORTS).numbers().take(16).map(|port| format!(", port {port}")).collect();
    if with_ports { scalars + &ports.concat() } else { scalars }
}

/// A role is also offered what is reserved for the roles above it.
fn usable_roles(role: &str) -> Vec<String> {
    let above = role.match_indices('/').map(|(slash, _)| &role[..slash]);
    above.chain((role != UNRESERVED).then_some(role)).chain([UNRESERVED]).map(str::to_owned).collect()
}

fn is_within(roles: &[String], resource: &Resource) -> bool {
    let role = resource.reserved_role().unwrap_or(UNRESERVED);
    resource.revocable.is_none() && roles.iter().any(|usable| usable == role) && !is_earmarked(resource)
}

fn within(roles: &[String], resources: &Resources) -> Resources {
    resources.filter(|resource| is_within(roles, resource))
}

impl Needs {
    pub(crate) fn of(pod: &Arc<Pod>, policy: &Policy) -> Result<Self, String> {
        let mut roles = usable_roles(&policy.role);
        let all_roles = roles.len();
        if let Some(listed) = pod.metadata.annotations.as_ref().and_then(|all| all.get(ROLES_ANNOTATION)) {
            roles.retain(|role| listed.split(',').any(|listed| listed.trim() == role));
            if roles.is_empty() {
                return Err(format!(
                    "its annotation {ROLES_ANNOTATION} is {listed:?}, but mesolet subscribes under the role {:?}; \
                     name that role or *, or change --role",
                    policy.role
                ));
            }
        }
        let Demand { cpus, mem, .. } = Demand::of(pod, policy.default_requests);
        let mut scalars = vec![
            (CPUS.to_owned(), Scalar::from_milli(cpus.0), Scalar::from_milli(policy.executor_cpus.0)),
            (MEM.to_owned(), Scalar::from_whole(mem.0), Scalar::from_whole(policy.executor_mem.0)),
        ];
        let disk = pod_request(pod, EPHEMERAL_STORAGE).bytes().round_up().0;
        let extended = extended_requests(pod).into_iter().map(|(name, amount)| (name, amount.whole()));
        let others = extended.chain([(DISK, disk)]).filter(|(_, amount)| *amount > 0);
        scalars.extend(others.map(|(name, amount)| (name.to_owned(), Scalar::from_whole(amount), Scalar::ZERO)));
        Ok(Self {
            profile: Profile::of(pod),
            ports: host_ports(pod),
            offer_ports: OfferedPorts::wanted(pod).map_err(|error| error.to_string())?.len(),
            scalars,
            narrowed: roles.len() < all_roles,
            roles,
        })
    }

    /// Whether only one node can have the pod, as with that of a DaemonSet.
    pub(crate) fn is_tied(&self) -> bool {
        self.profile.is_tied()
    }

    fn scalars(&self) -> impl Iterator<Item = (&str, Scalar, Scalar)> {
        self.scalars.iter().map(|(name, need, executor)| (name.as_str(), *need, *executor))
    }

    /// Whether the agent would have the resources if it were idle.
    pub(crate) fn check_agent(&self, site: &Site, policy: &Policy) -> Result<(), Miss> {
        let Some(total) = site.total else { return Ok(()) };
        let all_roles = usable_roles(&policy.role);
        for (resource, need, executor) in self.scalars() {
            let [for_pod, for_both] =
                [&self.roles, &all_roles].map(|roles| total.takeable(resource, |it| is_within(roles, it)));
            let narrowed = self.narrowed || for_both < total.takeable(resource, |_| true);
            let too_small =
                |has, executor| Miss::TooSmall { resource: resource.to_owned(), need, executor, has, narrowed };
            if for_pod < need {
                return Err(too_small(for_pod, None));
            } else if for_both < need + executor {
                return Err(too_small(for_both, Some(executor)));
            }
        }
        if self.ports.is_empty() {
            return Ok(());
        }
        let (declared, usable) = (total.ranges(PORTS), within(&self.roles, total).ranges(PORTS));
        let allowed = |port: u16| {
            usable.contains(port.into()) || (!declared.contains(port.into()) && policy.unmanaged_ports.contains(port))
        };
        match self.ports.iter().find(|wanted| !allowed(wanted.port)) {
            Some(wanted) => Err(Miss::PortUndeclared { port: wanted.port, declared: usable }),
            None => Ok(()),
        }
    }

    /// Whether [`Self::weigh`] alone tells if the pod fits an offer.
    pub(super) fn are_only_amounts(&self) -> bool {
        self.ports.is_empty() && self.offer_ports == 0 && self.profile.claims.is_empty()
    }

    /// How the agent would be with the pod on it, if `free` has the amounts. It copies nothing.
    pub(crate) fn weigh(&self, site: &Site, free: &Resources) -> Option<Usage> {
        let mut usage = Usage { cpus: 0.0, memory: 0.0, reserved: 0.0, has_executor: site.has_executor };
        let share = |part: Scalar, whole: Scalar| (part.milli() as f64 / whole.milli().max(1) as f64).min(1.0);
        let usable = |resource: &Resource| is_within(&self.roles, resource);
        for (name, need, executor) in self.scalars() {
            let both = if site.has_executor { need } else { need + executor };
            if free.takeable(name, usable) < need || (both > need && free.takeable(name, |_| true) < both) {
                return None;
            }
            let in_use = match name {
                CPUS => &mut usage.cpus,
                MEM => &mut usage.memory,
                _ => continue,
            };
            *in_use = 1.0 - share(free.scalar(name) - both, site.total.unwrap_or(free).scalar(name));
            usage.reserved +=
                share(free.takeable(name, |it| it.reserved_role().is_some() && usable(it)).min(need), need) / 2.0;
        }
        Some(usage)
    }

    pub(crate) fn claim(&self, site: &Site, free: &Resources, policy: &Policy) -> Result<Claim, Miss> {
        self.take(site, free, policy).map_err(|miss| self.check_agent(site, policy).err().unwrap_or(miss))
    }

    /// Takes the pod's share of `free` before the executor's, since only the pod's may be bound to a role.
    fn take(&self, site: &Site, free: &Resources, policy: &Policy) -> Result<Claim, Miss> {
        let mut usable = within(&self.roles, free);
        let managed = self.managed_ports(site, &usable.ranges(PORTS), policy)?;
        let mut task = usable.take_ranges(PORTS, &managed).unwrap_or_default();
        let spare: Vec<u64> = usable.ranges(PORTS).numbers().take(self.offer_ports).collect();
        if spare.len() < self.offer_ports {
            let [need, offered] = [self.offer_ports, spare.len()].map(|count| Scalar::from_whole(count as u64));
            return Err(Miss::Short { resource: PORTS.to_owned(), need, offered });
        }
        task += usable.take_ranges(PORTS, &spare.into_iter().collect()).unwrap_or_default();
        let short = |resource: &str, need, offered: &Resources| Miss::Short {
            resource: resource.to_owned(),
            need,
            offered: offered.scalar(resource),
        };
        for (resource, need, _) in self.scalars() {
            task += usable.take_scalar(resource, need).ok_or_else(|| short(resource, need, &usable))?;
        }
        let (mut rest, mut executor) = (free.clone() - &task, Resources::default());
        for (resource, need, share) in self.scalars().filter(|(.., share)| !site.has_executor && *share > Scalar::ZERO)
        {
            executor += rest.take_scalar(resource, share).ok_or_else(|| short(resource, need + share, free))?;
        }
        Ok(Claim { task, executor, rest })
    }

    /// The ports to take from the offer, once the others are known to be free.
    fn managed_ports(&self, site: &Site, offered: &Ranges, policy: &Policy) -> Result<Ranges, Miss> {
        let (managed, others): (Vec<&HostPort>, Vec<_>) =
            self.ports.iter().partition(|wanted| offered.contains(wanted.port.into()));
        for wanted in others {
            let unmanaged = policy.unmanaged_ports.contains(wanted.port)
                && !site.total.ok_or(Miss::Unsurveyed)?.ranges(PORTS).contains(wanted.port.into());
            if !unmanaged || site.tasks.values().flatten().any(|used| used.conflicts_with(wanted)) {
                return Err(Miss::PortTaken(wanted.port));
            }
        }
        Ok(managed.into_iter().map(|wanted| u64::from(wanted.port)).collect())
    }
}

#[cfg(test)]
mod tests {
    use mesolet_pod::{PodName, PodUid};
    use serde_json::{Value, json};

    use super::*;

    fn resources(text: &str) -> Resources {
        text.parse().unwrap()
    }

    fn needs(cpu: &str, roles: Option<&str>, ports: Value) -> Result<Needs, String> {
        let annotations = roles.map(|roles| json!({ROLES_ANNOTATION: roles}));
        let container = json!({"name": "c", "ports": ports, "resources": {"requests": {"cpu": cpu, "memory": "1M"}}});
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [container]}});
        Needs::of(&Arc::new(serde_json::from_value(pod).unwrap()), &Policy::example())
    }

    fn claim(needs: &Needs, total: &str, free: &str, used: &[HostPort]) -> Result<Claim, Miss> {
        let name = PodName { namespace: "n".into(), name: "other".into() };
        let tasks = BTreeMap::from([(TaskId::new(PodUid::from_bytes([0; 16]), &name, 0), used.to_vec())]);
        let site = Site { total: Some(&resources(total)), tasks: &tasks, has_executor: false };
        let policy = Policy { unmanaged_ports: "1-1024,31000".parse().unwrap(), ..Policy::example() };
        needs.claim(&site, &resources(free), &policy)
    }

    fn port(number: u16, protocol: &str) -> Needs {
        needs("1", None, json!([{"containerPort": 1, "hostPort": number, "protocol": protocol}])).unwrap()
    }

    #[test]
    fn reservations_go_first_and_the_last_thousandth_counts() {
        let agent = "cpus(web):0.5;cpus:0.6;mem:65";
        let taken = claim(&needs("1", None, json!([])).unwrap(), agent, agent, &[]).unwrap();
        assert_eq!(taken.task, resources("cpus(web):0.5;cpus:0.5;mem:1"));
        assert_eq!(taken.executor, resources("cpus:0.1;mem:64"));
        assert!(taken.rest.is_empty());
        let miss = claim(&needs("1001m", None, json!([])).unwrap(), agent, agent, &[]).err();
        assert!(matches!(miss, Some(Miss::TooSmall { executor: Some(_), .. })), "{miss:?}");
    }

    #[test]
    fn weighing_agrees_with_claiming() {
        let (mut random, tasks, mut fitted) = (fastrand::Rng::with_seed(1), BTreeMap::new(), 0);
        for _ in 0..2000 {
            let parts = ["", "(web)", "(db)"].map(|role| {
                format!("cpus{role}:0.{};mem{role}:{}", random.u8(..4), random.choice([0, 1, 32, 33]).unwrap())
            });
            let free = resources(&parts.join(";"));
            let roles = random.choice([None, Some("*"), Some("web")]).unwrap();
            let needs = needs(&format!("{}00m", random.u8(1..4)), roles, json!([])).unwrap();
            let site = Site { total: None, tasks: &tasks, has_executor: random.bool() };
            let (usage, claim) = (needs.weigh(&site, &free), needs.claim(&site, &free, &Policy::example()));
            assert_eq!(usage.is_some(), claim.is_ok(), "{free} {roles:?}");
            let Some((usage, Claim { task, rest, .. })) = usage.zip(claim.ok()) else { continue };
            let share =
                |part: &Resources, whole: &Resources, name| part.scalar(name).to_f64() / whole.scalar(name).to_f64();
            let reserved = task.filter(|resource| resource.reserved_role().is_some());
            let errors = [
                usage.cpus + share(&rest, &free, CPUS) - 1.0,
                usage.memory + share(&rest, &free, MEM) - 1.0,
                2.0 * usage.reserved - share(&reserved, &task, CPUS) - share(&reserved, &task, MEM),
            ];
            assert!(errors.iter().all(|error| error.abs() < 1e-9), "{free} {roles:?} {usage:?}");
            fitted += 1;
        }
        assert!((400..1600).contains(&fitted), "{fitted}");
    }

    #[test]
    fn the_roles_annotation_narrows_what_the_pod_takes() {
        let agent = "cpus(web):1;cpus:1;cpus(db):8;mem(web):99;mem:99";
        let taken = |cpu, roles| Ok(claim(&needs(cpu, roles, json!([])).unwrap(), agent, agent, &[])?.task);
        assert_eq!(taken("1", Some("*")), Ok(resources("cpus:1;mem:1")));
        assert_eq!(taken("1", Some("db, web")), Ok(resources("cpus(web):1;mem(web):1")));
        assert!(matches!(taken("1500m", Some("web")), Err(Miss::TooSmall { narrowed: true, .. })));
        assert!(matches!(taken("3", None), Err(Miss::TooSmall { narrowed: true, .. })));
        assert!(needs("1", Some("db"), json!([])).err().unwrap().contains("role \"web\""));
    }

    #[test]
    fn a_declared_port_comes_only_from_the_offer() {
        let (total, busy) = ("cpus:2;mem:99;ports:[31000-31009]", "cpus:2;mem:99;ports:[31001-31009]");
        let task = claim(&port(31000, "TCP"), total, total, &[]).unwrap().task;
        assert_eq!(task, resources("cpus:1;mem:1;ports:[31000-31000]"));
        assert_eq!(claim(&port(31000, "TCP"), total, busy, &[]).err(), Some(Miss::PortTaken(31000)));
    }

    #[test]
    fn an_undeclared_port_must_be_allowed_and_unused() {
        let agent = "cpus:2;mem:99;ports:[31000-31009]";
        let used = port(53, "TCP").ports;
        assert_eq!(claim(&port(53, "UDP"), agent, agent, &used).unwrap().task, resources("cpus:1;mem:1"));
        assert_eq!(claim(&port(53, "TCP"), agent, agent, &used).err(), Some(Miss::PortTaken(53)));
        assert!(matches!(claim(&port(8080, "TCP"), agent, agent, &[]), Err(Miss::PortUndeclared { port: 8080, .. })));
    }
}
