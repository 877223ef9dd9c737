//! What the requests to Mesos and the API server share: a timeout, and the measuring of clock skew.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use mesolet_proto::client;

use crate::doctor::error::CollectError;
use crate::doctor::observed::Skew;

pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) async fn with_timeout<T>(
    request: impl Future<Output = Result<T, client::Error>>,
) -> Result<T, CollectError> {
    Ok(tokio::time::timeout(TIMEOUT, request).await.or(Err(CollectError::MesosTimeout(TIMEOUT)))??)
}

/// Measures the skew by an HTTP response's `Date` header. `None` if the response has none.
pub(super) async fn skew<E>(date: impl Future<Output = Result<Option<String>, E>>) -> Result<Option<Skew>, E> {
    let asked = Timestamp::now();
    Ok(date.await?.and_then(|date| least_skew(asked, &date, Timestamp::now())))
}

/// The date is truncated to a second, and was written between request and response. A date in that span is no skew.
fn least_skew(asked: Timestamp, date: &str, answered: Timestamp) -> Option<Skew> {
    let theirs = DateTimeParser::new().parse_timestamp(date).ok()?.as_second();
    Some(theirs - theirs.max(asked.as_second()).min(answered.as_second()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_no_skew() {
        let at = |time: &str| format!("2026-01-02T{time}Z").parse().unwrap();
        let skew = |time: &str| least_skew(at("10:00:00.9"), &format!("Fri, 02 Jan 2026 {time} GMT"), at("10:00:15"));
        assert_eq!(["10:00:00", "10:00:15", "10:01:15", "09:59:00"].map(skew), [0, 0, 60, -60].map(Some));
        assert_eq!(skew("soon"), None);
    }
}
