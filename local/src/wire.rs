//! The HTTP rules that all of Mesos's endpoints share: media types, and the errors of calls.

use std::fmt::Display;

use axum::response::{IntoResponse, Response};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use mesolet_proto::{Encoding, Message};
use serde_json::Value;

/// Why a call is refused, in Mesos's words. The text is the body of an HTTP response with that status or, if the call
/// has been answered already, the message of a status update or of an `ERROR` event.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{1}")]
pub(crate) struct CallError(pub StatusCode, pub String);

pub(crate) type Result<T = (), E = CallError> = std::result::Result<T, E>;

impl IntoResponse for CallError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

pub(crate) fn forbidden(message: &str) -> CallError {
    CallError(StatusCode::FORBIDDEN, message.to_owned())
}

/// The answer to an operator who lacks a permission. As in Mesos, it does not say which.
pub(crate) fn permission_denied() -> CallError {
    forbidden("403 Forbidden.")
}

pub(crate) fn unauthenticated() -> CallError {
    CallError(StatusCode::UNAUTHORIZED, "401 Unauthorized.".to_owned())
}

pub(crate) fn invalid(message: impl Display) -> CallError {
    CallError(StatusCode::BAD_REQUEST, message.to_string())
}

pub(crate) fn not_implemented(what: &str) -> CallError {
    CallError(StatusCode::NOT_IMPLEMENTED, format!("The local Mesos does not implement {what}"))
}

pub(crate) fn require(holds: bool, otherwise: impl Display) -> Result {
    if holds { Ok(()) } else { Err(invalid(otherwise)) }
}

/// Unwraps a field that the call's type requires.
pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| invalid(format!("Failed to validate Call: Expecting '{name}' to be present")))
}

pub(crate) fn check_uuid(bytes: &[u8]) -> Result {
    let is_valid = uuid::Uuid::from_slice(bytes).is_ok_and(|uuid| (1..=5).contains(&uuid.get_version_num()));
    require(is_valid, "Failed to validate Call: Not a valid UUID")
}

pub(crate) fn decode<M: Message>(headers: &HeaderMap, body: &[u8]) -> Result<M> {
    let header = headers.get(CONTENT_TYPE).ok_or(invalid("Expecting 'Content-Type' to be present"))?;
    let Some(encoding) = header.to_str().ok().and_then(Encoding::from_media_type) else {
        let message = "Expecting 'Content-Type' of application/json or application/x-protobuf";
        return Err(CallError(StatusCode::UNSUPPORTED_MEDIA_TYPE, message.to_owned()));
    };
    encoding.decode(body).map_err(|cause| invalid(format!("Failed to parse body into Call: {cause}")))
}

/// As in Mesos, chooses JSON whenever `Accept` allows it, whatever the request's own encoding.
pub(crate) fn response_encoding(headers: &HeaderMap) -> Result<Encoding> {
    let accept = headers.get(ACCEPT).map_or("*/*", |value| value.to_str().unwrap_or_default()).replace(' ', "");
    let allows = |encoding: &Encoding| {
        let closest = [encoding.media_type(), "application/*", "*/*"].into_iter().find_map(|candidate| {
            accept.split(',').find(|range| range.split(';').next().is_some_and(|it| it.eq_ignore_ascii_case(candidate)))
        });
        let is_zero_quality = |field: &str| field.strip_prefix("q=").map(str::parse) == Some(Ok(0.0));
        closest.is_some_and(|range| !range.split(';').any(is_zero_quality))
    };
    let message = "Expecting 'Accept' to allow 'application/x-protobuf' or 'application/json'";
    let chosen = [Encoding::Json, Encoding::Protobuf].into_iter().find(allows);
    chosen.ok_or_else(|| CallError(StatusCode::NOT_ACCEPTABLE, message.to_owned()))
}

/// The lists that Mesos's JSON has even when they are empty, by the name of their parent field.
pub(crate) type AlwaysPresentLists = [(&'static str, &'static [&'static str])];

pub(crate) fn encode_state(encoding: Encoding, message: &impl Message, lists: &AlwaysPresentLists) -> Vec<u8> {
    fn fill(value: &mut Value, lists: &AlwaysPresentLists) {
        for (key, field) in value.as_object_mut().into_iter().flatten() {
            let names = lists.iter().filter(|(parent, _)| parent == key).flat_map(|(_, names)| *names);
            for name in names.filter(|name| field.get(name).is_none()).collect::<Vec<_>>() {
                field[name] = Value::Array(Vec::new());
            }
            fill(field, lists);
        }
    }
    let bytes = encoding.encode(message);
    let json = (encoding == Encoding::Json).then(|| serde_json::from_slice(&bytes));
    let Some(Ok(mut value)) = json else { return bytes };
    fill(&mut value, lists);
    value.to_string().into_bytes()
}

pub(crate) fn respond(encoding: Encoding, message: &impl Message, lists: &AlwaysPresentLists) -> Response {
    ([(CONTENT_TYPE, encoding.media_type())], encode_state(encoding, message, lists)).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_chosen_wherever_it_is_allowed() {
        let chosen = |accept: &str| response_encoding(&HeaderMap::from_iter([(ACCEPT, accept.parse().unwrap())])).ok();
        assert_eq!(response_encoding(&HeaderMap::new()), Ok(Encoding::Json));
        assert_eq!(chosen("application/x-protobuf, */*"), Some(Encoding::Json));
        assert_eq!(chosen("application/x-protobuf"), Some(Encoding::Protobuf));
        assert_eq!(chosen("*/*, application/json; q=0"), Some(Encoding::Protobuf));
        assert_eq!(chosen("text/*"), None);
    }
}
