//! Publishes the addresses of Mesos, so that nodes close new ones to pods that already run.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use mesolet_config::Endpoints;
use mesolet_contract::mesos_access::CONFIG_MAP;
use mesolet_kubeapi::{Watched, explain, is_conflict_or_not_found, watch};
use mesolet_network::policy::NAMESPACE;
use mesolet_network::protected::{published, set_published};
use tokio::time::sleep;

use super::nodes::object;

const RETRY_DELAY: Duration = Duration::from_secs(2);
const RETENTION: Duration = Duration::from_secs(24 * 3600);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

/// What is stored and no longer found, and since when. It stays closed for [`RETENTION`], since a new scheduler does
/// not find an agent that is unreachable or recovering, or a master whose lookup fails.
#[derive(Default)]
struct Retained {
    addresses: BTreeMap<SocketAddr, Instant>,
    ports: BTreeMap<u16, Instant>,
}

impl Retained {
    /// A port that the operator has taken out of `--mesos-ports` is not kept, and with `--close-mesos=false` nothing is.
    fn add_to(&mut self, now: Instant, wanted: &mut Endpoints, stored: Endpoints) {
        if wanted.is_empty() {
            return;
        }
        let ports = unexpired(now, &mut self.ports, &stored.inferred_ports - &wanted.ports);
        wanted.ports.extend(&ports);
        wanted.inferred_ports.extend(ports);
        let mut missing = &stored.addresses - &wanted.addresses;
        missing.retain(|address| !wanted.ports.contains(&address.port()));
        wanted.addresses.extend(unexpired(now, &mut self.addresses, missing));
    }
}

fn unexpired<T: Copy + Ord>(now: Instant, since: &mut BTreeMap<T, Instant>, missing: BTreeSet<T>) -> Vec<T> {
    *since = missing.into_iter().map(|it| (it, since.get(&it).copied().unwrap_or(now))).collect();
    since.iter().filter(|(_, since)| now - **since < RETENTION).map(|(it, _)| *it).collect()
}

/// The endpoints under this framework's key.
fn published_by(object: &ConfigMap, owner: &str) -> Endpoints {
    let (mut own, mut others) = (object.clone(), object.clone());
    set_published(&mut others, owner, &Endpoints::default());
    for key in others.data.iter().flat_map(BTreeMap::keys) {
        own.data.get_or_insert_default().remove(key);
    }
    published(&own)
}

/// `owner` is the full name of the framework's own ConfigMap. Frameworks may share the namespace, so each has a key.
pub(super) async fn publish(
    client: Client,
    owner: String,
    mut wanted: tokio::sync::watch::Receiver<Option<Endpoints>>,
    mut pods: tokio::sync::watch::Receiver<BTreeSet<IpNet>>,
) {
    let api = Api::<ConfigMap>::namespaced(client, NAMESPACE);
    let mut events = watch(api.clone(), &format!("metadata.name={CONFIG_MAP}"));
    let annotations = Some([(object::CONFIG_MAP.to_owned(), owner.clone())].into());
    let metadata = ObjectMeta { name: Some(CONFIG_MAP.to_owned()), annotations, ..<_>::default() };
    let absent = ConfigMap { metadata, ..<_>::default() };
    let (mut stored, mut retained, mut has_failed) = (None, Retained::default(), false);
    loop {
        tokio::select! {
            Some(event) = events.next() => match event {
                Watched::Listed(mut listed) => stored = Some(listed.pop().unwrap_or_else(|| absent.clone())),
                Watched::Applied(object) => stored = Some(object),
                Watched::Deleted(_) => stored = Some(absent.clone()),
                Watched::Failed(_) => continue,
            },
            changed = wanted.changed() => if changed.is_err() { return },
            Ok(()) = pods.changed() => {}
            () = sleep(if has_failed { RETRY_DELAY } else { EXPIRY_INTERVAL }) => {}
        }
        let Some((mut object, endpoints)) = stored.clone().zip(wanted.borrow_and_update().clone()) else { continue };
        let mut endpoints = Endpoints { pods: pods.borrow_and_update().clone(), ..endpoints };
        retained.add_to(Instant::now(), &mut endpoints, published_by(&object, &owner));
        set_published(&mut object, &owner, &endpoints);
        let result = match object.metadata.resource_version {
            _ if stored.as_ref() == Some(&object) => Ok(object),
            Some(_) => api.replace(CONFIG_MAP, &PostParams::default(), &object).await,
            None => api.create(&PostParams::default(), &object).await,
        };
        if let Some(error) = result.as_ref().err().filter(|error| !has_failed && !is_conflict_or_not_found(error)) {
            tracing::warn!(
                "cannot write the ConfigMap {NAMESPACE}/{CONFIG_MAP}, and will try again: {}",
                explain(error)
            );
        }
        has_failed = result.is_err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_new_scheduler_does_not_find_stays_closed_for_a_day() {
        let at = |host, port| SocketAddr::from(([10, 0, 0, host], port));
        let learned = || (0..100).map(|host| at(host, 6000)).chain([at(1, 7000), at(2, 7000)]);
        let mut object = ConfigMap::default();
        set_published(&mut object, "n/own", &Endpoints::new([5050, 5051].into(), learned()));
        set_published(&mut object, "n/other", &Endpoints::new([].into(), [at(9, 9)]));
        let (mut retained, start) = (Retained::default(), Instant::now());
        let mut publish = |after, mut wanted| {
            retained.add_to(start + after, &mut wanted, published_by(&object, "n/own"));
            wanted
        };
        let found = || Endpoints::new([5050].into(), [at(1, 7000)]);
        assert_eq!(publish(Duration::ZERO, Endpoints::default()), Endpoints::default());
        for after in [Duration::ZERO, RETENTION / 2] {
            assert_eq!(publish(after, found()), Endpoints::new([5050].into(), learned()));
        }
        assert_eq!(publish(RETENTION, found()), found());
    }
}
