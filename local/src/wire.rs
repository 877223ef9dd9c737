//! The HTTP rules that all of Mesos's endpoints share: media types and error responses.

use axum::response::{IntoResponse, Response};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use mesolet_proto::{Encoding, Message};
use serde_json::Value;

use crate::faults::{Delivery, Direction, Faults, Peer};

/// The status and body of an HTTP response to a call that failed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct HttpError(pub StatusCode, pub String);

impl HttpError {
    pub(crate) fn bad_request(message: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, message.into())
    }

    pub(crate) fn forbidden(message: &str) -> Self {
        Self(StatusCode::FORBIDDEN, message.to_owned())
    }

    pub(crate) fn unavailable(message: &str) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, message.to_owned())
    }

    pub(crate) fn not_implemented(what: &str) -> Self {
        Self(StatusCode::NOT_IMPLEMENTED, format!("The local Mesos does not implement {what}"))
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (self.0, self.1).into_response()
    }
}

/// Unwraps a field that the call's type requires.
pub(crate) fn required<T>(field: Option<T>, name: &str) -> Result<T, HttpError> {
    field.ok_or_else(|| HttpError::bad_request(format!("Failed to validate Call: Expecting '{name}' to be present")))
}

pub(crate) fn status_uuid(bytes: &[u8]) -> Result<uuid::Uuid, HttpError> {
    let uuid = uuid::Uuid::from_slice(bytes).ok().filter(|uuid| (1..=5).contains(&uuid.get_version_num()));
    uuid.ok_or_else(|| HttpError::bad_request("Failed to validate Call: Not a valid UUID"))
}

pub(crate) fn decode<M: Message>(headers: &HeaderMap, body: &[u8]) -> Result<M, HttpError> {
    let media_type =
        headers.get(CONTENT_TYPE).ok_or(HttpError::bad_request("Expecting 'Content-Type' to be present"))?;
    let Some(encoding) = media_type.to_str().ok().and_then(Encoding::from_media_type) else {
        let message = "Expecting 'Content-Type' of application/json or application/x-protobuf";
        return Err(HttpError(StatusCode::UNSUPPORTED_MEDIA_TYPE, message.to_owned()));
    };
    encoding.decode(body).map_err(|cause| HttpError::bad_request(format!("Failed to parse body into Call: {cause}")))
}

/// As in Mesos, chooses JSON whenever `Accept` allows it, whatever the request's own encoding.
pub(crate) fn response_encoding(headers: &HeaderMap) -> Result<Encoding, HttpError> {
    let accept = headers.get(ACCEPT).map_or("*/*", |value| value.to_str().unwrap_or_default()).replace(' ', "");
    let allows = |encoding: &Encoding| {
        let closest = [encoding.media_type(), "application/*", "*/*"].into_iter().find_map(|candidate| {
            accept.split(',').find(|range| range.split(';').next().is_some_and(|it| it.eq_ignore_ascii_case(candidate)))
        });
        closest.is_some_and(|range| {
            range.split(';').all(|field| field.strip_prefix("q=").map(str::parse) != Some(Ok(0.0)))
        })
    };
    [Encoding::Json, Encoding::Protobuf].into_iter().find(allows).ok_or_else(|| {
        let message = "Expecting 'Accept' to allow 'application/x-protobuf' or 'application/json'";
        HttpError(StatusCode::NOT_ACCEPTABLE, message.to_owned())
    })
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
    match (encoding == Encoding::Json).then(|| serde_json::from_slice(&bytes)) {
        Some(Ok(mut value)) => {
            fill(&mut value, lists);
            value.to_string().into_bytes()
        }
        _ => bytes,
    }
}

pub(crate) fn respond(encoding: Encoding, message: &impl Message, lists: &AlwaysPresentLists) -> Response {
    ([(CONTENT_TYPE, encoding.media_type())], encode_state(encoding, message, lists)).into_response()
}

/// Applies the fault rules to an incoming call. `Some` is the response to a call that must not be handled.
pub(crate) async fn intercept(faults: &Faults, peer: Peer, kind: &str) -> Option<Response> {
    match faults.apply_rules(Direction::From, peer, kind).await {
        Delivery::Deliver => None,
        // A 202 means only "received", so it can hide a dropped call. The other calls' responses cannot be faked.
        Delivery::Drop if peer != Peer::Operator && !matches!(kind, "SUBSCRIBE" | "UPDATE_FRAMEWORK") => {
            Some(StatusCode::ACCEPTED.into_response())
        }
        Delivery::Drop | Delivery::Disconnect => Some(HttpError::unavailable("A fault was injected").into_response()),
    }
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
