//! Publishes the addresses of Mesos, so that nodes close new ones to pods that already run.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use mesolet_config::Endpoints;
use mesolet_contract::mesos_access::CONFIG_MAP;
use mesolet_kubeapi::{Watched, explain, is_conflict_or_not_found, watch};
use mesolet_network::policy::NAMESPACE;
use mesolet_network::protected::set_published;
use tokio::time::sleep;

use super::nodes::object;

const RETRY_DELAY: Duration = Duration::from_secs(2);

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
    let (mut stored, mut has_failed) = (None, false);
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
            () = sleep(RETRY_DELAY), if has_failed => {}
        }
        let Some((mut object, endpoints)) = stored.clone().zip(wanted.borrow_and_update().clone()) else { continue };
        let endpoints = Endpoints { pods: pods.borrow_and_update().clone(), ..endpoints };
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
