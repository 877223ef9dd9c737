//! The causes that Mesos gives only as text, in events and task statuses. No other crate matches on that text.

use crate::v1::TaskStatus;

/// Why the master sent a framework an `ERROR` event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameworkError {
    /// The framework was torn down, or its failover timeout passed.
    Removed,
    /// Another scheduler has subscribed with the framework's ID.
    FailedOver,
    /// The framework exists under another principal, or under none.
    PrincipalChanged,
    /// The master's ACLs do not let the principal register under the role.
    NotAuthorized,
    Other,
}

impl FrameworkError {
    pub fn classify(message: &str) -> Self {
        match message {
            _ if message.starts_with("Not authorized") => Self::NotAuthorized,
            _ if message.starts_with("Changing framework's principal") => Self::PrincipalChanged,
            _ if message.contains("removed") => Self::Removed,
            _ if message.contains("failed over") => Self::FailedOver,
            _ => Self::Other,
        }
    }
}

/// Whether a task's status message says that the fetcher failed. The containerizer has no `Reason` for that.
pub fn is_fetch_failure(status_message: &str) -> bool {
    status_message.contains("Failed to fetch")
}

impl TaskStatus {
    /// The exit code of a task that Mesos's command executor ran.
    pub fn command_exit_code(&self) -> Option<u8> {
        self.message().strip_prefix("Command exited with status ")?.parse().ok()
    }

    /// An agent whose ACLs refuse a task quotes all of it, with its `data`, which may hold Secrets.
    pub fn message_without_quoted_task(&self) -> &str {
        const REFUSAL: &str = " is not authorized to launch task";
        let message = self.message();
        message.find(REFUSAL).map_or(message, |start| &message[..start + REFUSAL.len()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_event_is_classified_by_the_masters_wording() {
        for (message, cause) in [
            ("Framework has been removed", FrameworkError::Removed),
            ("Framework failed over", FrameworkError::FailedOver),
            ("Changing framework's principal is not allowed.", FrameworkError::PrincipalChanged),
            ("Not authorized to use roles '{ removed }'", FrameworkError::NotAuthorized),
            ("Roles { a } are not present in the master's --roles", FrameworkError::Other),
        ] {
            assert_eq!(FrameworkError::classify(message), cause);
        }
    }

    #[test]
    fn a_fetch_failure_is_recognized_inside_the_containerizers_message() {
        assert!(is_fetch_failure("Failed to launch container: Failed to fetch all URIs for container 'c'"));
        assert!(!is_fetch_failure("Executor terminated"));
    }

    #[test]
    fn only_a_command_that_exited_has_an_exit_code() {
        let code = |text: &str| TaskStatus { message: Some(text.into()), ..TaskStatus::default() }.command_exit_code();
        assert_eq!(
            [code("Command exited with status 3"), code("Command terminated with signal Killed")],
            [Some(3), None]
        );
    }
}
