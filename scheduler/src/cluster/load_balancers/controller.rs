//! Has the core hold each Service's ports on its Nodes, and publishes the addresses on which they are served. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_kubeapi::events::{Event, InvolvedObject};
use mesolet_kubeapi::{Watched, is_older_version};
use mesolet_pod::NamespacedName;
use serde_json::Value;

use super::object::{LoadBalancerSpec, ObservedService, ObservedSlice};
use super::outcome::Outcome;
use super::selection::{LoadBalancerOptions, Selection};
use crate::cluster::nodes::ServingNode;
use crate::cluster::work_queue::{WorkQueue, WriteResult};
use crate::core::{Core, Timers};

const CLASS: &str = "k8s.mesosphere.io/mesolet";
/// Changes are gathered for this long, since a sync looks at every Service and Node.
const SYNC_DELAY: Duration = Duration::from_millis(100);
/// A status that another controller has cleared is left alone for this long, so that the two do not write in a loop.
const CLEARED_DELAY: Duration = Duration::from_secs(60);

pub(crate) type ServiceWritten = (NamespacedName, WriteResult<Box<ObservedService>>);

pub(super) struct LoadBalancerController {
    options: LoadBalancerOptions,
    /// The type of the condition that marks a Service's status as this controller's.
    condition: String,
    services: BTreeMap<NamespacedName, Box<ObservedService>>,
    slices: BTreeMap<NamespacedName, ObservedSlice>,
    /// The status patches that the last sync found to be needed.
    patches: BTreeMap<NamespacedName, Value>,
    queue: WorkQueue<NamespacedName>,
    cleared: Timers<NamespacedName>,
    /// By the Service's UID, the causes for which it has had an event, while they last.
    reported: BTreeMap<String, BTreeSet<String>>,
    events: Vec<Event>,
    sync_at: Option<Instant>,
    /// As of the last sync. `None` if it had no Service to serve.
    nodes: Option<Vec<ServingNode>>,
    compare_nodes_at: Option<Instant>,
}

impl LoadBalancerController {
    pub(super) fn new(options: LoadBalancerOptions, condition: String) -> Self {
        let (services, slices, patches, queue, cleared, reported, events) = Default::default();
        Self {
            options,
            condition,
            services,
            slices,
            patches,
            queue,
            cleared,
            reported,
            events,
            sync_at: None,
            nodes: None,
            compare_nodes_at: None,
        }
    }

    pub(super) fn handle_node_event(&mut self, now: Instant) {
        if self.nodes.is_some() {
            self.compare_nodes_at.get_or_insert(now + SYNC_DELAY);
        }
    }

    pub(super) fn request_sync(&mut self, now: Instant) {
        self.sync_at.get_or_insert(now + SYNC_DELAY);
    }

    pub(super) fn handle_service(&mut self, now: Instant, event: Watched<Box<ObservedService>>) {
        match event {
            Watched::Listed(all) => self.services = all.into_iter().map(|it| (it.name.clone(), it)).collect(),
            Watched::Applied(service) => {
                // The answer to a write can overtake the watch.
                let known = self.services.get(&service.name);
                if known.is_some_and(|known| is_older_version(service.version.as_deref(), known.version.as_deref())) {
                    return;
                }
                if service.was_cleared(&self.condition) && known.is_some_and(|known| known.load_balancer.is_some()) {
                    self.cleared.set_no_later_than(service.name.clone(), now + CLEARED_DELAY);
                }
                self.services.insert(service.name.clone(), service);
            }
            Watched::Deleted(service) => _ = self.services.remove(&service.name),
            Watched::Failed(_) => return,
        }
        self.request_sync(now);
    }

    pub(super) fn handle_slice(&mut self, now: Instant, event: Watched<ObservedSlice>) {
        let service = match event {
            Watched::Listed(all) => {
                self.slices = all.into_iter().map(|slice| (slice.name.clone(), slice)).collect();
                return self.request_sync(now);
            }
            Watched::Applied(slice) => {
                let service = slice.service.clone();
                self.slices.insert(slice.name.clone(), slice);
                service
            }
            Watched::Deleted(slice) => self.slices.remove(&slice.name).and_then(|slice| slice.service),
            Watched::Failed(_) => None,
        };
        if service.and_then(|name| self.services.get(&name)).is_some_and(|it| it.load_balancer.is_some()) {
            self.request_sync(now);
        }
    }

