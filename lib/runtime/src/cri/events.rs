//! Exit events: from containerd's own event service, and by listing on any other runtime.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, TryFutureExt, future, stream};
use prost::Message;

use super::api::events::events_client::EventsClient;
use super::api::events::{Envelope, Subject, SubscribeRequest};
use super::api::{Connection, call, v1};
use super::containerd::NAMESPACE;
use crate::deadline::{DEADLINE, RETRY_PERIOD};
use crate::subscription::{Events, with_connected_event};
use crate::{Event, Labels, Result};

const EXIT: &str = "/tasks/exit";
const DELETE: &str = "/containers/delete";
const LISTING_PERIOD: Duration = Duration::from_millis(500);

/// Subscribes to containerd. Ends when the connection does.
pub(super) fn subscribe(connection: Connection) -> Events {
    let filters = [EXIT, DELETE].map(|topic| format!("namespace==\"{NAMESPACE}\",topic==\"{topic}\"")).into();
    let mut client = EventsClient::new(connection.0.clone());
    let for_status = connection.clone();
    let changes = async move { client.subscribe(SubscribeRequest { filters }).await }
        .map_ok(tonic::Response::into_inner)
        .try_flatten_stream()
        .take_while(|envelope| future::ready(envelope.is_ok()))
        .filter_map(|envelope| future::ready(envelope.ok().and_then(parse_event)))
        .map(move |(id, removed)| wait_until_visible(for_status.clone(), id, removed));
    // containerd acknowledges a subscription only with its first event. The response to a later call on the same
    // connection shows that the subscription has arrived, and that CRI is ready too.
    let ping =
        async move { call("give its version", connection.runtime().version(v1::VersionRequest {})).await.is_ok() };
    with_connected_event(changes, ping)
}

/// The container's ID, and whether it was removed. Commands run in a container exit too, under IDs of their own.
fn parse_event(envelope: Envelope) -> Option<(String, bool)> {
    let subject = Subject::decode(&envelope.event?.value[..]).ok()?;
    let removed = envelope.topic == DELETE;
    (removed || subject.process_id == subject.container_id).then_some((subject.container_id, removed))
}

/// CRI acts on the same event, and shows the exit only once it has drained the log and deleted the task.
async fn wait_until_visible(connection: Connection, id: String, removed: bool) -> Event {
    let is_stale = async || -> Result<bool> {
        if let Some(container) = connection.container(&id).await? {
            return Ok(removed || container.state() != v1::ContainerState::ContainerExited);
        }
        let sandbox = connection.sandbox(&id).await?;
        Ok(sandbox.is_some_and(|sandbox| removed || sandbox.state() == v1::PodSandboxState::SandboxReady))
    };
    let wait = async {
        let mut waited = Duration::ZERO;
        while is_stale().await == Ok(true) {
            // Pause for a quarter of the time so far: little is added to a short wait, and a long one costs few calls.
            let pause = (waited / 4).clamp(Duration::from_millis(3), RETRY_PERIOD);
            tokio::time::sleep(pause).await;
            waited += pause;
        }
    };
    let _ = tokio::time::timeout(DEADLINE, wait).await;
    Event::Changed { id }
}

pub(super) fn by_polling(connection: Connection, selector: Labels) -> Events {
    let step = async |(connection, selector, before, first): (Connection, Labels, _, bool)| {
        if !first {
            tokio::time::sleep(LISTING_PERIOD).await;
        }
        let now = list_ended(&connection, &selector).await.ok();
        let events = now.as_ref().map(|now| events_between(before, now)).unwrap_or_default();
        Some((stream::iter(events), (connection, selector, now, false)))
    };
    stream::unfold((connection, selector, None, true), step).flatten().boxed()
}

/// Whether each sandbox and container has ended, by ID.
async fn list_ended(connection: &Connection, selector: &Labels) -> Result<BTreeMap<String, bool>> {
    let (sandboxes, containers) = tokio::try_join!(connection.sandboxes(selector), connection.containers(selector))?;
    let sandboxes = sandboxes.iter().map(|it| (it.id.clone(), it.state() != v1::PodSandboxState::SandboxReady));
    let containers = containers.iter().map(|it| (it.id.clone(), it.state() == v1::ContainerState::ContainerExited));
    Ok(sandboxes.chain(containers).collect())
}

fn events_between(before: Option<BTreeMap<String, bool>>, now: &BTreeMap<String, bool>) -> Vec<Event> {
    let Some(before) = before else { return vec![Event::Connected] };
    let exited = now.iter().filter(|(id, ended)| **ended && before.get(*id) != Some(&true)).map(|(id, _)| id);
    let removed = before.keys().filter(|id| !now.contains_key(*id));
    exited.chain(removed).map(|id| Event::Changed { id: id.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listing_reports_each_exit_and_removal_once_even_of_a_container_never_seen_running() {
        let listing = |entries: &[(&str, bool)]| entries.iter().map(|&(id, ended)| (id.to_owned(), ended)).collect();
        let before = listing(&[("runs", false), ("exits", false), ("old", true), ("removed", true)]);
        let now = listing(&[("runs", false), ("exits", true), ("old", true), ("brief", true), ("new", false)]);
        let expected = ["brief", "exits", "removed"].map(|id| Event::Changed { id: id.into() });
        assert_eq!(events_between(Some(before), &now), expected);
        assert_eq!(events_between(None, &now), [Event::Connected]);
    }
}
