//! Keeps Secrets out of messages. A runtime or a probe may quote a command in which `$(VAR)` expanded to a Secret.

use std::cmp::Reverse;

use mesolet_pod::ReferencedObjects;

/// Shorter values are not redacted: they would match ordinary words and numbers, and the gaps would reveal them.
const SHORTEST_SECRET: usize = 4;
const LONGEST_MESSAGE: usize = 1024;

/// Removes one pod's Secrets from messages that Mesos stores or serves.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Redactor {
    /// Longest first, since one may contain another.
    values: Vec<String>,
    secrets_unknown: bool,
}

impl Redactor {
    /// For a pod whose Secrets are unknown, because an API server holds them. It drops containers' messages, which may
    /// quote one.
    pub fn secrets_unknown() -> Self {
        Self { secrets_unknown: true, ..Self::default() }
    }

    /// For a message about one container, which may quote its command.
    pub(crate) fn redact_command(&self, message: &str) -> String {
        if self.secrets_unknown { String::new() } else { self.redact(message) }
    }

    /// Earlier values stay hidden too: a container that is already running still has them.
    pub fn add_secrets(&mut self, referenced_objects: &ReferencedObjects) {
        for (_, value) in referenced_objects.secrets.iter().flat_map(|secret| secret.data.iter().flatten()) {
            let text = String::from_utf8_lossy(&value.0);
            let text = text.trim();
            if text.len() >= SHORTEST_SECRET {
                self.values.extend([text.to_owned(), text.escape_debug().to_string()]);
            }
        }
        self.values.sort_by_cached_key(|value| (Reverse(value.len()), value.clone()));
        self.values.dedup();
    }

    /// Also cuts a long message short.
    pub fn redact(&self, message: &str) -> String {
        let mut text = self.values.iter().fold(message.to_owned(), |text, value| text.replace(value, "[secret]"));
        if text.len() > LONGEST_MESSAGE {
            text.truncate(text.floor_char_boundary(LONGEST_MESSAGE));
            text.push('…');
        }
        text
    }
}
