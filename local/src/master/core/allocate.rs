//! The allocator (DRF): all of an agent's free resources go to the eligible framework with the smallest dominant share.

use std::collections::BTreeMap;
use std::time::Duration;

use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};
use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::resource::AllocationInfo;
use mesolet_proto::v1::scheduler::attribute_constraint::selector::PseudoattributeType;
use mesolet_proto::v1::scheduler::{AttributeConstraint, Event, call, event};
use mesolet_proto::v1::{AgentId, AgentInfo, DomainInfo, Filters, FrameworkId, Offer, OfferId, Resource};

use super::MasterCore;
use super::frameworks::{Framework, OfferFilter};
use crate::driver::Time;
use crate::master::validate::roles;
use crate::tasks::has_capability;

const MAX_FILTER_SECONDS: f64 = 365.0 * 24.0 * 3600.0;

pub(super) struct OutstandingOffer {
    pub framework: FrameworkId,
    pub agent: AgentId,
    pub role: String,
    /// Allocated to `role`.
    pub resources: Resources,
    pub expires: Option<Time>,
}

/// The resources of each framework's live tasks and executors, on each agent.
pub(super) type UsedResources<'a> = BTreeMap<(&'a AgentId, &'a FrameworkId), Resources>;

/// The input to DRF: the cluster's total, and what each framework uses or is offered in each role, by resource name.
#[derive(Default)]
struct DrfShares {
    total: BTreeMap<String, Scalar>,
    held: BTreeMap<(String, FrameworkId), BTreeMap<String, Scalar>>,
}

fn add_quantity(quantities: &mut BTreeMap<String, Scalar>, resource: &Resource) {
    if let Some(amount) = resource.scalar {
        *quantities.entry(resource.name.clone()).or_default() += Scalar::from_f64(amount.value);
    }
}

