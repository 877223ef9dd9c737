//! Records a warning on each NetworkPolicy that does not do what it says.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::events::{Event, InvolvedObject, Recorder};
use mesolet_kubeapi::{Watched, watch_as};
use mesolet_network::policy::{Policy, PolicyError};
use mesolet_pod::NamespacedName;

use crate::cluster::object_cache::full_name;
use crate::network_features::PolicyEnforcement;

/// Slower than the recorder writes, so that a long list neither fills its queue nor delays the events of pods.
const EVENT_INTERVAL: Duration = Duration::from_millis(50);

struct ObservedPolicy {
    name: NamespacedName,
    uid: String,
    generation: Option<i64>,
    error: Option<PolicyError>,
}

impl ObservedPolicy {
    fn of(object: &NetworkPolicy) -> Self {
        let (uid, generation) = (object.uid().unwrap_or_default(), object.metadata.generation);
        Self { name: full_name(object), uid, generation, error: Policy::new(object).error }
    }

    fn warning(self, enforcement: PolicyEnforcement) -> Option<Event> {
        let (reason, message) = match enforcement.why_unenforced() {
            Some(cause) => ("NotEnforced", format!("nothing enforces this policy, because {cause}")),
            None => (
                mesolet_network::policy::FAILED_TO_APPLY,
                format!("it isolates the pods that it selects, and allows nothing: {}", self.error?),
            ),
        };
        let about = InvolvedObject::NetworkPolicy { name: self.name, uid: self.uid };
        Some(Event { about, warning: true, reason: reason.into(), message })
    }
}

/// The generation of each policy that has been looked at, by its UID.
#[derive(Default)]
struct Generations(BTreeMap<String, Option<i64>>);

impl Generations {
    /// Returns the policies that have a new generation.
    fn handle_watch(&mut self, event: Watched<ObservedPolicy>) -> Vec<ObservedPolicy> {
        let mut policies = match event {
            Watched::Listed(policies) => {
                self.0 = policies.iter().filter_map(|policy| self.0.remove_entry(&policy.uid)).collect();
                policies
            }
            Watched::Applied(policy) => vec![policy],
            Watched::Deleted(policy) => {
                self.0.remove(&policy.uid);
                Vec::new()
            }
            Watched::Failed(_) => Vec::new(),
        };
        policies.retain(|policy| self.0.insert(policy.uid.clone(), policy.generation) != Some(policy.generation));
        policies
    }
}

pub(super) async fn record_forever(client: Client, recorder: Recorder, enforcement: PolicyEnforcement) {
    let (mut watch, mut generations) = (watch_as(Api::all(client), "", ObservedPolicy::of), Generations::default());
    while let Some(event) = watch.next().await {
        for warning in generations.handle_watch(event).into_iter().filter_map(|policy| policy.warning(enforcement)) {
            recorder.record(warning);
            tokio::time::sleep(EVENT_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_generation_is_looked_at_once_even_after_a_new_list() {
        let policy = |uid: &str, generation| {
            let name = NamespacedName { namespace: "n".to_owned(), name: "p".to_owned() };
            ObservedPolicy { name, uid: uid.to_owned(), generation: Some(generation), error: None }
        };
        let mut generations = Generations::default();
        let events = [
            Watched::Listed(vec![policy("a", 1)]),
            Watched::Applied(policy("a", 1)),
            Watched::Applied(policy("a", 2)),
            Watched::Listed(vec![policy("a", 2)]),
            Watched::Listed(vec![policy("b", 2)]),
        ];
        assert_eq!(events.map(|event| generations.handle_watch(event).len()), [1, 0, 1, 0, 1]);
        assert_eq!(Vec::from_iter(generations.0.keys()), ["b"]);
    }
}
