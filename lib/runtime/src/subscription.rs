//! Makes one endless event stream of a runtime's short-lived subscriptions.

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, future};

use crate::Event;
use crate::interface::RETRY;

/// How many events may be waiting at once for the runtime's status to catch up with them.
pub(crate) const SETTLING_AT_ONCE: usize = 256;

pub(crate) fn forever(
    subscribe: impl FnMut() -> BoxStream<'static, Event> + Send + 'static,
) -> BoxStream<'static, Event> {
    let pause = || stream::once(async { tokio::time::sleep(RETRY).await }).filter_map(|()| future::ready(None));
    stream::repeat_with(subscribe).flat_map(move |events| events.chain(pause())).boxed()
}

/// Adds `Connected` to `changes` once the runtime `answers`. The two run together, or the runtime could restart
/// unnoticed between them. Ends when `changes` does, or if there is no answer.
pub(crate) fn announced(
    changes: impl Stream<Item = Event> + Send + 'static,
    answers: impl Future<Output = bool> + Send + 'static,
) -> BoxStream<'static, Event> {
    let connected = stream::once(answers).map(|answered| answered.then_some(Event::Connected));
    stream::select(changes.map(Some).chain(stream::iter([None])), connected)
        .take_while(|event| future::ready(event.is_some()))
        .filter_map(future::ready)
        .boxed()
}
