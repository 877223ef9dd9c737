//! Classifies Docker's errors. No other module of this back end reads their text.

use bollard::errors::Error as ApiError;
use mesolet_daemon::http::cause;

use crate::{Error, Result};

const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

pub(super) fn from_api(error: ApiError) -> Error {
    match error {
        ApiError::DockerResponseServerError { message, .. } | ApiError::DockerStreamError { error: message } => {
            Error::Failed(message.trim().to_owned())
        }
        error => Error::Unavailable(format!("Docker does not answer: {}", cause(&error))),
    }
}

/// For an error from starting the container `id`.
pub(super) fn from_start(id: &str, error: ApiError) -> Error {
    match from_api(error) {
        // Docker passes on containerd's error with no code of its own.
        Error::Failed(cause) if cause.contains(&format!("task {id}: already exists")) => Error::StartInterrupted(cause),
        error => error,
    }
}

pub(super) fn ignore_not_found<T>(response: Result<T, ApiError>) -> Result<Option<T>> {
    match response {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_not_found(&error) => Ok(None),
        Err(error) => Err(from_api(error)),
    }
}

pub(super) fn is_not_found(error: &ApiError) -> bool {
    matches!(error, ApiError::DockerResponseServerError { status_code: NOT_FOUND, .. })
}

pub(super) fn is_removal_in_progress(error: &ApiError) -> bool {
    let ApiError::DockerResponseServerError { status_code: CONFLICT, message } = error else { return false };
    message.contains("in progress")
}
