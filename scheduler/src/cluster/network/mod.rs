//! The scheduler's part in NetworkPolicy. Nodes may not read each other's pods, so it publishes a record of the labels
//! and named ports behind each pod address.
//!
//! | module | job |
//! |---|---|
//! | `records` | Pure. The controller that decides which records to write. |
//! | `addresses`, `ranges` | Pure. Which pod has an address, and which Node has a range. |
//! | `record` | One record in memory, and the API calls that write it. |
//! | `policy_events` | Warnings on policies that are not applied. |

mod addresses;
mod policy_events;
mod ranges;
mod record;
mod records;

use std::net::IpAddr;
use std::panic::resume_unwind;
use std::time::Instant;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use mesolet_kubeapi::events::Recorder;
use mesolet_kubeapi::{Connection, Rate, Watched, explain, status_code, watch_as};
use mesolet_network::policy::{NAMESPACE, PodRecord};
use tokio::task::JoinSet;

pub use self::addresses::pod_addresses;
use self::record::{Published, WriteOutcome};
use self::records::RecordController;
pub(crate) use self::records::RecordCounts;
use crate::log::RepeatedWarning;
use crate::network_features::PolicyEnforcement;

/// A new pod waits for its record, so these writes have a limit of their own, well above the rate at which pods start.
const RATE: Rate = Rate { per_second: 1000.0, burst: 2000 };

pub(crate) enum PublisherEvent {
    Watch(Watched<Option<Published>>),
    Written(IpAddr, kube::Result<WriteOutcome>),
}

/// Owns the watch of the records, and their writes in flight. Its controller is fed the scheduler's pods and Nodes.
pub(super) struct Publisher {
    pub(super) records: RecordController,
    api: Api<ConfigMap>,
    watch: BoxStream<'static, Watched<Option<Published>>>,
    writes: JoinSet<PublisherEvent>,
    log: RepeatedWarning,
    _policy_events: JoinSet<()>,
}

impl Publisher {
    /// `owner` is the framework's ConfigMap, as `NAMESPACE/NAME`.
    pub(super) fn start(
        connection: &Connection,
        recorder: &Recorder,
        owner: String,
        policy: PolicyEnforcement,
    ) -> Self {
        let client = connection.client(RATE);
        let mut policy_events = JoinSet::new();
        if policy != PolicyEnforcement::LeftToCni {
            policy_events.spawn(policy_events::record_forever(client.clone(), recorder.clone(), policy));
        }
        let api = Api::namespaced(client, NAMESPACE);
        Self {
            records: RecordController::new(owner, policy == PolicyEnforcement::Enforced),
            watch: watch_as(api.clone(), "", Published::of),
            api,
            writes: JoinSet::new(),
            log: RepeatedWarning::default(),
            _policy_events: policy_events,
        }
    }

    /// Cancel-safe.
    pub(super) async fn next_event(&mut self) -> Option<PublisherEvent> {
        tokio::select! {
            event = self.watch.next() => event.map(PublisherEvent::Watch),
            Some(joined) = self.writes.join_next() => Some(joined.unwrap_or_else(|error| resume_unwind(error.into_panic()))),
        }
    }

    pub(super) fn handle_event(&mut self, now: Instant, event: PublisherEvent) {
        match event {
            PublisherEvent::Watch(event) => self.records.handle_records(event),
            PublisherEvent::Written(address, Ok(outcome)) => self.records.handle_written(now, address, outcome),
            PublisherEvent::Written(address, Err(error)) => {
                if status_code(&error) != Some(409) {
                    let (name, cause) = (PodRecord::name(address), explain(&error));
                    self.log.warn(
                        now,
                        format!("cannot write the ConfigMap {NAMESPACE}/{name}, and will try again: {cause}"),
                    );
                }
                self.records.handle_written(now, address, WriteOutcome::of_error(&error));
            }
        }
    }

    pub(super) fn start_writes(&mut self, now: Instant) {
        while let Some((address, write)) = self.records.poll_write(now) {
            let (api, owner) = (self.api.clone(), self.records.owner().to_owned());
            self.writes.spawn(async move { PublisherEvent::Written(address, write.send(&api, address, &owner).await) });
        }
    }
}