    pub(super) fn handle_written(&mut self, now: Instant, (name, result): ServiceWritten) {
        self.queue.done(now, &name, result.is_ok());
        if let Ok(Some(service)) = result
            && self.services.get(&name).is_some_and(|known| known.uid == service.uid)
        {
            self.patches.remove(&name);
            self.handle_service(now, Watched::Applied(service));
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        [self.sync_at, self.compare_nodes_at, self.queue.next_retry(), self.cleared.next()].into_iter().flatten().min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, core: &mut Core, nodes: impl Iterator<Item = ServingNode>) {
        if self.sync_at.take_if(|time| *time <= now).is_some() || self.cleared.pop_due(now).is_some() {
            self.sync(core, nodes);
        } else if self.compare_nodes_at.take_if(|time| *time <= now).is_some()
            && let Some(known) = &self.nodes
        {
            let nodes = Vec::from_iter(nodes);
            if nodes.len() != known.len() || !nodes.iter().zip(known).all(|(a, b)| is_same_node(a, b)) {
                self.sync(core, nodes.into_iter());
            }
        }
    }

    pub(super) fn poll_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// The caller sends the status patch, and then calls [`Self::handle_written`].
    pub(super) fn poll_write(&mut self, now: Instant) -> Option<(NamespacedName, Value)> {
        self.queue.next(now, |name| self.patches.get(name).cloned())
    }

    pub(super) fn sync(&mut self, core: &mut Core, nodes: impl Iterator<Item = ServingNode>) {
        let (mut own, mut patches) = (Vec::new(), BTreeMap::new());
        for service in self.services.values() {
            let is_own_class =
                |spec: &&LoadBalancerSpec| spec.class.as_ref().map_or(self.options.is_default, |class| class == CLASS);
            match service.load_balancer.as_ref().filter(is_own_class).zip(service.own_addresses(&self.condition)) {
                Some((spec, published)) => own.push((service, spec, published)),
                None => {
                    patches.extend(service.status_patch(&self.condition, None).map(|it| (service.name.clone(), it)))
                }
            }
        }
        // A Service that is being served comes first, and then the older.
        own.sort_by_key(|(service, _, published)| (published.is_empty(), &service.created));
        let nodes = (!own.is_empty()).then(|| Vec::from_iter(nodes));
        let others = self.services.values().map(Box::as_ref).filter(|_| nodes.is_some());
        let mut selection = Selection::new(&self.options, nodes.as_deref().unwrap_or_default(), others);
        let selected =
            Vec::from_iter(own.iter().map(|(service, spec, published)| selection.add(service, spec, published, core)));
        core.request_service_ports(selection.requests);

        let mut reported = BTreeMap::new();
        for ((service, spec, published), nodes) in own.into_iter().zip(selected) {
            let outcome = match nodes {
                Ok(nodes) => {
                    let status = |node: &ServingNode| core.service_port_status(&node.agent, &service.uid);
                    let nodes = nodes.into_iter().map(|(node, refusal)| (node, refusal, status(node)));
                    Outcome::of(nodes, &published, spec.is_local.then(|| self.nodes_with_endpoints(&service.name)))
                }
                Err(refusal) => Outcome::refused(&refusal),
            };
            let about = InvolvedObject::Service { name: service.name.clone(), uid: service.uid.clone() };
            let mut causes = self.reported.remove(&service.uid).unwrap_or_default();
            causes.retain(|cause| outcome.refusals.contains_key(cause));
            for (_, message) in outcome.messages().filter(|(cause, _)| causes.insert((*cause).clone())) {
                self.events.push(Event {
                    about: about.clone(),
                    warning: true,
                    reason: "LoadBalancerRefused".into(),
                    message,
                });
            }
            reported.insert(service.uid.clone(), causes);
            // A new scheduler leaves the last one's status until it knows better.
            let is_provisional =
                outcome.is_undecided && outcome.addresses == published && service.condition(&self.condition).is_some();
            if !is_provisional && !self.cleared.is_set(&service.name) {
                let patch = service.status_patch(&self.condition, Some(&outcome.status()));
                let is_first = published.is_empty() && !outcome.addresses.is_empty();
                if is_first && self.patches.get(&service.name) != patch.as_ref() {
                    let message = format!("served at {} of the Nodes' addresses", outcome.addresses.len());
                    self.events.push(Event { about, warning: false, reason: "EnsuredLoadBalancer".into(), message });
                }
                patches.extend(patch.map(|patch| (service.name.clone(), patch)));
            }
        }
        patches.keys().for_each(|name| self.queue.add(name));
        (self.patches, self.reported, self.nodes) = (patches, reported, nodes);
    }

    fn nodes_with_endpoints(&self, service: &NamespacedName) -> BTreeSet<&str> {
        let first = NamespacedName { namespace: service.namespace.clone(), name: String::new() };
        let slices = self.slices.range(first..).take_while(|(name, _)| name.namespace == service.namespace);
        let slices = slices.filter(|(_, slice)| slice.service.as_ref() == Some(service));
        slices.flat_map(|(_, slice)| &slice.nodes).map(String::as_str).collect()
    }
}

/// Most changes of a Node, such as its heartbeats and images, mean nothing to a Service.
fn is_same_node(a: &ServingNode, b: &ServingNode) -> bool {
    (&a.agent, a.address, a.is_ready, a.node.is_cordoned()) == (&b.agent, b.address, b.is_ready, b.node.is_cordoned())
        && (&a.node.name, &a.node.labels) == (&b.node.name, &b.node.labels)
}
