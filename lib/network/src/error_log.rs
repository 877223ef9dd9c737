//! Logs an error, unless it is the same as the previous one.

use std::fmt::Display;

use tracing::warn;

#[derive(Default)]
pub(crate) struct ErrorLog(Option<String>);

impl ErrorLog {
    pub(crate) fn check<T>(&mut self, context: impl Display, result: Result<T, impl Display>) -> Option<T> {
        let message = result.as_ref().err().map(|error| format!("{context}: {error}"));
        if let Some(new) = message.as_ref().filter(|_| message != self.0) {
            warn!("{new}");
        }
        self.0 = message;
        result.ok()
    }
}
