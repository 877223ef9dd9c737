//! Classifies a CRI runtime's errors. No other module of this back end reads their text.

use std::error::Error as _;

use mesolet_daemon::http::cause;
use tonic::{Code, Response, Status};

use crate::{Error, Result};

/// The failures that containerd reports only in its message, with no code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// Another call is starting or removing the container.
    Busy,
    /// Another sandbox has the name.
    NameReserved,
    CniPluginMissing,
    /// The sandbox's process died as it started, as it does if its OOM score is not allowed.
    InitFailed,
    Other,
}

impl FailureKind {
    /// `message` is that of an `Error::Failed`.
    pub(super) fn of(message: &str) -> Self {
        let patterns = [
            ("in removing state", Self::Busy),
            ("in starting state", Self::Busy),
            ("reserve", Self::NameReserved),
            ("failed to find plugin", Self::CniPluginMissing),
            ("oom_score_adj", Self::InitFailed),
            ("child's PID", Self::InitFailed),
        ];
        patterns.into_iter().find(|(text, _)| message.contains(text)).map_or(Self::Other, |(_, kind)| kind)
    }
}

pub(super) fn from_status(status: Status) -> Error {
    // Only a status made on this side, from a broken connection, has a source.
    let cause = match status.source() {
        Some(_) => cause(&status),
        None if matches!(status.code(), Code::Unavailable | Code::Cancelled) => status.message().to_owned(),
        None if status.message() == "server is not initialized yet" => "it is starting".to_owned(),
        None => return Error::Failed(status.message().to_owned()),
    };
    Error::Unavailable(format!("the CRI runtime does not answer: {cause}"))
}

/// Turns an error with the `expected` code into `None`.
pub(super) fn ignore_code<T>(expected: Code, response: Result<Response<T>, Status>) -> Result<Option<T>> {
    match response {
        Ok(response) => Ok(Some(response.into_inner())),
        Err(status) if status.code() == expected => Ok(None),
        Err(status) => Err(from_status(status)),
    }
}
