//! Joins a runtime's subscriptions, each of which ends with its connection, into one endless event stream.

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, future};

use crate::Event;
use crate::deadline::RETRY_PERIOD;

/// How many events may be held back at once, until the runtime's status reflects them.
const MAX_PENDING_EVENTS: usize = 256;

pub(crate) type Events = BoxStream<'static, Event>;

pub(crate) fn reconnecting(subscribe: impl FnMut() -> Events + Send + 'static) -> Events {
    let pause = || stream::once(async { tokio::time::sleep(RETRY_PERIOD).await }).filter_map(|()| future::ready(None));
    stream::repeat_with(subscribe).flat_map(move |events| events.chain(pause())).boxed()
}

/// One subscription. Each item of `changes` completes when the runtime's status reflects its event. `Connected` is
/// added once `ping` succeeds; the two run concurrently, because the runtime could restart unnoticed between them.
/// Ends when `changes` does, or if `ping` fails.
pub(crate) fn with_connected_event(
    changes: impl Stream<Item = impl Future<Output = Event> + Send + 'static> + Send + 'static,
    ping: impl Future<Output = bool> + Send + 'static,
) -> Events {
    let changes = changes.buffer_unordered(MAX_PENDING_EVENTS).map(Some).chain(stream::iter([None]));
    let connected = stream::once(ping).map(|succeeded| succeeded.then_some(Event::Connected));
    tokio_stream::StreamExt::map_while(stream::select(changes, connected), |event| event).boxed()
}
