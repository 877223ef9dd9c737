//! Serves LoadBalancer Services on the agents' own addresses.
//!
//! [`LoadBalancers`] makes the watches and writes of `controller`, which does no I/O. `object` reads Services and builds
//! their status, `selection` picks their Nodes, and `outcome` sums up how they fare there.
//! The core holds the ports with a task on each agent, whose node forwards them.

mod controller;
mod object;
mod outcome;
mod selection;
#[cfg(test)]
mod tests;

use std::panic::resume_unwind;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::Service;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::Recorder;
use mesolet_kubeapi::{Watched, status_code, watch_as};
use mesolet_pod::NamespacedName;
use serde_json::Value;
use tokio::task::JoinSet;

use self::controller::{LoadBalancerController, ServiceWritten};
use self::object::{ObservedService, ObservedSlice};
pub use self::selection::LoadBalancerOptions;
use super::nodes::NodeController;
use super::writes::{log_failure, with_timestamps};
use crate::core::Core;

const WITHDRAWAL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));

pub(crate) enum LoadBalancerEvent {
    Service(Watched<Box<ObservedService>>),
    Slice(Watched<ObservedSlice>),
    Written(ServiceWritten),
}

pub(super) struct LoadBalancers {
    controller: LoadBalancerController,
    watches: BoxStream<'static, LoadBalancerEvent>,
    writes: JoinSet<ServiceWritten>,
    client: Client,
    recorder: Recorder,
    /// Nothing is written before, since the framework may have been torn down.
    has_subscribed: bool,
}

/// Several frameworks may share a cluster, so each has a condition of its own.
fn condition_type(framework_name: &str) -> String {
    format!("{framework_name}.k8s.mesosphere.io/LoadBalancer")
}

impl LoadBalancers {
    /// Returns when the core knows which Services the earlier scheduler's tasks may belong to.
    pub(super) async fn start(
        options: LoadBalancerOptions,
        framework_name: &str,
        (client, recorder): (Client, Recorder),
        core: &mut Core,
        nodes: &NodeController,
    ) -> Self {
        let mut controller = LoadBalancerController::new(options, condition_type(framework_name));
        let mut services = watch_as(Api::all(client.clone()), "", ObservedService::of);
        let mut slices = watch_as(Api::all(client.clone()), "", ObservedSlice::of);
        let (first_services, first_slices) = tokio::join!(first_list(&mut services), first_list(&mut slices));
        controller.handle_service(Instant::now(), first_services);
        controller.handle_slice(Instant::now(), first_slices);
        controller.sync(core, nodes.serving());
        let watches = stream::select(services.map(LoadBalancerEvent::Service), slices.map(LoadBalancerEvent::Slice));
        Self { controller, watches: watches.boxed(), writes: JoinSet::new(), client, recorder, has_subscribed: false }
    }

    /// Cancel-safe.
    pub(super) async fn next_event(this: &mut Option<Self>) -> Option<LoadBalancerEvent> {
        let this = this.as_mut()?;
        tokio::select! {
            event = this.watches.next() => event,
            Some(joined) = this.writes.join_next() => {
                Some(LoadBalancerEvent::Written(joined.unwrap_or_else(|error| resume_unwind(error.into_panic()))))
            }
        }
    }

    pub(super) fn handle_event(&mut self, now: Instant, event: LoadBalancerEvent) {
        match event {
            LoadBalancerEvent::Service(event) => self.controller.handle_service(now, event),
            LoadBalancerEvent::Slice(event) => self.controller.handle_slice(now, event),
            LoadBalancerEvent::Written(written) => self.controller.handle_written(now, written),
        }
    }

    pub(super) fn handle_node_event(&mut self, now: Instant) {
        self.controller.handle_node_event(now);
    }

    pub(super) fn request_sync(&mut self, now: Instant) {
        self.controller.request_sync(now);
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, core: &mut Core, nodes: &NodeController) {
        self.controller.handle_timeout(now, core, nodes.serving());
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.controller.poll_timeout()
    }

    pub(super) fn start_writes(&mut self, now: Instant, core: &Core) {
        self.has_subscribed |= core.is_subscribed();
        if !self.has_subscribed {
            return;
        }
        self.controller.poll_events().into_iter().for_each(|event| self.recorder.record(event));
        while let Some((name, patch)) = self.controller.poll_write(now) {
            let client = self.client.clone();
            self.writes.spawn(async move {
                let result = patch_status(client, &name, patch).await;
                let result = result.map_err(|error| log_failure("Service", &name, &error));
                (name, result.map(|service| Some(ObservedService::of(&service))))
            });
        }
    }
}

async fn first_list<K>(watch: &mut BoxStream<'static, Watched<K>>) -> Watched<K> {
    let mut lists = watch.filter(|event| std::future::ready(matches!(event, Watched::Listed(_))));
    lists.next().await.expect("a watch never ends")
}

async fn patch_status(client: Client, name: &NamespacedName, mut patch: Value) -> kube::Result<Service> {
    patch["status"] = with_timestamps(&patch["status"], &["lastTransitionTime"]);
    let services = Api::namespaced(client, &name.namespace);
    services.patch_status(&name.name, &PatchParams::default(), &Patch::Merge(patch)).await
}

/// Removes what a scheduler of the framework has written to Services. Returns whether there was anything.
pub(crate) async fn remove_statuses(client: &Client, framework_name: &str) -> kube::Result<bool> {
    let (condition, mut has_found) = (condition_type(framework_name), false);
    for service in Api::<Service>::all(client.clone()).list(&ListParams::default()).await? {
        let service = ObservedService::of(&service);
        if let Some(patch) = service.status_patch(&condition, None) {
            patch_status(client.clone(), &service.name, patch).await?;
            has_found = true;
        }
    }
    Ok(has_found)
}

/// For a scheduler that serves none. If none ever has, it may lack the rights.
pub(super) async fn withdraw(client: Client, framework_name: String) {
    let mut backoff = WITHDRAWAL_BACKOFF;
    while let Err(error) = remove_statuses(&client, &framework_name).await {
        if status_code(&error) == Some(403) {
            return tracing::info!(
                "if an earlier scheduler served LoadBalancer Services, they keep their addresses, since this one may \
                 not list Services or patch their status"
            );
        }
        log_failure("the status of", &"a Service", &error);
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}
