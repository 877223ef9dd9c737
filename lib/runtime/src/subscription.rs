//! Joins a runtime's subscriptions, each of which ends with its connection, into one endless event stream.

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, future};

use crate::Event;
use crate::deadline::RETRY_PERIOD;

/// How many events may be held back at once, until the runtime's status reflects them.
pub(crate) const MAX_PENDING_EVENTS: usize = 256;

pub(crate) fn reconnecting(
    subscribe: impl FnMut() -> BoxStream<'static, Event> + Send + 'static,
) -> BoxStream<'static, Event> {
    let pause = || stream::once(async { tokio::time::sleep(RETRY_PERIOD).await }).filter_map(|()| future::ready(None));
    stream::repeat_with(subscribe).flat_map(move |events| events.chain(pause())).boxed()
}

/// Adds `Connected` to `changes` once `ping` succeeds. The two run concurrently, because the runtime could restart
/// unnoticed between them. Ends when `changes` does, or if `ping` fails.
pub(crate) fn with_connected_event(
    changes: impl Stream<Item = Event> + Send + 'static,
    ping: impl Future<Output = bool> + Send + 'static,
) -> BoxStream<'static, Event> {
    let connected = stream::once(ping).map(|succeeded| succeeded.then_some(Event::Connected));
    stream::select(changes.map(Some).chain(stream::iter([None])), connected)
        .take_while(|event| future::ready(event.is_some()))
        .filter_map(future::ready)
        .boxed()
}