fn is_within(role: &str, ancestor: &str) -> bool {
    role.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl DrfShares {
    fn add(&mut self, framework: &FrameworkId, resources: &Resources) {
        for resource in resources.iter() {
            let role = resource.allocation_role().unwrap_or_default().to_owned();
            add_quantity(self.held.entry((role, framework.clone())).or_default(), resource);
        }
    }

    /// The dominant share, in billionths, of the roles and frameworks that `counts` selects.
    fn dominant(&self, counts: impl Fn(&str, &FrameworkId) -> bool) -> u128 {
        let share = |(name, total): (&String, &Scalar)| {
            let held = self.held.iter().filter(|((role, framework), _)| counts(role, framework));
            let held: Scalar = held.filter_map(|(_, quantities)| quantities.get(name).copied()).sum();
            (u128::from(held.milli()) * 1_000_000_000).checked_div(total.milli().into())
        };
        self.total.iter().filter_map(share).max().unwrap_or_default()
    }
}

impl MasterCore {
    pub(super) fn used_resources(&self) -> UsedResources<'_> {
        let mut used = UsedResources::new();
        for (id, framework) in &self.frameworks {
            for task in framework.tasks.values().filter(|task| !task.state().is_terminal()) {
                used.entry((&task.agent_id, id)).or_default().extend(&task.resources);
            }
        }
        for (id, agent) in &self.agents {
            for (key, executor) in &agent.executors {
                used.entry((id, &key.0)).or_default().extend(&executor.resources);
            }
        }
        used
    }

    pub(super) fn allocate(&mut self) {
        let now = self.now;
        self.frameworks.values_mut().for_each(|framework| framework.filters.retain(|filter| filter.until > now));
        if self.allocation_order(&DrfShares::default()).is_empty() {
            return;
        }
        let mut shares = DrfShares::default();
        let mut free = BTreeMap::from_iter(self.agents.iter().map(|(id, agent)| (id.clone(), agent.total.clone())));
        free.values().flat_map(Resources::iter).for_each(|resource| add_quantity(&mut shares.total, resource));
        let used = self.used_resources();
        let offered = self.offers.values().map(|it| ((&it.agent, &it.framework), &it.resources));
        for ((agent, framework), resources) in used.iter().map(|(key, resources)| (*key, resources)).chain(offered) {
            shares.add(framework, resources);
            free.entry(agent.clone()).and_modify(|free| *free -= resources.unallocated());
        }
        let mut free: Vec<_> = free.into_iter().filter(|(id, free)| self.is_active(id) && !free.is_empty()).collect();
        // Mesos too visits its agents in a random order.
        self.random.shuffle(&mut free);

        let mut batches: BTreeMap<FrameworkId, Vec<Offer>> = BTreeMap::new();
        for (agent, mut free) in free {
            for (role, framework) in self.allocation_order(&shares) {
                let Some(offerable) = self.offerable(&framework, &role, &agent, &free) else { continue };
                free -= &offerable;
                let (id, resources) = (self.next_offer_id(), offerable.allocated_to(&role));
                shares.add(&framework, &resources);
                self.frameworks.entry(framework.clone()).and_modify(|framework| framework.offers_received += 1);
                let expires = self.timeouts.offer.map(|timeout| now + timeout);
                let offered = OutstandingOffer { framework, agent: agent.clone(), role, resources, expires };
                batches.entry(offered.framework.clone()).or_default().extend(self.offer_view(&id, &offered));
                self.offers.insert(id, offered);
            }
        }
        for (framework, offers) in batches {
            let offers = Some(event::Offers { offers });
            self.send_to_scheduler(&framework, event::Type::Offers, Event { offers, ..Default::default() });
        }
    }

    /// The roles and frameworks that are not suppressed, smallest dominant share first: by role at each level of its
    /// path, then by framework. In a tie, the one that has had fewer offers comes first.
    fn allocation_order(&self, shares: &DrfShares) -> Vec<(String, FrameworkId)> {
        let mut candidates = Vec::new();
        for (id, framework) in self.frameworks.iter().filter(|(_, framework)| framework.stream.is_some()) {
            let open = roles(&framework.info).into_iter().filter(|role| !framework.suppressed.contains(*role));
            candidates.extend(open.map(|role| (role, id, framework.offers_received)));
        }
        let mut order = candidates.clone();
        order.sort_by_cached_key(|&(role, id, offers)| {
            let paths = role.match_indices('/').map(|(end, _)| &role[..end]).chain([role]);
            let levels = paths.map(|path| {
                let offers: u64 = candidates.iter().filter(|it| is_within(it.0, path)).map(|it| it.2).sum();
                (shares.dominant(|role, _| is_within(role, path)), offers, path)
            });
            let own = (shares.dominant(|other, framework| (other, framework) == (role, id)), offers, id.as_str());
            levels.chain([own]).collect::<Vec<_>>()
        });
        order.into_iter().map(|(role, id, _)| (role.to_owned(), id.clone())).collect()
    }

    fn offerable(&self, framework: &FrameworkId, role: &str, id: &AgentId, free: &Resources) -> Option<Resources> {
        let (framework, agent) = (self.frameworks.get(framework)?, self.agents.get(id)?);
        let has = |capability| has_capability(&framework.info, capability);
        let usable = free.filter(|resource| {
            resource.reserved_role().is_none_or(|owner| is_within(role, owner))
                && (resource.reservations.len() < 2 || has(Capability::ReservationRefinement))
        });
        let meets_constraints = framework.constraints.role_constraints.get(role).is_none_or(|constraints| {
            let mut groups = constraints.groups.iter();
            groups.any(|group| group.attribute_constraints.iter().all(|it| satisfies(&agent.info, it)))
        });
        let needs_gpus = self.policy.filter_gpu_resources && agent.total.scalar("gpus") > Scalar::ZERO;
        let is_remote = region(&agent.info.domain).is_some_and(|own| Some(own) != region(&self.policy.domain));
        let is_capable = (!needs_gpus || has(Capability::GpuResources)) && (!is_remote || has(Capability::RegionAware));
        let mut filters = framework.filters.iter().filter(|filter| filter.role == role && filter.agent == *id);
        let is_filtered = filters.any(|filter| filter.refused.contains(&usable));
        (meets_constraints && is_capable && is_allocatable(&usable, framework, role) && !is_filtered).then_some(usable)
    }

    /// The offer as the framework sees it, in the resource format that its capabilities call for.
    pub(super) fn offer_view(&self, id: &OfferId, offered: &OutstandingOffer) -> Option<Offer> {
        let (info, agent) = (&self.frameworks.get(&offered.framework)?.info, self.agents.get(&offered.agent)?);
        let allocation_info = Some(AllocationInfo { role: Some(offered.role.clone()) });
        let allocation_info = allocation_info.filter(|_| has_capability(info, Capability::MultiRole));
        let mut resources = offered.resources.to_vec();
        for resource in &mut resources {
            resource.allocation_info.clone_from(&allocation_info);
            if !has_capability(info, Capability::ReservationRefinement) {
                resource.add_legacy_fields();
                resource.reservations.clear();
            }
        }
        let executors = agent.executors.keys().filter(|key| key.0 == offered.framework);
        Some(Offer {
            id: id.clone(),
            framework_id: offered.framework.clone(),
            agent_id: offered.agent.clone(),
            hostname: agent.info.hostname.clone(),
            resources,
            executor_ids: executors.map(|key| key.1.clone()).collect(),
            attributes: agent.info.attributes.clone(),
            url: Some(agent.url()),
            unavailability: self.unavailability(agent),
            allocation_info,
            domain: agent.info.domain.clone(),
        })
    }

    pub(super) fn rescind_offers(&mut self, which: impl Fn(&OutstandingOffer) -> bool) -> Vec<OutstandingOffer> {
        let taken: Vec<_> = self.offers.extract_if(.., |_, offered| which(offered)).collect();
        for (id, offered) in &taken {
            let rescind = Some(event::Rescind { offer_id: id.clone() });
            self.send_to_scheduler(&offered.framework, event::Type::Rescind, Event { rescind, ..Default::default() });
        }
        taken.into_iter().map(|(_, offered)| offered).collect()
    }

    /// Takes back the framework's offers of both kinds, without telling it.
    pub(super) fn discard_offers(&mut self, framework: &FrameworkId) {
        self.offers.retain(|_, offered| offered.framework != *framework);
        self.inverse_offers.retain(|_, offer| offer.framework_id != *framework);
    }

    pub(super) fn decline(&mut self, decline: call::Decline) {
        for id in &decline.offer_ids {
            if let Some(offered) = self.offers.remove(id) {
                self.add_filter(offered, decline.filters);
            }
        }
    }

    pub(super) fn add_filter(&mut self, offered: OutstandingOffer, filters: Option<Filters>) {
        let OutstandingOffer { framework, agent, role, resources, .. } = offered;
        if let Some((framework, duration)) = self.frameworks.get_mut(&framework).zip(filter_duration(filters)) {
            let until = self.now + duration.max(self.timeouts.allocation_interval);
            framework.filters.push(OfferFilter { role, agent, refused: resources.unallocated(), until });
        }
    }

    pub(super) fn revive(&mut self, id: &FrameworkId, named: Vec<String>) {
        let Some((framework, roles)) = self.named_roles(id, named) else { return };
        framework.suppressed.retain(|role| !roles.contains(role));
        framework.filters.retain(|filter| !roles.contains(&filter.role));
        framework.inverse_filters.clear();
        self.allocate_now = true;
    }

    pub(super) fn suppress(&mut self, id: &FrameworkId, named: Vec<String>) {
        if let Some((framework, roles)) = self.named_roles(id, named) {
            framework.suppressed.extend(roles);
        }
    }

    /// The roles that a `REVIVE` or `SUPPRESS` applies to. An empty list means all. `None` if one is not the
    /// framework's.
    fn named_roles(&mut self, id: &FrameworkId, named: Vec<String>) -> Option<(&mut Framework, Vec<String>)> {
        let framework = self.frameworks.get_mut(id)?;
        let own: Vec<String> = roles(&framework.info).into_iter().map(str::to_owned).collect();
        named.iter().all(|role| own.contains(role)).then_some((framework, if named.is_empty() { own } else { named }))
    }
}

