//! Finds the pods that selectors match, without testing every pod against every selector.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use mesolet_pod::selector::Selector;

use super::record::PodRecord;
use super::spec::{NamespaceScope, Namespaces, PodPeer};
use crate::host_ports::Protocol;

type Pods<'a> = Vec<(IpAddr, &'a PodRecord)>;

pub(super) struct PodIndex<'a> {
    namespaces: &'a Namespaces,
    by_namespace: BTreeMap<&'a str, Pods<'a>>,
    by_label: HashMap<(&'a str, &'a str), Pods<'a>>,
    by_port_name: HashMap<(&'a str, Protocol), Vec<(IpAddr, u16)>>,
}

impl<'a> PodIndex<'a> {
    pub(super) fn new(namespaces: &'a Namespaces, pods: impl Iterator<Item = (IpAddr, &'a PodRecord)>) -> Self {
        let (by_namespace, by_label, by_port_name) = Default::default();
        let mut index = Self { namespaces, by_namespace, by_label, by_port_name };
        for (address, pod) in pods {
            index.by_namespace.entry(&pod.namespace).or_default().push((address, pod));
            for (key, value) in pod.labels.iter().flatten() {
                index.by_label.entry((key, value)).or_default().push((address, pod));
            }
            for named in &pod.named_ports {
                index.by_port_name.entry((&named.name, named.protocol)).or_default().push((address, named.port));
            }
        }
        index
    }

    pub(super) fn matching(&self, PodPeer { namespaces: scope, pods: selector }: &PodPeer) -> Vec<IpAddr> {
        let in_scope = |namespace: &str| scope.includes(namespace, self.namespaces);
        let mut candidates = vec![match scope {
            NamespaceScope::Named(name) => Vec::from_iter(self.by_namespace.get(name.as_str())),
            NamespaceScope::Selected(_) => {
                self.by_namespace.iter().filter(|(name, _)| in_scope(name)).map(|(_, pods)| pods).collect()
            }
        }];
        candidates.extend(self.with_required_labels(selector));
        let fewest = candidates.into_iter().min_by_key(|lists| lists.iter().map(|pods| pods.len()).sum::<usize>());
        let pods = fewest.into_iter().flatten().flatten();
        pods.filter(|(_, pod)| pod.is_selected_by(selector) && in_scope(&pod.namespace)).map(|pod| pod.0).collect()
    }

    /// For each label that the selector requires, the pods that have one of its values.
    fn with_required_labels<'s>(&'s self, selector: &'s Selector) -> impl Iterator<Item = Vec<&'s Pods<'s>>> {
        let by_label: &HashMap<(&str, &str), Pods<'_>> = &self.by_label;
        let with_any = move |(key, values): (&'s str, &'s std::collections::BTreeSet<String>)| {
            values.iter().filter_map(|value| by_label.get(&(key, value.as_str()))).collect()
        };
        selector.required_values().map(with_any)
    }

    /// The address and number of each port with this name.
    pub(super) fn named_ports<'s>(&'s self, name: &'s str, protocol: Protocol) -> &'s [(IpAddr, u16)] {
        let by_port_name: &HashMap<(&str, Protocol), _> = &self.by_port_name;
        by_port_name.get(&(name, protocol)).map_or(&[], Vec::as_slice)
    }
}
