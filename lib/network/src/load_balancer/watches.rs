//! Follows one request's Service and EndpointSlices.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::task::{Context, Poll};

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{Watched, watch, watch_labelled};
use mesolet_pod::NamespacedName;

use super::Request;
use super::backends::Backends;

/// A failure is reported once a watch has failed this often before its first list.
const MAX_WATCH_FAILURES: u32 = 10;

pub(super) struct ServiceWatches {
    services: WatchedObjects<Service>,
    slices: WatchedObjects<EndpointSlice>,
    /// `None` after every event.
    backends: Option<Backends>,
}

struct WatchedObjects<K> {
    events: BoxStream<'static, Watched<K>>,
    /// `None` until the first list.
    objects: Option<BTreeMap<String, K>>,
    failures: u32,
    last_failure: String,
}

impl ServiceWatches {
    pub(super) fn new(client: &Client, NamespacedName { namespace, name }: &NamespacedName) -> Self {
        let (services, slices) =
            (Api::namespaced(client.clone(), namespace), Api::namespaced(client.clone(), namespace));
        Self::of(
            watch(services, &format!("metadata.name={name}")),
            watch_labelled(slices, &format!("kubernetes.io/service-name={name}")),
        )
    }

    pub(super) fn of(
        services: BoxStream<'static, Watched<Service>>,
        slices: BoxStream<'static, Watched<EndpointSlice>>,
    ) -> Self {
        Self { services: WatchedObjects::new(services), slices: WatchedObjects::new(slices), backends: None }
    }

    /// Takes in the events that are ready, and returns whether there were any.
    pub(super) fn poll(&mut self, cx: &mut Context) -> bool {
        let has_changed = self.services.poll(cx) | self.slices.poll(cx);
        if has_changed {
            self.backends = None;
        }
        has_changed
    }

    /// `None` until both watches have listed.
    pub(super) fn backends(&mut self, request: &Request, node: &str, address: IpAddr) -> Option<&Backends> {
        let (services, slices) = self.services.objects.as_ref().zip(self.slices.objects.as_ref())?;
        Some(self.backends.get_or_insert_with(|| {
            let service = services.values().find(|service| service.metadata.uid.as_ref() == Some(&request.uid));
            let slices = Vec::from_iter(slices.values());
            service.map(|it| Backends::of(it, &slices, &request.ports, node, address)).unwrap_or_default()
        }))
    }

    pub(super) fn lasting_failure(&self) -> Option<&String> {
        self.services.lasting_failure().or(self.slices.lasting_failure())
    }
}

impl<K: ResourceExt> WatchedObjects<K> {
    fn new(events: BoxStream<'static, Watched<K>>) -> Self {
        Self { events, objects: None, failures: 0, last_failure: String::new() }
    }

    /// Takes in the events that are ready, and returns whether there were any.
    fn poll(&mut self, cx: &mut Context) -> bool {
        let mut has_changed = false;
        while let Poll::Ready(Some(event)) = self.events.poll_next_unpin(cx) {
            has_changed = true;
            match (event, &mut self.objects) {
                (Watched::Listed(all), known) => *known = Some(all.into_iter().map(|it| (it.name_any(), it)).collect()),
                (Watched::Applied(object), Some(known)) => _ = known.insert(object.name_any(), object),
                (Watched::Deleted(object), Some(known)) => _ = known.remove(&object.name_any()),
                (Watched::Failed(cause), None) => (self.failures, self.last_failure) = (self.failures + 1, cause),
                _ => {}
            }
        }
        has_changed
    }

    fn lasting_failure(&self) -> Option<&String> {
        (self.failures >= MAX_WATCH_FAILURES).then_some(&self.last_failure)
    }
}
