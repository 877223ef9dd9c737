//! Docker's event stream.

use bollard::query_parameters::EventsOptions;
use jiff::Timestamp;
use tokio_stream::StreamExt;

use super::{client, inspect, labels};
use crate::deadline::DEADLINE;
use crate::subscription::{Events, with_connected_event};
use crate::{Event, Labels};

/// Ends when the connection does.
pub(super) fn subscribe(api: bollard::Docker, selector: &Labels) -> Events {
    let mut filters = labels::filter(selector);
    filters.insert("type".into(), vec!["container".into()]);
    filters.insert("event".into(), vec!["die".into(), "destroy".into()]);
    // Docker does not acknowledge a subscription, so this asks for a replay from before `Connected`.
    let since = Some(client::format_time(Timestamp::now()));
    let messages = api.events(Some(EventsOptions { since, filters: Some(filters), ..Default::default() }));
    let ids = messages.map_while(Result::ok).filter_map(|message| message.actor?.id);
    let pinged = api.clone();
    let ping = async move { matches!(tokio::time::timeout(DEADLINE, pinged.ping()).await, Ok(Ok(_))) };
    with_connected_event(ids.map(move |id| wait_until_visible(api.clone(), id)), ping)
}

/// Docker sends the event for an exit before its listing shows it, but holds the container's lock until then.
async fn wait_until_visible(api: bollard::Docker, id: String) -> Event {
    let _ = tokio::time::timeout(DEADLINE, inspect::container(&api, &id)).await;
    Event::Changed { id }
}