/// How long a filter lasts, or `None` for no filter. A negative or NaN duration is read as the default.
pub(super) fn filter_duration(filters: Option<Filters>) -> Option<Duration> {
    let asked = filters.unwrap_or_default().refuse_seconds();
    let seconds = if asked >= 0.0 { asked.min(MAX_FILTER_SECONDS) } else { Filters::default().refuse_seconds() };
    Some(Duration::from_secs_f64(seconds)).filter(|duration| !duration.is_zero())
}

/// Whether the resources reach the framework's `min_allocatable_resources`, or else Mesos's default minimum.
fn is_allocatable(resources: &Resources, framework: &Framework, role: &str) -> bool {
    let own = framework.info.offer_filters.get(role).and_then(|filters| filters.min_allocatable_resources.as_ref());
    let Some(minimums) = own.map(|own| &own.quantities) else {
        return resources.scalar(CPUS) >= Scalar::from_milli(10) || resources.scalar(MEM) >= Scalar::from_whole(32);
    };
    let met = minimums.iter().any(|minimum| {
        minimum.quantities.iter().all(|(name, amount)| resources.scalar(name) >= Scalar::from_f64(amount.value))
    });
    !resources.is_empty() && (minimums.is_empty() || met)
}

fn region(domain: &Option<DomainInfo>) -> Option<&str> {
    Some(&domain.as_ref()?.fault_domain.as_ref()?.region.name)
}

fn satisfies(agent: &AgentInfo, AttributeConstraint { selector, predicate }: &AttributeConstraint) -> bool {
    // The inner `None` is an attribute that is not of type text. As in Mesos, it satisfies every text predicate.
    let value: Option<Option<&str>> = match &selector.attribute_name {
        Some(name) => agent.attributes.iter().find(|it| it.name == *name).map(|it| Some(&*it.text.as_ref()?.value)),
        None => match selector.pseudoattribute_type() {
            PseudoattributeType::Hostname => Some(Some(&agent.hostname)),
            PseudoattributeType::Region => region(&agent.domain).map(Some),
            PseudoattributeType::Zone => {
                agent.domain.as_ref().and_then(|it| Some(Some(&*it.fault_domain.as_ref()?.zone.name)))
            }
            PseudoattributeType::Unknown => None,
        },
    };
    match (&predicate.text_equals, &predicate.text_not_equals) {
        (Some(wanted), _) => value.is_some_and(|text| text.is_none_or(|text| text == wanted.value)),
        (_, Some(unwanted)) => value.flatten() != Some(&unwanted.value),
        _ => value.is_some() == predicate.exists.is_some(),
    }
}
