//! Docker's event stream.

use bollard::query_parameters::EventsOptions;
use futures::stream::BoxStream;
use futures::{StreamExt, future};
use jiff::Timestamp;

use super::{client, inspect, labels};
use crate::deadline::DEADLINE;
use crate::subscription::{self, MAX_PENDING_EVENTS};
use crate::{Event, Labels};

pub(super) fn watch(api: bollard::Docker, selector: &Labels) -> BoxStream<'static, Event> {
    let mut filters = labels::filter(selector);
    filters.insert("type".into(), vec!["container".into()]);
    filters.insert("event".into(), vec!["die".into(), "destroy".into()]);
    let options = EventsOptions { filters: Some(filters), ..Default::default() };
    subscription::reconnecting(move || subscribe(api.clone(), options.clone()))
}

/// Ends when the connection does.
fn subscribe(api: bollard::Docker, mut options: EventsOptions) -> BoxStream<'static, Event> {
    // Docker does not acknowledge a subscription, so this asks for a replay from before `Connected`.
    options.since = Some(client::format_time(Timestamp::now()));
    let pinged = api.clone();
    let ping = async move { matches!(tokio::time::timeout(DEADLINE, pinged.ping()).await, Ok(Ok(_))) };
    let changes = api
        .events(Some(options))
        .take_while(|message| future::ready(message.is_ok()))
        .filter_map(|message| future::ready(message.ok().and_then(|message| message.actor?.id)))
        .map(move |id| wait_until_visible(api.clone(), id))
        .buffer_unordered(MAX_PENDING_EVENTS);
    subscription::with_connected_event(changes, ping)
}

/// Docker sends the event for an exit before its listing shows it, but holds the container's lock until then.
async fn wait_until_visible(api: bollard::Docker, id: String) -> Event {
    let _ = tokio::time::timeout(DEADLINE, inspect::container(&api, &id)).await;
    Event::Changed { id }
}
