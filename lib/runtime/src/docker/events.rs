//! Docker's event stream.

use bollard::query_parameters::EventsOptions;
use futures::stream::BoxStream;
use futures::{StreamExt, future};
use jiff::Timestamp;

use super::{client, labels};
use crate::interface::DEADLINE;
use crate::subscription::{self, SETTLING_AT_ONCE};
use crate::{Event, Labels};

pub(super) fn watch(api: bollard::Docker, selector: &Labels) -> BoxStream<'static, Event> {
    let mut filters = labels::filter(selector);
    filters.insert("type".into(), vec!["container".into()]);
    filters.insert("event".into(), vec!["die".into(), "destroy".into()]);
    let options = EventsOptions { filters: Some(filters), ..Default::default() };
    subscription::forever(move || subscribe(api.clone(), options.clone()))
}

/// Ends when the connection does.
fn subscribe(api: bollard::Docker, mut options: EventsOptions) -> BoxStream<'static, Event> {
    // Nothing tells when a subscription has begun, so it asks for a replay from before `Connected`.
    options.since = Some(client::time(Timestamp::now()));
    let pinged = api.clone();
    let answers = async move { matches!(tokio::time::timeout(DEADLINE, pinged.ping()).await, Ok(Ok(_))) };
    let changes = api
        .events(Some(options))
        .take_while(|message| future::ready(message.is_ok()))
        .filter_map(|message| future::ready(message.ok().and_then(|message| message.actor?.id)))
        .map(move |id| settled(api.clone(), id))
        .buffer_unordered(SETTLING_AT_ONCE);
    subscription::announced(changes, answers)
}

/// Docker announces an exit before its listing shows it, but holds the container's lock until then.
async fn settled(api: bollard::Docker, id: String) -> Event {
    let _ = tokio::time::timeout(DEADLINE, client::inspect(&api, &id)).await;
    Event::Changed { id }
}
